"""The seeds that a user's NumPy function gets: one for each row."""

import numpy as np
from keras import ops

from keras_es.core import Key, Tensor
from keras_es.sampling import noise


def draw_row_seeds(key: Key, rows: int | Tensor, start: int | Tensor = 0) -> Tensor:
    """int32 seeds of shape (rows,), none negative, for the rows from `start` on."""
    row_indices = ops.arange(rows, dtype="int") + ops.cast(start, "int")
    words = noise.fold_in(key, row_indices).low
    return ops.cast(ops.right_shift(words, np.uint32(1)), "int32")


def key_of_state(state: Tensor) -> Key:
    """The key that a `SeedGenerator`'s state, of shape (2,), stands for."""
    high, low = ops.unstack(ops.cast(state, "uint32"), 2)
    return noise.fold_in(Key(high, low), 0)
