"""How large noise should be, where sigma is given for units and not for weights."""

import math

from keras import ops

from keras_es.core.types import Tensor

# How far a variable that is still zero, such as a new bias, is taken to move its units.
_LEAST_EFFECT = 0.5
# Noise shrinks with a pre-activation that is small, or it would swamp targets near 0.001.
_LEAST_SPREAD, _MOST_SPREAD = 1e-4, 1.0


def of_units(spread: Tensor) -> Tensor:
    """For a pre-activation with this standard deviation."""
    return ops.clip(spread, _LEAST_SPREAD, _MOST_SPREAD)


def of_variable(weight: Tensor) -> Tensor:
    """For a variable about which nothing is known but its own size."""
    fan_in = math.prod(weight.shape[:-1])
    return ops.sqrt(ops.mean(ops.square(weight)) + _LEAST_EFFECT**2 / fan_in)
