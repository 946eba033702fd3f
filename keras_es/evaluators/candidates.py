"""The evaluators that score whole-model candidates on a minibatch."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.candidates import Candidates, Layout
from keras_es.core.directions import Direction, Full, LowRank
from keras_es.core.protocols import Scores
from keras_es.core.shaping import mirrored_gains
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.evaluators.clean import CleanPass, ExampleScores, Problem
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.adapters.normalization import BatchNormalizationPerturbation
from keras_es.network.analysis import LayerInfo
from keras_es.network.credits import Credit
from keras_es.network.passes import Scope, merged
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

    parts: Tensor  # (signs, parts, batch): each output's or token's part in an example's score
    shared: list[Tensor]  # empty, or one (signs,): the terms that belong to no example
    movements: list[Tensor]  # for each of the credits
    outputs: list[Tensor]  # empty, or half the difference at the units of the last layer


class _Candidates(CleanPass):
    """Every candidate builds on the clean pass."""

    _plan: CandidatePlan

    @property
    def _first(self) -> list[LayerRecord]:
        return self._records_where(lambda layer: layer.shared_input)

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
        for record in (*self._first, *self._records_where(lambda layer: layer.held), *seen):
            call = record.candidate_call(movements.get(record), sign, seen.get(record, []))
            calls |= record.calls(call)
        with self._scope(weights) as scope:
            yield scope, self._rerun(calls)


class BatchEvaluator(_Candidates):
    """A `CandidateEvaluator`."""

    def __init__(self, plan: CandidatePlan, state: State, batch: Batch, key: Key) -> None:
        super().__init__(plan.problem, state, batch, key, plan.layers)
        self._plan, self.layout = plan, plan.layout

    def scores(self, candidates: Candidates) -> Scores:
        def along(direction: Direction) -> Tensor:
            movements, scores = _movements(candidates, direction, self._first), []
            for sign in candidates.spec.signs:
                with self._candidate(candidates, direction, sign, movements, {}) as (_, outputs):
                    scores.append(self._problem.objective.total(self._batch, outputs))
            return ops.stack(scores)

        scores = ops.ravel(candidates.map(along))
        return Scores(scores, scores, lambda: (scores, self._score))


class ExampleEvaluator(_Candidates, ExampleScores):
    """For a score that is a mean over examples, plus terms that belong to none."""

    def __init__(self, plan: CandidatePlan, state: State, batch: Batch, key: Key) -> None:
        super().__init__(plan.problem, state, batch, key, plan.layers)
        self._plan, self.layout = plan, plan.layout
        self.reaches, self.by_token = plan.reaches, plan.problem.by_token
        self.sized = self._records_where(lambda layer: not layer.held)  # by their inputs
        records = {record.adapter.layer: record for record in self.records}
        norms = {k: r for k, r in records.items() if isinstance(r, BatchNormalizationPerturbation)}
        self.credits = [
            info.credit(records[info.adapter.layer], info.reach, norms.get(info.norm))
            for info in plan.layers
            if info.credit
        ]
        last = self._records_where(lambda layer: layer.is_last)
        self.last = next((credit for credit in self.credits if credit.record in last), None)

    def trial(self, candidates: Candidates, last: Credit | None, direction: Direction) -> Trial:
        """Run the candidates along one direction. `last` is the last layer's credit, if wanted."""
        movements = _movements(candidates, direction, self._first)
        seen = {credit.watched: list[Tensor]() for credit in self.credits if credit.watched}
        ends = [seen.setdefault(last.record, [])] if last else []
        parts, shared = [], []
        for sign in candidates.spec.signs:
            with self._candidate(candidates, direction, sign, movements, seen) as (scope, outputs):
                parts.append(self._parts(outputs))
                shared.append(penalties.joint_penalty(scope, self._problem.pure.weights))

        def movement(credit: Credit) -> Tensor:
            sigma, watched = candidates.sigmas[credit.indices[0]], credit.watched
            own = seen[watched] if watched else []
            return credit.movement(direction, sigma, movements.get(credit.record), own)

        return Trial(
            ops.stack(parts),
            [] if shared[0] is None else [-ops.stack(shared)],
            list(map(movement, self.credits)),
            [ops.cast(plus - minus, keras.config.floatx()) / 2 for plus, minus in ends],
        )

    def probed_slopes(self, last: LayerRecord, size: Tensor) -> Tensor:
        """Each example's slope along each of the last layer's units, by moving that unit alone.

        Nothing before that layer can change the result, so a compiled step drops those layers.
        """
        held, units = self._records_where(lambda layer: layer.held), last.z.shape[-1]

        def scores(movement: Tensor) -> Tensor:
            calls = merged(record.calls(record.candidate_call(None, 1, [])) for record in held)
            calls |= last.calls(last.candidate_call(movement, 1, []))
            with self._scope(self._state.weights):
                return ops.sum(self._parts(self._rerun(calls)), 0)

        axes = size * ops.eye(units, dtype=size.dtype)
        movements = ops.reshape(ops.stack([axes, -axes], 1), (-1, units))
        table = ops.reshape(backend.map_rows(scores, movements), (units, 2, -1))
        return ops.transpose(mirrored_gains(table, self.clean_examples)) / size


def _movements(
    candidates: Candidates, direction: Direction, records: Iterable[LayerRecord]
) -> dict[LayerRecord, Tensor]:
    """sigma x E at these layers, for the clean x."""
    sigmas = candidates.sigmas
    return {r: r.adapter.response(r.x, direction, sigmas[r.indices[0]]) for r in records}


def _moved(weight: Tensor, step: Tensor, noise: Full | LowRank) -> Tensor:
    return weight + step * noise.formed()
