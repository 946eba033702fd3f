"""Takes a step's state from the network's weights to those that are searched among, and back."""

import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import Restore, State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.simulation.normalization.folding import FirstLayer, Fold, fold_weights, unfold_weights
from keras_es.simulation.normalization.moments import Moments, Sums

_CHECKED_STEPS = 3  # an observation's spread may show only from one seed to the next
_LEAST_REAL_DEVIATION = 0.01  # a smaller one may be a rounding error
_LEAST_LEVELS = 4  # a real deviation must span this many steps of its dtype


class Normalization:
    """The statistics of one network's observations, and what they do to its first layers.

    In an untrained network the first layers' weights are read as weights for normalised inputs, so
    its policy changes with the statistics, as in ARS V2. A trained network keeps its policy.

    A state's extras hold the `Moments` as `observations`. Between steps they also hold the first
    layers' weights for normalised inputs, as `normalized`.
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
        self.keeps_policy = False
        self.averages: Mapping[int, int] = {}  # the slot of each weight's moving average, if any
        self._first_moments = first_moments
        self._known_variances = known_variances

    def folds(self, state: State) -> list[Fold]:
        moments = _read_moments(state)
        return [layer.fold(moments) for layer in self.layers]

    def idle_inputs(self, state: State) -> dict[int, np.ndarray]:
        """By the index of each first layer's kernel, a mask of the channels that are always 0."""
        moments = _read_moments(state)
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
        first_entry = normalized_entry(self.layers, weights, _is_trained(self.network))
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
        indices = [int(name) for name in entry["weights"]]
        for index in indices:
            weights[index] = entry["weights"][str(index)]

        if _differ_at(indices, state.weights, fold_weights(folds, weights)):
            weights = unfold_weights(folds, state.weights)
            self.keeps_policy = _is_trained(self.network)
        else:
            self.keeps_policy = bool(entry["is_trained"])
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

    def observed(self, state: State, sums: Sums) -> State:
        """A state from `to_normalized`, with one step's observations added to its statistics."""
        moments = _read_moments(state).include(sums, self._known_variances)
        updated = state.with_extras(observations=trees.to_tensors(moments))
        if not self.keeps_policy:
            return updated
        raw_weights = fold_weights(self.folds(state), state.weights)
        weights = unfold_weights(self.folds(updated), raw_weights)
        return updated._replace(weights=trees.to_tensors(weights))

    def check_precision(self, state: State, step: Tensor) -> None:
        """Refuse observations whose changes are lost on the way into the network."""
        if int(step) >= _CHECKED_STEPS:
            return
        _, mean, variance = _read_moments(state)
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


def normalized_entry(layers: Sequence[FirstLayer], weights: list[Tensor], is_trained: bool) -> Tree:
    """The entry `normalized` of a state's extras. Its names are part of the file format."""
    layer_weights = {}
    for layer in layers:
        layer_weights[str(layer.kernel)] = weights[layer.kernel]
        if layer.bias is not None:
            layer_weights[str(layer.bias)] = weights[layer.bias]
    return trees.to_tensors({"weights": layer_weights, "is_trained": np.float32(is_trained)})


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


def _read_moments(state: State) -> Moments:
    return trees.to_numpy(state.extras["observations"])


def _differ_at(indices: list[int], weights: list[Tensor], expected: list[Tensor]) -> bool:
    """Whether a weight at one of these indices is further from the expected than rounding."""
    weights = [weights[index] for index in indices]
    expected = [expected[index] for index in indices]
    if all(np.array_equal(a, b) for a, b in zip(expected, weights, strict=True)):
        return False  # the usual case, which is quicker to tell in NumPy
    return bool(trees.differ(weights, trees.to_tensors(expected)))


def _is_trained(network: keras.Model) -> bool:
    """Whether any kernel differs from what its initializer gives, which is the same each time."""
    with Scope():
        for layer in compat.layers_of(network):
            initializer = getattr(layer, "kernel_initializer", None)
            for variable in compat.own_weights(layer):
                if variable.name != "kernel" or not callable(initializer):
                    continue
                initial = initializer(variable.shape, dtype=variable.dtype)
                if not np.array_equal(variable.numpy(), ops.convert_to_numpy(initial)):
                    return True
    return False
