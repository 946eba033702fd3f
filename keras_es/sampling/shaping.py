"""Turns scores into weights for the noise: by shaping a population's, or by mirrored differences.

Each shaper takes a vector of finite scores, and gives exactly zero where they are all equal.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from keras import ops
from scipy.linalg import hadamard

from keras_es.core import Tensor
from keras_es.sampling.failures import demote, find_successes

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
    depths = ops.sort(-scores)
    is_wide = ops.logical_and(depths[1:] > 2 * depths[:-1], depths[:-1] > 0)
    is_wide = ops.logical_and(is_wide, np.arange(1, size) >= _FEWEST_FOR_A_RANGE)
    span = ops.min(ops.where(is_wide, depths[:-1], depths[-1]))
    kept = scores >= -span
    lower = ops.cast(places(scores)[1] - ops.sum(ops.cast(kept, "int32")), scores.dtype)
    return z_score(ops.where(kept, scores, -span * (2 + lower / size)))


def centered_rank(scores: Tensor) -> Tensor:
    """Ranks, spread evenly over [-0.5, 0.5]. Equal scores share their mean rank."""
    below, above = places(scores)
    return ops.cast(below - above, scores.dtype) / (2 * (scores.shape[0] - 1))


def places(scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each score, how many are lower, and how many are higher."""
    # Not by `searchsorted`, for which XLA compares every pair.
    size, order = scores.shape[0], ops.argsort(scores)
    ordered = ops.take(scores, order)
    rises = ordered[1:] > ordered[:-1]
    # Equal scores form a group. Group g fills the places from edges[g] up to edges[g + 1].
    groups = ops.take(ops.pad(ops.cumsum(ops.cast(rises, "int32")), [[1, 0]]), ops.argsort(order))
    inner = ops.sort(ops.where(rises, np.arange(1, size, dtype="int32"), np.int32(size)))
    edges = ops.concatenate([np.zeros(1, "int32"), inner, np.full(1, size, "int32")])
    return ops.take(edges, groups), size - ops.take(edges, groups + 1)


SHAPERS: dict[str | None, Shaper] = {
    "centered_rank": centered_rank,
    "z_score": z_score,
    "clipped_z_score": clipped_z_score,
    "centered_rank_z_score": lambda scores: z_score(centered_rank(scores)),
    None: centered,
}


def mirrored_gains(scores: Tensor, clean: Tensor, seeks_change: Tensor | None = None) -> Tensor:
    """Half the difference within each pair, from scores of (pairs, 2, examples).

    If `seeks_change` holds, a side that alone changes a score counts as the better one.
    """
    plus, minus, own = ops.unstack(beside_clean(scores, clean), 3, 1)
    gains = (plus - minus) / 2
    if seeks_change is None:
        return gains
    lowers_alone = ops.logical_and(ops.maximum(plus, minus) == own, seeks_change)
    return ops.where(lowers_alone, -gains, gains)


def beside_clean(scores: Tensor, clean: Tensor) -> Tensor:
    """Each pair's scores and then those without noise, as (pairs, 3, examples), all finite.

    What a failure counts for depends on one pair alone, so that chunks do not change it.
    """
    clean = ops.zeros_like(scores[:, :1]) + ops.cast(clean, scores.dtype)
    scores = ops.concatenate([scores, clean], 1)
    axes = (1, ops.ndim(scores) - 1)
    return demote(scores, find_successes(scores, axes), axes)


def demote_non_finite(scores: Tensor, axis: int = 0) -> Tensor:
    """Put each NaN or infinity below the worst finite score along `axis`, by the scores' range."""
    return demote(scores, ops.isfinite(scores), axis)


def are_flat(scores: Tensor) -> Tensor:
    """Whether a vector of scores has one finite value throughout."""
    return ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))


def orthogonal_signs(count: int, places: Tensor, dtype: str) -> Tensor:
    """The signs of `count` probes at these places, as (count, *places.shape).

    Probe p takes them from row p of a Hadamard matrix. So the places add no noise to each other's
    slopes, as long as there are no more of them than probes.
    """
    order = 1 << (count - 1).bit_length()
    return ops.take(ops.array(hadamard(order)[:count], dtype), places % order, axis=1)


def probe(
    score: Callable[[Tensor], Tensor], directions: Tensor, clean: Tensor
) -> tuple[Tensor, Tensor]:
    """Moves along each of these orthogonal directions, of (probes, places), and against it.

    `score` maps a stack of movements to each example's score under each. The result is how much
    each example gains for a movement of 1 at each place, and the scores as (probes, 2, examples).
    """
    count = directions.shape[0]
    both = ops.reshape(ops.stack([directions, -directions], 1), (2 * count, -1))
    scores = ops.reshape(score(both), (count, 2, -1))
    return slopes_along(mirrored_gains(scores, clean), directions), scores


def slopes_along(gains: Tensor, directions: Tensor) -> Tensor:
    """From each probe's gains, as (probes, examples), to slopes of (examples, places)."""
    return ops.matmul(ops.transpose(gains), directions / ops.sum(ops.square(directions), 0))
