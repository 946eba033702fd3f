"""The terms of a loss that belong to no example: regularisers and `add_loss`."""

import keras
from keras import ops

from keras_es.core.types import Tensor
from keras_es.network.passes import Scope

_SEPARABLE = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def is_separable(variable: keras.Variable) -> bool:
    """Whether the variable's regulariser is a sum of one term for each weight."""
    return type(variable.regularizer) in _SEPARABLE


def joint_penalty(scope: Scope, variables: list[keras.Variable]) -> Tensor | None:
    """The sum of a pass's `add_loss` terms and other regularisers; None if it has none."""
    terms = scope.losses + [
        variable.regularizer(variable.value)
        for variable in variables
        if variable.regularizer is not None and not is_separable(variable)
    ]
    return sum(ops.cast(ops.sum(term), keras.config.floatx()) for term in terms) if terms else None


def separable_slope(variable: keras.Variable, weight: Tensor, sigma: Tensor) -> Tensor:
    """(r(w + sigma) - r(w - sigma)) / (2 sigma) for each weight w, where r is its L1 and L2 term.

    That is what mirrored +-1 noise would estimate on average. NoiseSpec it would add the noise of
    every other weight, which for a common L2 factor is far larger than the data's own signal.
    """
    if not is_separable(variable):
        return ops.zeros_like(weight)
    l1, l2 = (float(getattr(variable.regularizer, name, 0.0)) for name in ("l1", "l2"))
    return l1 * ops.clip(weight / sigma, -1.0, 1.0) + 2 * l2 * weight
