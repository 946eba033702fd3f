"""Keeps a backward pass in float16 from underflowing, by a dynamic scale on the loss.

The scale is a part of the state, and not the `LossScaleOptimizer`'s: the later stages of a step
need the true gradient, and each walker of a swarm needs a scale of its own.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor, compat, trees

_FIRST_SCALE = 2.0**15
_LARGEST_SCALE = 2.0**24
_GROWTH = 2.0 ** (1 / 500)  # in each step without an overflow
_DECLINE = 1 / 4


class Unscaled(NamedTuple):
    gradients: list[Tensor]
    next_scale: Tensor


def is_needed(network: keras.Model) -> bool:
    return any(layer.compute_dtype == "float16" for layer in compat.layers_of(network))


def init() -> Tensor:
    return ops.full((), _FIRST_SCALE, "float32")


def unscale(gradients: list[Tensor], scale: Tensor) -> Unscaled:
    """Divides by the scale. After an overflow the gradients are zero, and the scale falls.

    What overflows at a scale of 1 is passed on, so that the step is skipped with a warning.
    """
    has_overflowed = ops.logical_and(ops.logical_not(trees.all_finite(gradients)), scale > 1)
    unscaled = []
    for gradient in gradients:
        divided = ops.where(has_overflowed, 0.0, ops.cast(gradient, "float32") / scale)
        unscaled.append(ops.cast(divided, gradient.dtype))
    next_scale = scale * ops.where(has_overflowed, _DECLINE, _GROWTH)
    return Unscaled(unscaled, ops.clip(next_scale, 1.0, _LARGEST_SCALE))
