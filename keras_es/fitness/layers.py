"""The evaluator that reruns only what follows a perturbed layer."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.population import Layout
from keras_es.core.seams import Stage
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.fitness import penalties
from keras_es.fitness.minibatch import CleanPass, Problem
from keras_es.taps.rule_survey import RuleSurvey
from keras_es.taps.rules import LayerRule


class Plan(NamedTuple):
    survey: RuleSurvey
    stages: list[Stage]
    vectorized: bool  # whether a stage's probes can run side by side


class MinibatchLayerEvaluator(CleanPass):
    """A `LayerEvaluator`."""

    def __init__(
        self, plan: Plan, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        self.rules = [layer.make_rule() for layer in plan.survey.layers]
        self.stages, self.rest = plan.stages, plan.survey.rest
        self._plan, self._weights = plan, state.weights
        calls = {rule.tap.layer: rule.recording_call for rule in self.rules}
        super().__init__(problem, layout, state, batch, key, calls)
        self.clean_examples = self._clean_examples()

    def over_probes(self, function: Callable[[Tree], Tree], stack: Tree) -> Tree:
        if keras.tree.flatten(stack)[0].shape[0] == 1:
            result = function(keras.tree.map_structure(lambda rows: rows[0], stack))
            return keras.tree.map_structure(lambda row: ops.expand_dims(row, 0), result)
        return (ops.vectorized_map if self._plan.vectorized else backend.map_rows)(function, stack)

    def nudged(self, movements: Mapping[int, Tensor]) -> tuple[Tensor, dict[int, Tensor]]:
        first, notes = min(movements), dict[LayerRule, Tensor]()
        calls = self._clean_calls(first) | {
            rule.tap.layer: rule.probe_call(movements.get(place), place == first, notes)
            for place, rule in enumerate(self.rules[first:], first)
        }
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
        return {rule.tap.layer: rule.clean_call for rule in self.rules[:count]}
