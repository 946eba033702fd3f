"""The evaluator that scores other logits than the network's, and reruns single layers."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.candidates import Layout
from keras_es.core.types import Batch, Key, State, Tensor
from keras_es.evaluators.clean import CleanPass, Problem
from keras_es.network.blocks import Blocks, Learner
from keras_es.network.tape import Call


class HeadPlan(NamedTuple):
    problem: Problem
    layout: Layout
    blocks: Blocks
    logits: int  # of one example
    width: float  # the size of their probes, over sigma
    vectorized: bool  # whether those can be scored side by side
    fused: bool  # whether all but the kernels' sums is compiled by XLA, within a step that is not


class HeadEvaluator(CleanPass):
    def __init__(self, plan: HeadPlan, state: State, batch: Batch, key: Key) -> None:
        tape = plan.blocks.tape()
        super().__init__(plan.problem, state, batch, key, calls=tape.recording())
        self.plan, self.calls = plan, tape.calls
        self.scope = functools.partial(self._scope, state.weights)

    def scores(self, logits: Tensor) -> Tensor:
        """From (probes, examples, logits) to each example's score under each probe."""
        score = functools.partial(
            examples, self._problem, self.plan.blocks, self.calls, self._batch
        )
        with self.scope():
            return (ops.vectorized_map if self.plan.vectorized else backend.map_rows)(score, logits)

    def own_scores(self, logits: Tensor) -> Tensor:
        """The same for one set of (examples, logits)."""
        with self.scope():
            return examples(self._problem, self.plan.blocks, self.calls, self._batch, logits)

    def rerun(self, learner: Learner, weights: Mapping[int, Tensor]) -> list[Tensor]:
        """What its places would hold with other values for some of its weights."""
        variables, call = self._problem.pure.weights, self.calls[learner.places[0].call]
        with self.scope():
            outputs = call.rerun({}, {id(variables[index]): w for index, w in weights.items()})
        return [keras.tree.flatten(outputs)[place.output] for place in learner.places]


def examples(
    problem: Problem, blocks: Blocks, calls: list[Call], batch: Batch, logits: Tensor
) -> Tensor:
    """Each example's score, if the network had put out these logits. Call it inside a scope."""
    predictions = blocks.predictions(
        calls, ops.reshape(logits, ops.shape(blocks.logits.within(calls)))
    )
    return ops.cast(problem.objective.per_example(batch, predictions), keras.config.floatx())
