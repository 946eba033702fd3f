"""The terms of a loss that belong to no example: regularisers and `add_loss` terms.

L1 and L2 are separable: they are sums of one term for each weight, so their gradient is known
without sampling. All other terms make up the joint penalty, which candidates have to be scored on.
"""

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.core.compat import Scope

_SEPARABLE = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def sum_joint_penalty(scope: Scope, variables: list[keras.Variable]) -> Tensor | None:
    """The sum of a pass's `add_loss` terms and inseparable regularisers; None if it has none."""
    terms = list(scope.losses)
    for variable in variables:
        if variable.regularizer is not None and not _is_separable(variable):
            terms.append(variable.regularizer(variable.value))
    if not terms:
        return None
    return sum(ops.cast(ops.sum(term), keras.config.floatx()) for term in terms)


def separable_gradient(variable: keras.Variable, weight: Tensor, sigma: Tensor) -> Tensor:
    """The smoothed gradient of the variable's L1 and L2 term r, in the shape of `weight`.

    It is (r(w + sigma) - r(w - sigma)) / (2 sigma) for each weight w, which is what mirrored +-1
    noise would estimate on average. Sampling it would add the noise of every other weight, which
    for a common L2 factor is far larger than the data's own signal.
    """
    if not _is_separable(variable):
        return ops.zeros_like(weight)
    l1 = float(getattr(variable.regularizer, "l1", 0.0))
    l2 = float(getattr(variable.regularizer, "l2", 0.0))
    return l1 * ops.clip(weight / sigma, -1.0, 1.0) + 2 * l2 * weight


def _is_separable(variable: keras.Variable) -> bool:
    """Whether the variable's regulariser is a sum of one term for each weight."""
    return type(variable.regularizer) in _SEPARABLE
