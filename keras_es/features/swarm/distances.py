"""Distances between walkers. Each takes two stacks of as many walkers, and pairs them by row."""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.types import Tensor, Tree


class Distance(NamedTuple):
    between: Callable[[Tree, Tree], Tensor]
    of_weights: bool = False  # else it is given predictions, or behaviours


def euclidean(first: Tree, second: Tree) -> Tensor:
    return ops.sqrt(sum(_squared_distances(first, second)))


def weights(first: Tree, second: Tree) -> Tensor:
    """The mean over variables of the Euclidean distance."""
    return ops.mean(ops.sqrt(ops.stack(_squared_distances(first, second))), 0)


def wasserstein(first: Tree, second: Tree) -> Tensor:
    """The mean over examples of the work to move one distribution onto the other, along classes."""
    return sum(
        ops.mean(ops.sum(ops.abs(ops.cumsum(p - q, -1)), -1), -1)
        for p, q in _distributions(first, second)
    )


def entropy(first: Tree, second: Tree) -> Tensor:
    """max(H(p, q), H(q, p)), where H is the mean over examples of 1 + sum_k ln(2 - p_k^q_k)."""

    def cross(p: Tensor, q: Tensor) -> Tensor:
        return ops.mean(1 + ops.sum(ops.log(2 - ops.power(p, q)), -1), -1)

    return sum(ops.maximum(cross(p, q), cross(q, p)) for p, q in _distributions(first, second))


NAMES = {
    "predictions": Distance(euclidean),
    "weights": Distance(weights, of_weights=True),
    "wasserstein": Distance(wasserstein),
    "entropy": Distance(entropy),
}


def from_function(function: Callable[[Tree, Tree], Tensor]) -> Distance:
    def one(pair: tuple[Tree, Tree]) -> Tensor:
        result = ops.convert_to_tensor(function(*pair))
        if len(result.shape):
            raise ValueError(
                "The swarm's `distance` must give one number for two walkers. Take a mean or a "
                f"sum in it. Received: a result of shape {tuple(result.shape)}"
            )
        return ops.cast(result, keras.config.floatx())

    return Distance(lambda first, second: backend.map_rows(one, (first, second)))


def _pairs(first: Tree, second: Tree) -> list[tuple[Tensor, Tensor]]:
    dtype, leaves = keras.config.floatx(), map(keras.tree.flatten, (first, second))
    return [(ops.cast(a, dtype), ops.cast(b, dtype)) for a, b in zip(*leaves, strict=True)]


def _squared_distances(first: Tree, second: Tree) -> list[Tensor]:
    return [
        ops.sum(ops.reshape(ops.square(a - b), (a.shape[0], -1)), 1)
        for a, b in _pairs(first, second)
    ]


def _distributions(first: Tree, second: Tree) -> list[tuple[Tensor, Tensor]]:
    return [(_probabilities(a), _probabilities(b)) for a, b in _pairs(first, second)]


def _probabilities(outputs: Tensor) -> Tensor:
    """As (walkers, examples, classes). Outputs that are not probabilities are taken for logits."""
    classes = outputs.shape[-1] if ops.ndim(outputs) > 2 else 1
    given = logits = ops.reshape(outputs, (outputs.shape[0], -1, classes))
    if classes == 1:
        given, logits = (ops.concatenate([zero, given], -1) for zero in (1 - given, 0 * given))
    valid = ops.logical_and(ops.min(given, -1) >= 0, ops.abs(ops.sum(given, -1) - 1) < 0.02)
    return ops.where(ops.all(valid, 1)[:, None, None], given, ops.softmax(logits))
