"""The plain step: a strategy's estimate, handed to the optimizer."""

import functools

import keras
from keras import ops

from keras_es.core import noise
from keras_es.core.seams import Clean, Descend, Estimate, Estimator, MakeEvaluator, Report
from keras_es.core.types import Batch, Key, State, Tensor

_EVALUATOR_STREAM, _STRATEGY_STREAM = 0, 1


class OptimizerStepper:
    """A `Stepper` whose state is the model's own variables."""

    def __init__(
        self, strategy: Estimator, make_evaluator: MakeEvaluator, descend: Descend
    ) -> None:
        self._strategy = strategy
        self._make_evaluator = make_evaluator
        self._descend = descend

    def init(self, variables: State) -> State:
        return variables

    def publish(self, state: State) -> State:
        return state

    def estimate(
        self, state: State, batch: Batch, key: Key, sigma: Tensor
    ) -> tuple[Estimate, Clean]:
        evaluator = self._make_evaluator(state, batch, noise.fold_in(key, _EVALUATOR_STREAM))
        key = noise.fold_in(key, _STRATEGY_STREAM)
        return self._strategy._estimate(state.weights, evaluator, key, sigma), evaluator.clean

    def step(self, state: State, batch: Batch, key: Key, sigma: Tensor) -> tuple[State, Report]:
        estimate, clean = self.estimate(state, batch, key, sigma)
        moved = self._descend(state, estimate.gradients)
        applied = functools.reduce(
            ops.logical_and, map(_is_finite, moved.weights + moved.slots), estimate.informed
        )

        def keep(new: Tensor, old: Tensor) -> Tensor:
            return ops.where(applied, new, old)

        # One bad example spoils a batch statistic, even where the others can still train.
        buffers = [
            old if new is old else keep(ops.where(_is_finite(new), new, old), old)
            for new, old in zip(clean.buffers, state.buffers, strict=True)
        ]
        weights = list(map(keep, moved.weights, state.weights))
        slots = list(map(keep, moved.slots, state.slots))
        return State(weights, buffers, slots), Report(clean.metrics, estimate.scores, applied)


def _is_finite(value: Tensor) -> Tensor:
    return ops.all(ops.isfinite(value)) if keras.backend.is_float_dtype(value.dtype) else True
