"""The rules for convolutions."""

import math
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor
from keras_es.rules.base import Slide, WeightRule, fan_in_norm, one_window_each, some_examples

# Credit on units skips those that cannot move and can be decorrelated, so they may be the more.
_UNITS_PER_WEIGHT = 2


class ConvRule(WeightRule):
    layer_types: tuple[type, ...] = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.variables[0].shape[:-1]))

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        rows, sides = _patches(self.layer, x)
        count = len(self.kernel_names)
        change = self._kernel_response(rows, *noises[:count])
        if len(noises) > count:
            change += noises[count][..., None]
        change = ops.reshape(change, (-1, change.shape[1], *sides))
        return ops.moveaxis(change, 1, -1) if self.layer.data_format == "channels_last" else change

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        """The sum over examples and places of `patch^T credit`."""
        credit = self._channels_last(credit)
        bias = ops.sum(credit, tuple(range(ops.ndim(credit) - 1)))
        sums = [*self._kernel_sums(x, credit), bias]
        # A trace loses these shapes where a side of the input is unknown.
        return [ops.reshape(s, v.shape) for s, v in zip(sums, self.variables, strict=False)]

    def _kernel_sums(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        """`credit` has its channels last."""
        return [_by_group(_patches(self.layer, x)[0], credit, self.layer.groups)]

    def _channels_last(self, maps: Tensor) -> Tensor:
        return maps if self.layer.data_format == "channels_last" else ops.moveaxis(maps, 1, -1)

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        """From (examples, window, channels, places) to (examples, filters, places)."""
        (window, channels), groups, filters = rows.shape[1:3], self.layer.groups, self.layer.filters
        if groups == 1:
            return _mixed(_middle(rows, window * channels), kernels[0])
        rows = _middle(rows, window, groups, channels // groups)
        kernel = ops.reshape(
            kernels[0], (-1, window, channels // groups, groups, filters // groups)
        )
        return _middle(ops.einsum("bwgcp,bwcgf->bgfp", rows, kernel), filters)


class PlainConvRule(ConvRule):
    """Without groups, a convolution can also be perturbed on its feature maps."""

    has_one_matrix = is_followed_by_candidates = True

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        return super().is_stock(layer) and layer.groups == 1

    def is_probed_on_weights(self, units: int) -> bool:
        return units > _UNITS_PER_WEIGHT * self.weights_reached(units)

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        x, sides = self._covered(some_examples(x, count))
        slides = [
            Slide(side, axis.stride, list(range(0, axis.reach + 1, axis.dilation)))
            for side, axis in zip(sides, _axes(self.layer), strict=True)
        ]
        return self._with_constant(one_window_each(x, slides))

    def _kernel_sums(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        if (kernel := backend.correlate(self._channels_last(x), credit, self.layer)) is not None:
            return [kernel]
        # With the examples as channels, strides and dilations change places.
        kernel = ops.conv(
            ops.swapaxes(self._covered(x)[0], 0, -1),
            ops.moveaxis(credit, 0, -2),
            self.layer.dilation_rate,
            data_format="channels_last",
            dilation_rate=self.layer.strides,
        )
        return [ops.moveaxis(kernel, 0, -2)]

    def _covered(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """What the kernel passes over, padding included; and the output's sides."""
        x, margins, cuts, sides = self._channels_last(x), [(0, 0)], [slice(None)], []
        for length, axis in zip(ops.shape(x)[1:-1], _axes(self.layer), strict=True):
            before, side = axis.fit(length)
            margins.append((before, axis.pad))
            cuts.append(slice((side - 1) * axis.stride + axis.reach + 1))
            sides.append(side)
        return ops.pad(x, [*margins, (0, 0)])[tuple(cuts)], sides


class GroupedConvRule(ConvRule):
    is_followed_by_candidates = True

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        return super().is_stock(layer) and layer.groups > 1


class DepthwiseConvRule(ConvRule):
    layer_types = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size))

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        return _depthwise(rows, kernels[0])

    def _kernel_sums(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        rows = _patches(self.layer, x)[0]
        return [_by_group(rows, credit, rows.shape[2])]


class SeparableConvRule(ConvRule):
    layer_types = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
    kernel_names = ("depthwise_kernel", "pointwise_kernel")

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size) + self.variables[1].shape[-2])

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        depthwise, pointwise = (ops.cast(v, rows.dtype)[None] for v in self.variables[:2])
        pairs = ((kernels[0], pointwise), (depthwise, kernels[1]))  # each kernel's own change
        return sum(_mixed(_depthwise(rows, first), second) for first, second in pairs)

    def _kernel_sums(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        rows = _patches(self.layer, x)[0]
        depthwise, pointwise = (ops.cast(v, rows.dtype)[None] for v in self.variables[:2])
        mixing = ops.transpose(ops.reshape(pointwise, pointwise.shape[-2:]))
        return [
            _by_group(rows, ops.matmul(credit, mixing), rows.shape[2]),
            _by_group(_depthwise(rows, depthwise)[:, None], credit, 1),
        ]


def _by_group(rows: Tensor, credit: Tensor, groups: int) -> Tensor:
    """Each group's patches times its filters' credit, as (window, channels, groups, filters)."""
    window, channels = rows.shape[1:3]
    credit = ops.reshape(credit, (-1, ops.shape(rows)[-1], groups, credit.shape[-1] // groups))
    return ops.einsum("bwgcp,bpgf->wcgf", _middle(rows, window, groups, channels // groups), credit)


def _mixed(rows: Tensor, kernels: Tensor) -> Tensor:
    kernels = ops.reshape(kernels, (-1, rows.shape[1], kernels.shape[-1]))
    return ops.matmul(ops.swapaxes(kernels, 1, 2), rows)


def _depthwise(rows: Tensor, kernels: Tensor) -> Tensor:
    (window, channels), multiplier = rows.shape[1:3], kernels.shape[-1]
    kernels = ops.reshape(kernels, (-1, window, channels, multiplier, 1))
    return _middle(ops.sum(rows[:, :, :, None] * kernels, 1), channels * multiplier)


def _middle(x: Tensor, *sides: int) -> Tensor:
    """`x`, with other axes between its first and its last."""
    return ops.reshape(x, (-1, *sides, ops.shape(x)[-1]))


class _Axis(NamedTuple):
    """How a kernel moves along one side of its input."""

    size: int
    stride: int
    dilation: int
    padding: str

    @property
    def reach(self) -> int:
        return self.dilation * (self.size - 1)

    @property
    def pad(self) -> int:
        """As many zeros as either end can need."""
        return 0 if self.padding == "valid" else self.reach

    def fit(self, length: Tensor) -> tuple[Tensor, Tensor]:
        """The zeros that come before an input of this length, and the output's side."""
        side = (length + self.pad - self.reach - 1) // self.stride + 1
        if self.padding != "same":
            return self.pad, side
        needed = (side - 1) * self.stride + self.reach + 1 - length
        return (needed + abs(needed)) // 4, side  # the smaller half, or none


def _axes(layer: keras.Layer) -> list[_Axis]:
    parts = zip(layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
    return [_Axis(*part, layer.padding) for part in parts]


def _patches(layer: keras.Layer, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What the kernel sees, as (examples, window, channels, places); and the output's sides.

    The places come last, so that each copy moves long runs of numbers. A side of the input may be
    known only when the step runs.
    """
    x = ops.moveaxis(x, -1, 1) if layer.data_format == "channels_last" else x
    channels, sides = x.shape[1], list[Tensor]()
    for place, axis in reversed(list(enumerate(_axes(layer), 2))):
        before, side = axis.fit(ops.shape(x)[place])
        if axis.pad:
            x = ops.pad(
                x, [(before, axis.pad) if i == place else (0, 0) for i in range(ops.ndim(x))]
            )
        firsts = range(0, axis.reach + 1, axis.dilation)
        cuts = (slice(first, first + (side - 1) * axis.stride + 1, axis.stride) for first in firsts)
        x = ops.concatenate([x[(*[slice(None)] * place, cut)] for cut in cuts], 1)
        sides.insert(0, side)
    return ops.reshape(x, (-1, math.prod(layer.kernel_size), channels, math.prod(sides))), sides


def convolves(layer: keras.Layer) -> bool:
    # Every convolution in Keras has this attribute, and there is no public base class.
    return hasattr(layer, "kernel_size")
