"""The plain ES estimate, from each candidate's mean score, for what no other method serves."""

from collections.abc import Mapping

from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.sampling.candidates import Candidates
from keras_es.strategies.per_example.method import GradientMethod, StepResult
from keras_es.strategies.per_example.pairs import ScoredChunk


class PerBatch(GradientMethod):
    """`gradient = -1 / (P sigma) * sum_p d_p * E_p`, over P pairs.

    `d_p` is half the difference between a pair's mean scores. The terms of the loss that belong to
    no example, such as those of `add_loss`, are estimated in this way for all weights.
    """

    def __init__(
        self, candidates: Candidates, shares: Mapping[int, float], has_shared_terms: bool
    ) -> None:
        """`shares` has the weights to serve, by index, each with this method's share in it."""
        self._candidates = candidates
        self._shares = shares
        self._indices = list(shares)
        if has_shared_terms:
            self._indices = list(range(len(candidates.weights)))

    def zeros(self) -> list[Tensor]:
        return [ops.zeros_like(self._candidates.weights[index]) for index in self._indices]

    def sum_chunk(self, chunk: ScoredChunk, measurements: Tree) -> list[Tensor]:
        sums = []
        for index in self._indices:
            differences = 0.0  # will be (pairs,)
            if index in self._shares:
                differences = self._shares[index] * ops.mean(
                    chunk.differences_for_weight(index), -1
                )
            if chunk.shared_differences is not None:
                differences += chunk.shared_differences
            sums.append(chunk.directions[index].weighted_sum(differences))
        return sums

    def finish(self, sums: list[Tensor], result: StepResult) -> None:
        pairs = self._candidates.spec.directions
        gradients = []
        for index, total in zip(self._indices, sums, strict=True):
            gradients.append(-total / (pairs * self._candidates.sigmas[index]))
        result.gradients.add(self._indices, gradients)
