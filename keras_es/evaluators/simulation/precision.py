"""A simulator's scores are float64, and a step's tensors are not. These carry them across."""

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor

# Between these, differences of scores can be summed and scaled in float32.
_SMALLEST_LEAD, _LARGEST_LEAD, _DEEPEST = 1e-20, 1e20, -1e30


def rounded(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(_rounded(values))


def remainder(value: np.ndarray) -> Tensor:
    """What `rounded` loses of a number."""
    near = np.float64(_rounded(value))
    return rounded(value - near if np.isfinite(near) else np.zeros(()))


def for_comparing(scores: np.ndarray) -> Tensor:
    """The scores less the best, so that no offset rounds their differences away.

    Scores that differ stay different, and in order. They keep their scale, unless the best one's
    lead is too large or too small to compute with.
    """
    finite = np.isfinite(scores)
    levels, places = np.unique(-scores[finite], return_inverse=True)
    with np.errstate(over="ignore"):
        gaps = np.maximum(levels[:1] - levels, np.finfo("float64").min)
        if len(gaps) > 1 and not _SMALLEST_LEAD <= (lead := -gaps[1]) <= _LARGEST_LEAD:
            gaps = gaps / lead * np.clip(lead, _SMALLEST_LEAD, _LARGEST_LEAD)
    gaps = _rounded(np.maximum(gaps, _DEEPEST))
    for level in range(1, len(gaps)):
        gaps[level] = min(gaps[level], _just_below(gaps[level - 1]))
    result = np.full(scores.shape, np.nan, gaps.dtype)
    result[finite] = gaps[places]
    return ops.convert_to_tensor(result)


def for_logs(scores: np.ndarray) -> Tensor:
    """The scores themselves. Only the best round to the best, or the logs would call them flat."""
    best = scores.max(where=np.isfinite(scores), initial=-np.inf)
    near = _rounded(scores)
    rounded_up = (scores < best) & (near == _rounded(best)) & np.isfinite(near)
    return ops.convert_to_tensor(np.where(rounded_up, _just_below(near), near))


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(values).astype(keras.config.floatx())


def _just_below(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.nextafter(values, np.full_like(values, -np.inf))
