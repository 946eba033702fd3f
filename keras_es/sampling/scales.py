"""How large noise should be, where sigma is given for units and not for weights."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import zero_non_finite

# How far a variable that is still zero, such as a new bias, is taken to move its units.
_MIN_EFFECT = 0.5
# Noise shrinks with a pre-activation that is small, or it would swamp targets near 0.001.
_MIN_STD = 1e-4
_MAX_STD = 1.0
# Noise on units is at least as large as a change of their kernel by this share of itself.
_WEIGHT_SHARE = 1 / 8


class Extent(NamedTuple):
    """How large a layer's pre-activation is, as three scalars."""

    std: Tensor
    size: Tensor  # its root mean square
    expected: Tensor  # the root mean square that random weights of the kernel's size would give


def of_units(extent: Extent, share: Tensor = _WEIGHT_SHARE) -> Tensor:
    """The size of the noise on a layer's pre-activation, where sigma is 1.

    It is the pre-activation's `std`, within limits. But it is at least what would change the kernel
    by `share` of itself, since noise of size 1 would be lost in outputs near a million.
    """
    limited_std = ops.clip(extent.std, _MIN_STD, _MAX_STD)
    return ops.maximum(limited_std, share * extent.expected)


def of_layers(extents: Iterable[Extent]) -> list[Tensor]:
    """The size of the noise on each of several layers that are perturbed at once.

    The extents are in the order of the layers' calls. A large layer gets as much noise as earlier
    ones send through it. Less would drown its own estimate, and more would drown theirs.
    """
    noise_sizes = []
    share = _WEIGHT_SHARE
    for extent in extents:
        noise_size = of_units(extent, ops.cast(share, extent.size.dtype))
        noise_sizes.append(noise_size)
        relative_size = noise_size / ops.maximum(extent.size, noise_size)
        share = ops.minimum(ops.cast(share, relative_size.dtype), relative_size)
    return noise_sizes


def of_variable(weight: Tensor, spreads: tuple[Tensor, Tensor] | None) -> Tensor:
    """The size of the noise on a variable without a rule: its root mean square, with a floor.

    `spreads` has the `spread` of its layer's input and of its output, where those are known. Noise
    that suits activations near 1 would swamp those near 0.01, and every later layer too.
    """
    fan_in = math.prod(weight.shape[:-1])
    floor = _MIN_EFFECT / math.sqrt(fan_in)
    if spreads is not None:
        input_spread, output_spread = spreads
        if len(weight.shape) > 1:  # a kernel's noise is multiplied by the inputs
            floor /= ops.maximum(input_spread, 1.0)
        # The inputs speak for a layer whose output starts near zero.
        activation_size = ops.maximum(output_spread, _WEIGHT_SHARE * input_spread)
        activation_size = ops.maximum(activation_size, _MIN_STD)
        floor = ops.cast(ops.minimum(activation_size, floor), weight.dtype)
    return ops.sqrt(ops.mean(ops.square(weight)) + floor**2)


def root_mean_square(x: Tensor) -> Tensor:
    """The root mean square of all entries. Those that are not finite count as 0."""
    x = ops.cast(zero_non_finite(x), keras.config.floatx())
    return ops.sqrt(ops.mean(ops.square(x)))


def spread(x: Tensor) -> Tensor:
    """The standard deviation of all entries; or 1 where they are equal."""
    x = ops.cast(zero_non_finite(x), keras.config.floatx())
    std = ops.std(x)
    return ops.where(std > 0, std, 1.0)
