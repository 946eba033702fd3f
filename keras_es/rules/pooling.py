"""Pooling over windows that do not overlap, and the way that credit takes back through it."""

import itertools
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

    @property
    def layers(self) -> list[keras.Layer]:
        return [*self.activations, *filter(None, [self.pool])]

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


class Grid(NamedTuple):
    """Its cells cover the axes between the examples and the channels, however long those are."""

    cells: tuple[int, ...]  # along each of those axes
    channels: int
    channels_first: bool

    @classmethod
    def over(cls, shape: tuple[int, ...], channels_first: bool, most: int) -> "Grid":
        """The finest with at most `most` units, or one cell; for one example of this shape."""
        shape = shape or (1,)
        channels, sides = (shape[0], shape[1:]) if channels_first else (shape[-1], shape[:-1])
        grids = (
            cls(tuple(min(side, 2**level) for side in sides), channels, channels_first)
            for level in range(most.bit_length(), -1, -1)
        )
        return next(g for g in grids if g.units <= max(most, channels))

    @property
    def units(self) -> int:
        return math.prod(self.cells) * self.channels

    def pooled(self, x: Tensor) -> Tensor:
        """Each cell's mean, as (examples, units). Zeros fill up the last cells."""
        x = ops.cast(self._channels_last(x), keras.config.floatx())
        for axis, (count, size) in enumerate(self._cuts(x), 1):
            shape, margins = tuple(ops.shape(x)), [(0, 0)] * ops.ndim(x)
            margins[axis] = (0, count * size - shape[axis])
            x = ops.reshape(ops.pad(x, margins), (*shape[:axis], count, size, *shape[axis + 1 :]))
            x = ops.mean(x, axis + 1)
        return ops.reshape(x, (-1, self.units))

    def unpooled(self, credit: Tensor, x: Tensor) -> Tensor:
        """From credit on those means to credit on `x`."""
        x = self._channels_last(x)
        shape, cuts = tuple(ops.shape(x)), self._cuts(x)
        credit /= ops.cast(math.prod(size for _, size in cuts), credit.dtype)
        if not cuts:
            return ops.reshape(credit, shape)
        credit = ops.reshape(credit, (-1, *(n for c in self.cells for n in (c, 1)), self.channels))
        credit = ops.broadcast_to(credit, (shape[0], *itertools.chain(*cuts), self.channels))
        credit = ops.reshape(credit, (shape[0], *map(math.prod, cuts), self.channels))
        credit = credit[tuple(map(slice, shape))]
        return ops.moveaxis(credit, -1, 1) if self.channels_first else credit

    def _channels_last(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, 1, -1) if self.cells and self.channels_first else x

    def _cuts(self, x: Tensor) -> list[tuple[int, Tensor]]:
        """Along each axis, the number of cells and their size."""
        sides = zip(self.cells, ops.shape(x)[1:-1], strict=True)
        return [(count, (side + count - 1) // count) for count, side in sides]
