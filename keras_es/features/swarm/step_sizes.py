"""Each walker's own sigma and learning rate, as the two columns of a table of multipliers.

Being multipliers, they leave schedules and callbacks in force.
"""

import keras
import numpy as np
from keras import ops

from keras_es.core import noise
from keras_es.core.types import Key, Tensor
from keras_es.features.swarm.settings import Swarm


def bounds(swarm: Swarm, sigma: float, learning_rate: float) -> np.ndarray:
    """The lowest multipliers in row 0 and the highest in row 1, given the model's own values."""
    if swarm.learning_rate_range and not learning_rate > 0:
        raise ValueError(
            "`learning_rate_range` scales the optimizer's learning rate, so that must start above "
            f"0. Start a warm-up from a small number. Received: learning_rate={learning_rate}"
        )
    pairs = ((swarm.sigma_range, sigma), (swarm.learning_rate_range, learning_rate))
    columns = [np.divide(ends, own) if ends else np.ones(2) for ends, own in pairs]
    return np.stack(columns, 1).astype(keras.config.floatx())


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
