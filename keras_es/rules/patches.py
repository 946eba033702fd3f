"""The geometry of a convolution: its padding, and the patches that its kernel multiplies."""

import math
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor


class KernelAxis(NamedTuple):
    """How a kernel slides along one side of its input."""

    size: int
    stride: int
    dilation: int
    padding: str

    @property
    def span(self) -> int:
        """The distance in the input from the kernel's first entry to its last."""
        return self.dilation * (self.size - 1)

    @property
    def offsets(self) -> range:
        """The distance in the input from the kernel's first entry to each of its entries."""
        return range(0, self.span + 1, self.dilation)

    @property
    def most_zeros(self) -> int:
        """As much padding as either end can need."""
        return 0 if self.padding == "valid" else self.span

    def output_side(self, length: Tensor) -> Tensor:
        """How many positions the kernel takes on an input of this length."""
        return (length + self.most_zeros - self.span - 1) // self.stride + 1

    def covered_length(self, output_side: Tensor) -> Tensor:
        """How much of the padded input the kernel passes over, in so many positions."""
        return (output_side - 1) * self.stride + self.span + 1

    def zeros_before(self, length: Tensor, output_side: Tensor) -> Tensor:
        """The padding in front of an input of this length."""
        if self.padding != "same":
            return self.most_zeros
        needed = self.covered_length(output_side) - length
        return (needed + abs(needed)) // 4  # max(needed, 0) // 2, for an int or a tensor


def kernel_axes(layer: keras.Layer) -> list[KernelAxis]:
    """One for each side of a convolution's input."""
    settings = zip(layer.kernel_size, layer.strides, layer.dilation_rate, strict=True)
    return [
        KernelAxis(size, stride, dilation, layer.padding) for size, stride, dilation in settings
    ]


def to_channels_last(layer: keras.Layer, feature_maps: Tensor) -> Tensor:
    """From the layer's own `data_format` to (examples, *sides, channels)."""
    if layer.data_format == "channels_last":
        return feature_maps
    return ops.moveaxis(feature_maps, 1, -1)


class PaddedInput(NamedTuple):
    """What a kernel passes over: its input with the padding, and without what is never reached."""

    values: Tensor  # (examples, *sides, channels)
    output_sides: list[Tensor]


def pad_input(layer: keras.Layer, x: Tensor) -> PaddedInput:
    """Pads and crops the layer's input, so that a "valid" convolution of it is the layer's."""
    x = to_channels_last(layer, x)
    margins = []
    crops = []
    output_sides = []
    for length, kernel_axis in zip(ops.shape(x)[1:-1], kernel_axes(layer), strict=True):
        side = kernel_axis.output_side(length)
        margins.append((kernel_axis.zeros_before(length, side), kernel_axis.most_zeros))
        crops.append(slice(kernel_axis.covered_length(side)))
        output_sides.append(side)
    padded = ops.pad(x, [(0, 0), *margins, (0, 0)])
    return PaddedInput(padded[(slice(None), *crops)], output_sides)


class Patches(NamedTuple):
    """What a kernel sees at each of its positions. `window` is the product of `kernel_size`."""

    values: Tensor  # (examples, window, channels, positions)
    output_sides: list[Tensor]  # their product is `positions`


def extract_patches(layer: keras.Layer, x: Tensor) -> Patches:
    """Cuts the layer's input into patches.

    The positions come last, so that each copy moves long runs of numbers. A side of the input may
    be known only when the step runs.
    """
    if layer.data_format == "channels_last":
        x = ops.moveaxis(x, -1, 1)
    channels = x.shape[1]
    output_sides: list[Tensor] = []
    # From the last side to the first, so that the window's entries end up in the kernel's order.
    for axis, kernel_axis in reversed(list(enumerate(kernel_axes(layer), 2))):
        length = ops.shape(x)[axis]
        side = kernel_axis.output_side(length)
        if kernel_axis.most_zeros:
            margins = [(0, 0)] * ops.ndim(x)
            margins[axis] = (kernel_axis.zeros_before(length, side), kernel_axis.most_zeros)
            x = ops.pad(x, margins)
        earlier_axes = [slice(None)] * axis
        shifted_copies = []
        for offset in kernel_axis.offsets:
            end = offset + (side - 1) * kernel_axis.stride + 1
            shifted_copies.append(x[(*earlier_axes, slice(offset, end, kernel_axis.stride))])
        x = ops.concatenate(shifted_copies, 1)
        output_sides.insert(0, side)
    shape = (-1, math.prod(layer.kernel_size), channels, math.prod(output_sides))
    return Patches(ops.reshape(x, shape), output_sides)
