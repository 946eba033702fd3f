"""Takes a step's state from the network's weights to those that are searched among, and back."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import Restore, State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, overriding
from keras_es.simulation.normalization.arrays import cast, namespace_of
from keras_es.simulation.normalization.folding import FirstLayer, Fold, fold_weights, unfold_weights
from keras_es.simulation.normalization.moments import Moments, Sums

_CHECKED_STEPS = 3  # an observation's spread may show only from one seed to the next
_LEAST_REAL_DEVIATION = 0.01  # a smaller one may be a rounding error
# How far folded weights may be off, over the largest of their terms. A trace folds in float32, and
# `SwapEMAWeights` swaps by adding and subtracting.
_ROUNDING = 1e-5
_LEAST_LEVELS = 4  # a real deviation must span this many steps of its dtype


class Normalization:
    """The statistics of one network's observations, and what they do to its first layers.

    In an untrained network the first layers' weights are read as weights for normalised inputs, so
    its policy changes with the statistics, as in ARS V2. A trained network keeps its policy.

    A state's extras hold the `Moments` as `observations`. Between steps they also hold the first
    layers' weights for normalised inputs, as `normalized`.

    Attributes:
        is_traced: Whether it works on tensors, for a compiled step, and not in NumPy.
        keeps_policy: Whether the network is trained. `to_normalized` sets it for one step.
    """

    def __init__(
        self,
        network: keras.Model,
        layers: Sequence[FirstLayer],
        first_moments: Moments,
        known_variances: np.ndarray,
    ) -> None:
        """`known_variances` has the variance of each entry whose scale is fixed, else NaN."""
        self.network = network
        self.layers = layers
        self.is_traced = False
        self.keeps_policy: Tensor = False
        self.averages: Mapping[int, int] = {}  # the slot of each weight's moving average, if any
        self._first_moments = first_moments
        self._known_variances = known_variances
        self._initial_kernels = _draw_initial_kernels(network)

    def in_numpy(self) -> contextlib.AbstractContextManager[object]:
        """Within the block, which must be outside a trace, it works in NumPy."""
        return overriding(self, is_traced=False)

    def folds(self, state: State) -> list[Fold]:
        moments = self._read_moments(state)
        return [layer.fold(moments) for layer in self.layers]

    def idle_inputs(self, state: State) -> dict[int, Tensor]:
        """By the index of each first layer's kernel, a mask of the channels that are always 0."""
        moments = self._read_moments(state)
        known = self._known_variances
        return {layer.kernel: layer.idle_channels(moments, known) for layer in self.layers}

    def with_statistics(self, state: State, restore: Restore) -> State:
        """The state with an earlier run's moments, or else with those of no observations."""
        moments = restore("observations", trees.to_tensors(self._first_moments))
        return state.with_extras(observations=moments)

    def first_state(self, state: State, restore: Restore, init: Callable[[State], State]) -> State:
        """The first state. `init` adds the extras of the other parts to a normalised one."""
        state = self.with_statistics(state, restore)
        weights = unfold_weights(self.folds(state), state.weights)
        first_entry = normalized_entry(self.layers, weights, self._is_trained())
        state = state.with_extras(normalized=restore("normalized", first_entry))
        searched = self.to_normalized(state)
        initialized = init(searched)
        if initialized.weights is searched.weights:
            return self.to_raw(initialized)._replace(weights=state.weights)
        self.keeps_policy = False  # the strategy has drawn a start of its own
        return self.to_raw(initialized)

    def to_normalized(self, state: State) -> State:
        """The state with weights for normalised observations.

        Those are the weights that training left, unless the user has set others since.
        """
        entry = state.extras["normalized"]
        folds = self.folds(state)
        weights = list(state.weights)
        for name, weight in entry["weights"].items():
            weights[int(name)] = weight

        weights, self.keeps_policy = self._choose(
            self._were_set(state, folds, weights),
            lambda: (unfold_weights(folds, state.weights), self._is_trained()),
            lambda: (weights, self._read(entry["is_trained"]) > 0),
        )
        state = change_averages(state, self.averages, functools.partial(unfold_weights, folds))
        return state._replace(weights=trees.to_tensors(weights)).without("normalized")

    def to_raw(self, state: State) -> State:
        """The state with the statistics folded into its weights, as the network has them.

        Folding rounds, so the weights for normalised observations are remembered.
        """
        fold = functools.partial(fold_weights, self.folds(state))
        entry = normalized_entry(self.layers, state.weights, self.keeps_policy)
        state = change_averages(state, self.averages, fold).with_extras(normalized=entry)
        return state._replace(weights=trees.to_tensors(fold(state.weights)))

    def observed(self, state: State, sums: Sums, has_candidates: bool = True) -> State:
        """A state from `to_normalized`, with one step's observations added to its statistics.

        Without candidates, the weights are a chain of seeds. That cannot be moved to keep a policy
        as it is, so a trained network's statistics then stay.
        """
        moments = self._read_moments(state).include(sums, self._known_variances)
        updated = state.with_extras(observations=trees.to_tensors(moments))

        def keep_policy() -> State:
            if not has_candidates:
                return state
            raw_weights = fold_weights(self.folds(state), state.weights)
            weights = unfold_weights(self.folds(updated), raw_weights)
            return updated._replace(weights=trees.to_tensors(weights))

        return self._choose(self.keeps_policy, keep_policy, lambda: updated)

    def check_precision(self, state: State, step: Tensor) -> None:
        """Refuse observations whose changes are lost on the way into the network."""
        if self.is_traced or int(step) >= _CHECKED_STEPS:  # a `Rollout` has lost them itself
            return
        _, mean, variance = self._read_moments(state)
        deviation = np.sqrt(variance)
        resolution = np.spacing(np.abs(mean))
        is_lost = (deviation > _LEAST_REAL_DEVIATION) & (deviation < _LEAST_LEVELS * resolution)
        if is_lost.any():
            entry = np.flatnonzero(is_lost)[0]
            raise ValueError(
                f"The network computes in {mean.dtype}, whose precision is too low for entry "
                f"{entry} of the observations: it lies near {mean.flat[entry]:.3g}, and varies by "
                f"only {deviation.flat[entry]:.3g}. Subtract that offset with `gymnasium.wrappers."
                "TransformObservation`, or on TensorFlow give the network's `Input` and layers "
                "`dtype='float64'`."
            )

    def _read(self, tree: Tree) -> Tree:
        return trees.to_tensors(tree) if self.is_traced else trees.to_numpy(tree)

    def _read_moments(self, state: State) -> Moments:
        return self._read(state.extras["observations"])

    def _choose(self, flag: Tensor, if_true: Callable[[], Tree], other: Callable[[], Tree]) -> Tree:
        """One function's result. A trace must compute both."""
        if self.is_traced:
            return trees.select(flag, if_true(), other())
        return if_true() if flag else other()

    def _is_trained(self) -> Tensor:
        """Whether any kernel differs from what its initializer gives."""
        is_trained = self._read(np.array(False))
        for variable, initial in self._initial_kernels:
            kernel = self._read(variable.value)
            xp = namespace_of(kernel)
            is_trained = xp.logical_or(is_trained, xp.any(xp.not_equal(kernel, initial)))
        return is_trained

    def _were_set(self, state: State, folds: list[Fold], normalized: list[Tensor]) -> Tensor:
        """Whether a first layer's weights in `state` are not the `normalized` ones, folded."""
        expected = fold_weights(folds, normalized)
        indices = [int(name) for name in state.extras["normalized"]["weights"]]
        magnitudes = list(normalized)
        for index in indices:
            magnitudes[index] = abs(self._read(normalized[index]))
        # A bias is a sum whose terms may cancel. These folds add them all up.
        terms = fold_weights([fold._replace(mean=-abs(fold.mean)) for fold in folds], magnitudes)

        are_same = self._read(np.array(True))
        for index in indices:
            weight = self._read(state.weights[index])
            xp = namespace_of(weight)
            is_close = xp.abs(weight - expected[index]) <= _ROUNDING * xp.max(terms[index])
            are_same = xp.logical_and(are_same, xp.all(is_close))
        return ~are_same


