"""The taps for convolutions. An example feels all of a kernel's noise, so nothing is projected."""

import itertools
import math

import keras
from keras import ops

from keras_es.core.types import Tensor
from keras_es.taps.tap import KernelTap, fan_in_norm


class ConvTap(KernelTap):
    layer_types: tuple[type, ...] = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.variables[0].shape[:-1]))

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        rows, sides = _patches(self.layer, x)
        count = len(self.kernel_names)
        change = self._kernel_response(rows, *noises[:count])
        if len(noises) > count:
            change += noises[count][:, None]
        change = ops.reshape(change, (-1, *sides, change.shape[-1]))
        return change if self.layer.data_format == "channels_last" else ops.moveaxis(change, -1, 1)

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        """From (examples, places, window, channels) to (examples, places, filters)."""
        (window, channels), groups, filters = rows.shape[2:], self.layer.groups, self.layer.filters
        if groups == 1:
            rows = _last_axes(rows, 2, (window * channels,))
            return ops.matmul(rows, ops.reshape(kernels[0], (-1, window * channels, filters)))
        rows = _last_axes(rows, 1, (groups, channels // groups))
        kernel = ops.reshape(
            kernels[0], (-1, window, channels // groups, groups, filters // groups)
        )
        return _last_axes(ops.einsum("bpwgc,bwcgf->bpgf", rows, kernel), 2, (filters,))


class DepthwiseConvTap(ConvTap):
    layer_types = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size))

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        return _depthwise(rows, kernels[0])


class SeparableConvTap(ConvTap):
    layer_types = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
    kernel_names = ("depthwise_kernel", "pointwise_kernel")

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size) + self.variables[1].shape[-2])

    def _kernel_response(self, rows: Tensor, *kernels: Tensor) -> Tensor:
        depthwise, pointwise = (ops.cast(v, rows.dtype)[None] for v in self.variables[:2])
        pairs = ((kernels[0], pointwise), (depthwise, kernels[1]))  # each kernel's own change
        return sum(
            ops.matmul(_depthwise(rows, first), ops.reshape(second, (-1, *second.shape[-2:])))
            for first, second in pairs
        )


def _depthwise(rows: Tensor, kernels: Tensor) -> Tensor:
    (window, channels), multiplier = rows.shape[2:], kernels.shape[-1]
    kernels = ops.reshape(kernels, (-1, 1, window, channels, multiplier))
    return _last_axes(ops.sum(rows[..., None] * kernels, 2), 2, (channels * multiplier,))


def _last_axes(x: Tensor, count: int, shape: tuple[int, ...]) -> Tensor:
    return ops.reshape(x, (*ops.shape(x)[:-count], *shape))


def _patches(layer: keras.Layer, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What the kernel sees, as (examples, places, window, channels); and the output's sides.

    A side of the input may be known only when the step runs.
    """
    x = x if layer.data_format == "channels_last" else ops.moveaxis(x, 1, -1)
    pads, sides, cuts = [], [], []
    axes = (ops.shape(x)[1:-1], layer.kernel_size, layer.strides, layer.dilation_rate)
    for length, size, stride, dilation in zip(*axes, strict=True):
        reach = dilation * (size - 1)
        pad = 0 if layer.padding == "valid" else reach
        side = (length + pad - reach - 1) // stride + 1
        start = 0
        if layer.padding == "same":  # of the padding that is needed, the smaller half comes first
            needed = (side - 1) * stride + reach + 1 - length
            start = pad - (needed + abs(needed)) // 4
        firsts = [start + offset * dilation for offset in range(size)]
        cuts.append([slice(first, first + (side - 1) * stride + 1, stride) for first in firsts])
        pads.append((pad, pad))
        sides.append(side)
    x = ops.pad(x, [(0, 0), *pads, (0, 0)])
    shifted = [x[(slice(None), *cut)] for cut in itertools.product(*cuts)]
    shape = (-1, math.prod(sides), len(shifted), x.shape[-1])
    return ops.reshape(ops.concatenate(shifted, -1), shape), sides
