"""The fractal rule (Hernández Cerezo and Duran Ballester 2018, arXiv 1803.05049).

Each vector has an entry for every walker, with the elite last.
"""

import numpy as np
from keras import ops

from keras_es.core import noise
from keras_es.core.types import Key, Tensor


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
