"""Gives each failed score a value below all successes, so that the edge of failure is a cliff."""

from keras import ops

from keras_es.core import Tensor

_PENALTY = 100.0  # times the size of every other score


def demote_failures(scores: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Put each failure below the worst success along `axes`, by the successes' range.

    A failure is NaN, an infinity or a huge penalty. A cliff of the penalty's own height would
    hide all other differences, and Adam would remember its size for thousands of steps.
    """
    is_finite = ops.isfinite(scores)
    succeeded = ops.logical_and(is_finite, ops.logical_not(_is_penalty(scores, is_finite, axes)))
    worst = _lowest(scores, succeeded, axes)
    best = -_lowest(-scores, succeeded, axes)
    depth = ops.where(best > worst, best - worst, ops.abs(worst) + 1.0)
    return ops.where(succeeded, scores, ops.where(ops.isfinite(worst), worst - depth, 0.0))


def _is_penalty(scores: Tensor, is_finite: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Whether a score is one huge negative number, give or take an ordinary score.

    A large error is none, since the noise changes it by much.
    """
    lowest = _lowest(scores, is_finite, axes)
    is_low = ops.logical_and(is_finite, scores < lowest / 2)
    is_ordinary = ops.logical_and(is_finite, ops.logical_not(is_low))
    ordinary_size = -_lowest(-ops.abs(scores), is_ordinary, axes)
    low_range = -_lowest(-scores, is_low, axes) - lowest
    is_huge = ops.logical_and(ordinary_size > 0, lowest < -_PENALTY * ordinary_size)
    is_one_number = low_range <= 2 * ordinary_size
    return ops.logical_and(is_low, ops.logical_and(is_huge, is_one_number))


def _lowest(scores: Tensor, chosen: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Of the chosen scores; infinity where there are none."""
    return ops.min(ops.where(chosen, scores, float("inf")), axes, keepdims=True)
