"""The evaluator that reruns only what follows a perturbed layer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.candidates import Layout
from keras_es.core.compat import get_keras_mask, set_keras_mask
from keras_es.core.trees import finite_part
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.evaluators.clean import ExampleScores, Problem
from keras_es.network.analysis import LayerInfo
from keras_es.network.passes import merged
from keras_es.network.perturbations import Perturbation


class Stage(NamedTuple):
    """Consecutive layers that are probed together."""

    layers: range
    probes: int
    blur: float  # the share of an estimate's noise that orthogonal probes leave
    fused: bool  # whether it is compiled by itself, within a step that is not


class ProbePlan(NamedTuple):
    problem: Problem
    layout: Layout
    layers: list[LayerInfo]  # in the order of their calls
    stages: list[Stage]
    rest: list[int]  # the weights that belong to none of the layers
    before_rest: int  # how many of the layers run before any of those is read
    vectorized: bool  # whether a stage's probes can run side by side
    mirrors_in_turn: bool  # whether the two sides of a probe share one trace, in a loop
    resamples: bool  # whether the stages before the last probe only some examples


class ProbeEvaluator(ExampleScores):
    def __init__(self, plan: ProbePlan, state: State, batch: Batch, key: Key) -> None:
        super().__init__(plan.problem, state, batch, key, plan.layers)
        self.plan, self._weights = plan, state.weights

    def on_rows(self, rows: Tensor) -> tuple[Self, Tensor]:
        """An evaluator on these examples alone; and what restores the scale of their scores."""
        plan = self.plan._replace(problem=self._problem._replace(objective=self._local))
        chosen = type(self)(plan, self._state, trees.take(self._local_batch, rows), self._key)
        chosen.score_examples(1.0)
        # A mean under a mask or under weights divides by a sum that differs between the batches.
        predictions, mask = trees.take([self._predictions, get_keras_mask(self._predictions)], rows)
        set_keras_mask(predictions, mask)
        with self._scope(self._weights):
            both = ops.take(self.clean_examples, rows), chosen._examples(predictions)
        before, after = (ops.sum(ops.abs(finite_part(scores))) for scores in both)
        return chosen, ops.where(after > 0, ops.divide_no_nan(before, after), 1.0)

    def over_probes(self, function: Callable[[Tree], Tree], stack: Tree, first: int) -> Tree:
        """The stacked results of `function` on each row. They are dealt out from device `first`."""

        def through(part: range) -> Tree:
            if len(part) == 1:
                result = function(keras.tree.map_structure(lambda rows: rows[part.start], stack))
                return keras.tree.map_structure(lambda row: ops.expand_dims(row, 0), result)
            own = keras.tree.map_structure(lambda rows: rows[part.start : part.stop], stack)
            return (ops.vectorized_map if self.plan.vectorized else backend.map_rows)(function, own)

        parts = self.plan.layout.devices.deal(keras.tree.flatten(stack)[0].shape[0], through, first)
        return keras.tree.map_structure(lambda *rows: ops.concatenate(rows), *parts)

    def mirrored(self, movements: Mapping[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """As `_probed`, with the movements and then against them, stacked."""
        if self.plan.mirrors_in_turn:

            def side(sign: Tensor) -> Tree:
                return self._probed({p: ops.cast(sign, m.dtype) * m for p, m in movements.items()})

            return backend.map_rows(side, ops.array([1.0, -1.0]))
        sides = self._probed(movements), self._probed({p: -m for p, m in movements.items()})
        return keras.tree.map_structure(lambda *both: ops.stack(both), *sides)

    def _probed(self, movements: Mapping[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        """The parts of each example's score with these layers moved; and the example's part in
        later statistics.
        """
        first, notes = min(movements), dict[Perturbation, Tensor]()
        calls = self._clean_calls(first) | merged(
            record.probing(movements.get(place), place == first, notes)
            for place, record in enumerate(self.records[first:], first)
        )
        with self._scope(self._weights):
            parts = self._parts(self._rerun(calls))
        return parts, {self.records.index(record): note for record, note in notes.items()}

    def examples_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        """Each example's score, with other values for some of the `rest`."""
        calls = self._clean_calls(self.plan.before_rest)
        with self._scope([weights.get(index, w) for index, w in enumerate(self._weights)]):
            return self._examples(self._rerun(calls))

    def _examples(self, predictions: Tree) -> Tensor:
        return ops.sum(self._parts(predictions), 0)

    def _clean_calls(self, count: int) -> dict[keras.Layer, Callable[..., Tensor]]:
        return merged(record.replaying() for record in self.records[:count])
