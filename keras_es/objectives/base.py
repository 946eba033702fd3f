"""What every objective offers: a score for the batch and, where it can, one for each example."""

import functools
from typing import Protocol

from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tensor, Tree
from keras_es.graph.network import PureNetwork
from keras_es.sampling import noise


class NotPerExample(Exception):
    """The objective has no score for each example. The message says why."""


class Objective(Protocol):
    """Scores predictions, higher being better. Call it inside the scope of their pass.

    The penalties of a pass are its regularisers and its `add_loss` terms. Only `total` has them.
    """

    sign: float  # score = sign * what the user reads in the logs
    calls_host: bool = False  # whether each candidate's score is a call of NumPy

    @property
    def output_count(self) -> int:
        """How many of the network's outputs have a score of their own."""
        return 1

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score less the penalties, as a scalar."""

    def total_without_penalties(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score by its predictions alone, as a scalar.

        Raises `NotPerExample` where the penalties cannot be told apart from the rest.
        """

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        """Scores of shape (examples, tokens), whose sum over tokens is `per_example`.

        Raises `NotPerExample` where a token has no score of its own.
        """
        raise NotPerExample("it has no value for each token")

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        """For each output, scores of shape (examples,); or raises `NotPerExample`."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """Scores of shape (examples,), summed over the outputs. Their mean is the batch's score."""
        return functools.reduce(ops.add, self.per_output(batch, predictions))


def find_reached_outputs(
    pure: PureNetwork, objective: Objective, batch: Batch
) -> list[tuple[int, ...]]:
    """For each weight, the indices in the objective's `per_output` that it can change.

    The trace tells, and not a trial: a weight behind a zero kernel changes nothing at first.
    """
    if objective.output_count == 1:
        return [(0,)] * len(pure.weights)
    weights, buffers = backend.read((pure.weights, pure.buffers))

    def score_outputs(weights: list[Tensor]) -> list[Tensor]:
        with pure.scope(list(weights), buffers, pure.random_state(noise.key_of(0))):
            return objective.per_output(batch, pure.run(batch.x, {}))

    weights_by_output = backend.trace(score_outputs, weights).dependencies()
    outputs_by_weight = []
    for index in range(len(weights)):
        outputs = [output for output, read in enumerate(weights_by_output) if index in read]
        outputs_by_weight.append(tuple(outputs))
    return outputs_by_weight
