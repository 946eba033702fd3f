"""Lets a strategy search as if observations were normalised, while the network takes raw ones.

A layer with the kernel K and the bias b, on inputs normalised as (x - mean) / deviation, is one
with K / deviation and b - mean K / deviation on raw inputs. A strategy searches among the first
kind of weights. The network, and every policy that is played, has the second: they are folded.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import Restore, State, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, overriding
from keras_es.simulation.policy import Recurrence

# An input that hardly varies is left at its scale, or its rounding errors would be blown up.
_LEAST_VARIANCE = 1e-10
_MOST_WAITING = 2**16
# Among enough observations, the usual range leaves out this share at each end. A value that lies
# many such ranges outside it is a stray one.
_ENOUGH, _ENDS, _STRAY = 8, 0.02, 20.0
# All candidates meet the same seeds, and so may meet the same stray value. So one step's
# observations count as no further from the mean than this many deviations. The first step has
# no such measure, so it is dropped if it was this many times wider again than the second.
_FURTHEST = 10.0


class Sums(NamedTuple):
    size: float
    mean: np.ndarray
    squares: np.ndarray  # of the differences from that mean

    def joined(self, other: "Sums") -> "Sums":
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / max(size, 1)
        squares = self.squares + other.squares + gap**2 * (self.size * share)
        return Sums(size, self.mean + share * gap, squares)


class Tally:
    """Gathers `Sums`. It adds up many time steps at once, which is far quicker."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._waiting, self._numbers = list[np.ndarray](), 0
        self._sums = Sums(0, *np.zeros((2, *shape)))

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self._numbers += rows.size
        if self._numbers > _MOST_WAITING:
            self.total()

    @np.errstate(all="ignore")  # `Moments` leaves out what is not finite
    def total(self) -> Sums:
        if self._waiting:
            seen = _without_strays(np.concatenate(self._waiting, dtype="float64"))
            self._sums = self._sums.joined(Sums(len(seen), seen.mean(0), len(seen) * seen.var(0)))
            self._waiting, self._numbers = [], 0
        return self._sums


def _without_strays(seen: np.ndarray) -> np.ndarray:
    if len(seen) < _ENOUGH:
        return seen
    ends = [math.ceil(_ENDS * len(seen)), -1 - math.ceil(_ENDS * len(seen))]
    low, high = np.sort(seen, 0)[ends]
    usual = np.fmin(np.fmax(seen, low), high)
    return np.where(np.abs(seen - usual) <= _STRAY * (high - low), seen, usual)


class Moments(NamedTuple):
    size: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...], dtype: str) -> "Moments":
        return cls(np.zeros((), "float32"), np.zeros(shape, dtype), np.zeros(shape, dtype))

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > _LEAST_VARIANCE, self.variance, np.float32(1)))

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        return (observations - self.mean) / self.deviation

    @np.errstate(all="ignore")
    def including(self, added: Sums, known: np.ndarray) -> "Moments":
        """`known` has the variance of each entry whose scale is fixed, and NaN for the others."""
        size, mean, variance = (np.asarray(part, "float64") for part in self)
        spread = added.squares / added.size
        was_stray = (size < 2 * added.size) & (spread > _LEAST_VARIANCE)
        was_stray &= variance > _FURTHEST**4 * spread
        mean, variance = np.where(was_stray, [added.mean, spread], [mean, variance])
        gap = added.mean - mean
        distance = np.sqrt((spread + gap**2) / variance)
        kept = np.where(variance > _LEAST_VARIANCE, np.minimum(_FURTHEST / distance, 1), 1)
        added = Sums(added.size, mean + kept * gap, kept**2 * added.squares)
        total = Sums(float(size), mean, size * variance).joined(added)
        new = np.array([total.mean, total.squares / total.size]).astype(self.mean.dtype)
        old = mean, variance if size else np.nan_to_num(known)
        new = np.where(np.isnan(known) & np.isfinite(new).all(0), new, old).astype(new.dtype)
        return Moments(np.asarray(total.size, "float32"), *map(np.asarray, new))


_CELLS = (layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell)
_KINDS = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D, *_CELLS)
# An entry is known by its values in this many made-up observations. Each is a whole number below
# the base, which every dtype holds exactly.
_DIGITS, _BASE = 8, 128
# An input's deviation counts as at least this many of its rounding errors, which folding magnifies.
_ROUNDINGS = 16


class Fold(NamedTuple):
    """One layer's normalisation. Its variables go by their places among the trainable ones."""

    kernel: int
    bias: int | None
    mean: np.ndarray  # for each input channel
    deviation: np.ndarray

    @property
    def inverse(self) -> "Fold":
        return self._replace(mean=-self.mean / self.deviation, deviation=1 / self.deviation)


