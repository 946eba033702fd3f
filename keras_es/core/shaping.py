"""Shapers: each turns a vector of finite scores into weights for the noise.

All of them give exactly zero where the scores are all equal.
"""

from collections.abc import Callable
from typing import TypeAlias

from keras import ops

from keras_es.core.types import Tensor

Shaper: TypeAlias = Callable[[Tensor], Tensor]


def centered(scores: Tensor) -> Tensor:
    """s - mean(s)."""
    scores = scores - ops.max(scores)  # the mean of equal numbers can round; that of zeros cannot
    return scores - ops.mean(scores)


def z_score(scores: Tensor) -> Tensor:
    """(s - mean(s)) / std(s)."""
    scores = centered(scores)
    scores = ops.divide_no_nan(scores, ops.max(ops.abs(scores)))  # so that squares stay in range
    return ops.divide_no_nan(scores, ops.sqrt(ops.mean(ops.square(scores))))


def centered_rank(scores: Tensor) -> Tensor:
    """Ranks, spread evenly over [-0.5, 0.5]. Equal scores share their mean rank."""
    below, above = places(scores)
    return ops.cast(below - above, scores.dtype) / (2 * (scores.shape[0] - 1))


def places(scores: Tensor) -> tuple[Tensor, Tensor]:
    """For each score, how many are lower, and how many are higher."""
    ordered = ops.sort(scores)
    below = ops.searchsorted(ordered, scores, side="left")
    return below, scores.shape[0] - ops.searchsorted(ordered, scores, side="right")


SHAPERS: dict[str | None, Shaper] = {
    "centered_rank": centered_rank,
    "z_score": z_score,
    "centered_rank_z_score": lambda scores: z_score(centered_rank(scores)),
    "none": centered,
    None: centered,
}


def mirrored_gains(scores: Tensor, clean: Tensor) -> Tensor:
    """Half the difference within each pair, from scores of (pairs, 2, examples).

    A candidate is weighed only against its mirror, so that and the clean pass say what is worst.
    """
    scores = demote_non_finite(
        ops.concatenate([scores, ops.zeros_like(scores[:, :1]) + clean], 1), 1
    )
    return (scores[:, 0] - scores[:, 1]) / 2


def demote_non_finite(scores: Tensor, axis: int = 0) -> Tensor:
    """Put each NaN or infinity below the worst finite score along `axis`, by the scores' range."""
    finite = ops.isfinite(scores)
    worst = ops.min(ops.where(finite, scores, float("inf")), axis, keepdims=True)
    best = ops.max(ops.where(finite, scores, -float("inf")), axis, keepdims=True)
    below = worst - ops.where(best > worst, best - worst, ops.abs(worst) + 1.0)
    return ops.where(finite, scores, ops.where(ops.isfinite(worst), below, 0.0))
