"""Backprop and then seeded noise: the one move that takes a derivative."""

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import checks, noise, trees
from keras_es.core.seams import Report, Stepper, Tools
from keras_es.core.stepper import EVALUATOR_STREAM, STRATEGY_STREAM
from keras_es.core.types import Batch, State, Tensor, Tick, Tree
from keras_es.strategies.base import Sigma, Strategy


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class NoisyBackprop(Strategy):
    """A few backprop steps on the minibatch, then `+-sigma * learning_rate` on each weight.

    It descends the compiled loss. To select walkers by another score, use `Swarm(reward=...)`.

    Args:
        steps: The number of backprop steps; or a list of them, which is dealt out to the walkers
            in turn. Defaults to `1`.
        sigma: The size of the noise, in learning rates: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `0.1`.
    """

    steps: int | Sequence[int] = 1
    sigma: Sigma = 0.1

    def __post_init__(self) -> None:
        counts = [checks.integer("steps", n, minimum=1, maximum=10**6) for n in self._counts or [0]]
        object.__setattr__(self, "steps", tuple(counts) if np.ndim(self.steps) else counts[0])
        super().__post_init__()

    @property
    def _counts(self) -> list[int]:
        return np.ravel(self.steps).tolist()

    def _stepper(self, tools: Tools) -> Stepper:
        return _BackpropStepper(self._counts, tools)


class _BackpropStepper(Stepper):
    def __init__(self, counts: list[int], tools: Tools) -> None:
        self._counts, self._tools = counts, tools

    def init(self, state: State, recall: object) -> State:
        return state

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        count = ops.take(
            np.array(self._counts, "int32"), ops.cast(tick.walker, "int32") % len(self._counts)
        )
        moved, metrics = self._descend(state, batch, tick, 0)
        if max(self._counts) > 1:
            moved = ops.fori_loop(1, count, lambda i, s: self._descend(s, batch, tick, i)[0], moved)
        size = tick.sigma * ops.cast(self._tools.learning_rate(), tick.sigma.dtype)
        size = size if tick.rate is None else size * tick.rate
        weights = noise.added(moved.weights, noise.fold_in(tick.key, STRATEGY_STREAM), size)
        moved = moved._replace(weights=self._tools.constrain(weights))
        applied = trees.all_finite([moved.weights, moved.slots])
        report = Report(metrics, ops.zeros((0,)), applied, ops.cast(count, "uint32"))
        return trees.select(applied, moved, state), report

    def _descend(self, state: State, batch: Batch, tick: Tick, count: Tensor) -> tuple[State, Tree]:
        key = noise.fold_in(noise.fold_in(tick.key, EVALUATOR_STREAM), count)

        def loss(weights: list[Tensor]) -> tuple[Tensor, Tree]:
            evaluator = self._tools.make_evaluator(state._replace(weights=weights), batch, key)
            return -evaluator.clean.score, (evaluator.observed(state), evaluator.clean.metrics)

        gradients, (observed, metrics) = backend.gradient(loss, state.weights)
        return self._tools.descend(observed, gradients, tick.rate), metrics
