"""Runs mirrored pairs of candidates, and finds the differences between their scores.

A score is minus the loss, or else the fitness: higher is better. Each example's score comes in
"parts": one for each of the network's outputs, or one for each token of a sequence.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.graph.records import LayerRecord, PerturbedCall, Reach
from keras_es.objectives import sum_joint_penalty
from keras_es.sampling.adaptation import harm_sums
from keras_es.sampling.candidates import Candidates, Chunk, Direction
from keras_es.sampling.probing import mirrored_differences
from keras_es.sampling.shaping import demote_non_finite
from keras_es.sources.passes import ExampleScores


class CandidateScores(NamedTuple):
    """Of one candidate. Stacking adds an axis for the two signs, and then one for the pairs."""

    parts: Tensor  # (parts, examples)
    # A number: minus the terms of the loss that belong to no example. It is `()` where there are
    # none, since a vectorised function cannot return None.
    shared: Tensor


class Pair(NamedTuple):
    """The two candidates `weights + sigma * E` and `weights - sigma * E`, once they have run."""

    direction: Direction  # the noise E, for each trainable weight
    scores: CandidateScores  # with a first axis of 2
    # sigma * x E at the layers that both candidates feed alike, where it was computed on the way.
    responses: Mapping[LayerRecord, Tensor]
    # The pre-activations of the watched layers in each candidate, after any max-pooling.
    plus: Mapping[LayerRecord, Tensor]
    minus: Mapping[LayerRecord, Tensor]


class _CandidateResult(NamedTuple):
    scores: CandidateScores
    pre_activations: list[Tensor]  # of each watched layer


def run_pair(
    examples: ExampleScores,
    candidates: Candidates,
    direction: Direction,
    watched: Sequence[LayerRecord],
) -> Pair:
    """Runs the network on the batch for both candidates along a direction."""
    clean = examples.clean_pass
    responses = clean.compute_responses(candidates, direction)

    def run_candidate(sign: float | Tensor) -> _CandidateResult:
        seen = {record: list[PerturbedCall]() for record in watched}
        with clean.run_candidate(candidates, direction, sign, responses, seen) as (scope, outputs):
            parts = examples.score_parts(outputs)
            penalty = sum_joint_penalty(scope, clean.problem.pure.weights)
        shared = () if penalty is None else -penalty
        pre_activations = [seen[record][0].pooled for record in watched]
        return _CandidateResult(CandidateScores(parts, shared), pre_activations)

    plus, minus = clean.run_each_sign(candidates, run_candidate)
    return Pair(
        direction=direction,
        scores=keras.tree.map_structure(_stack_signs, plus.scores, minus.scores),
        responses=responses,
        plus=dict(zip(watched, plus.pre_activations, strict=True)),
        minus=dict(zip(watched, minus.pre_activations, strict=True)),
    )


def _stack_signs(plus: Tensor, minus: Tensor) -> Tensor:
    return ops.stack([plus, minus])


class ScoredChunk:
    """The scores of one chunk of pairs.

    A "difference" is `(score of plus - score of minus) / 2`, with a failure counted as worse than
    any success. It is zero for the pairs that only pad the last chunk.

    Attributes:
        directions: The noise E on each weight, with a first axis for the pairs.
        mean_scores: Each candidate's score for the whole batch, as (pairs, 2).
        shared_differences: Of the terms that belong to no example, as (pairs,); None without any.
        is_finite: Whether each score is finite and of a real pair, as (pairs, 2, examples).
        harm: What the adaptation of sigma needs of these pairs.
    """

    def __init__(
        self,
        chunk: Chunk,
        scores: CandidateScores,
        examples: ExampleScores,
        outputs_by_weight: Sequence[tuple[int, ...]],
        is_silent: Tensor | None,
    ) -> None:
        """`scores.parts` is (pairs, 2, parts, examples).

        `outputs_by_weight` has the outputs that each weight can change. While `is_silent` holds,
        a candidate that changes a score at all counts as the better one.
        """
        self.directions = chunk.directions
        self._outputs_by_weight = outputs_by_weight
        is_live = chunk.is_live[:, None, None]

        differences = mirrored_differences(scores.parts, examples.clean_parts, is_silent)
        self._by_part = ops.where(is_live, differences, 0.0)  # (pairs, parts, examples)
        by_output = self._by_part
        if examples.by_token:
            by_output = ops.sum(self._by_part, 1, keepdims=True)
        self._by_outputs = {}
        for outputs in set(outputs_by_weight):
            total = ops.zeros_like(by_output[:, 0])
            for output in outputs:
                total += by_output[:, output]
            self._by_outputs[outputs] = total

        example_scores = ops.sum(scores.parts, 2)
        self.mean_scores = examples.average_for_logs(example_scores)
        self.is_finite = ops.logical_and(ops.isfinite(example_scores), is_live)
        harm = ops.where(
            chunk.is_live[:, None], harm_sums(example_scores, examples.clean_scores), 0.0
        )
        self.harm = ops.sum(harm, 0, keepdims=True)

        self.shared_differences = None
        if examples.clean_pass.penalty is not None:
            self.mean_scores += scores.shared
            shared = demote_non_finite(scores.shared, axis=1)
            self.shared_differences = ops.where(
                chunk.is_live, (shared[:, 0] - shared[:, 1]) / 2, 0.0
            )

    def differences_for_weight(self, index: int) -> Tensor:
        """As (pairs, examples), from the outputs that the weight feeds. Others only add noise."""
        return self._by_outputs[self._outputs_by_weight[index]]

    def differences_for_layer(self, record: LayerRecord) -> Tensor:
        """As (pairs, examples); or (pairs, examples, positions) if those reach few tokens."""
        if record.info.reach is Reach.ALL:
            return self.differences_for_weight(record.indices[0])
        return record.info.reach.sum_within_reach(self._by_part)