def normalized_entry(
    layers: Sequence[FirstLayer], weights: list[Tensor], is_trained: Tensor
) -> Tree:
    """The entry `normalized` of a state's extras. Its names are part of the file format."""
    layer_weights = {}
    for layer in layers:
        layer_weights[str(layer.kernel)] = weights[layer.kernel]
        if layer.bias is not None:
            layer_weights[str(layer.bias)] = weights[layer.bias]
    return trees.to_tensors({"weights": layer_weights, "is_trained": cast(is_trained, "float32")})


def change_averages(
    state: State, averages: Mapping[int, int], change: Callable[[list[Tensor]], list[Tensor]]
) -> State:
    """Apply `change`, a function of the weights, to the optimizer's moving averages of them.

    `fit` ends by copying those into the network, so they must be folded too. `averages` has the
    index of each one's slot, by the index of its weight.
    """
    if not averages:
        return state
    averaged = list(state.weights)
    for weight_index, slot_index in averages.items():
        averaged[weight_index] = state.slots[slot_index]
    changed = change(averaged)
    slots = list(state.slots)
    for weight_index, slot_index in averages.items():
        slots[slot_index] = ops.convert_to_tensor(changed[weight_index])
    return state._replace(slots=slots)


def _draw_initial_kernels(network: keras.Model) -> list[tuple[keras.Variable, np.ndarray]]:
    """Each kernel, with what its initializer gives, which is the same each time."""
    kernels = []
    with Scope():
        for layer in compat.layers_of(network):
            initializer = getattr(layer, "kernel_initializer", None)
            for variable in compat.own_weights(layer):
                if variable.name != "kernel" or not callable(initializer):
                    continue
                dtype = variable.dtype
                if keras.backend.is_float_dtype(dtype):
                    initial = ops.convert_to_numpy(initializer(variable.shape, dtype=dtype))
                else:  # it has been quantised
                    initial = np.zeros(variable.shape, dtype)
                kernels.append((variable, initial))
    return kernels
