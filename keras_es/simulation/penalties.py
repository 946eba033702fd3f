"""What the weights' regularisers take from a score in a simulator."""

from collections.abc import Callable

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.graph.network import PureNetwork, constrained
from keras_es.sampling.candidates import Candidates, Direction


def regularize_weights(pure: PureNetwork, weights: list[Tensor]) -> Tensor:
    """The sum of the regularisers on these trainable weights, as a scalar."""
    return _sum_regularizers(pure, weights.__getitem__)


def regularize_candidates(pure: PureNetwork, candidates: Candidates) -> Tensor:
    """The sum of the regularisers for each candidate, as (candidates,)."""

    def regularize(direction: Direction, sign: float) -> Tensor:
        def perturb_weight(index: int) -> Tensor:
            step_size = sign * candidates.sigmas[index]
            return candidates.weights[index] + step_size * direction[index].to_dense()

        return _sum_regularizers(pure, perturb_weight)

    def regularize_signs(direction: Direction) -> Tensor:
        return ops.stack([regularize(direction, sign) for sign in candidates.spec.signs])

    return ops.ravel(candidates.map(regularize_signs))


def _sum_regularizers(pure: PureNetwork, get_weight: Callable[[int], Tensor]) -> Tensor:
    """`get_weight(index)` is called only for the trainable weights that have a regulariser."""
    total = 0
    for index, variable in enumerate(pure.weights):
        if variable.regularizer:
            [weight] = constrained([variable], [get_weight(index)])
            total = total + ops.cast(variable.regularizer(weight), keras.config.floatx())
    return total