class FirstLayer(NamedTuple):
    """A layer that reads some entries of an observation as they are."""

    kernel: int
    bias: int | None  # without one that trains, its inputs are scaled and not centred
    sources: np.ndarray  # (positions, channels): the entry that it reads there, or -1
    rounding: float  # of its products

    def fold(self, moments: Moments) -> Fold:
        """The positions of a channel share a kernel's row, so they share their statistics."""
        pooled = self._pool(moments)
        deviation = np.maximum(pooled.deviation, _ROUNDINGS * self.rounding * np.abs(pooled.mean))
        return Fold(self.kernel, self.bias, pooled.mean, deviation)

    def idle_channels(self, moments: Moments, known: np.ndarray) -> np.ndarray:
        """Which have always been zero once normalised. `known` is as in `Moments.including`."""
        is_measured = np.append(np.isnan(known).ravel(), False)[self.sources].all(0)
        return is_measured & (moments.size > 0) & (self._pool(moments).variance <= _LEAST_VARIANCE)

    def _pool(self, moments: Moments) -> Moments:
        """Those of each input channel. Without a bias, they are taken about zero."""
        means, variances = (
            np.append(np.ravel(part), 0).astype("float64")[self.sources]
            for part in (moments.mean, moments.variance)
        )
        mean = means.mean(0) * (self.bias is not None)
        return Moments(moments.size, mean, np.mean(variances + (means - mean) ** 2, 0))


def folded(folds: Sequence[Fold], weights: Sequence[Tensor], stacked: bool = False) -> list[Tensor]:
    """The weights for raw observations. If `stacked`, each has a first axis of candidates."""
    weights = list(weights)
    for fold in folds:
        given = ops.convert_to_numpy(weights[fold.kernel])
        kernel = given.astype("float64") / fold.deviation[:, None]
        weights[fold.kernel] = kernel.astype(given.dtype)
        if fold.bias is not None:
            bias = np.array(ops.convert_to_numpy(weights[fold.bias]))
            shift = (kernel * fold.mean[:, None]).sum(tuple(range(stacked, kernel.ndim - 1)))
            own = _on_inputs(bias, stacked)
            own[...] = own.astype("float64") - shift
            weights[fold.bias] = bias
    return weights


