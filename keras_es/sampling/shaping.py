"""Turns a population's scores into weights for the noise.

Each shaper takes a vector of finite scores, and gives exactly zero where they are all equal.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.sampling.failures import demote

Shaper: TypeAlias = Callable[[Tensor], Tensor]

_FEWEST_FOR_A_RANGE = 4  # the best two or three scores often lie close together by chance


def centered(scores: Tensor) -> Tensor:
    """s - mean(s)."""
    scores = scores - ops.max(scores)  # the mean of equal numbers can round; that of zeros cannot
    return scores - ops.mean(scores)


def z_score(scores: Tensor) -> Tensor:
    """(s - mean(s)) / std(s)."""
    scores = centered(scores)
    scores = ops.divide_no_nan(scores, ops.max(ops.abs(scores)))  # so that squares stay in range
    return ops.divide_no_nan(scores, ops.sqrt(ops.mean(ops.square(scores))))


def clipped_z_score(scores: Tensor) -> Tensor:
    """The z-score, once the scores that lie far below the others have been brought near.

    From the best score down, take the first gap that is wider than the range R of all the scores
    above it. It is narrowed to R, and the scores below it keep their order within one more R. So a
    failed run counts as NaN does, whatever its mark, and a rare high score keeps its lead.
    """
    size = scores.shape[0]
    scores = scores - ops.max(scores)
    depths = ops.sort(-scores)  # how far each score lies below the best

    # Gap k lies between depths[k] and depths[k + 1]. The scores above it have the range depths[k].
    ranges_above = depths[:-1]
    is_wide_gap = ops.logical_and(depths[1:] > 2 * ranges_above, ranges_above > 0)
    is_wide_gap = ops.logical_and(is_wide_gap, np.arange(1, size) >= _FEWEST_FOR_A_RANGE)
    kept_range = ops.min(ops.where(is_wide_gap, ranges_above, depths[-1]))
    is_kept = scores >= -kept_range

    kept_count = ops.sum(ops.cast(is_kept, "int32"))
    rank_below_gap = ops.cast(count_ranks(scores).higher - kept_count, scores.dtype)
    clipped = -kept_range * (2 + rank_below_gap / size)
    return z_score(ops.where(is_kept, scores, clipped))


def centered_rank(scores: Tensor) -> Tensor:
    """Ranks, spread evenly over [-0.5, 0.5]. Equal scores share their mean rank."""
    counts = count_ranks(scores)
    return ops.cast(counts.lower - counts.higher, scores.dtype) / (2 * (scores.shape[0] - 1))


def centered_rank_z_score(scores: Tensor) -> Tensor:
    """Ranks, with mean 0 and variance 1."""
    return z_score(centered_rank(scores))


SHAPERS: dict[str | None, Shaper] = {
    "centered_rank": centered_rank,
    "z_score": z_score,
    "clipped_z_score": clipped_z_score,
    "centered_rank_z_score": centered_rank_z_score,
    None: centered,
}


class RankCounts(NamedTuple):
    """For each score of a vector, how many others are strictly lower, and strictly higher."""

    lower: Tensor
    higher: Tensor


def count_ranks(scores: Tensor) -> RankCounts:
    """Ranks a vector of scores. It avoids `searchsorted`, for which XLA compares every pair."""
    size = scores.shape[0]
    order = ops.argsort(scores)
    sorted_scores = ops.take(scores, order)
    rises = sorted_scores[1:] > sorted_scores[:-1]

    # Equal scores form a group. The groups are numbered from the lowest up.
    sorted_groups = ops.pad(ops.cumsum(ops.cast(rises, "int32")), [[1, 0]])
    groups = ops.take(sorted_groups, ops.argsort(order))

    # Group g fills `sorted_scores[edges[g] : edges[g + 1]]`. Edges that no group needs are `size`.
    inner_edges = ops.sort(ops.where(rises, np.arange(1, size, dtype="int32"), np.int32(size)))
    edges = ops.concatenate([np.zeros(1, "int32"), inner_edges, np.full(1, size, "int32")])
    return RankCounts(lower=ops.take(edges, groups), higher=size - ops.take(edges, groups + 1))


def demote_non_finite(scores: Tensor, axis: int = 0) -> Tensor:
    """Puts each NaN or infinity below the worst finite score along `axis`, by the scores' range."""
    return demote(scores, ops.isfinite(scores), axis)


def are_flat(scores: Tensor) -> Tensor:
    """Whether a vector of scores has one finite value throughout."""
    return ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))
