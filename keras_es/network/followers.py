"""The activation layers and the max-pooling that alone read an adapted layer's output.

A rising activation and a maximum commute. So a probe can pool first, and move only the winner of
each window: there are fewer units to search, and the others get none of the estimate's noise.
"""

import math
from typing import NamedTuple

import keras
from keras import layers, ops

from keras_es.core.types import Tensor
from keras_es.network.passes import Calls

_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_GLOBAL_POOLS = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)


class Followers(NamedTuple):
    activations: tuple[keras.Layer, ...] = ()
    pool: keras.Layer | None = None

    @property
    def calls(self) -> Calls:
        """For a pass in which the adapted layer has already pooled."""
        return {self.pool: lambda inputs: inputs} if type(self.pool) in _POOLS else {}

    @staticmethod
    def can_pool(layer: keras.Layer | None) -> bool:
        """Whether the layer takes maxima over windows that do not overlap."""
        if layer is None or type(layer) not in _POOLS:
            return type(layer) in _GLOBAL_POOLS
        return bool(layer.padding == "valid" and layer.strides == layer.pool_size)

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
