"""The rules for normalisations, whose output is `scale * normalized + shift`."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.rules.base import WeightRule


class NormalizationRule(WeightRule):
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

    def for_variables(self, parts: list[Tree]) -> list[Tree]:
        return [part for part, trained in zip(parts, self._trained, strict=True) if trained]

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        scale, shift = (self.aligned(noise, x) for noise in noises)
        return scale * self.standardized(x)[0] + shift

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        parts = self.for_variables([credit * self.standardized(x)[0], credit])
        sums = (ops.sum(part, self._other_axes(x), keepdims=True) for part in parts)
        return [ops.reshape(s, v.shape) for s, v in zip(sums, self.variables, strict=True)]

    def to_inputs(self, x: Tensor, credit: Tensor) -> Tensor:
        """From credit on the output to credit on the input, which the statistics follow."""
        normalized, inverse = self.standardized(x)
        return inverse * self.through_statistics(self._scaled(credit), normalized)

    def through_statistics(self, slopes: Tensor, normalized: Tensor) -> Tensor:
        """Slopes along the input under held statistics, as they are when those follow it.

        Shifting or scaling all that shares them then changes nothing, so both are taken out.
        """
        return self._centered(slopes) - self._mean(slopes * normalized) * normalized

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scale is None else x * self.aligned(ops.cast(self.scale.value, x.dtype), x)

    def standardized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The normalised input, and the factor that made it so."""
        x = self._centered(x)
        inverse = ops.rsqrt(self._mean(ops.square(x)) + self.layer.epsilon)
        return x * inverse, inverse

    def _centered(self, x: Tensor) -> Tensor:
        return x if isinstance(self.layer, keras.layers.RMSNormalization) else x - self._mean(x)

    def _mean(self, x: Tensor) -> Tensor:
        """Over the numbers that share statistics, to be broadcast against `x`."""
        if not isinstance(self.layer, keras.layers.GroupNormalization):
            return ops.mean(x, self.axes(x), keepdims=True)
        channels, groups = x.shape[self.layer.axis], self.layer.groups
        means = ops.mean(x, self._other_axes(x)[1:]) if ops.ndim(x) > 2 else x
        means = ops.mean(ops.reshape(means, (-1, groups, channels // groups)), -1)
        return self.aligned(ops.repeat(means, channels // groups, 1), x)

    def _other_axes(self, x: Tensor) -> tuple[int, ...]:
        return tuple(axis for axis in range(ops.ndim(x)) if axis not in self.axes(x))

    def axes(self, x: Tensor) -> list[int]:
        return sorted(axis % ops.ndim(x) for axis in np.ravel(self.layer.axis).tolist())

    def aligned(self, values: Tensor, x: Tensor) -> Tensor:
        """Values for each channel, or for each example and channel, to be broadcast against `x`."""
        sides = [x.shape[axis] if axis in self.axes(x) else 1 for axis in range(1, ops.ndim(x))]
        return ops.reshape(values, (-1, *sides))


class BatchNormalizationRule(NormalizationRule):
    """Perturbed passes keep the clean batch's statistics, so that no example blurs another's score.

    So the layer has a rule even without weights. Use what `holding` gives.
    """

    layer_types = (keras.layers.BatchNormalization,)
    _center: Tensor
    _inverse: Tensor

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return cls.is_stock(layer) and layer.trainable and not compat.renormalizes(layer)

    def holding(self, moments: Sequence[Tensor]) -> Self:
        """Without a mean and a variance, the layer runs on its moving averages."""
        layer, held = self.layer, copy.copy(self)
        moments = moments or (layer.moving_mean.value, layer.moving_variance.value)
        held._center, variance = (ops.cast(moment, layer.variable_dtype) for moment in moments)
        held._inverse = ops.rsqrt(variance + layer.epsilon)
        return held

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        x = self.record(x)
        gain = self.gain(x)
        shift = 0.0 if self.shift is None else self.aligned(ops.cast(self.shift.value, x.dtype), x)
        z = x * gain + (shift - self.aligned(self._center, x) * gain)
        return ops.cast(z, self.layer.compute_dtype)

    def gain(self, x: Tensor) -> Tensor:
        """How far the output moves with the input."""
        return self._scaled(self.aligned(self._inverse, x))

    def standardized(self, x: Tensor) -> tuple[Tensor, Tensor]:
        center, inverse = (
            self.aligned(ops.cast(v, x.dtype), x) for v in (self._center, self._inverse)
        )
        return (x - center) * inverse, inverse

    def to_inputs(self, x: Tensor, credit: Tensor) -> Tensor:
        """With the scale applied last, its sums are those of `to_weights`, and are made once."""
        normalized, inverse = self.standardized(x)
        return self._scaled(inverse) * self.through_statistics(credit, normalized)

    def shares(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """Each example's part in half the variance and in the mean, times the batch's size.

        Both are in the units of the output. A rise of the mean lowers the output as a fall of the
        shift does, and a rise of the deviation as a fall of the scale does.
        """
        normalized = self.standardized(x)[0]
        parts = [ops.square(normalized) / 2, normalized]
        if mask is not None:
            kept = ops.cast(ops.expand_dims(mask, self.layer.axis), x.dtype)
            parts = [part * ops.divide_no_nan(kept, ops.mean(kept)) for part in parts]
        if places := self._other_axes(x)[1:]:
            parts = [ops.mean(part, places) for part in parts]
        scale = 1.0 if self.scale is None else ops.cast(self.scale.value, x.dtype)
        return ops.concatenate([part * scale for part in parts], -1)

    def _mean(self, x: Tensor) -> Tensor:
        sums = ops.sum(x, self._other_axes(x), keepdims=True)
        return sums / ops.cast(ops.size(x) // ops.size(sums), x.dtype)
