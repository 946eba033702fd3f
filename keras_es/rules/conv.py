"""The rules for convolutions.

A convolution is a Dense layer on each patch of its input: `z[position] = patch[position] W + b`.
Given each example's gradient on the feature map, `weight_gradients` sums `patch^T gradient` over
the examples and the positions. The strategy supplies that gradient, as `base.py` describes.

Here `patches` is always (examples, window, channels, positions), where `window` is the product of
the layer's `kernel_size`.
"""

import math

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor
from keras_es.rules.base import WeightRule, fan_in_norm, sample_examples
from keras_es.rules.patches import extract_patches, kernel_axes, pad_input, to_channels_last
from keras_es.rules.windows import Slide, one_window_each

# An estimate on units skips those that cannot move, and can be preconditioned. So units are probed
# even where an example has this many times as many of them as the layer has weights.
_UNITS_PER_WEIGHT = 2


class ConvRule(WeightRule):
    """What all convolutions share. As it stands, it computes Conv1D to Conv3D, with any groups."""

    layer_types: tuple[type, ...] = (keras.layers.Conv1D, keras.layers.Conv2D, keras.layers.Conv3D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.variables[0].shape[:-1]))

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Sums `patch^T gradient` over examples and positions; for the bias, `gradient` alone."""
        gradient = to_channels_last(self.layer, gradient)
        gradients = self._kernel_gradients(x, gradient)
        if self._has_trainable_bias:
            gradients.append(ops.sum(gradient, tuple(range(ops.ndim(gradient) - 1))))
        # A trace loses these shapes where a side of the input is unknown.
        return [
            ops.reshape(values, variable.shape)
            for values, variable in zip(gradients, self.variables, strict=True)
        ]

    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        patches = extract_patches(self.layer, x)
        kernel_noises = noises[: len(self.kernel_names)]
        movement = self._kernel_response(patches.values, kernel_noises)
        if self._has_trainable_bias:
            movement += noises[-1][..., None]
        movement = ops.reshape(movement, (-1, movement.shape[1], *patches.output_sides))
        if self.layer.data_format == "channels_last":
            return ops.moveaxis(movement, 1, -1)
        return movement

    def _kernel_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Each kernel's gradient, up to a reshape, from a `gradient` with its channels last."""
        patches = extract_patches(self.layer, x).values
        return [_correlate_by_group(patches, gradient, self.layer.groups)]

    def _kernel_response(self, patches: Tensor, kernel_noises: list[Tensor]) -> Tensor:
        """Each example's patches times its noise on the kernels: (examples, filters, positions)."""
        window, channels = patches.shape[1:3]
        groups = self.layer.groups
        filters = self.layer.filters
        (noise,) = kernel_noises
        if groups == 1:
            return _pointwise_conv(_reshape_middle(patches, window * channels), noise)
        patches = _reshape_middle(patches, window, groups, channels // groups)
        noise = ops.reshape(noise, (-1, window, channels // groups, groups, filters // groups))
        return _reshape_middle(ops.einsum("bwgcp,bwcgf->bgfp", patches, noise), filters)


class PlainConvRule(ConvRule):
    """A convolution without groups. It is one matrix, and can also be probed on its feature map."""

    has_one_matrix = True
    has_candidate_response = True

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        return super().is_stock(layer) and layer.groups == 1

    def is_probed_on_weights(self, units: int) -> bool:
        return units > _UNITS_PER_WEIGHT * self.weights_reached(units)

    def sample_input_rows(self, x: Tensor, count: int) -> Tensor:
        """One patch from each of `count` examples."""
        padded = pad_input(self.layer, sample_examples(x, count))
        slides = [
            Slide(side, axis.stride, list(axis.offsets))
            for side, axis in zip(padded.output_sides, kernel_axes(self.layer), strict=True)
        ]
        return self._append_bias_input(one_window_each(padded.values, slides))

    def _kernel_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Forms no patches: the kernel's gradient is itself a convolution, of `x` by `gradient`."""
        kernel_gradient = backend.correlate(to_channels_last(self.layer, x), gradient, self.layer)
        if kernel_gradient is not None:
            return [kernel_gradient]
        # With the examples as channels, strides and dilations change places.
        channels_first = ops.conv(
            ops.swapaxes(pad_input(self.layer, x).values, 0, -1),
            ops.moveaxis(gradient, 0, -2),
            strides=self.layer.dilation_rate,
            data_format="channels_last",
            dilation_rate=self.layer.strides,
        )
        return [ops.moveaxis(channels_first, 0, -2)]


class GroupedConvRule(ConvRule):
    """A convolution whose channels and filters are divided into groups."""

    has_candidate_response = True

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        return super().is_stock(layer) and layer.groups > 1


class DepthwiseConvRule(ConvRule):
    """A convolution in which each channel is a group of its own."""

    layer_types = (keras.layers.DepthwiseConv1D, keras.layers.DepthwiseConv2D)

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size))

    def _kernel_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        patches = extract_patches(self.layer, x).values
        return [_correlate_by_group(patches, gradient, groups=patches.shape[2])]

    def _kernel_response(self, patches: Tensor, kernel_noises: list[Tensor]) -> Tensor:
        return _depthwise_conv(patches, kernel_noises[0])


class SeparableConvRule(ConvRule):
    """A depthwise convolution and then a pointwise one. `z` is linear in each kernel by itself."""

    layer_types = (keras.layers.SeparableConv1D, keras.layers.SeparableConv2D)
    kernel_names = ("depthwise_kernel", "pointwise_kernel")

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, math.prod(self.layer.kernel_size) + self.variables[1].shape[-2])

    def _kernel_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        patches = extract_patches(self.layer, x).values
        depthwise, pointwise = self._kernels_for_all_examples(patches.dtype)
        pointwise_matrix = ops.reshape(pointwise, pointwise.shape[-2:])
        # "Between" is the depthwise convolution's output, which is the pointwise one's input.
        gradient_between = ops.matmul(gradient, ops.transpose(pointwise_matrix))
        patches_between = _depthwise_conv(patches, depthwise)[:, None]
        return [
            _correlate_by_group(patches, gradient_between, groups=patches.shape[2]),
            _correlate_by_group(patches_between, gradient, groups=1),
        ]

    def _kernel_response(self, patches: Tensor, kernel_noises: list[Tensor]) -> Tensor:
        """To first order: the sum of what each kernel's noise does while the other is unchanged."""
        depthwise, pointwise = self._kernels_for_all_examples(patches.dtype)
        depthwise_noise, pointwise_noise = kernel_noises
        by_depthwise = _pointwise_conv(_depthwise_conv(patches, depthwise_noise), pointwise)
        by_pointwise = _pointwise_conv(_depthwise_conv(patches, depthwise), pointwise_noise)
        return by_depthwise + by_pointwise

    def _kernels_for_all_examples(self, dtype: str) -> list[Tensor]:
        """The depthwise and the pointwise kernel, each with a first axis of 1."""
        return [ops.cast(kernel, dtype)[None] for kernel in self.variables[:2]]


