"""Hides the variables' constraints from a strategy that learns a full covariance.

Such a strategy is misled if its candidates or its mean are moved after it has drawn them. So its
mean may lie beyond a constraint, and the network holds the nearest weights that are allowed. A
candidate is scored where the constraints put it, and pays a penalty for the distance from there
(Hansen 2016, arXiv 1604.00772, appendix B).
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree
from keras_es.graph.network import PureNetwork
from keras_es.sampling.shaping import demote_non_finite


class Repair(NamedTuple):
    """A step's candidates, once they have been moved to within the constraints."""

    noise: list[Tensor]  # which leads to them from the network's weights
    distances: Tensor  # (candidates,): the square of each move, over the mean square of the noise

    def penalize(self, scores: Tensor) -> Tensor:
        """A move as long as the noise costs the scores' interquartile range. Failures stay."""
        ordered = ops.sort(demote_non_finite(scores))
        size = scores.shape[0]
        spread = ordered[3 * size // 4] - ordered[size // 4]
        spread = ops.where(spread > 0, spread, ordered[-1] - ordered[0])
        spread = ops.where(spread > 0, spread, 1.0)
        return scores - ordered[-1] - ops.cast(self.distances, scores.dtype) * spread


class Move(NamedTuple):
    """A step of the mean. Each field has a tensor for each trainable variable."""

    gradients: list[Tensor]  # minus the step of the network's weights
    overshoot: list[Tensor]  # the new mean, less the new weights


class Boundary:
    """The constraints in one step. `overshoot` is the strategy's mean, less the weights.

    Noise is a list with a tensor of (candidates, *shape) for each trainable variable.
    """

    def __init__(self, pure: PureNetwork, weights: list[Tensor], overshoot: list[Tensor]) -> None:
        self._constrain = pure.constrain
        self._weights = weights
        allowed = pure.constrain(weights)  # a new network may break its own constraints
        self._mean = keras.tree.map_structure(ops.add, allowed, overshoot)

    def repair(self, noise: Tree, sigma: Tensor) -> Repair:
        """Finds where the constraints put the candidates that have this noise around the mean."""
        drawn = []
        for mean, stack in zip(self._mean, noise, strict=True):
            drawn.append(mean + ops.cast(sigma * stack, mean.dtype))
        allowed = backend.map_rows(self._constrain, drawn)

        def to_noise(candidates: Tensor, origin: Tensor) -> Tensor:
            return ops.divide_no_nan(ops.cast(candidates - origin, sigma.dtype), sigma)

        corrections = keras.tree.map_structure(to_noise, allowed, drawn)
        distances = ops.divide_no_nan(_sum_squares(corrections), ops.mean(_sum_squares(noise)))
        return Repair(keras.tree.map_structure(to_noise, allowed, self._weights), distances)

    def move(self, gradients: list[Tensor]) -> Move:
        """Moves the mean by minus the strategy's `gradients`."""
        mean = keras.tree.map_structure(ops.subtract, self._mean, gradients)
        allowed = self._constrain(mean)
        return Move(
            gradients=keras.tree.map_structure(ops.subtract, self._weights, allowed),
            overshoot=keras.tree.map_structure(ops.subtract, mean, allowed),
        )


def _sum_squares(stacks: list[Tensor]) -> Tensor:
    """Each candidate's sum of squares over all variables, as (candidates,)."""
    rows = [ops.reshape(stack, (stack.shape[0], -1)) for stack in stacks]
    return ops.sum(ops.square(ops.concatenate(rows, 1)), 1)
