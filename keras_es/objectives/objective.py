"""What an evaluator asks of an objective."""

import functools
from typing import Protocol

from keras import ops

from keras_es.core.types import Batch, Tensor, Tree


class NotPerExample(Exception):
    """The objective has no score for each example. The message says why."""


class Objective(Protocol):
    """Scores predictions, higher being better. Call it inside the scope of their pass."""

    sign: float  # score = sign * what the user reads in the logs

    @property
    def outputs(self) -> int:
        """How many of the network's have a score of their own."""
        return 1

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score, less the regularisers and `add_loss` terms."""

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        """For each output, each example's score without those terms; or raise `NotPerExample`."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """The sum of those: a vector whose mean is the batch's score."""
        return functools.reduce(ops.add, self.per_output(batch, predictions))
