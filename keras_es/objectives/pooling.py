"""Scores a limit on a ratio of counts, such as precision, together with the latest batches.

A small batch often has nothing to divide by. Its own ratio then counts as 0, and the gradient leads
to wherever that is rare, however large the multiplier grows.
"""

import keras
from keras import ops

from keras_es.core import Batch, Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.objectives.metric_scorer import MetricScorer

_RATIOS = (
    keras.metrics.Precision,
    keras.metrics.Recall,
    keras.metrics.F1Score,
    keras.metrics.FBetaScore,
)
_DECAY = 0.9  # of the counts, in a step


def is_ratio_of_counts(score: object) -> bool:
    """Whether it is a metric whose state is known to be sums. A subclass may keep anything."""
    return type(score) in _RATIOS


class PooledScorer(MetricScorer):
    """While `earlier_counts` is set, a batch's counts are added to those.

    The change that this makes is scaled up to a whole pool. So the value is the batch's own to
    first order, and it is defined for every batch.
    """

    earlier_counts: list[Tensor] | None = None  # a value for each of the metric's variables

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        if self.earlier_counts is None:
            return super().value(y_true, y_pred, sample_weight)
        with Scope():
            self._set_counts(self.earlier_counts)
            before = self._read_result()
            self.update_state(y_true, y_pred, sample_weight)
            return before + (self._read_result() - before) / (1 - _DECAY)

    def first_counts(self) -> list[Tensor]:
        return [ops.zeros(variable.shape, variable.dtype) for variable in self.metric.variables]

    def next_counts(self, counts: list[Tensor], batch: Batch, y_pred: Tree) -> list[Tensor]:
        """The counts for the next step. A batch that is not finite adds nothing."""
        with Scope():
            self._set_counts(counts)
            self.update_state(batch.y, y_pred, batch.sample_weight)
            totals = [variable.value for variable in self.metric.variables]
        pairs = zip(totals, counts, strict=True)
        return [ops.where(ops.isfinite(total), _DECAY * total, count) for total, count in pairs]

    def _set_counts(self, counts: list[Tensor]) -> None:
        for variable, count in zip(self.metric.variables, counts, strict=True):
            variable.assign(count)
