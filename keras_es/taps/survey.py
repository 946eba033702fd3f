"""Finds out how a network uses its layers, by running it eagerly on one real batch."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Batch, Tensor, Tree
from keras_es.taps.conv import ConvTap
from keras_es.taps.dense import DenseTap
from keras_es.taps.embedding import EmbeddingTap
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.site import Role
from keras_es.taps.tap import Tap

_FAMILIES = (DenseTap, ConvTap, EmbeddingTap)


@dataclasses.dataclass(frozen=True)
class Survey:
    dense: list[DenseTap]  # these can take low-rank noise, however often they are called
    roles: list[Role]  # in the order of their calls
    activations: int  # how many numbers the layers put out in one pass
    predictions: Tree


def survey(pure: PureNetwork, batch: Batch) -> Survey:
    positions = {id(variable): index for index, variable in enumerate(pure.weights)}
    layers = pure.network._flatten_layers(include_self=False)
    taps: list[Tap] = [
        f(layer, positions) for layer in layers for f in _FAMILIES if f.serves(layer, positions)
    ]
    watcher = _Watcher(positions)
    with Scope(watcher.note_read):
        predictions = pure.run(batch.x, {layer: watcher.spy(layer) for layer in layers})

    sole = sorted(filter(watcher.is_sole, taps), key=lambda tap: watcher.order.index(tap.layer))
    inputs = {tap: watcher.inputs[tap.layer][0] for tap in sole}
    rowwise = [t for t, x in inputs.items() if x.shape[0] == batch.size and t.can_project(x)]
    if not _rows_stay_apart(pure, batch, rowwise):
        rowwise = [tap for tap in rowwise if _rows_stay_apart(pure, batch, [tap])]
    roles = [
        Role(tap, tap.layer in watcher.early, tap in rowwise, tap in rowwise and _elementwise(tap))
        for tap in sole
    ]
    dense = [tap for tap in taps if isinstance(tap, DenseTap)]
    return Survey(dense, roles, watcher.activations, predictions)


def same_rows(first: Tree, second: Tree, rows: np.ndarray) -> bool:
    """Whether two trees of per-example tensors agree on the chosen examples."""
    for a, b in zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(value, "float32")) for value in (a, b))
        if a.shape[:1] == rows.shape:
            a, b = a[rows], b[rows]
        if not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True


class _Watcher:
    """Notes, during one pass, each call of a layer and each read of a trainable variable."""

    def __init__(self, positions: dict[int, int]) -> None:
        self.activations = 0
        self.order: list[keras.Layer] = []
        self.early: set[keras.Layer] = set()  # called before any trainable variable was read
        self.inputs: dict[keras.Layer, list[Tensor]] = collections.defaultdict(list)
        self._readers: dict[int, set[keras.Layer | None]] = collections.defaultdict(set)
        self._positions = positions
        self._open: list[keras.Layer | None] = [None]

    def note_read(self, variable: keras.Variable) -> None:
        if id(variable) in self._positions:
            self._readers[id(variable)].add(self._open[-1])

    def spy(self, layer: keras.Layer) -> Callable[..., Tree]:
        original = layer.call

        def call(*args: Any, **kwargs: Any) -> Tree:
            self.order.append(layer)
            self.inputs[layer].append(args[0] if args else kwargs.get("inputs"))
            if not self._readers:
                self.early.add(layer)
            self._open.append(layer)
            outputs = original(*args, **kwargs)
            self._open.pop()
            for output in filter(ops.is_tensor, keras.tree.flatten(outputs)):
                self.activations += math.prod(side or 1 for side in output.shape)
            return outputs

        return call

    def is_sole(self, tap: Tap) -> bool:
        """Whether the layer ran once, outside any traced loop, and alone read its weights."""
        inputs = self.inputs[tap.layer]
        if len(inputs) != 1 or any(self._readers[id(v)] != {tap.layer} for v in tap.variables):
            return False
        # Neither backend lets a value out of a traced loop, and each says so in its own way.
        with contextlib.suppress(TypeError, NotImplementedError, ValueError):
            return bool(ops.convert_to_numpy(inputs[0]).dtype != object)
        return False


def _rows_stay_apart(pure: PureNetwork, batch: Batch, taps: list[Tap]) -> bool:
    """Whether nudging some rows of these layers leaves the other examples' predictions alone.

    It does not before a BatchNorm. Credit per example would miss what flows through the batch's
    statistics there, and the weights would drift along that error.
    """

    def predict(rows: np.ndarray) -> Tree:
        def nudged(tap: Tap) -> Callable[..., Tensor]:
            def call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
                z = tap.pre_activation(inputs)
                nudge = np.random.default_rng(0).normal(size=z.shape).T * rows
                return tap.activate(z + ops.cast(nudge.T, z.dtype) * (1 + ops.abs(z)))

            return call

        with Scope(lambda variable: None):
            return pure.run(batch.x, {tap.layer: nudged(tap) for tap in taps})

    if not taps:
        return True
    even = np.arange(batch.size) % 2 == 0
    first_half = np.arange(batch.size) < batch.size // 2
    plain = predict(np.zeros_like(even))
    return all(same_rows(plain, predict(rows), ~rows) for rows in (even, first_half))


def _elementwise(tap: Tap) -> bool:
    """Whether the activation commutes with a shuffle of its entries, as softmax does not."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(8, tap.variables[0].shape[-1])).astype(tap.layer.variable_dtype)
    order = rng.permutation(z.size)
    with Scope(lambda variable: None):
        plain, shuffled = (
            ops.convert_to_numpy(tap.activate(ops.convert_to_tensor(values)))
            for values in (z, z.ravel()[order].reshape(z.shape))
        )
    if plain.shape != z.shape:
        return False
    return np.allclose(plain.ravel()[order], shuffled.ravel(), rtol=1e-4, equal_nan=True)
