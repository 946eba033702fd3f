"""The plain step: a strategy's estimate, handed to the optimizer."""

import numpy as np
from keras import ops

from keras_es.core import momentum, noise, trees
from keras_es.core.decorrelation import decorrelated
from keras_es.core.seams import Estimate, Estimator, Evaluator, Recall, Report, Stepper, Tools
from keras_es.core.types import Batch, State, Tensor, Tick, Tree

EVALUATOR_STREAM, STRATEGY_STREAM = 0, 1


class OptimizerStepper(Stepper):
    def __init__(self, strategy: Estimator, tools: Tools) -> None:
        self._strategy = strategy
        self._tools = tools

    def init(self, state: State, recall: Recall) -> State:
        if layers := self._tools.decorrelates:
            first = momentum.first_means(state.weights, layers)
            state = state.remember(momentum=recall("momentum", first))
        return self._strategy._init(state, recall)

    def estimate(self, state: State, batch: Batch, tick: Tick) -> tuple[Estimate, Evaluator]:
        key = noise.fold_in(tick.key, EVALUATOR_STREAM)
        evaluator = self._tools.make_evaluator(state, batch, key)
        key = noise.fold_in(tick.key, STRATEGY_STREAM)
        return self._strategy._estimate(state, evaluator, key, tick.sigma), evaluator

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        estimate, evaluator = self.estimate(state, batch, tick)
        metrics = evaluator.clean.metrics
        gradients, memory = self._for_optimizer(state, estimate)
        if tick.gain is not None:
            gradients = [ops.cast(tick.gain, g.dtype) * g for g in gradients]
        moved = self._tools.descend(evaluator.observed(state), gradients, tick.rate)
        applied = ops.logical_and(estimate.informed, trees.all_finite([moved.weights, moved.slots]))
        moved = moved.remember(**estimate.memory, **memory)
        passes = np.uint32(estimate.scores.shape[0]) if estimate.passes is None else estimate.passes
        report = Report(metrics, estimate.scores, applied, passes, clean=estimate.clean)
        return trees.select(applied, moved, state), report

    def _for_optimizer(self, state: State, estimate: Estimate) -> tuple[list[Tensor], Tree]:
        """The gradients, and the entries of the memory that change."""
        places, gradients = self._tools.decorrelates, estimate.gradients
        if not places:
            return gradients, {}
        layers = [layer for layer in estimate.inputs if layer.indices in places]
        plain = dict(enumerate(gradients))
        for layer in layers:
            plain.update(zip(layer.indices, layer.stand_in, strict=False))
        damped = decorrelated(gradients, layers, self._tools.matmul)
        noisy = [layer.indices for layer in layers if not layer.fitted]
        gradients, held = momentum.followed(plain, damped, state.memory["momentum"], places, noisy)
        return gradients, {"momentum": held}
