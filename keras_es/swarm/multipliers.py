"""Each walker's own sigma and learning rate, as multipliers on the model's.

Being multipliers, they leave schedules and callbacks in force. Every table here has two columns:
one for sigma, and one for the learning rate.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Key, Tensor
from keras_es.sampling import noise
from keras_es.swarm.settings import Swarm

# The columns.
SIGMA = 0
RATE = 1

# Where no range is given: the factors from the model's own values within which the walkers start,
# and those within which they stay.
_FIRST_FACTORS = np.array([3.0, 30.0])
_FURTHEST_FACTORS = np.array([100.0, 1000.0])
# The largest ratio between the first values of two neighbours, so that few walkers lie close.
_NEIGHBOUR_RATIO = 2.65
_GOLDEN_RATIO = 0.618034


class Ranges(NamedTuple):
    """The limits of the multipliers. Row 0 of a table has the lowest, and row 1 the highest."""

    first: np.ndarray  # (2, 2): where the walkers start
    bounds: np.ndarray  # (2, 2): how far they may go
    has_rates: bool  # whether the learning rate varies between walkers

    @property
    def spreads_rates(self) -> bool:
        """Whether the walkers start with different learning rates."""
        return bool(self.first[0, RATE] < self.first[1, RATE])


def make_multiplier_ranges(
    swarm: Swarm, sigma: float, learning_rate: float, searches: bool
) -> Ranges:
    """Turns the swarm's ranges into multipliers on the model's own `sigma` and `learning_rate`.

    If the swarm `searches`, a value varies even where the user has given no range for it.
    """
    if swarm.learning_rate_range and not learning_rate > 0:
        raise ValueError(
            "`learning_rate_range` scales the optimizer's learning rate, so that must start above "
            f"0. Start a warm-up from a small number. Received: learning_rate={learning_rate}"
        )

    def make_table(default_factors: np.ndarray) -> np.ndarray:
        factors = default_factors if searches else np.ones(2)
        table = np.stack([1 / factors, factors])
        if swarm.sigma_range:
            table[:, SIGMA] = np.divide(swarm.sigma_range, sigma)
        if swarm.learning_rate_range:
            table[:, RATE] = np.divide(swarm.learning_rate_range, learning_rate)
        return table.astype(keras.config.floatx())

    gaps = min(swarm.walkers - 1, 8)  # between neighbours
    first_factors = np.minimum(_FIRST_FACTORS, _NEIGHBOUR_RATIO ** (gaps / 2))
    return Ranges(
        first=make_table(first_factors),
        bounds=make_table(_FURTHEST_FACTORS),
        has_rates=searches or bool(swarm.learning_rate_range),
    )


def spread_evenly(limits: np.ndarray, walkers: int) -> np.ndarray:
    """Multipliers of shape (walkers + 1, 2), evenly spaced on a log scale within the `limits`.

    The elite's come last, and lie in the middle.
    """
    table = np.geomspace(limits[0], limits[1], walkers)
    # Shuffle the sigmas, so that a large one does not always come with a large rate.
    order = np.argsort(np.arange(walkers) * _GOLDEN_RATIO % 1)
    table[:, SIGMA] = table[order, SIGMA]
    middle = np.sqrt(limits.prod(0))
    return np.vstack([table, middle]).astype(limits.dtype)


def jitter_clones(
    key: Key, multipliers: Tensor, is_clone: Tensor, jitter: float, bounds: Tensor
) -> Tensor:
    """Scales each clone's row of `multipliers` by random factors from 1 / `jitter` to `jitter`."""
    powers = ops.cast(2 * noise.uniform(key, tuple(multipliers.shape)) - 1, multipliers.dtype)
    jittered = clip_to_bounds(multipliers * jitter**powers, bounds)
    return ops.where(is_clone[:, None], jittered, multipliers)


def clip_to_bounds(multipliers: Tensor, bounds: Tensor) -> Tensor:
    """Keeps multipliers of shape (rows, 2) within `Ranges.bounds`."""
    return ops.minimum(ops.maximum(multipliers, bounds[0]), bounds[1])
