"""The rules for normalisations, whose output is `z = scale * normalized + shift`."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.rules.base import WeightRule


class Standardized(NamedTuple):
    """A normalisation's input, before the scale and the shift."""

    normalized: Tensor  # `(x - mean) * inverse_std`, shaped like `x`
    inverse_std: Tensor  # it broadcasts against `x`


class NormalizationRule(WeightRule):
    """For a normalisation that takes its statistics from each example by itself.

    Its noise always has a scale and a shift, even where the layer cannot train one of them. The
    input `x`, the output `z` and all gradients have the same shape.
    """

    layer_types: tuple[type, ...] = (
        keras.layers.LayerNormalization,
        keras.layers.GroupNormalization,
        keras.layers.RMSNormalization,
    )
    kernel_names = ()
    scale: keras.Variable | None
    shift: keras.Variable | None

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        self.layer = layer
        if isinstance(layer, keras.layers.RMSNormalization):
            self.scale = layer.scale
            self.shift = None
        else:
            self.scale = layer.gamma
            self.shift = layer.beta
        self._is_trained = [id(self.scale) in positions, id(self.shift) in positions]
        self.variables = self.for_variables([self.scale, self.shift])
        self.indices = tuple(positions[id(variable)] for variable in self.variables)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return super().serves(layer, positions) and bool(layer.trainable_variables)

    def input_norm(self, x: Tensor) -> Tensor:
        return math.sqrt(2)  # the scale multiplies a number of size 1, and the shift a constant 1

    def noise_shapes(self, x: Tensor) -> list[tuple[int, ...]]:
        shape = tuple(x.shape[axis] for axis in self.axes(x))
        return [shape, shape]  # of the scale, and of the shift

    def for_variables(self, by_noise_shape: list[Tree]) -> list[Tree]:
        items = zip(by_noise_shape, self._is_trained, strict=True)
        return [item for item, is_trained in items if is_trained]

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        scale_noise, shift_noise = noises
        normalized = self.standardize(x).normalized
        return self.aligned(scale_noise, x) * normalized + self.aligned(shift_noise, x)

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """The sum of `gradient * normalized` for the scale, and of `gradient` for the shift."""
        terms = self.for_variables([gradient * self.standardize(x).normalized, gradient])
        gradients = []
        for term, variable in zip(terms, self.variables, strict=True):
            total = ops.sum(term, self._other_axes(x), keepdims=True)
            gradients.append(ops.reshape(total, variable.shape))
        return gradients

    def input_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        """From the gradient of the output to that of the input, whose statistics move with it."""
        normalized, inverse_std = self.standardize(x)
        return inverse_std * self.through_statistics(self._times_scale(gradient), normalized)

    def through_statistics(self, gradient: Tensor, normalized: Tensor) -> Tensor:
        """Corrects a gradient under fixed statistics for statistics that move with the input.

        Shifting or scaling all numbers that share statistics then changes nothing, so both are
        taken out: `gradient - mean(gradient) - mean(gradient * normalized) * normalized`.
        """
        return self._center(gradient) - self._mean(gradient * normalized) * normalized

    def standardize(self, x: Tensor) -> Standardized:
        centered = self._center(x)
        inverse_std = ops.rsqrt(self._mean(ops.square(centered)) + self.layer.epsilon)
        return Standardized(centered * inverse_std, inverse_std)

    def axes(self, x: Tensor) -> list[int]:
        """The axes of `x` that the scale and the shift have: the layer's `axis`, from 0 upwards."""
        return sorted(axis % ops.ndim(x) for axis in np.ravel(self.layer.axis).tolist())

    def aligned(self, values: Tensor, x: Tensor) -> Tensor:
        """Reshapes values for each channel, or each example and channel, to broadcast against x."""
        channel_axes = self.axes(x)
        sides = [x.shape[axis] if axis in channel_axes else 1 for axis in range(1, ops.ndim(x))]
        return ops.reshape(values, (-1, *sides))

    def _other_axes(self, x: Tensor) -> tuple[int, ...]:
        """The axes of `x` that the scale and the shift lack. The first is the examples'."""
        return tuple(axis for axis in range(ops.ndim(x)) if axis not in self.axes(x))

    def _times_scale(self, x: Tensor) -> Tensor:
        if self.scale is None:
            return x
        return x * self.aligned(ops.cast(self.scale.value, x.dtype), x)

    def _center(self, x: Tensor) -> Tensor:
        if isinstance(self.layer, keras.layers.RMSNormalization):
            return x
        return x - self._mean(x)

    def _mean(self, x: Tensor) -> Tensor:
        """The mean over the numbers that share statistics. It broadcasts against `x`."""
        if not isinstance(self.layer, keras.layers.GroupNormalization):
            return ops.mean(x, self.axes(x), keepdims=True)
        groups = self.layer.groups
        group_size = x.shape[self.layer.axis] // groups
        by_channel = x
        if ops.ndim(x) > 2:
            by_channel = ops.mean(x, self._other_axes(x)[1:])
        by_group = ops.mean(ops.reshape(by_channel, (-1, groups, group_size)), -1)
        return self.aligned(ops.repeat(by_group, group_size, 1), x)


