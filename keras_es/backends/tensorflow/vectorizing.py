"""Teaches `tf.vectorized_map` to run candidates' convolutions, and calls of NumPy, side by side.

Each converter here replaces an operation for one candidate with an operation for all. A stacked
input has a first axis of candidates, and any other input is shared by all of them.
"""

import contextlib
import logging
from collections.abc import Iterator

import keras
import tensorflow as tf

from keras_es.core import Tensor, compat

# The name of the operation that `call_on_host` makes, by which its converter knows it.
HOST_CALL_NAME = "on_copies"

_CONVOLUTION_OPTIONS = ("strides", "padding", "data_format", "dilations", "explicit_paddings")


@contextlib.contextmanager
def without_logged_errors() -> Iterator[None]:
    """Within the block, TensorFlow logs no errors.

    It would log a failure to vectorise at great length, even where the failure is handled.
    """

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    tf.get_logger().addFilter(is_kept)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_kept)


def using_our_converters(on_accelerator: bool) -> compat.Context:
    """Within the block, `tf.vectorized_map` uses the converters of this module."""
    converters = {
        "Bitcast": _convert_bitcast,
        "Conv2D": _convert_convolution,
        "DepthwiseConv2dNative": _convert_convolution,
        "PyFuncStateless": _convert_host_call,
    }
    if on_accelerator:  # a CPU has no grouped convolution in three dimensions
        converters["Conv3D"] = _convert_convolution
    return compat.converting_tf_operations(converters)


def _convert_bitcast(
    op: tf.Operation, inputs: list[Tensor], is_stacked: list[bool], candidate_count: int | Tensor
) -> Tensor:
    """TensorFlow has no converter for this, and `exact_matmul` needs one for a swarm's walkers."""
    return tf.bitcast(inputs[0], op.get_attr("type"))


def _convert_convolution(
    op: tf.Operation, inputs: list[Tensor], is_stacked: list[bool], candidate_count: int | Tensor
) -> Tensor | None:
    """Run all candidates' kernels as one convolution, in which each has a group of channels.

    With channels last, the result has the shape (candidates, examples, *positions, filters).
    """
    x, kernels = inputs
    x_is_stacked, kernels_are_stacked = is_stacked
    if not kernels_are_stacked:  # TensorFlow's own converter handles a shared kernel
        return None
    options = {name: op.get_attr(name) for name in _CONVOLUTION_OPTIONS if name in op.node_def.attr}
    is_depthwise = op.type.startswith("Depthwise")
    has_channels_first = options["data_format"].startswith(b"NC")
    # Both axes are counted in one candidate's tensors.
    channel_axis = 1 if has_channels_first else op.inputs[0].shape.rank - 1
    kernel_rank = op.inputs[1].shape.rank
    # A depthwise kernel ends in (channels, multiplier), and any other in (channels, filters).
    kernel_axis = kernel_rank - 2 if is_depthwise else kernel_rank - 1

    if x_is_stacked:
        x = _merge_candidates(x, channel_axis)
    elif is_depthwise or x.shape[channel_axis] != kernels.shape[-2]:
        # A shared input needs no groups, unless the layer itself has some.
        x = tf.concat([x] * candidate_count, channel_axis)
    kernel = _merge_candidates(kernels, kernel_axis)
    convolve = getattr(tf.raw_ops, op.type)
    outputs = convolve(input=x, filter=kernel, **options)
    return _split_candidates(outputs, channel_axis, candidate_count)


def _convert_host_call(
    op: tf.Operation, inputs: list[Tensor], is_stacked: list[bool], candidate_count: int | Tensor
) -> Tensor | None:
    """Pass all candidates' copies of the batch to `call_on_host`'s function in one call.

    The function takes any number of copies. The result has the shape (candidates, entries).
    """
    if HOST_CALL_NAME not in op.name:
        return None
    arguments = []
    for x, x_is_stacked in zip(inputs, is_stacked, strict=True):
        if x_is_stacked:
            arguments.append(_merge_candidates(x, axis=0))
        else:
            # After an earlier call of NumPy, the number of candidates is a tensor.
            multiples = [candidate_count] + [1] * (x.shape.rank - 1)
            arguments.append(tf.tile(x, multiples))
    outputs = tf.raw_ops.PyFuncStateless(
        input=arguments, token=op.get_attr("token"), Tout=op.get_attr("Tout"), name=HOST_CALL_NAME
    )
    return tf.reshape(outputs[0], (candidate_count, -1))


def _merge_candidates(stack: Tensor, axis: int) -> Tensor:
    """Lay the candidates' tensors end to end along one of their own axes.

    The shape (candidates, ..., n, ...) becomes (..., candidates * n, ...).
    """
    candidate_count, *shape = keras.ops.shape(stack)
    shape[axis] *= candidate_count
    if axis != 0:
        stack = keras.ops.moveaxis(stack, 0, axis)
    return tf.reshape(stack, shape)


def _split_candidates(merged: Tensor, axis: int, candidate_count: int | Tensor) -> Tensor:
    """Turn the shape (..., candidates * n, ...) into (candidates, ..., n, ...)."""
    shape = keras.ops.shape(merged)
    size_for_each = shape[axis] // candidate_count
    split = tf.reshape(merged, [*shape[:axis], candidate_count, size_for_each, *shape[axis + 1 :]])
    return keras.ops.moveaxis(split, axis, 0)
