"""Probes for a slow score of each example, such as a solver's."""

import math

from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Harm, Key, Tensor, Tree
from keras_es.objectives.failures import Outcomes
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.linear import Linearization
from keras_es.objectives.probes import (
    NEAR_STREAM,
    Outputs,
    Probed,
    Probes,
    draw_uniform_like,
    measure_change,
    measure_spread,
)
from keras_es.sampling.adaptation import TOLERATED_PER_EXAMPLE, SigmaRule, harm_sums, judge_harm
from keras_es.sampling.failures import demote, find_successes, highest

# A score seldom changes if less than this share of the probes changes it. Wider noise favours plans
# that play safe.
_SELDOM = 1 / 3
_TOLERATED_HARM = 0.35  # with all that a loss is allowed, a battery earns 3% less


class ExampleProbes(Probes):
    """For a NumPy score of each example: all probes of all examples go to it in one call."""

    # Narrow noise never tries the plans that a new network happens to shun. The probes allow any
    # network only the harm that suits a trained one.
    sigma_rule = SigmaRule(widest=6.0, spares_trained=False)

    def __init__(self, scorer: HostScorer, side_by_side: bool) -> None:
        self._scorer = scorer
        self.pairs = int(scorer.settings.probes) // 2
        self._map = backend.vectorized_map if side_by_side else backend.map_rows
        self.remark = f"Each example's gradient is found by {2 * self.pairs} probes"

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        """An example's gradient is `mean_p(d_p * e_p) / size`.

        Pair p moves the units by `+-size * e_p`, and `d_p` is half the difference of its scores.
        """
        sizes = [sigma * measure_spread(units) for units in outputs.units]
        directions = self._draw_directions(outputs.units, key)
        moved = []  # for each end, (2 * pairs, examples, ...): all plus sides, then all minus sides
        for units, size, direction in zip(outputs.units, sizes, directions, strict=True):
            moved.append(units + size * ops.concatenate([direction, -direction]))

        def predict(units: list[Tensor]) -> Tree:
            with outputs.scope():
                return outputs.predict(units)

        predictions = self._map(predict, moved)
        solved = self._scorer.solve_probes(batch, outputs.predictions, predictions)
        changes = _subtract_clean_scores(solved)
        plus = changes[1 : self.pairs + 1]  # (pairs, examples)
        minus = changes[self.pairs + 1 :]

        half_differences = (plus - minus) / 2
        gradients = []
        for direction, size in zip(directions, sizes, strict=True):
            total = ops.einsum("pe,pe...->e...", half_differences, direction)
            gradients.append(total / (self.pairs * size))
        return Probed(
            linearization=Linearization(gradients, outputs.units),
            harm=_measure_harm(ops.stack([plus, minus], 1), solved),
            noise=measure_change(predictions, outputs.predictions),
        )

    def _draw_directions(self, units_by_end: list[Tensor], key: Key) -> list[Tensor]:
        """For each end, uniform noise with a variance of 1, of shape (pairs, examples, ...)."""
        stacks = [ops.stack([units] * self.pairs, 1) for units in units_by_end]
        draws = draw_uniform_like(stacks, key, NEAR_STREAM)
        return [math.sqrt(3) * ops.moveaxis(2 * uniform - 1, 1, 0) for uniform in draws]


def _subtract_clean_scores(solved: Outcomes) -> Tensor:
    """The weighted change in each example's score, as (1 + probes, examples). Row 0 is clean.

    The values are first measured from the best, which keeps their digits beside an offset.
    """
    succeeded = find_successes(solved.values)
    below_best = (solved.values - highest(solved.values, succeeded)) + solved.remainders
    values = demote(below_best, succeeded)
    return (values - values[0]) * solved.weights


def _measure_harm(changes: Tensor, solved: Outcomes) -> Harm:
    """Judges the probes' size by the `changes` in the scores, of shape (pairs, 2, examples)."""
    could_score = ops.logical_and(solved.weights != 0, ops.any(ops.isfinite(solved.values), 0))
    scored_share = ops.mean(ops.cast(could_score, changes.dtype))
    changed_share = ops.mean(ops.cast(changes != 0, changes.dtype))
    seldom_changes = changed_share < _SELDOM * scored_share
    # Rare changes are mostly for the worse at any sigma, so narrower noise would spare nothing.
    tolerated = ops.where(seldom_changes, TOLERATED_PER_EXAMPLE, _TOLERATED_HARM)
    harm = judge_harm(harm_sums(changes, 0.0), tolerated)
    return harm._replace(score_has_jumps=seldom_changes)
