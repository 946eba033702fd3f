"""The objective that scores candidates once probes have found the real score's gradients."""

from typing import NamedTuple

from keras import ops

from keras_es.core import Batch, Tensor, Tree
from keras_es.objectives.base import Objective


class Linearization(NamedTuple):
    """The labels of a `LinearObjective`: for each end, two tensors of shape (examples, ...)."""

    gradients: list[Tensor]  # of the batch's score at the end's units, times the batch's size
    units: list[Tensor]  # without noise


class LinearObjective(Objective):
    """The change in the smoothed score, to first order.

    Its predictions are the units of the network's ends, and its batch's `y` is a `Linearization`.
    """

    sign = 1.0

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return ops.mean(self.per_example(batch, predictions))

    def total_without_penalties(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.total(batch, predictions)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        return [_predict_change(batch.y, predictions, kept_axes=1)]

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return _predict_change(batch.y, predictions, kept_axes=2)


def _predict_change(clean: Linearization, units: list[Tensor], kept_axes: int) -> Tensor:
    """gradient * (units - clean units), summed over the ends and all but the first `kept_axes`."""
    total = 0.0
    for gradient, moved, unmoved in zip(clean.gradients, units, clean.units, strict=True):
        change = gradient * (moved - unmoved)
        total += ops.sum(change, tuple(range(kept_axes, ops.ndim(change))))
    return total
