"""The noise of a `Sampling` with a `transform`. Unlike other noise, it is held whole."""

import math

import keras
import numpy as np
from keras import ops

from keras_es.core import Key, Tensor
from keras_es.sampling import noise
from keras_es.sampling.candidates import NoiseSpec
from keras_es.sources import Request

# An estimate of how many matrices of the transform's size a step holds: the old state and the new,
# the transform, and the terms of its update.
_MATRICES_IN_A_STEP = 6


def draw(
    spec: NoiseSpec, shapes: tuple[tuple[int, ...], ...], key: Key, transform: Tensor
) -> list[Tensor]:
    """Each candidate's `transform @ z`, cut into (candidates, *shape) for each of the shapes."""
    keys = noise.fold_in(key, np.arange(spec.size, dtype="int32"))
    (z,) = noise.draw(keys, [(transform.shape[1],)], spec.distribution)
    rows = ops.matmul(ops.cast(z, transform.dtype), ops.transpose(transform))
    stacks = []
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape)
        stacks.append(ops.reshape(rows[:, start:stop], (spec.size, *shape)))
        start = stop
    return stacks


def check_budget(strategy_name: str, weight_count: int, request: Request) -> None:
    """Refuses a transform whose matrices alone would exceed the user's `memory_budget`."""
    matrices = _MATRICES_IN_A_STEP
    if request.swarm is not None:
        matrices += 2 * request.swarm.walkers  # the old state and the new
    needed = matrices * weight_count**2 * np.dtype(keras.config.floatx()).itemsize
    if request.memory_budget is not None and needed > request.memory_budget:
        raise ValueError(
            f"`{strategy_name}` needs about {needed:,} bytes for the covariance of "
            f"{weight_count:,} weights, which is more than `memory_budget`. Use `SepCMA`, which "
            "keeps only its diagonal, or raise the budget. "
            f"Received: memory_budget={request.memory_budget:,}"
        )
