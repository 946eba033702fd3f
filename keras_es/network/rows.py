"""Tests on real numbers: whether one example's rows reach another's."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor, Tree

# Repeating these is far quicker than drawing more. No side of a tensor is likely to be this prime.
_NOISE = np.random.default_rng(0).standard_normal(65_537, "float32")


def same_rows(first: Tree, second: Tree, rows: np.ndarray) -> bool:
    """Whether two trees of per-example tensors agree on the chosen examples."""
    for a, b in zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(value, "float32")) for value in (a, b))
        if a.shape[:1] == rows.shape:
            a, b = a[rows], b[rows]
        if not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True


def rows_stay_apart(predict: Callable[[np.ndarray], Tree], size: int) -> bool:
    """Whether `predict`, which nudges the chosen examples, leaves the others' predictions alone."""
    even, first_half = np.arange(size) % 2 == 0, np.arange(size) < size // 2
    plain = predict(np.zeros_like(even))
    return all(same_rows(plain, predict(rows), ~rows) for rows in (even, first_half))


def nudge(z: Tensor, rows: np.ndarray, axis: int = 0) -> Tensor:
    """A large random movement of the chosen rows of a pre-activation."""
    noise = np.resize(_NOISE, z.shape)
    noise *= rows.reshape(-1, *[1] * (noise.ndim - axis - 1))
    return ops.cast(noise, z.dtype) * (1 + ops.abs(z))
