"""The plain step: a strategy's estimate, handed to the optimizer."""

import numpy as np
from keras import ops

from keras_es.core import noise, trees
from keras_es.core.decorrelation import decorrelated
from keras_es.core.seams import Estimate, Estimator, Evaluator, Recall, Report, Stepper, Tools
from keras_es.core.types import Batch, State, Tick

EVALUATOR_STREAM, STRATEGY_STREAM = 0, 1


class OptimizerStepper(Stepper):
    def __init__(self, strategy: Estimator, tools: Tools) -> None:
        self._strategy = strategy
        self._tools = tools

    def init(self, state: State, recall: Recall) -> State:
        return self._strategy._init(state, recall)

    def estimate(self, state: State, batch: Batch, tick: Tick) -> tuple[Estimate, Evaluator]:
        key = noise.fold_in(tick.key, EVALUATOR_STREAM)
        evaluator = self._tools.make_evaluator(state, batch, key)
        key = noise.fold_in(tick.key, STRATEGY_STREAM)
        return self._strategy._estimate(state, evaluator, key, tick.sigma), evaluator

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        estimate, evaluator = self.estimate(state, batch, tick)
        metrics = evaluator.clean.metrics
        layers = [one for one in estimate.inputs if self._tools.decorrelates >= set(one.indices)]
        moved = self._tools.descend(state, decorrelated(estimate.gradients, layers), tick.rate)
        applied = ops.logical_and(estimate.informed, trees.all_finite([moved.weights, moved.slots]))
        moved = evaluator.observed(moved).remember(**estimate.memory)
        passes = np.uint32(estimate.scores.shape[0]) if estimate.passes is None else estimate.passes
        return trees.select(applied, moved, state), Report(
            metrics, estimate.scores, applied, passes
        )
