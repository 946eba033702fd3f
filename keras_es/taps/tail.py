"""The activation layers and the max-pooling that alone read a tapped layer's output.

A rising activation and a maximum commute. So a probe can pool first, and move only the winner of
each window: there are fewer units to search, and the others get none of the estimate's noise.
"""

import math
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import noise
from keras_es.core.types import Tensor, Tree
from keras_es.taps.passes import Calls, PureNetwork, Scope
from keras_es.taps.rows import nudge, same_rows
from keras_es.taps.tap import Tap, is_elementwise
from keras_es.taps.watcher import Watcher

_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU)
_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_GLOBAL_POOLS = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)


class Tail(NamedTuple):
    activations: tuple[keras.Layer, ...] = ()
    pool: keras.Layer | None = None

    @property
    def calls(self) -> Calls:
        """For a pass in which the tapped layer has already pooled."""
        return {self.pool: lambda inputs: inputs} if type(self.pool) in _POOLS else {}

    def activate(self, x: Tensor) -> Tensor:
        for layer in self.activations:
            x = layer.call(x)
        return x

    def pooled(self, z: Tensor) -> Tensor:
        if type(self.pool) in _GLOBAL_POOLS:
            return ops.max(z, self._axes(z), keepdims=True)
        return z if self.pool is None else type(self.pool).call(self.pool, z)

    def unpooled(self, credit: Tensor, z: Tensor, pooled: Tensor) -> Tensor:
        """Each window's credit at the place of its largest `z`. Equal places share it."""
        if self.pool is None:
            return credit
        if type(self.pool) in _GLOBAL_POOLS:
            won = ops.cast(z == pooled, credit.dtype)
            return won * ops.divide_no_nan(credit, ops.sum(won, self._axes(z), keepdims=True))
        sizes = self.pool.pool_size
        won = ops.cast(z == self._enlarged(pooled, z), credit.dtype)
        ties = math.prod(sizes) * ops.average_pool(
            won, sizes, sizes, "valid", self.pool.data_format
        )
        return won * self._enlarged(ops.divide_no_nan(credit, ties), z)

    def _axes(self, z: Tensor) -> tuple[int, ...]:
        assert self.pool is not None
        first = 1 if self.pool.data_format == "channels_last" else 2
        return tuple(range(first, first + ops.ndim(z) - 2))

    def _enlarged(self, pooled: Tensor, z: Tensor) -> Tensor:
        assert self.pool is not None
        margins, shape = [(0, 0)] * ops.ndim(z), list(ops.shape(pooled))
        windows = [[side] for side in shape]
        for axis, size in zip(self._axes(z), self.pool.pool_size, strict=True):
            windows[axis].append(size)
            shape[axis] *= size
            margins[axis] = (0, ops.shape(z)[axis] % size)
        # XLA can take minutes to compile the same thing as a concatenation.
        spaced = ops.reshape(
            pooled, [n for side, *more in windows for n in (side, *[1] * len(more))]
        )
        copies = ops.broadcast_to(spaced, [n for window in windows for n in window])
        return ops.pad(ops.reshape(copies, shape), margins)


def find_tails(pure: PureNetwork, x: Tree, watcher: Watcher, taps: list[Tap]) -> dict[Tap, Tail]:
    tails = {tap: _following(tap, watcher) for tap in taps}
    tails = {tap: tail for tap, tail in tails.items() if tail != Tail()}
    if tails and not _are_sole_readers(pure, x, watcher, tails):
        tails = {k: v for k, v in tails.items() if _are_sole_readers(pure, x, watcher, {k: v})}
    return {tap: tails.get(tap, Tail()) for tap in taps}


def _following(tap: Tap, watcher: Watcher) -> Tail:
    activations: list[keras.Layer] = []
    reader = watcher.reader_of(tap.layer)
    while type(reader) in _ACTIVATIONS:
        activations.append(reader)
        reader = watcher.reader_of(reader)
    tail, width = Tail(tuple(activations)), watcher.outputs[tap.layer].shape[-1]

    def activate(z: Tensor) -> Tensor:
        return tail.activate(tap.activate(z))

    if not is_elementwise(activate, width, tap.layer.compute_dtype):
        return Tail()
    is_plain = type(reader) in _GLOBAL_POOLS or (
        type(reader) in _POOLS and reader.padding == "valid" and reader.strides == reader.pool_size
    )
    if not is_plain or any(layer.activity_regularizer for layer in (tap.layer, *activations)):
        return tail
    wide = np.sinh(np.linspace(-8, 8, 1001, dtype="float32"))[:, None] / 10
    with Scope(lambda variable: None):
        rises = np.all(np.diff(ops.convert_to_numpy(activate(ops.array(wide))), axis=0) > -1e-6)
    return tail._replace(pool=reader) if rises else tail


def _are_sole_readers(pure: PureNetwork, x: Tree, watcher: Watcher, tails: dict[Tap, Tail]) -> bool:
    """Whether the predictions ignore all but the output of each tail's last layer."""

    def predict(spoilt: bool) -> Tree:
        calls: dict[keras.Layer, Any] = {}
        for tap, tail in tails.items():
            *inner, last = filter(None, (tap.layer, *tail.activations, tail.pool))
            values = {layer: watcher.outputs[layer] for layer in (*inner, last)}
            for layer in inner if spoilt else ():
                values[layer] += nudge(values[layer], np.ones(values[layer].shape[0], bool))
            calls |= {layer: lambda *_, v=value, **__: v for layer, value in values.items()}
        with pure.scope([w.value for w in pure.weights], [b.value for b in pure.buffers], key):
            return pure.run(x, calls)

    key = noise.key_of(0)
    return same_rows(predict(False), predict(True), np.ones(0, bool))
