"""How large noise should be, where sigma is given for units and not for weights."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import finite_part

# How far a variable that is still zero, such as a new bias, is taken to move its units.
_LEAST_EFFECT = 0.5
# Noise shrinks with a pre-activation that is small, or it would swamp targets near 0.001.
_LEAST_STD, _MOST_STD = 1e-4, 1.0
_WEIGHT_SHARE = 1 / 8


class Extent(NamedTuple):
    """How large a layer's pre-activation is."""

    std: Tensor
    size: Tensor  # its root mean square
    expected: Tensor  # what random weights of the kernel's size would make that


def of_units(extent: Extent, share: Tensor = _WEIGHT_SHARE) -> Tensor:
    """Its `std`, within limits; but at least what would change the kernel by `share` of itself.

    Noise of size 1 would be lost in outputs near a million.
    """
    return ops.maximum(ops.clip(extent.std, _LEAST_STD, _MOST_STD), share * extent.expected)


def of_layers(extents: Iterable[Extent]) -> list[Tensor]:
    """For layers that are perturbed at once, in the order of their calls.

    A large layer gets as much noise as earlier ones send through it. Less would drown its own
    estimate, and more would drown theirs.
    """
    units, share = [], _WEIGHT_SHARE
    for extent in extents:
        units.append(of_units(extent, ops.cast(share, extent.size.dtype)))
        own = units[-1] / ops.maximum(extent.size, units[-1])
        share = ops.minimum(ops.cast(share, own.dtype), own)
    return units


def root_mean_square(x: Tensor) -> Tensor:
    return ops.sqrt(ops.mean(ops.square(ops.cast(finite_part(x), keras.config.floatx()))))


def spread(x: Tensor) -> Tensor:
    """The standard deviation of all its entries; or 1 where they are equal."""
    x = ops.cast(finite_part(x), keras.config.floatx())
    std = ops.std(x)
    return ops.where(std > 0, std, 1.0)


def of_variable(weight: Tensor, spreads: tuple[Tensor, Tensor] | None) -> Tensor:
    """For a variable of which only its own size is known, and its layer's input and output.

    Noise that suits activations near 1 would swamp those near 0.01, and every later layer too.
    """
    least = _LEAST_EFFECT / math.sqrt(math.prod(weight.shape[:-1]))
    if spreads is not None:
        inputs, outputs = spreads
        if len(weight.shape) > 1:  # a kernel's noise is multiplied by the inputs
            least /= ops.maximum(inputs, 1.0)
        # The inputs speak for a layer whose output starts near zero.
        size = ops.maximum(ops.maximum(outputs, _WEIGHT_SHARE * inputs), _LEAST_STD)
        least = ops.cast(ops.minimum(size, least), weight.dtype)
    return ops.sqrt(ops.mean(ops.square(weight)) + least**2)
