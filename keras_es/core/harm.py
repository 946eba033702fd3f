"""Tells from a step's scores whether its noise is too large, whatever their sign, offset or scale.

Small noise helps one candidate of a pair about as much as it harms the other, and that difference
is what a strategy learns from. Large noise harms both.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core.shaping import demote_non_finite
from keras_es.core.types import Tensor

# The harm that is tolerated, over the difference. On a squared error, an example's ratio is 1 when
# the noise is about as large as its error. In a batch's mean the differences partly cancel and the
# harm does not, so more is tolerated there.
OF_EXAMPLES, OF_BATCHES = 1.0, 4.0
_MOST = 1e6  # the excess where all candidates are harmed alike
_ROUNDING = 1e-6  # of a score: candidates and the clean pass add up in different orders


class Harm(NamedTuple):
    excess: Tensor = 0.0  # the harm, over what is tolerated: negative where the noise helps
    in_steps: Tensor = False  # whether the score mostly changes on one side of a pair alone

    def joined(self, other: "Harm | None") -> "Harm":
        if other is None:
            return self
        excess = ops.maximum(self.excess, other.excess)
        return Harm(excess, ops.logical_or(self.in_steps, other.in_steps))


def sums(scores: Tensor, clean: Tensor) -> Tensor:
    """From scores of (pairs, 2, examples) to (pairs, 3): what `judged` needs of each pair."""
    scores = ops.cast(scores, keras.config.floatx())
    clean = ops.zeros_like(scores[:, :1]) + ops.cast(clean, scores.dtype)
    plus, minus, own = ops.unstack(demote_non_finite(ops.concatenate([scores, clean], 1), 1), 3, 1)
    harm = ((own - plus) + (own - minus)) / 2
    is_real = ops.logical_and(ops.isfinite(clean[:, 0]), ops.abs(harm) > _ROUNDING * ops.abs(own))
    sides = ops.abs(ops.sign(own - plus)) + ops.abs(ops.sign(own - minus))
    votes = ops.where(sides == 2, -1.0, sides)
    return ops.sum(
        ops.stack([ops.where(is_real, harm, 0.0), ops.abs(plus - minus) / 2, votes], 1), 2
    )


def judged(rows: Tensor, tolerated: Tensor = OF_EXAMPLES) -> Harm:
    """From rows of `sums`."""
    harm, difference, votes = ops.unstack(ops.sum(rows, 0), 3)
    excess = ops.clip(harm / (tolerated * difference), -_MOST, _MOST)
    return Harm(ops.where(ops.isnan(excess), 0.0, excess), votes > 0)


def of_population(scores: Tensor, clean: Tensor, mirrored: bool) -> Harm:
    """From a vector with one score for each candidate."""
    # Without mirrors, each candidate is paired with its neighbour.
    pairs = scores if mirrored else ops.stack([scores, ops.roll(scores, 1, 0)], 1)
    return Harm(judged(sums(ops.reshape(pairs, (-1, 2, 1)), clean), OF_BATCHES).excess)
