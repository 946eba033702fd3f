"""Each walker's own sigma and learning rate, as the two columns of a table of multipliers.

Being multipliers, they leave schedules and callbacks in force.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import noise
from keras_es.core.types import Key, Tensor
from keras_es.features.swarm.settings import Swarm

# Where no range is given: for sigma and for the rate, how far from the model's own the walkers
# start, and how far they may go.
_FIRST, _FURTHEST = np.array([3.0, 30.0]), np.array([100.0, 1000.0])
_RATIO = 2.65  # the most between the first values of two neighbours, so that few walkers lie close


class Ranges(NamedTuple):
    """The lowest multipliers in row 0, and the highest in row 1."""

    first: np.ndarray
    bounds: np.ndarray
    has_rates: bool


def ranges(swarm: Swarm, sigma: float, learning_rate: float, searches: bool) -> Ranges:
    """Given the model's own values. If the swarm `searches`, a value needs no range to vary."""
    if swarm.learning_rate_range and not learning_rate > 0:
        raise ValueError(
            "`learning_rate_range` scales the optimizer's learning rate, so that must start above "
            f"0. Start a warm-up from a small number. Received: learning_rate={learning_rate}"
        )
    pairs = ((swarm.sigma_range, sigma), (swarm.learning_rate_range, learning_rate))

    def table(factors: np.ndarray) -> np.ndarray:
        columns = [
            np.divide(ends, own) if ends else (1 / factor, factor)
            for (ends, own), factor in zip(pairs, factors if searches else (1, 1), strict=True)
        ]
        return np.stack(columns, 1).astype(keras.config.floatx())

    start = np.minimum(_FIRST, _RATIO ** (min(swarm.walkers - 1, 8) / 2))
    return Ranges(table(start), table(_FURTHEST), searches or bool(swarm.learning_rate_range))


def first(limits: np.ndarray, walkers: int) -> np.ndarray:
    """Spread evenly on a log scale; the elite's, last, are in the middle."""
    table = np.geomspace(limits[0], limits[1], walkers)
    # In another order, so that a large sigma does not always come with a large rate.
    table[:, 0] = table[np.argsort(np.arange(walkers) * 0.618034 % 1), 0]
    return np.vstack([table, np.sqrt(limits.prod(0))]).astype(limits.dtype)


def jittered(key: Key, table: Tensor, cloned: Tensor, jitter: float, limits: Tensor) -> Tensor:
    powers = ops.cast(2 * noise.uniform(key, tuple(table.shape)) - 1, table.dtype)
    moved = ops.minimum(ops.maximum(table * jitter**powers, limits[0]), limits[1])
    return ops.where(cloned[:, None], moved, table)
