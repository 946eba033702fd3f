"""The taps for normalisations, whose output is `scale * normalized + shift`."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor
from keras_es.taps.passes import Scope
from keras_es.taps.tap import KernelTap


class NormalizationTap(KernelTap):
    """Its noise always has a scale and a shift, even where the layer cannot train one of them."""

    layer_types: tuple[type, ...] = (
        keras.layers.LayerNormalization,
        keras.layers.GroupNormalization,
        keras.layers.RMSNormalization,
    )
    kernel_names = ()
    shift: keras.Variable | None

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        self.layer = layer
        is_rms = isinstance(layer, keras.layers.RMSNormalization)
        self.scale, self.shift = (layer.scale, None) if is_rms else (layer.gamma, layer.beta)
        self._trained = [id(part) in positions for part in (self.scale, self.shift)]
        self.variables = self.for_variables([self.scale, self.shift])
        self.indices = tuple(positions[id(variable)] for variable in self.variables)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return super().serves(layer, positions) and bool(layer.trainable_variables)

    def input_norm(self, x: Tensor) -> Tensor:
        return math.sqrt(2)

    def noise_shapes(self, x: Tensor) -> list[tuple[int, ...]]:
        return [tuple(x.shape[axis] for axis in self.axes(x))] * 2

    def for_variables(self, parts: list[Any]) -> list[Any]:
        return [part for part, trained in zip(parts, self._trained, strict=True) if trained]

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        plain = {id(v): fill(v.shape, x.dtype) for v, fill in self._neutral if v is not None}
        with Scope(lambda variable: plain.get(id(variable))):
            normalized = ops.cast(self.pre_activation(x), x.dtype)
        scale, shift = (self.aligned(noise, x) for noise in noises)
        return scale * normalized + shift

    def axes(self, x: Tensor) -> list[int]:
        return sorted(axis % ops.ndim(x) for axis in np.ravel(self.layer.axis).tolist())

    def aligned(self, values: Tensor, x: Tensor) -> Tensor:
        """Values for each channel, or for each example and channel, to be broadcast against `x`."""
        sides = [x.shape[axis] if axis in self.axes(x) else 1 for axis in range(1, ops.ndim(x))]
        return ops.reshape(values, (-1, *sides))

    @property
    def _neutral(self) -> list[tuple[Any, Any]]:
        return [(self.scale, ops.ones), (self.shift, ops.zeros)]


class BatchNormalizationTap(NormalizationTap):
    """It is tapped even without weights, because probes must not share their statistics."""

    layer_types = (keras.layers.BatchNormalization,)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return cls.is_stock(layer) and layer.trainable and not layer.renorm
