"""The fractal rule (Hernández Cerezo and Duran Ballester 2018, arXiv 1803.05049).

Each vector has an entry for every walker, with the elite last. A distance takes two stacks of as
many walkers, and pairs them by row.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree
from keras_es.sampling import noise


def relativize(values: Tensor, alive: Tensor) -> Tensor:
    """With z the z-score among the living: e^z up to 0, and 1 + ln(1 + z) above. The dead get 1."""
    count = ops.sum(ops.cast(alive, values.dtype))
    # From the largest, so that equal values give exact zeros; then scaled, so that squares fit.
    gaps = ops.where(alive, values - ops.max(ops.where(alive, values, -np.inf)), 0.0)
    gaps = ops.divide_no_nan(gaps, ops.max(ops.abs(gaps)))
    gaps = ops.where(alive, gaps - ops.divide_no_nan(ops.sum(gaps), count), 0.0)
    z = ops.divide_no_nan(gaps, ops.sqrt(ops.divide_no_nan(ops.sum(ops.square(gaps)), count)))
    return ops.where(z > 0, 1 + ops.log1p(ops.abs(z)), ops.exp(z))


def log_virtual_reward(
    rewards: Tensor, distances: list[Tensor], alive: Tensor, balance: float
) -> Tensor:
    """ln(R(reward)^balance * R(distance) * ...): a large balance would overflow without the ln."""
    total = balance * ops.log(relativize(rewards, alive))
    for distance in distances:
        usable = ops.logical_and(alive, ops.isfinite(distance))
        total += ops.log(relativize(distance, usable))
    return total


def clone_probability(own: Tensor, companion: Tensor) -> Tensor:
    """clip((V_c - V) / V, 0, 1), from the logarithms of the two virtual rewards."""
    return ops.clip(ops.expm1(companion - own), 0.0, 1.0)


def companions(key: Key, alive: Tensor) -> Tensor:
    """For each walker, another one that lives, at random. Where there is none: the elite."""
    size, lives = alive.shape[0], ops.cast(alive, "float32")
    living = ops.sort(ops.where(alive, ops.arange(size, dtype="float32"), size - 1.0))
    choices = ops.sum(lives) - lives
    ranks = ops.ceil(noise.uniform(key, (size,)) * choices)  # among the living, from 1
    ranks += lives * ops.cast(ranks >= ops.cumsum(lives), "float32")  # past its own
    drawn = ops.take(living, ops.cast(ops.maximum(ranks - 1, 0.0), "int32"))
    return ops.cast(ops.where(choices > 0, drawn, size - 1.0), "int32")


def sources(key: Key, log_virtual: Tensor, alive: Tensor) -> Tensor:
    """Whose place each moving walker takes its state from: its own, unless it clones."""
    others = companions(noise.fold_in(key, 0), alive)
    chance = clone_probability(log_virtual, ops.take(log_virtual, others))
    chance = ops.where(alive, ops.where(ops.take(alive, others), chance, 0.0), 1.0)
    clones = noise.uniform(noise.fold_in(key, 1), tuple(alive.shape)) < chance
    return ops.where(clones, others, np.arange(alive.shape[0], dtype="int32"))[:-1]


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


DISTANCES = {
    "predictions": Distance(euclidean),
    "weights": Distance(weights, of_weights=True),
    "wasserstein": Distance(wasserstein),
    "entropy": Distance(entropy),
}


def distance_from(function: Callable[[Tree, Tree], Tensor]) -> Distance:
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