class BatchNormalizationRule(NormalizationRule):
    """Perturbed passes keep the clean batch's statistics, so that no example blurs another's score.

    So the layer has a rule even without weights. Only a rule from `with_statistics` has the
    statistics that its methods need.
    """

    layer_types = (keras.layers.BatchNormalization,)
    _held_mean: Tensor  # (channels,)
    _held_inverse_std: Tensor  # (channels,)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return cls.is_stock(layer) and layer.trainable and not compat.renormalizes(layer)

    def with_statistics(self, moments: Sequence[Tensor]) -> Self:
        """A copy with this mean and variance; or with the moving averages, for empty `moments`."""
        layer = self.layer
        if not moments:
            moments = (layer.moving_mean.value, layer.moving_variance.value)
        mean, variance = moments
        rule = copy.copy(self)
        rule._held_mean = ops.cast(mean, layer.variable_dtype)
        rule._held_inverse_std = ops.rsqrt(ops.cast(variance, layer.variable_dtype) + layer.epsilon)
        return rule

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        x = self.record(x)
        factor = self.input_derivative(x)
        shift = 0.0
        if self.shift is not None:
            shift = self.aligned(ops.cast(self.shift.value, x.dtype), x)
        z = x * factor + (shift - self.aligned(self._held_mean, x) * factor)
        return ops.cast(z, self.layer.compute_dtype)

    def input_derivative(self, x: Tensor) -> Tensor:
        """`dz/dx = scale / std` under the held statistics. It broadcasts against `x`."""
        return self._times_scale(self.aligned(self._held_inverse_std, x))

    def standardize(self, x: Tensor) -> Standardized:
        mean = self.aligned(ops.cast(self._held_mean, x.dtype), x)
        inverse_std = self.aligned(ops.cast(self._held_inverse_std, x.dtype), x)
        return Standardized((x - mean) * inverse_std, inverse_std)

    def input_gradient(self, x: Tensor, gradient: Tensor) -> Tensor:
        # With the scale applied last, the sums are those of `weight_gradients`, and made once.
        normalized, inverse_std = self.standardize(x)
        return self._times_scale(inverse_std) * self.through_statistics(gradient, normalized)

    def shares(self, x: Tensor, mask: Tensor | None) -> Tensor:
        """What each example adds to half the variance, and to the mean, times the batch's size.

        The result has the two side by side, as (examples, 2 * channels), in the units of the
        output. A rise of the mean lowers the output as a fall of the shift does, and a rise of the
        deviation as a fall of the scale does.
        """
        normalized = self.standardize(x).normalized
        terms = [ops.square(normalized) / 2, normalized]
        if mask is not None:
            kept = ops.cast(ops.expand_dims(mask, self.layer.axis), x.dtype)
            position_weights = ops.divide_no_nan(kept, ops.mean(kept))
            terms = [term * position_weights for term in terms]
        position_axes = self._other_axes(x)[1:]
        if position_axes:
            terms = [ops.mean(term, position_axes) for term in terms]
        if self.scale is not None:
            scale = ops.cast(self.scale.value, x.dtype)
            terms = [term * scale for term in terms]
        return ops.concatenate(terms, -1)

    def _mean(self, x: Tensor) -> Tensor:
        sums = ops.sum(x, self._other_axes(x), keepdims=True)
        return sums / ops.cast(ops.size(x) // ops.size(sums), x.dtype)