def unfolded(folds: Sequence[Fold], weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights for normalised observations."""
    return folded([fold.inverse for fold in folds], weights)


def raw_gradients(folds: Sequence[Fold], gradients: Sequence[Tensor]) -> list[Tensor]:
    """From gradients along the weights for normalised observations to those along the network's."""
    gradients = trees.to_numpy(list(gradients))
    for fold in folds:
        slope = gradients[fold.kernel] * fold.deviation[:, None]
        if fold.bias is not None:
            slope += fold.mean[:, None] * _on_inputs(gradients[fold.bias], stacked=False)
        gradients[fold.kernel] = slope.astype(gradients[fold.kernel].dtype)
    return trees.to_tensors(gradients)


def _on_inputs(bias: np.ndarray, stacked: bool) -> np.ndarray:
    """A GRU's bias has a second row, which goes with its state."""
    return bias if bias.ndim == 1 + stacked else bias[..., 0, :]


def first_layers(
    network: keras.Model, of_rows: Callable[[Tensor], Tree], shape: tuple[int, ...]
) -> list[FirstLayer]:
    """Found by following made-up observations of this shape into the layers' inputs."""
    places = {id(v): i for i, v in enumerate(network.trainable_variables) if v.constraint is None}
    readers = {
        layer: owner
        for layer in compat.layers_of(network)
        if isinstance(owner := layer.cell if isinstance(layer, layers.RNN) else layer, _KINDS)
        and not isinstance(layer, _CELLS)
        and owner.built
        and getattr(owner, "groups", 1) == 1
        and id(owner.kernel) in places
    }
    rows = np.random.default_rng(0).integers(1, _BASE, (_DIGITS, math.prod(shape)))
    names = _names(rows)
    order, found = np.argsort(names), []
    for layer, read in _inputs_of(
        network, list(readers), of_rows, rows.reshape(-1, *shape)
    ).items():
        entries = order[np.searchsorted(names, read := _names(read), sorter=order) % len(names)]
        sources, owner = np.where(names[entries] == read, entries, -1), readers[layer]
        if (sources >= 0).any():
            rounding = (
                2.0**-7 if owner.compute_dtype == "bfloat16" else np.finfo(owner.compute_dtype).eps
            )
            variables = places[id(owner.kernel)], places.get(id(owner.bias))
            found.append(FirstLayer(*variables, sources, float(rounding)))
    return found


def _inputs_of(
    network: keras.Model,
    readers: list[keras.Layer],
    of_rows: Callable[[Tensor], Tree],
    rows: np.ndarray,
) -> dict[keras.Layer, np.ndarray]:
    """What each of these layers reads in all its calls, as (rows, positions, channels)."""
    recurrence, seen = Recurrence(network), dict[keras.Layer, list[np.ndarray]]()

    def noting(layer: keras.Layer, call: Callable[..., Tree], *args: Tree, **options: Tree) -> Tree:
        with contextlib.suppress(Exception):  # no value leaves a traced loop
            x = ops.convert_to_numpy(args[0]).astype("float64")
            x = (
                np.moveaxis(x, 1, -1)
                if getattr(layer, "data_format", "") == "channels_first"
                else x
            )
            x = x.reshape(len(rows), -1, x.shape[-1])
            seen.setdefault(layer, []).append(x)
        return call(*args, **options)

    # What a network cannot do with made-up observations, it does after its first layers.
    with Scope(), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        stack.enter_context(recurrence.carrying(recurrence.first_states(len(rows))))
        for layer in readers:
            stack.enter_context(
                overriding(layer, call=functools.partial(noting, layer, layer.call))
            )
        compat.call_network(network, of_rows(ops.cast(rows, keras.config.floatx())), False)
    return {layer: np.concatenate(calls, 1) for layer, calls in seen.items()}


def _names(rows: np.ndarray) -> np.ndarray:
    """One integer for each column of digits; and 0 for a column of anything else."""
    are_digits = np.isin(rows, np.arange(1, _BASE)).all(0)
    return np.tensordot(
        _BASE ** np.arange(_DIGITS), np.where(are_digits, rows, 0).astype("int64"), 1
    )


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
        self.averages: Mapping[int, int] = {}  # the slot of each weight's moving average, if any

    def folds(self, state: State) -> list[Fold]:
        return [layer.fold(trees.to_numpy(state.extras["observations"])) for layer in self.layers]

    def idle_inputs(self, state: State) -> dict[int, np.ndarray]:
        """By the place of each first layer's kernel, its `idle_channels`."""
        moments = trees.to_numpy(state.extras["observations"])
        return {layer.kernel: layer.idle_channels(moments, self._known) for layer in self.layers}

    def with_statistics(self, state: State, restore: Restore) -> State:
        return state.with_extras(observations=restore("observations", trees.to_tensors(self.first)))

    def started(self, state: State, restore: Restore, init: Callable[[State], State]) -> State:
        """The first state. `init` adds the extras of the other parts to a `searched` one."""
        state = self.with_statistics(state, restore)
        if not self.layers:
            return init(state)
        weights = unfolded(self.folds(state), state.weights)
        first = remembered(self.layers, weights, _is_trained(self.network))
        searched = self.searched(state.with_extras(normalized=restore("normalized", first)))
        if (after := init(searched)).weights is searched.weights:
            return self.shown(after)._replace(weights=state.weights)
        self.keeps_policy = False  # the strategy has drawn a start of its own
        return self.shown(after)

    def searched(self, state: State) -> State:
        """The state as training left it, unless the user has set other weights since."""
        if not self.layers:
            return state
        held = state.extras["normalized"]
        folds, is_trained = self.folds(state), held["is_trained"]
        weights = [held["weights"].get(str(i), w) for i, w in enumerate(state.weights)]
        places, shown = list(map(int, held["weights"])), folded(folds, weights)
        if not all(np.array_equal(shown[i], state.weights[i]) for i in places) and trees.differ(
            *([part[i] for i in places] for part in (state.weights, trees.to_tensors(shown)))
        ):
            weights, is_trained = unfolded(folds, state.weights), _is_trained(self.network)
        self.keeps_policy = bool(is_trained)
        state = with_averages(state, self.averages, functools.partial(unfolded, folds))
        return state._replace(weights=trees.to_tensors(weights)).without("normalized")

    def shown(self, state: State) -> State:
        """With the statistics folded in. That rounds, so the searched weights are remembered."""
        if not self.layers:
            return state
        fold = functools.partial(folded, self.folds(state))
        held = remembered(self.layers, state.weights, self.keeps_policy)
        state = with_averages(state, self.averages, fold).with_extras(normalized=held)
        return state._replace(weights=trees.to_tensors(fold(state.weights)))

    def observed(self, state: State, sums: Sums) -> State:
        moments = trees.to_numpy(state.extras["observations"]).including(sums, self._known)
        after = state.with_extras(observations=trees.to_tensors(moments))
        if not self.keeps_policy:
            return after
        weights = unfolded(self.folds(after), folded(self.folds(state), state.weights))
        return after._replace(weights=trees.to_tensors(weights))

    def check_precision(self, state: State, step: Tensor) -> None:
        """Refuse observations whose changes are lost on the way into the network."""
        if not self.layers or int(step) >= _CHECKED_STEPS:
            return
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
