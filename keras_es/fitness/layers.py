"""The evaluator that reruns only what follows a perturbed layer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Self

import keras
from keras import ops
from keras.src.backend.common import get_keras_mask, set_keras_mask

from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.decorrelation import Inputs
from keras_es.core.population import Layout
from keras_es.core.seams import Stage
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.fitness import penalties
from keras_es.fitness.minibatch import CleanPass, Problem
from keras_es.taps.passes import merged
from keras_es.taps.rule_survey import RuleSurvey
from keras_es.taps.rules import LayerRule, UnitRule
from keras_es.taps.tap import finite_part


class Plan(NamedTuple):
    survey: RuleSurvey
    stages: list[Stage]
    vectorized: bool  # whether a stage's probes can run side by side
    resamples: bool


class MinibatchLayerEvaluator(CleanPass):
    """A `LayerEvaluator`."""

    def __init__(
        self, plan: Plan, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        self.rules = [layer.make_rule() for layer in plan.survey.layers]
        self.stages, self.rest = plan.stages, plan.survey.rest
        self.resamples = plan.resamples
        self._plan, self._weights, self._key = plan, state.weights, key
        calls = merged(rule.calls(rule.recording_call) for rule in self.rules)
        super().__init__(problem, layout, state, batch, key, calls)
        self.clean_examples = self._clean_examples()

    def on_rows(self, rows: Tensor) -> tuple[Self, Tensor]:
        batch = trees.take(self._batch, rows)
        chosen = type(self)(self._plan, self._problem, self.layout, self._state, batch, self._key)
        # A mean under a mask or under weights divides by a sum that differs between the batches.
        predictions, mask = trees.take([self._predictions, get_keras_mask(self._predictions)], rows)
        set_keras_mask(predictions, mask)
        with self._scope(self._weights):
            both = ops.take(self.clean_examples, rows), chosen._examples(predictions)
        before, after = (ops.sum(ops.abs(finite_part(scores))) for scores in both)
        return chosen, ops.where(after > 0, ops.divide_no_nan(before, after), 1.0)

    def inputs(self) -> list[Inputs]:
        return self._inputs((rule.tap, rule.x) for rule in self.rules if isinstance(rule, UnitRule))

    def run_stage(self, stage: Stage, function: Callable[[], Tree]) -> Tree:
        return backend.fused(function) if stage.fused else function()

    def over_probes(self, function: Callable[[Tree], Tree], stack: Tree, first: int) -> Tree:
        def through(part: range) -> Tree:
            if len(part) == 1:
                result = function(keras.tree.map_structure(lambda rows: rows[part.start], stack))
                return keras.tree.map_structure(lambda row: ops.expand_dims(row, 0), result)
            own = keras.tree.map_structure(lambda rows: rows[part.start : part.stop], stack)
            return (ops.vectorized_map if self._plan.vectorized else backend.map_rows)(
                function, own
            )

        parts = self.layout.devices.deal(keras.tree.flatten(stack)[0].shape[0], through, first)
        return keras.tree.map_structure(lambda *rows: ops.concatenate(rows), *parts)

    def nudged(self, movements: Mapping[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        first, notes = min(movements), dict[LayerRule, Tensor]()
        calls = self._clean_calls(first) | merged(
            rule.calls(rule.probe_call(movements.get(place), place == first, notes))
            for place, rule in enumerate(self.rules[first:], first)
        )
        with self._scope(self._weights):
            examples = self._examples(self._problem.pure.run(self._batch.x, calls))
        return examples, {self.rules.index(rule): note for rule, note in notes.items()}

    def examples_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        calls = self._clean_calls(self._plan.survey.before_rest)
        with self._scope([weights.get(index, w) for index, w in enumerate(self._weights)]):
            return self._examples(self._problem.pure.run(self._batch.x, calls))

    def shared_with(self, weights: Mapping[int, Tensor]) -> Tensor:
        with self._scope([weights.get(index, w) for index, w in enumerate(self._weights)]) as scope:
            self._problem.pure.run(self._batch.x, {})
            return -ops.reshape(penalties.joint_penalty(scope, self._problem.pure.weights), (1,))

    def _clean_calls(self, count: int) -> dict[keras.Layer, Callable[..., Tensor]]:
        return merged(rule.calls(rule.clean_call) for rule in self.rules[:count])