def convolves(layer: keras.Layer) -> bool:
    """Whether the layer is a convolution of any kind, with a rule or without."""
    # Every convolution in Keras has this attribute, and there is no public base class.
    return hasattr(layer, "kernel_size")


def _correlate_by_group(patches: Tensor, gradient: Tensor, groups: int) -> Tensor:
    """Sums `patch^T gradient` over examples and positions, within each group.

    `gradient` is (examples, *sides, filters). The result is (window, a group's channels, groups,
    a group's filters).
    """
    window, channels = patches.shape[1:3]
    positions = ops.shape(patches)[-1]
    gradient = ops.reshape(gradient, (-1, positions, groups, gradient.shape[-1] // groups))
    patches = _reshape_middle(patches, window, groups, channels // groups)
    return ops.einsum("bwgcp,bpgf->wcgf", patches, gradient)


def _pointwise_conv(inputs: Tensor, kernels: Tensor) -> Tensor:
    """From (examples, channels, positions) to (examples, filters, positions).

    `kernels` is (examples or 1, ..., filters), with `channels` numbers for each filter.
    """
    kernels = ops.reshape(kernels, (-1, inputs.shape[1], kernels.shape[-1]))
    return ops.matmul(ops.swapaxes(kernels, 1, 2), inputs)


def _depthwise_conv(patches: Tensor, kernels: Tensor) -> Tensor:
    """From patches to (examples, channels * multiplier, positions).

    `kernels` is (examples or 1, *kernel_size, channels, multiplier).
    """
    window, channels = patches.shape[1:3]
    multiplier = kernels.shape[-1]
    kernels = ops.reshape(kernels, (-1, window, channels, multiplier, 1))
    outputs = ops.sum(patches[:, :, :, None] * kernels, 1)
    return _reshape_middle(outputs, channels * multiplier)


def _reshape_middle(x: Tensor, *sides: int) -> Tensor:
    """From (examples, ..., positions) to (examples, *sides, positions)."""
    return ops.reshape(x, (-1, *sides, ops.shape(x)[-1]))
