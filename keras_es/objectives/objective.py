"""What an evaluator asks of an objective."""

import functools
from typing import Protocol

from keras import ops

from keras_es.core.harm import Harm
from keras_es.core.types import Batch, Key, Tensor, Tree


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

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        """The same without those terms; or raise `NotPerExample` if they cannot be told apart."""

    def around(
        self, batch: Batch, predictions: Tree, key: Key, narrowing: Tensor
    ) -> tuple["Objective", Batch, Harm | None]:
        """What scores each example, near these predictions; the batch to hand it; and the harm
        of the noise that found it, which is `narrowing` times its usual size.
        """
        return self, batch, None

    def sketch(self, batch: Batch, predictions: Tree) -> tuple["Objective", Batch]:
        """As `around`, cheaply: only the form of the result is right."""
        return self, batch

    def has_slopes(self, batch: Batch) -> Tensor:
        """False where it is known that no prediction can change an example's score."""
        return True

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        """`per_example` before its sum over positions; or raise `NotPerExample`."""
        raise NotPerExample("it has no value for each token")

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        """For each output, each example's score without those terms; or raise `NotPerExample`."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """The sum of those: a vector whose mean is the batch's score."""
        return functools.reduce(ops.add, self.per_output(batch, predictions))
