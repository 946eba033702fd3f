"""The taps for convolutions. An example feels all of a kernel's noise, so nothing is projected."""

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
            change += noises[count][..., None]
        change = ops.reshape(change, (-1, change.shape[1], *sides))
        return ops.moveaxis(change, 1, -1) if self.layer.data_format == "channels_last" else change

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
        return sum(_mixed(_depthwise(rows, first), second) for first, second in pairs)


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


def _patches(layer: keras.Layer, x: Tensor) -> tuple[Tensor, list[Tensor]]:
    """What the kernel sees, as (examples, window, channels, places); and the output's sides.

    The places come last, so that each copy moves long runs of numbers. A side of the input may be
    known only when the step runs.
    """
    x = ops.moveaxis(x, -1, 1) if layer.data_format == "channels_last" else x
    channels, sides = x.shape[1], list[Tensor]()
    axes = zip(ops.shape(x)[2:], layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
    for axis, (length, size, stride, dilation) in reversed(list(enumerate(axes, 2))):
        reach = dilation * (size - 1)
        pad = 0 if layer.padding == "valid" else reach
        side = (length + pad - reach - 1) // stride + 1
        start = 0
        if layer.padding == "same":  # of the padding that is needed, the smaller half comes first
            needed = (side - 1) * stride + reach + 1 - length
            start = pad - (needed + abs(needed)) // 4
        if pad:
            x = ops.pad(
                x, [(pad, pad) if other == axis else (0, 0) for other in range(ops.ndim(x))]
            )
        firsts = (start + offset * dilation for offset in range(size))
        cuts = (slice(first, first + (side - 1) * stride + 1, stride) for first in firsts)
        x = ops.concatenate([x[(*[slice(None)] * axis, cut)] for cut in cuts], 1)
        sides.insert(0, side)
    return ops.reshape(x, (-1, math.prod(layer.kernel_size), channels, math.prod(sides))), sides
