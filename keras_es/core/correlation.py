"""The sum of a convolution's patches times their credit, in the form that every backend can run."""

from collections.abc import Sequence

from keras import ops

from keras_es.core.types import Tensor


def correlate(
    x: Tensor, maps: Tensor, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Tensor:
    """With the examples as channels, strides and dilations change places."""
    x, maps = ops.swapaxes(x, 0, -1), ops.moveaxis(maps, 0, -2)
    kernel = ops.conv(x, maps, dilations, data_format="channels_last", dilation_rate=strides)
    return ops.moveaxis(kernel, 0, -2)
