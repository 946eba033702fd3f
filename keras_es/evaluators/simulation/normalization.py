"""Lets a strategy search as if observations were normalised, while the network takes raw ones."""

import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import compat, trees
from keras_es.core.protocols import Estimator, Report, Restore, Stepper, Wrapper
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree
from keras_es.evaluators.simulation.folding import (
    FirstLayer,
    Fold,
    folded,
    raw_gradients,
    unfolded,
)
from keras_es.evaluators.simulation.observations import Moments, Sums
from keras_es.network.passes import Scope

_CHECKED_STEPS = 3  # an observation's spread may show only from one seed to the next
_LEAST_SPREAD, _LEAST_LEVELS = 0.01, 4  # a spread that is no rounding error, and how it must show


class Normalization:
    """The statistics of one network's observations, and what they do to its first layers.

    In an untrained network the first layers' weights are read as weights for normalised inputs, so
    its policy changes with the statistics, as in ARS V2. A trained network keeps its policy.

    Without `layers`, the observations themselves are normalised. That is how a file of format 1
    goes on if its network cannot hold the statistics.
    """

    def __init__(
        self, network: keras.Model, layers: Sequence[FirstLayer], first: Moments, known: np.ndarray
    ) -> None:
        """`known` is as in `Moments.including`."""
        self.network, self.layers, self.first, self._known = network, layers, first, known
        self.keeps_policy = False

    def folds(self, state: State) -> list[Fold]:
        return [layer.fold(trees.to_numpy(state.extras["observations"])) for layer in self.layers]

    def observed(self, state: State, sums: Sums) -> State:
        moments = trees.to_numpy(state.extras["observations"]).including(sums, self._known)
        after = state.with_extras(observations=trees.to_tensors(moments))
        if not self.keeps_policy:
            return after
        weights = unfolded(self.folds(after), folded(self.folds(state), state.weights))
        return after._replace(weights=trees.to_tensors(weights))

    def check_precision(self, state: State) -> None:
        """Refuse observations whose changes are lost on the way into the network."""
        _, mean, variance = trees.to_numpy(state.extras["observations"])
        spread, gap = np.sqrt(variance), np.spacing(np.abs(mean))
        for entry in np.flatnonzero((spread > _LEAST_SPREAD) & (spread < _LEAST_LEVELS * gap)):
            raise ValueError(
                f"The network computes in {mean.dtype}, whose precision is too low for entry "
                f"{entry} of the observations: it lies near {mean.flat[entry]:.3g}, and varies by "
                f"only {spread.flat[entry]:.3g}. Subtract that offset with `gymnasium.wrappers."
                "TransformObservation`, or on TensorFlow give the network's `Input` and layers "
                "`dtype='float64'`."
            )


class NormalizingStepper(Wrapper):
    """The inner stepper gets weights for normalised observations, and the user sees them folded.

    Folding rounds, so the first layers' own weights are remembered for the next step.
    """

    def __init__(
        self, inner: Stepper, normalization: Normalization, averages: Mapping[int, int]
    ) -> None:
        """`averages` gives the slot that holds a weight's moving average, under `use_ema`."""
        super().__init__(inner)
        self._normalization, self._averages = normalization, averages

    @property
    def estimator(self) -> Estimator | None:
        if (inner := self.inner.estimator) is None:
            return None

        def estimate(state: State, batch: Batch, info: StepInfo) -> list[Tensor]:
            gradients = inner(self._searched(state), batch, info)
            return raw_gradients(self._normalization.folds(state), gradients)

        return estimate

    def init(self, state: State, restore: Restore) -> State:
        normalization = self._normalization
        weights = unfolded(normalization.folds(state), state.weights)
        first = remembered(normalization.layers, weights, _is_trained(normalization.network))
        searched = self._searched(state.with_extras(normalized=restore("normalized", first)))
        after = self.inner.init(searched, restore)
        if after.weights is not searched.weights:  # the strategy has drawn a start of its own
            normalization.keeps_policy = False
            return self._shown(after)
        return self._shown(after)._replace(weights=state.weights)

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        state, report = self.inner.step(self._searched(state), batch, info)
        if int(info.step) < _CHECKED_STEPS:
            self._normalization.check_precision(state)
        return self._shown(state), report

    def publish(self, state: State) -> State:
        return self._shown(self.inner.publish(self._searched(state)))

    def _searched(self, state: State) -> State:
        """The state as training left it, unless the user has set other weights since."""
        normalization, held = self._normalization, state.extras["normalized"]
        folds, is_trained = normalization.folds(state), held["is_trained"]
        weights = [held["weights"].get(str(i), w) for i, w in enumerate(state.weights)]
        places, shown = list(map(int, held["weights"])), folded(folds, weights)
        if not all(np.array_equal(shown[i], state.weights[i]) for i in places) and trees.differ(
            *([part[i] for i in places] for part in (state.weights, trees.to_tensors(shown)))
        ):
            weights, is_trained = unfolded(folds, state.weights), _is_trained(normalization.network)
        normalization.keeps_policy = bool(is_trained)
        state = with_averages(state, self._averages, functools.partial(unfolded, folds))
        return state._replace(weights=trees.to_tensors(weights)).without("normalized")

    def _shown(self, state: State) -> State:
        normalization = self._normalization
        fold = functools.partial(folded, normalization.folds(state))
        held = remembered(normalization.layers, state.weights, normalization.keeps_policy)
        state = with_averages(state, self._averages, fold).with_extras(normalized=held)
        return state._replace(weights=trees.to_tensors(fold(state.weights)))


def remembered(layers: Sequence[FirstLayer], weights: list[Tensor], is_trained: bool) -> Tree:
    """The entry `normalized` of a state's extras. Its names are part of the file format."""
    places = [place for one in layers for place in (one.kernel, one.bias) if place is not None]
    held = {"weights": {str(i): weights[i] for i in places}, "is_trained": np.float32(is_trained)}
    return trees.to_tensors(held)


def with_averages(
    state: State, averages: Mapping[int, int], change: Callable[[list[Tensor]], list[Tensor]]
) -> State:
    """`fit` ends by copying the optimizer's moving averages into the network, so they fold too."""
    if not averages:
        return state
    slots = list(state.slots)
    changed = change(
        [slots[averages[i]] if i in averages else w for i, w in enumerate(state.weights)]
    )
    for index, slot in averages.items():
        slots[slot] = ops.convert_to_tensor(changed[index])
    return state._replace(slots=slots)


def _is_trained(network: keras.Model) -> bool:
    """Whether any kernel differs from what its initializer gives, which is the same each time."""
    with Scope():
        return not all(
            np.array_equal(
                v.numpy(), ops.convert_to_numpy(layer.kernel_initializer(v.shape, dtype=v.dtype))
            )
            for layer in compat.layers_of(network)
            for v in compat.own_weights(layer)
            if v.name == "kernel" and callable(getattr(layer, "kernel_initializer", None))
        )
