"""Gives each failed score a value below all successes, so that the edge of failure is a cliff.

A failure is NaN, an infinity or a huge penalty. A cliff of the penalty's own height would hide all
other differences, and Adam would remember its size for thousands of steps.
"""

from typing import TypeAlias

import numpy as np
from keras import ops

from keras_es.core import Tensor

Axes: TypeAlias = int | tuple[int, ...] | None  # along which scores are compared; None is all

_HUGE = 100.0  # a penalty is beyond this, and this many times the size of every other score


def failure_value(worst: Tensor, best: Tensor) -> Tensor:
    """What a failure counts for: as far below the `worst` success as the `best` is above it."""
    drop = ops.where(best > worst, best - worst, ops.abs(worst) + 1.0)
    return worst - drop


def demote(scores: Tensor, succeeded: Tensor, axes: Axes = None) -> Tensor:
    """Replaces each score that has not `succeeded` by `failure_value`, or by 0 if none has."""
    worst = lowest(scores, succeeded, axes)
    best = highest(scores, succeeded, axes)
    replacement = ops.where(ops.isfinite(worst), failure_value(worst, best), 0.0)
    return ops.where(succeeded, scores, replacement)


def find_successes(scores: Tensor, axes: Axes = None) -> Tensor:
    """A mask of the scores' shape, which is False for NaN, infinities and a penalty.

    A penalty is one huge number, give or take an ordinary score. A large error is no penalty, since
    the noise changes it by much.
    """
    is_finite = ops.isfinite(scores)
    worst = lowest(scores, is_finite, axes)
    is_low = ops.logical_and(is_finite, scores < worst / 2)
    is_ordinary = ops.logical_and(is_finite, ops.logical_not(is_low))
    ordinary_size = highest(ops.abs(scores), is_ordinary, axes)  # -inf where all are low

    is_huge = worst < -_HUGE * ops.maximum(ordinary_size, 1.0)
    is_one_number = highest(scores, is_low, axes) - worst < 2 * ordinary_size
    has_penalty = ops.logical_and(is_huge, is_one_number)
    return ops.where(has_penalty, is_ordinary, is_finite)


def lowest(values: Tensor, counted: Tensor, axes: Axes = None) -> Tensor:
    """The least of the `counted` values, or infinity. Any given `axes` stay, with length 1."""
    return ops.min(ops.where(counted, values, np.inf), axes, keepdims=axes is not None)


def highest(values: Tensor, counted: Tensor, axes: Axes = None) -> Tensor:
    """The largest of the `counted` values, or -infinity. Any given `axes` stay, with length 1."""
    return ops.max(ops.where(counted, values, -np.inf), axes, keepdims=axes is not None)
