"""The fractal rule (Hernández Cerezo and Duran Ballester 2018, arXiv 1803.05049).

Each vector has the shape (walkers + 1,): an entry for each moving walker, and the elite's last.
A distance takes two trees of stacks, of shape (rows, ...), pairs them by row, and gives (rows,).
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
    # Measure from the largest, so that equal values give exact zeros. Scale, so that squares fit.
    largest = ops.max(ops.where(alive, values, -np.inf))
    gaps = ops.where(alive, values - largest, 0.0)
    gaps = ops.divide_no_nan(gaps, ops.max(ops.abs(gaps)))
    mean = ops.divide_no_nan(ops.sum(gaps), count)
    deviations = ops.where(alive, gaps - mean, 0.0)
    variance = ops.divide_no_nan(ops.sum(ops.square(deviations)), count)
    z = ops.divide_no_nan(deviations, ops.sqrt(variance))
    return ops.where(z > 0, 1 + ops.log1p(ops.abs(z)), ops.exp(z))


def log_virtual_reward(
    rewards: Tensor, distances: list[Tensor], alive: Tensor, balance: float
) -> Tensor:
    """ln(R(reward)^balance * R(distance) * ...), where R is `relativize`.

    Without the logarithm, a large balance would overflow.
    """
    total = balance * ops.log(relativize(rewards, alive))
    for distance in distances:
        usable = ops.logical_and(alive, ops.isfinite(distance))
        total += ops.log(relativize(distance, usable))
    return total


def clone_probability(walker: Tensor, companion: Tensor) -> Tensor:
    """clip((V_c - V) / V, 0, 1), from the logarithms of the two virtual rewards."""
    return ops.clip(ops.expm1(companion - walker), 0.0, 1.0)


def draw_companions(key: Key, alive: Tensor) -> Tensor:
    """For each walker, the index of another living one at random; the elite's if there is none."""
    size = alive.shape[0]
    elite = size - 1.0
    lives = ops.cast(alive, "float32")
    living_indices = ops.sort(ops.where(alive, ops.arange(size, dtype="float32"), elite))
    other_living = ops.sum(lives) - lives  # how many each walker can choose from
    # Draw a rank among the living, counted from 1. A living walker skips its own rank.
    ranks = ops.ceil(noise.uniform(key, (size,)) * other_living)
    own_ranks = ops.cumsum(lives)
    ranks += lives * ops.cast(ranks >= own_ranks, "float32")
    drawn = ops.take(living_indices, ops.cast(ops.maximum(ranks - 1, 0.0), "int32"))
    return ops.cast(ops.where(other_living > 0, drawn, elite), "int32")


def draw_sources(key: Key, log_virtual: Tensor, alive: Tensor) -> Tensor:
    """The index that each moving walker takes its state from, as (walkers,).

    That is its own, unless it clones. The dead always clone.
    """
    companions = draw_companions(noise.fold_in(key, 0), alive)
    chance = clone_probability(log_virtual, ops.take(log_virtual, companions))
    chance = ops.where(ops.take(alive, companions), chance, 0.0)
    chance = ops.where(alive, chance, 1.0)
    clones = noise.uniform(noise.fold_in(key, 1), tuple(alive.shape)) < chance
    own_indices = np.arange(alive.shape[0], dtype="int32")
    return ops.where(clones, companions, own_indices)[:-1]


class Distance(NamedTuple):
    """A way to tell how far apart two walkers are."""

    between: Callable[[Tree, Tree], Tensor]
    of_weights: bool = False  # else it is given predictions, or behaviours


def euclidean(first: Tree, second: Tree) -> Tensor:
    """The Euclidean distance, over all leaves together."""
    return ops.sqrt(sum(_squared_distances(first, second)))


def mean_euclidean(first: Tree, second: Tree) -> Tensor:
    """The mean over variables of the Euclidean distance."""
    by_variable = ops.sqrt(ops.stack(_squared_distances(first, second)))
    return ops.mean(by_variable, 0)


def wasserstein(first: Tree, second: Tree) -> Tensor:
    """The mean over examples of the work to move one distribution onto the other, along classes."""
    total = 0
    for a, b in _pair_leaves(first, second):
        carried = ops.cumsum(_to_probabilities(a) - _to_probabilities(b), -1)
        work = ops.sum(ops.abs(carried), -1)  # (rows, examples)
        total += ops.mean(work, -1)
    return total


def entropy(first: Tree, second: Tree) -> Tensor:
    """max(H(p, q), H(q, p)), where H is the mean over examples of 1 + sum_k ln(2 - p_k^q_k)."""

    def cross_entropy(p: Tensor, q: Tensor) -> Tensor:
        return ops.mean(1 + ops.sum(ops.log(2 - ops.power(p, q)), -1), -1)

    total = 0
    for a, b in _pair_leaves(first, second):
        p = _to_probabilities(a)
        q = _to_probabilities(b)
        total += ops.maximum(cross_entropy(p, q), cross_entropy(q, p))
    return total


DISTANCES = {
    "predictions": Distance(euclidean),
    "weights": Distance(mean_euclidean, of_weights=True),
    "wasserstein": Distance(wasserstein),
    "entropy": Distance(entropy),
}


def wrap_distance(function: Callable[[Tree, Tree], Tensor]) -> Distance:
    """Makes a `Distance` of a user's function, which compares only two walkers at a time."""

    def measure_pair(pair: tuple[Tree, Tree]) -> Tensor:
        result = ops.convert_to_tensor(function(*pair))
        if len(result.shape):
            raise ValueError(
                "The swarm's `distance` must give one number for two walkers. Take a mean or a "
                f"sum in it. Received: a result of shape {tuple(result.shape)}"
            )
        return ops.cast(result, keras.config.floatx())

    return Distance(lambda first, second: backend.map_rows(measure_pair, (first, second)))


def _pair_leaves(first: Tree, second: Tree) -> list[tuple[Tensor, Tensor]]:
    """The matching leaves of two trees, as floats."""
    dtype = keras.config.floatx()
    pairs = zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True)
    return [(ops.cast(a, dtype), ops.cast(b, dtype)) for a, b in pairs]


def _squared_distances(first: Tree, second: Tree) -> list[Tensor]:
    """For each leaf, the squared Euclidean distances as (rows,)."""
    distances = []
    for a, b in _pair_leaves(first, second):
        squares = ops.reshape(ops.square(a - b), (a.shape[0], -1))
        distances.append(ops.sum(squares, 1))
    return distances


def _to_probabilities(outputs: Tensor) -> Tensor:
    """Gives (rows, examples, classes). Outputs that are not probabilities are taken for logits."""
    classes = outputs.shape[-1] if ops.ndim(outputs) > 2 else 1
    outputs = ops.reshape(outputs, (outputs.shape[0], -1, classes))
    as_probabilities = outputs
    as_logits = outputs
    if classes == 1:  # one output stands for the second of two classes
        as_probabilities = ops.concatenate([1 - outputs, outputs], -1)
        as_logits = ops.concatenate([0 * outputs, outputs], -1)
    is_nonnegative = ops.min(as_probabilities, -1) >= 0
    sums_to_one = ops.abs(ops.sum(as_probabilities, -1) - 1) < 0.02
    are_probabilities = ops.all(ops.logical_and(is_nonnegative, sums_to_one), 1)  # (rows,)
    return ops.where(are_probabilities[:, None, None], as_probabilities, ops.softmax(as_logits))
