"""What an evaluator asks of an objective."""

from typing import Protocol

from keras_es.core.types import Batch, Tensor, Tree


class NotPerExample(Exception):
    """The objective has no score for each example. The message says why."""


class Objective(Protocol):
    """Scores predictions, higher being better. Call it inside the scope of their pass."""

    sign: float  # score = sign * what the user reads in the logs

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score, less the regularisers and `add_loss` terms."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """A vector whose mean is the score without those terms, or raise `NotPerExample`."""
