"""How `Layerwise` perturbs one tapped layer for each example apart, during one step."""

import abc
import functools
import math
from collections.abc import Callable
from typing import Any

from keras import ops

from keras_es.core import scales
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor
from keras_es.taps.normalization import BatchNormalizationTap
from keras_es.taps.passes import Calls
from keras_es.taps.tail import Tail
from keras_es.taps.tap import KernelTap, Tap, UnitTap, finite_part

# A kernel's noise moves every place in a feature map, so each may move less than a unit does.
_KERNEL_SHARE = 0.2
# Credit on units skips those that cannot move and can be decorrelated, so they may be the more.
_UNITS_PER_WEIGHT = 2


class LayerRule(abc.ABC):
    """A `Rule` that the clean pass fills in."""

    x: Tensor
    kernel: Tensor
    z: Tensor
    pooled: Tensor  # `z`, if its tail does not pool

    def __init__(self, tap: Any, tail: Tail) -> None:
        self.tap, self.tail = tap, tail
        self.indices = tap.indices

    def calls(self, call: Callable[..., Tensor]) -> Calls:
        """What a pass needs in order to use one of the three calls below."""
        return {self.tap.layer: call, **self.tail.calls}

    def recording_call(self, inputs: Tensor, **options: Any) -> Tensor:
        self.x = finite_part(self.tap.record(inputs))
        self.z, self.options = self.tap.pre_activation(inputs, **options), options
        self.kernel, self.pooled = self.tap.variables[0].value, self.tail.pooled(self.z)
        return self.clean_call()

    def clean_call(self, *args: Any, **options: Any) -> Tensor:
        return self.tap.activate(self.pooled)

    def probe_call(
        self, movement: Tensor | None, is_first: bool, notes: dict["LayerRule", Tensor]
    ) -> Callable[..., Tensor]:
        """The layer's `call` in a probe. The first that a probe moves has its clean input."""

        def call(inputs: Tensor, **options: Any) -> Tensor:
            z = self.z if is_first else self._pre_activation(inputs, options, notes)
            if movement is None:
                return self.tap.activate(self.tail.pooled(z))
            return self.tap.activate(self._moved(z, ops.cast(movement, z.dtype)))

        return call

    @property
    def target(self) -> Tensor:
        """What a movement is added to."""
        return self.z

    def _moved(self, z: Tensor, movement: Tensor) -> Tensor:
        return self.tail.pooled(z + movement)

    @property
    def has_statistics(self) -> bool:
        return False

    def pull(self, slopes: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def spread(self) -> Tensor:
        return scales.of_units(self.tap.extent(self.x, self.pooled, self.kernel))

    @property
    @abc.abstractmethod
    def noise_shape(self) -> tuple[Any, ...]: ...

    @abc.abstractmethod
    def unit(self) -> Tensor: ...

    @abc.abstractmethod
    def movement(self, noise: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def felt(self, credit: Tensor, size: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def carry(self, felt: Tensor) -> list[Tensor]: ...

    def _pre_activation(
        self, inputs: Tensor, options: dict[str, Any], notes: dict["LayerRule", Tensor]
    ) -> Tensor:
        return self.tap.pre_activation(inputs, **options)


class UnitRule(LayerRule):
    """Noise on the pre-activation: the part of a kernel's noise that an example can see."""

    tap: UnitTap

    def __init__(self, tap: UnitTap, tail: Tail, elementwise: bool) -> None:
        super().__init__(tap, tail)
        self._elementwise = elementwise

    @property
    def target(self) -> Tensor:
        return self.pooled

    @property
    def noise_shape(self) -> tuple[Any, ...]:
        return tuple(ops.shape(self.pooled))

    def unit(self) -> Tensor:
        return self.spread

    def movement(self, noise: Tensor) -> Tensor:
        return ops.reshape(noise, self.noise_shape)

    def felt(self, credit: Tensor, size: Tensor) -> Tensor:
        credit = ops.reshape(credit, self.noise_shape)
        if self._elementwise:
            moved = (self.pooled + ops.cast(step, self.z.dtype) for step in (size, -size))
            up, down = (self.tail.activate(self.tap.activate(z)) for z in moved)
            credit = ops.where(up == down, 0.0, credit)
        return self.tail.unpooled(credit, self.z, self.pooled)

    def carry(self, felt: Tensor) -> list[Tensor]:
        return self.tap.carry(self.x, ops.cast(felt, self.tap.layer.variable_dtype))

    def _moved(self, z: Tensor, movement: Tensor) -> Tensor:
        return (self.pooled if z is self.z else self.tail.pooled(z)) + movement


class KernelRule(LayerRule):
    """Noise on the layer's own weights, another for each example."""

    tap: KernelTap

    @property
    def noise_shape(self) -> tuple[Any, ...]:
        return ops.shape(self.z)[0], sum(map(math.prod, self.tap.noise_shapes(self.x)))

    def unit(self) -> Tensor:
        return _KERNEL_SHARE * self.spread / self.tap.input_norm(self.x)

    def movement(self, noise: Tensor) -> Tensor:
        return self.tap.example_response(self.x, self.split(ops.cast(noise, self.x.dtype)))

    def felt(self, credit: Tensor, size: Tensor) -> Tensor:
        return ops.sum(credit, 0, keepdims=True)

    def carry(self, felt: Tensor) -> list[Tensor]:
        return self.tap.for_variables([part[0] for part in self.split(felt)])

    def split(self, rows: Tensor) -> list[Tensor]:
        parts, start = [], 0
        for shape in self.tap.noise_shapes(self.x):
            end = start + math.prod(shape)
            parts.append(ops.reshape(rows[:, start:end], (-1, *shape)))
            start = end
        return parts


class BatchNormalizationRule(KernelRule):
    """Probes keep the clean batch's statistics, so that no example blurs another's score.

    What a probe would have done through the statistics is put back afterwards. A rise of their
    mean lowers the output as a fall of the shift does, and a rise of their deviation as a fall of
    the scale does; and the score's slopes along the shift and the scale are estimated anyway.
    """

    tap: BatchNormalizationTap
    _statistics: tuple[Tensor, Tensor] | None = None  # None if it runs on its moving averages

    def recording_call(self, inputs: Tensor, **options: Any) -> Tensor:
        layer = self.tap.layer

        def moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
            self._statistics = type(layer)._moments(layer, x, mask)
            return self._statistics

        with overriding(layer, _moments=moments):
            outputs = super().recording_call(inputs, **options)
        dtype, scale, shift = self.x.dtype, self.tap.scale, self.tap.shift
        mean, variance = self._statistics or (layer.moving_mean, layer.moving_variance)
        self._mean, variance = (ops.cast(ops.convert_to_tensor(v), dtype) for v in (mean, variance))
        self._inverse = ops.rsqrt(variance + layer.epsilon)
        self._scale = ops.ones_like(variance) if scale is None else ops.cast(scale.value, dtype)
        self._shift = ops.zeros_like(variance) if shift is None else ops.cast(shift.value, dtype)
        return outputs

    def movement(self, noise: Tensor) -> Tensor:
        scale, shift = (
            self.tap.aligned(part, self.x) for part in self.split(ops.cast(noise, self.x.dtype))
        )
        return scale * self._normalized(self.x) + shift

    @property
    def has_statistics(self) -> bool:
        return self._statistics is not None

    def pull(self, slopes: Tensor) -> Tensor:
        return slopes * ops.cast(ops.concatenate([self._scale, self._scale]), slopes.dtype)

    def _pre_activation(
        self, inputs: Tensor, options: dict[str, Any], notes: dict[LayerRule, Tensor]
    ) -> Tensor:
        normalized = self._normalized(self.tap.record(inputs))
        if self.has_statistics:
            notes[self] = self._shares(normalized, options.get("mask"))
        scale, shift = (self.tap.aligned(v, normalized) for v in (self._scale, self._shift))
        return ops.cast(scale * normalized + shift, self.z.dtype)

    def _normalized(self, x: Tensor) -> Tensor:
        return (x - self.tap.aligned(self._mean, x)) * self.tap.aligned(self._inverse, x)

    def _shares(self, normalized: Tensor, mask: Tensor | None) -> Tensor:
        """Each example's part in half the variance and in the mean, times the batch's size."""
        places = tuple(set(range(1, ops.ndim(normalized))) - set(self.tap.axes(normalized)))
        parts = [ops.square(normalized) / 2, normalized]
        if mask is not None:
            kept = ops.cast(ops.expand_dims(mask, self.tap.layer.axis), normalized.dtype)
            parts = [part * ops.divide_no_nan(kept, ops.mean(kept)) for part in parts]
        return ops.concatenate([ops.mean(p, places) if places else p for p in parts], -1)


def rule_maker(tap: Tap, tail: Tail, output: Tensor) -> Callable[[], LayerRule]:
    """A layer that could have either rule gets the one with fewer numbers to search."""
    if isinstance(tap, UnitTap):
        units = math.prod(tail.pooled(output).shape[1:])
        weights = sum(math.prod(variable.shape) for variable in tap.variables)
        if not isinstance(tap, KernelTap) or units <= _UNITS_PER_WEIGHT * weights:
            return functools.partial(UnitRule, tap, tail, tap.is_elementwise)
    kind = BatchNormalizationRule if isinstance(tap, BatchNormalizationTap) else KernelRule
    return functools.partial(kind, tap, tail)
