"""The adapters for normalisations, whose output is `scale * normalized + shift`."""

import functools
import math
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree
from keras_es.network.adapters.base import WeightAdapter
from keras_es.network.passes import Scope
from keras_es.network.perturbations import Perturbation, WeightPerturbation


class NormalizationAdapter(WeightAdapter):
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
        plain = {id(v): fill(v.shape, x.dtype) for v, fill in self._neutral if v is not None}
        with Scope.of(plain):
            normalized = ops.cast(self.pre_activation(x), x.dtype)
        scale, shift = (self.aligned(noise, x) for noise in noises)
        return scale * normalized + shift

    def to_weights(self, x: Tensor, credit: Tensor, moments: Sequence[Tensor] = ()) -> list[Tensor]:
        """`moments` are the mean and the variance of `x`, if they are known."""
        parts = self.for_variables([credit * self._standardized(x, moments)[0], credit])
        sums = (ops.sum(part, self._other_axes(x), keepdims=True) for part in parts)
        return [ops.reshape(s, v.shape) for s, v in zip(sums, self.variables, strict=True)]

    def to_inputs(self, x: Tensor, credit: Tensor, moments: Sequence[Tensor] = ()) -> Tensor:
        """From credit on the output to credit on the input, which the statistics follow."""
        normalized, inverse = self._standardized(x, moments)
        return inverse * self.through_statistics(self._scaled(credit), normalized)

    def through_statistics(self, slopes: Tensor, normalized: Tensor) -> Tensor:
        """Slopes along the input under held statistics, as they are when those follow it.

        Shifting or scaling all that shares them then changes nothing, so both are taken out.
        """
        return self._centered(slopes) - self._mean(slopes * normalized) * normalized

    def _scaled(self, x: Tensor) -> Tensor:
        return x if self.scale is None else x * self.aligned(ops.cast(self.scale.value, x.dtype), x)

    def _standardized(self, x: Tensor, moments: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The normalised input, and the factor that made it so."""
        known = [self.aligned(ops.cast(moment, x.dtype), x) for moment in moments]
        x = x - known[0] if known else self._centered(x)
        inverse = ops.rsqrt((known[1] if known else self._mean(ops.square(x))) + self.layer.epsilon)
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

    @property
    def _neutral(self) -> list[tuple[keras.Variable | None, Callable[..., Tensor]]]:
        return [(self.scale, ops.ones), (self.shift, ops.zeros)]


class BatchNormalizationAdapter(NormalizationAdapter):
    """It is adapted even without weights, because probes must not share their statistics."""

    layer_types = (keras.layers.BatchNormalization,)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        return cls.is_stock(layer) and layer.trainable and not compat.renormalizes(layer)

    def perturbation(self, units: int) -> type[Perturbation]:
        return BatchNormalizationPerturbation

    def agrees(self, inputs: Tensor, options: dict[str, Tree]) -> bool:
        """It is told the statistics that the layer takes, as in a step. A mask changes them."""
        moments = [self.layer.moving_mean.value, self.layer.moving_variance.value]
        told = functools.partial(self.to_weights, moments=moments)
        with compat.noting_moments(self.layer, moments), overriding(self, to_weights=told):
            return super().agrees(inputs, options)

    def to_inputs(self, x: Tensor, credit: Tensor, moments: Sequence[Tensor] = ()) -> Tensor:
        """With the scale applied last, its sums are those of `to_weights`, and are made once."""
        normalized, inverse = self._standardized(x, moments)
        return self._scaled(inverse) * self.through_statistics(credit, normalized)

    def _mean(self, x: Tensor) -> Tensor:
        sums = ops.sum(x, self._other_axes(x), keepdims=True)
        return sums / ops.cast(ops.size(x) // ops.size(sums), x.dtype)


class BatchNormalizationPerturbation(WeightPerturbation):
    """Probes keep the clean batch's statistics, so that no example blurs another's score.

    What a probe would have done through the statistics is put back afterwards. A rise of their
    mean lowers the output as a fall of the shift does, and a rise of their deviation as a fall of
    the scale does; and the score's slopes along the shift and the scale are estimated anyway.
    """

    adapter: BatchNormalizationAdapter

    def recording_call(self, inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
        layer, self._statistics = self.adapter.layer, list[Tensor]()
        with compat.noting_moments(layer, self._statistics):
            outputs = super().recording_call(inputs, **options)
        self.has_statistics = bool(self._statistics)  # else it runs on its moving averages
        dtype, scale, shift = self.x.dtype, self.adapter.scale, self.adapter.shift
        mean, variance = self._statistics or (layer.moving_mean, layer.moving_variance)
        self._mean, variance = (ops.cast(ops.convert_to_tensor(v), dtype) for v in (mean, variance))
        self._inverse = ops.rsqrt(variance + layer.epsilon)
        self._scale = ops.ones_like(variance) if scale is None else ops.cast(scale.value, dtype)
        self._shift = ops.zeros_like(variance) if shift is None else ops.cast(shift.value, dtype)
        return outputs

    def movement(self, noise: Tensor) -> Tensor:
        scale, shift = (
            self.adapter.aligned(part, self.x) for part in self.split(ops.cast(noise, self.x.dtype))
        )
        return scale * self._normalized(self.x) + shift

    def statistics_slopes(self, slopes: Tensor) -> Tensor:
        return slopes * ops.cast(ops.concatenate([self._scale, self._scale]), slopes.dtype)

    @property
    def gain(self) -> Tensor:
        """How far the output moves with the input, while the statistics are held."""
        return self.adapter.aligned(self._scale * self._inverse, self.x)

    def through_statistics(self, slopes: Tensor) -> Tensor:
        return self.adapter.through_statistics(slopes, self._normalized(self.x))

    def _candidate(self, inputs: Tensor) -> Tensor:
        x, adapter = self.adapter.record(inputs), self.adapter
        scale = self._scale if adapter.scale is None else ops.cast(adapter.scale.value, x.dtype)
        shift = self._shift if adapter.shift is None else ops.cast(adapter.shift.value, x.dtype)
        factor = scale * self._inverse
        z = x * adapter.aligned(factor, x) + adapter.aligned(shift - self._mean * factor, x)
        return ops.cast(z, self.z.dtype)

    def _pre_activation(
        self, inputs: Tensor, options: dict[str, Tree], notes: dict[Perturbation, Tensor]
    ) -> Tensor:
        normalized = self._normalized(self.adapter.record(inputs))
        if self.has_statistics:
            notes[self] = self._shares(normalized, options.get("mask"))
        scale, shift = (self.adapter.aligned(v, normalized) for v in (self._scale, self._shift))
        return ops.cast(scale * normalized + shift, self.z.dtype)

    def _normalized(self, x: Tensor) -> Tensor:
        return (x - self.adapter.aligned(self._mean, x)) * self.adapter.aligned(self._inverse, x)

    def _shares(self, normalized: Tensor, mask: Tensor | None) -> Tensor:
        """Each example's part in half the variance and in the mean, times the batch's size."""
        places = tuple(set(range(1, ops.ndim(normalized))) - set(self.adapter.axes(normalized)))
        parts = [ops.square(normalized) / 2, normalized]
        if mask is not None:
            kept = ops.cast(ops.expand_dims(mask, self.adapter.layer.axis), normalized.dtype)
            parts = [part * ops.divide_no_nan(kept, ops.mean(kept)) for part in parts]
        return ops.concatenate([ops.mean(p, places) if places else p for p in parts], -1)
