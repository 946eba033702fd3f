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
        return ops.logical_and(ops.isfinite(self.values), self.weights != 0)

    def pack(self) -> Tensor:
        """As one tensor of (4, examples), with the penalty repeated."""
        return ops.stack(self._replace(penalty=self.penalty + ops.zeros_like(self.weights)))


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
    """From the outcomes of several networks on one batch, stacked along a first axis."""
    succeeded = stack.succeeded
    is_solvable = ops.any(succeeded, 0)
    top = ops.where(ops.any(succeeded), highest(stack.values, succeeded), 0.0)
    below_top = (stack.values - top) + stack.remainders
    floor = failure_value(lowest(below_top, succeeded), highest(below_top, succeeded))
    floor = ops.where(ops.any(succeeded), floor, 0.0)

    # Each example is measured from its best value. One that fails for all adds only to the base.
    references = ops.where(is_solvable, highest(stack.values, succeeded, 0)[0], top + floor)
    failed_gaps = ops.where(is_solvable, (top - references) + floor, 0.0)
    gaps = ops.where(succeeded, (stack.values - references) + stack.remainders, failed_gaps)
    mean_gaps = ops.mean(gaps * stack.weights, 1) - stack.penalty
    has_score = ops.logical_or(ops.any(succeeded, 1), ops.all(stack.weights == 0, 1))
    base = ops.mean(references * stack.weights[0])
    return Comparison(base, ops.where(has_score, mean_gaps, np.nan))


def compare_candidates(packed: Tensor, own: Outcomes) -> Scores:
    """From the candidates' packed outcomes, as (candidates, 4, examples), and the network's own."""
    everyone = ops.concatenate([packed, ops.cast(own.pack(), packed.dtype)[None]])
    values, remainders, weights, penalties = ops.unstack(everyone, 4, axis=1)
    comparison = compare(Outcomes(values, remainders, weights, penalties[:, 0]))
    gaps = comparison.gaps
    return Scores(gaps[:-1], comparison.scores[:-1], lambda: (gaps[:-1], gaps[-1]))


def score_alone(outcomes: Outcomes) -> Comparison:
    """`compare` for one network, whose own successes say what a failure counts for."""
    return compare(keras.tree.map_structure(lambda part: ops.expand_dims(part, 0), outcomes))


class Tally(NamedTuple):
    """The sums behind the logged fitness of an epoch or an evaluation. All are scalars.

    The value of a failure is carried from one tally to the next, so that epochs are comparable.
    It changes only if a success is as bad, and then it falls.
    """

    total: Tensor = 0.0  # of the successes' weighted values
    weight: Tensor = 0.0  # of all examples
    failed_weight: Tensor = 0.0
    rows: Tensor = 0.0
    failures: Tensor = 0.0
    worst: Tensor = np.inf  # of the successes
    best: Tensor = -np.inf
    earlier_floor: Tensor = np.inf  # the value of a failure so far; infinite before any success

    def add(self, outcomes: Outcomes, weight: Tensor, rows: Tensor) -> "Tally":
        """With a further batch of so many `rows`, whose examples have this `weight` together."""
        succeeded = outcomes.succeeded
        failed = ops.logical_and(ops.logical_not(succeeded), outcomes.weights != 0)
        total = ops.mean(ops.where(succeeded, outcomes.values * outcomes.weights, 0.0))
        failed_share = ops.mean(ops.where(failed, outcomes.weights, 0.0))
        rows = ops.cast(rows, total.dtype)
        return self._replace(
            total=self.total + weight * total,
            weight=self.weight + weight,
            failed_weight=self.failed_weight + weight * failed_share,
            rows=self.rows + rows,
            failures=self.failures + ops.round(rows * ops.mean(ops.cast(failed, total.dtype))),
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
        """Minus infinity if nothing has ever succeeded: unlike NaN, a callback can beat that."""
        floor = self.floor
        floor = ops.where(ops.isfinite(floor), floor, -np.inf)
        failed = ops.where(self.failed_weight != 0, self.failed_weight * floor, 0.0)
        return ops.divide_no_nan(self.total + failed, self.weight)
