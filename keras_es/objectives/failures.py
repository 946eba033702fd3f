"""What a failed example counts for: in the logs, and where networks are compared on one batch.

An example has failed where its value is NaN or infinite. It then counts as less than any success,
by the successes' range, and as the same for all that are compared.
"""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.sampling.candidates import Scores
from keras_es.sampling.failures import failure_value, highest, lowest


class Outcomes(NamedTuple):
    """How one network did on a batch. A score of the whole batch counts as one example."""

    values: Tensor  # (examples,), higher being better
    remainders: Tensor  # (examples,): what rounding has taken from the values
    weights: Tensor  # (examples,), with a mean of 1
    penalty: Tensor  # (): regularisers and `add_loss` terms

    @property
    def succeeded(self) -> Tensor:
        """True for each example that has a finite value and a weight."""
        return ops.logical_and(ops.isfinite(self.values), self.weights != 0)

    def pack(self) -> Tensor:
        """The four fields as one tensor of shape (4, examples), with the penalty repeated."""
        penalties = self.penalty + ops.zeros_like(self.weights)
        return ops.stack([self.values, self.remainders, self.weights, penalties])


class Comparison(NamedTuple):
    """Each network's score is `base + gap`. The gaps keep the digits that this sum may lose."""

    base: Tensor  # ()
    gaps: Tensor  # (networks,); NaN for a network that failed on every example

    @property
    def scores(self) -> Tensor:
        return self.base + self.gaps

    @property
    def remainders(self) -> Tensor:
        """What rounding takes from `scores`."""
        return (self.base - self.scores) + self.gaps


def compare(stack: Outcomes) -> Comparison:
    """Scores several networks on one batch, so that a failure counts alike for all of them.

    The fields of `stack` have the shape (networks, examples), and its penalty (networks,).
    """
    succeeded = stack.succeeded
    has_success = ops.any(succeeded)
    best = ops.where(has_success, highest(stack.values, succeeded), 0.0)

    # What a failure counts for, measured from the best value of all.
    below_best = (stack.values - best) + stack.remainders
    floor = failure_value(lowest(below_best, succeeded), highest(below_best, succeeded))
    floor = ops.where(has_success, floor, 0.0)

    # Each example is measured from its best value. One that fails for all adds only to the base.
    is_solvable = ops.any(succeeded, 0)  # (examples,)
    best_by_example = highest(stack.values, succeeded, 0)[0]
    references = ops.where(is_solvable, best_by_example, best + floor)
    success_gaps = (stack.values - references) + stack.remainders
    failure_gaps = ops.where(is_solvable, (best - references) + floor, 0.0)
    gaps = ops.where(succeeded, success_gaps, failure_gaps)

    mean_gaps = ops.mean(gaps * stack.weights, 1) - stack.penalty  # (networks,)
    has_score = ops.logical_or(ops.any(succeeded, 1), ops.all(stack.weights == 0, 1))
    base = ops.mean(references * stack.weights[0])
    return Comparison(base, ops.where(has_score, mean_gaps, np.nan))


def compare_candidates(packed: Tensor, clean: Outcomes) -> Scores:
    """Scores the candidates beside the network without noise, whose outcomes are `clean`.

    `packed` has each candidate's `Outcomes.pack()`, in the shape (candidates, 4, examples).
    """
    packed_clean = ops.cast(clean.pack(), packed.dtype)
    everyone = ops.concatenate([packed, packed_clean[None]])
    values, remainders, weights, penalties = ops.unstack(everyone, 4, axis=1)
    comparison = compare(Outcomes(values, remainders, weights, penalties[:, 0]))
    gaps = comparison.gaps
    return Scores(
        compared=gaps[:-1],
        logged=comparison.scores[:-1],
        beside_clean=lambda: (gaps[:-1], gaps[-1]),
    )


def score_alone(outcomes: Outcomes) -> Comparison:
    """Scores one network, whose own successes say what a failure counts for. `gaps` is (1,)."""
    stack = keras.tree.map_structure(lambda field: ops.expand_dims(field, 0), outcomes)
    return compare(stack)


class Tally(NamedTuple):
    """The sums behind the logged fitness of an epoch or an evaluation. All are scalars.

    The value of a failure is carried from one tally to the next, so that epochs are comparable.
    It changes only if a success is as bad, and then it falls.
    """

    total: Tensor = 0.0  # of the successes' weighted values
    weight: Tensor = 0.0  # of all examples
    failed_weight: Tensor = 0.0  # of the examples that have failed
    rows: Tensor = 0.0  # the number of examples
    failures: Tensor = 0.0  # the number of examples that have failed
    worst: Tensor = np.inf  # of the successes' values
    best: Tensor = -np.inf  # of the successes' values
    earlier_floor: Tensor = np.inf  # the value of a failure so far; infinite before any success

    def add(self, outcomes: Outcomes, weight: Tensor, rows: Tensor) -> "Tally":
        """Counts a further batch of so many `rows`, whose examples have this `weight` in all."""
        succeeded = outcomes.succeeded
        failed = ops.logical_and(ops.logical_not(succeeded), outcomes.weights != 0)
        mean_value = ops.mean(ops.where(succeeded, outcomes.values * outcomes.weights, 0.0))
        failed_share = ops.mean(ops.where(failed, outcomes.weights, 0.0))
        rows = ops.cast(rows, mean_value.dtype)
        failures = ops.round(rows * ops.mean(ops.cast(failed, mean_value.dtype)))
        return self._replace(
            total=self.total + weight * mean_value,
            weight=self.weight + weight,
            failed_weight=self.failed_weight + weight * failed_share,
            rows=self.rows + rows,
            failures=self.failures + failures,
            worst=ops.minimum(self.worst, lowest(outcomes.values, succeeded)),
            best=ops.maximum(self.best, highest(outcomes.values, succeeded)),
        )

    def restart(self) -> "Tally":
        """An empty tally, in which a failure counts as it does in this one."""
        return Tally(earlier_floor=self.floor)

    @property
    def floor(self) -> Tensor:
        """The value of a failure."""
        falls = ops.logical_and(ops.isfinite(self.worst), self.worst <= self.earlier_floor)
        return ops.where(falls, failure_value(self.worst, self.best), self.earlier_floor)

    @property
    def mean(self) -> Tensor:
        """The weighted mean of the values, with `floor` for each failure.

        It is minus infinity if nothing has ever succeeded: unlike NaN, a callback can beat that.
        """
        floor = self.floor
        floor = ops.where(ops.isfinite(floor), floor, -np.inf)
        failed_total = ops.where(self.failed_weight != 0, self.failed_weight * floor, 0.0)
        return ops.divide_no_nan(self.total + failed_total, self.weight)
