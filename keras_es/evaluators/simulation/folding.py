"""Folds the normalisation of observations into the layers that read them.

A layer with the kernel K and the bias b, on inputs normalised as (x - mean) / deviation, is one
with K / deviation and b - mean K / deviation on raw inputs. A strategy searches among the first
kind of weights. The network, and every policy that is played, has the second.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import compat, trees
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree
from keras_es.evaluators.simulation.observations import Moments
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.network.passes import Scope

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
        means, variances = (
            np.append(np.ravel(part), 0).astype("float64")[self.sources]
            for part in (moments.mean, moments.variance)
        )
        mean = means.mean(0) * (self.bias is not None)
        pooled = Moments(moments.size, mean, np.mean(variances + (means - mean) ** 2, 0))
        deviation = np.maximum(pooled.deviation, _ROUNDINGS * self.rounding * np.abs(mean))
        return Fold(self.kernel, self.bias, mean, deviation)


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
