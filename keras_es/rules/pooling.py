"""From credit on a pooling layer's output to credit on its input, where windows do not overlap."""

import math
from typing import NamedTuple

import keras
from keras import layers, ops

from keras_es.core import Calls, Tensor

MAXIMA = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
GLOBAL_MAXIMA = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)
_MEANS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_GLOBAL_MEANS = (
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
)


def can_unpool(layer: keras.Operation) -> bool:
    if type(layer) not in MAXIMA + _MEANS:
        return type(layer) in GLOBAL_MAXIMA + _GLOBAL_MEANS
    return bool(layer.padding == "valid" and layer.strides == layer.pool_size)


def axes(pool: keras.Layer, x: Tensor) -> tuple[int, ...]:
    first = 1 if pool.data_format == "channels_last" else 2
    return tuple(range(first, first + ops.ndim(x) - 2))


def unpooled(pool: keras.Layer, credit: Tensor, x: Tensor, pooled: Tensor) -> Tensor:
    """A window's credit is shared by the places that hold its maximum; of a mean, by all."""
    if type(pool) in _MEANS:
        return _enlarged(pool, credit / math.prod(pool.pool_size), x)
    if type(pool) in MAXIMA:
        sizes, won = pool.pool_size, ops.cast(x == _enlarged(pool, pooled, x), credit.dtype)
        ties = math.prod(sizes) * ops.average_pool(won, sizes, sizes, "valid", pool.data_format)
        return won * _enlarged(pool, ops.divide_no_nan(credit, ties), x)
    if ops.ndim(pooled) < ops.ndim(x):
        credit, pooled = (ops.expand_dims(v, axes(pool, x)) for v in (credit, pooled))
    won = ops.cast(ops.ones_like(x) if type(pool) in _GLOBAL_MEANS else x == pooled, credit.dtype)
    return won * ops.divide_no_nan(credit, ops.sum(won, axes(pool, x), keepdims=True))


def _enlarged(pool: keras.Layer, pooled: Tensor, x: Tensor) -> Tensor:
    margins, shape = [(0, 0)] * ops.ndim(x), list(ops.shape(pooled))
    windows = [[side] for side in shape]
    for axis, size in zip(axes(pool, x), pool.pool_size, strict=True):
        windows[axis].append(size)
        shape[axis] *= size
        margins[axis] = (0, ops.shape(x)[axis] % size)
    # XLA can take minutes to compile the same thing as a concatenation.
    spaced = ops.reshape(pooled, [n for side, *more in windows for n in (side, *[1] * len(more))])
    copies = ops.broadcast_to(spaced, [n for window in windows for n in window])
    return ops.pad(ops.reshape(copies, shape), margins)


class Followers(NamedTuple):
    """The activation layers and the max-pooling that alone read a layer's output.

    A rising activation and a maximum commute. So a probe can pool first, and move only the winner
    of each window: there are fewer units to search, and the others get no noise.
    """

    activations: tuple[keras.Layer, ...] = ()
    pool: keras.Layer | None = None

    @property
    def calls(self) -> Calls:
        """For a pass in which the adapted layer has already pooled."""
        return {self.pool: lambda inputs: inputs} if type(self.pool) in MAXIMA else {}

    @staticmethod
    def can_pool(layer: keras.Layer | None) -> bool:
        """Whether the layer takes maxima over windows that do not overlap."""
        return type(layer) in MAXIMA + GLOBAL_MAXIMA and can_unpool(layer)

    def activate(self, x: Tensor) -> Tensor:
        for layer in self.activations:
            x = layer.call(x)
        return x

    def pooled(self, z: Tensor) -> Tensor:
        if type(self.pool) in GLOBAL_MAXIMA:
            return ops.max(z, axes(self.pool, z), keepdims=True)
        return z if self.pool is None else type(self.pool).call(self.pool, z)

    def unpooled(self, credit: Tensor, z: Tensor, pooled: Tensor) -> Tensor:
        return credit if self.pool is None else unpooled(self.pool, credit, z, pooled)
