"""The activation layers and the max-pooling that alone read an adapted layer's output.

A rising activation and a maximum commute. So a probe can pool first, and move only the winner of
each window: there are fewer units to search, and the others get none of the estimate's noise.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core.types import Tensor
from keras_es.network import pooling
from keras_es.network.passes import Calls


class Followers(NamedTuple):
    activations: tuple[keras.Layer, ...] = ()
    pool: keras.Layer | None = None

    @property
    def calls(self) -> Calls:
        """For a pass in which the adapted layer has already pooled."""
        return {self.pool: lambda inputs: inputs} if type(self.pool) in pooling.MAXIMA else {}

    @staticmethod
    def can_pool(layer: keras.Layer | None) -> bool:
        """Whether the layer takes maxima over windows that do not overlap."""
        return type(layer) in pooling.MAXIMA + pooling.GLOBAL_MAXIMA and pooling.can_unpool(layer)

    def activate(self, x: Tensor) -> Tensor:
        for layer in self.activations:
            x = layer.call(x)
        return x

    def pooled(self, z: Tensor) -> Tensor:
        if type(self.pool) in pooling.GLOBAL_MAXIMA:
            return ops.max(z, pooling.axes(self.pool, z), keepdims=True)
        return z if self.pool is None else type(self.pool).call(self.pool, z)

    def unpooled(self, credit: Tensor, z: Tensor, pooled: Tensor) -> Tensor:
        return credit if self.pool is None else pooling.unpooled(self.pool, credit, z, pooled)
