"""The evaluators that score whole-model candidates on a minibatch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core.candidates import Candidates, Layout
from keras_es.core.directions import Direction, Full, LowRank
from keras_es.core.protocols import Scores
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.evaluators.clean import CleanPass, Problem
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.analysis import LayerInfo
from keras_es.network.passes import Scope
from keras_es.network.records import LayerRecord
from keras_es.objectives import penalties


class CandidatePlan(NamedTuple):
    problem: Problem
    layout: Layout
    layers: list[LayerInfo]
    low_rank: list[LayerAdapter]  # these take low-rank noise, however often they are called
    reaches: Sequence[tuple[int, ...]] = ()  # for each weight, the outputs that it can change


class Trial(NamedTuple):
    """What the candidates along one direction gave."""

    examples: Tensor  # (signs, outputs, batch): each output's part in each example's score
    shared: list[Tensor]  # empty, or one (signs,): the terms that belong to no example
    # sigma x E at each projected layer, for the clean x; then how far each mapped one really moved.
    # They are zero where the layer's output stays put.
    movements: list[Tensor]


class BatchEvaluator(CleanPass):
    """A `CandidateEvaluator`. Every candidate builds on the clean pass."""

    def __init__(self, plan: CandidatePlan, state: State, batch: Batch, key: Key) -> None:
        super().__init__(plan.problem, state, batch, key, plan.layers)
        self.layout, self._plan = plan.layout, plan
        self._first = self._records_where(lambda layer: layer.shared_input)

    def scores(self, candidates: Candidates) -> Scores:
        def along(direction: Direction) -> Tensor:
            movements, scores = _movements(candidates, direction, self._first), []
            for sign in candidates.spec.signs:
                with self._candidate(candidates, direction, sign, movements, {}) as (_, outputs):
                    scores.append(self._problem.objective.total(self._batch, outputs))
            return ops.stack(scores)

        scores = ops.ravel(candidates.map(along))
        return Scores(scores, scores)

    def _records_where(self, holds: Callable[[LayerInfo], bool]) -> list[LayerRecord]:
        return [r for r, layer in zip(self.records, self._plan.layers, strict=True) if holds(layer)]

    @contextlib.contextmanager
    def _candidate(
        self,
        candidates: Candidates,
        direction: Direction,
        sign: float,
        movements: dict[LayerRecord, Tensor],
        seen: dict[LayerRecord, list[Tensor]],
    ) -> Iterator[tuple[Scope, Tree]]:
        """Run one candidate. Its scope stays open, so that regularisers see its weights.

        The layers in `seen` add their pre-activations to it.
        """
        steps = [sign * sigma for sigma in candidates.sigmas]
        weights = [
            _moved(*parts) if isinstance(parts[2], Full) else functools.partial(_moved, *parts)
            for parts in zip(candidates.weights, steps, direction, strict=True)
        ]
        calls: dict[keras.Layer, Callable[..., Tensor]] = {}
        for adapter in self._plan.low_rank:
            if isinstance(noise := direction[index := adapter.indices[0]], LowRank):
                kernel = candidates.weights[index]
                calls[adapter.layer] = adapter.low_rank_call(kernel, noise, steps[index])
        for record in (*self._first, *seen):
            call = record.candidate_call(movements.get(record), sign, seen.get(record, []))
            calls |= record.calls(call)
        with self._scope(weights) as scope:
            yield scope, self._problem.pure.run(self._batch.x, calls)


class ExampleEvaluator(BatchEvaluator):
    """For a score that is a mean over examples, plus terms that belong to none.

    Row i of a `projected` layer acts on example i alone. The same holds of the `mapped` ones, which
    are convolutions, but their `project` is not exact.
    """

    def __init__(self, plan: CandidatePlan, state: State, batch: Batch, key: Key) -> None:
        super().__init__(plan, state, batch, key)
        self.projected = self._records_where(lambda layer: layer.exact)
        self.mapped = self._records_where(lambda layer: layer.independent and not layer.exact)
        self._moving = self._records_where(lambda layer: layer.exact or layer.shared_input)
        self.clean_examples, self.reaches = self._clean_examples(), plan.reaches

    def trial(self, candidates: Candidates, direction: Direction) -> Trial:
        """Run the candidates along one direction."""
        movements = _movements(candidates, direction, self._moving)
        examples, shared, seen = [], [], {record: list[Tensor]() for record in self.mapped}
        for sign in candidates.spec.signs:
            with self._candidate(candidates, direction, sign, movements, seen) as (scope, outputs):
                examples.append(self._examples(outputs))
                shared.append(penalties.joint_penalty(scope, self._problem.pure.weights))
        return Trial(
            ops.stack(examples),
            [] if shared[0] is None else [-ops.stack(shared)],
            [record.active_movement(movements[record]) for record in self.projected]
            + [record.active_difference(*pair) for record, pair in seen.items()],
        )

    def _examples(self, predictions: Tree) -> Tensor:
        """As (outputs, batch)."""
        scores = self._problem.objective.per_output(self._batch, predictions)
        return ops.stack([ops.cast(part, keras.config.floatx()) for part in scores])


def _movements(
    candidates: Candidates, direction: Direction, records: Iterable[LayerRecord]
) -> dict[LayerRecord, Tensor]:
    """sigma x E at these layers, for the clean x."""
    sigmas = candidates.sigmas
    return {r: r.adapter.response(r.x, direction, sigmas[r.indices[0]]) for r in records}


def _moved(weight: Tensor, step: Tensor, noise: Full | LowRank) -> Tensor:
    return weight + step * noise.formed()
