"""Rounds a simulator's float64 scores to Keras's float type, without losing their order."""

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor

# Within these limits, differences of scores can be summed and scaled in float32. The lead is the
# best score less the second best, and a gap is any score less the best.
_SMALLEST_LEAD = 1e-20
_LARGEST_LEAD = 1e20
_LOWEST_GAP = -1e30


def round_to_tensor(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(_round(values))


def compute_remainder(value: np.ndarray) -> Tensor:
    """What `round_to_tensor` loses of a number. It is zero if the rounded one is not finite."""
    rounded = np.float64(_round(value))
    if not np.isfinite(rounded):
        return round_to_tensor(np.zeros(()))
    return round_to_tensor(value - rounded)


def round_for_comparing(scores: np.ndarray) -> Tensor:
    """The scores less the best, so that no offset rounds their differences away.

    Scores that differ stay different, and in order. They keep their scale, unless the best one's
    lead is too large or too small to compute with. A score that is not finite becomes NaN.
    """
    is_finite = np.isfinite(scores)
    # The distinct scores from the best to the worst, and the rank of each score among them.
    negated, ranks = np.unique(-scores[is_finite], return_inverse=True)
    with np.errstate(over="ignore"):
        gaps = np.maximum(negated[:1] - negated, np.finfo("float64").min)
        gaps = _limit_lead(gaps)
    gaps = _round(np.maximum(gaps, _LOWEST_GAP))
    for rank in range(1, len(gaps)):  # part those that rounding has made equal
        gaps[rank] = min(gaps[rank], _step_down(gaps[rank - 1]))
    result = np.full(scores.shape, np.nan, gaps.dtype)
    result[is_finite] = gaps[ranks]
    return ops.convert_to_tensor(result)


def round_for_logs(scores: np.ndarray) -> Tensor:
    """The scores themselves. Only the best round to the best, or the logs would call them flat."""
    best = scores.max(where=np.isfinite(scores), initial=-np.inf)
    rounded = _round(scores)
    is_false_tie = (scores < best) & (rounded == _round(best)) & np.isfinite(rounded)
    return ops.convert_to_tensor(np.where(is_false_tie, _step_down(rounded), rounded))


def _limit_lead(gaps: np.ndarray) -> np.ndarray:
    """Scale the gaps, which fall from zero, so that the lead lies within its limits."""
    if len(gaps) < 2:
        return gaps
    lead = -gaps[1]
    if _SMALLEST_LEAD <= lead <= _LARGEST_LEAD:
        return gaps
    return gaps / lead * np.clip(lead, _SMALLEST_LEAD, _LARGEST_LEAD)


def _round(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(values).astype(keras.config.floatx())


def _step_down(values: np.ndarray) -> np.ndarray:
    """The next lower number of the same dtype."""
    with np.errstate(over="ignore", under="ignore"):
        return np.nextafter(values, np.full_like(values, -np.inf))
