"""The plain step: a strategy's estimate, handed to the optimizer."""

from collections.abc import Callable
from typing import Generic

import numpy as np
from keras import ops

from keras_es.core import momentum, noise, trees
from keras_es.core.decorrelation import decorrelated
from keras_es.core.protocols import (
    Context,
    E,
    Estimate,
    Estimator,
    MakeEvaluator,
    Report,
    Restore,
    Stepper,
)
from keras_es.core.types import Batch, Key, State, StepInfo, Tensor, Tree

EVALUATOR_STREAM, STRATEGY_STREAM = 0, 1
# A score that changes in steps has a slope only as far as the noise reaches. So once sigma has been
# lowered to this share of the default, the learning rate falls with it.
_FULL_RATE = 1 / 24


class OptimizerStepper(Stepper, Generic[E]):
    """`estimate(state, evaluator, key, sigma)` is pure. `first_extras` is given the weights."""

    def __init__(
        self,
        context: Context[E],
        estimate: Callable[[State, E, Key, Tensor], Estimate],
        divides_by_sigma: bool,
        first_extras: Callable[[list[Tensor]], dict[str, Tree]] = lambda weights: {},
        is_shaped: bool = False,
    ) -> None:
        self._context, self._estimate, self._is_shaped = context, estimate, is_shaped
        self._divides_by_sigma, self._first_extras = divides_by_sigma, first_extras

    @property
    def estimator(self) -> Estimator:
        make = self._context.make_unbiased or self._context.make_evaluator
        return lambda state, *rest: _formed(self._estimated(make, state, *rest)[0], state)

    def init(self, state: State, restore: Restore) -> State:
        first = {**self._context.extras, **self._first_extras(state.weights)}
        if layers := self._context.decorrelates:
            first["momentum"] = momentum.first_means(state.weights, layers)
        return state.with_extras(**{name: restore(name, part) for name, part in first.items()})

    def _estimated(
        self, make: MakeEvaluator[E], state: State, batch: Batch, info: StepInfo
    ) -> tuple[Estimate, E]:
        key = noise.fold_in(info.key, EVALUATOR_STREAM)
        evaluator = make(state, batch, key)
        key = noise.fold_in(info.key, STRATEGY_STREAM)
        return self._estimate(state, evaluator, key, info.sigma), evaluator

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        estimate, evaluator = self._estimated(self._context.make_evaluator, state, batch, info)
        metrics = evaluator.clean.metrics
        observed, gain, wanted = evaluator.observed(state), self._gain(info), estimate.informed
        if info.most_excess is not None:
            wanted = ops.logical_and(wanted, estimate.harm.excess <= info.most_excess)
        if estimate.add_to and self._context.count_step:
            after, is_finite = self._in_place(state, observed, estimate, gain, wanted)
        else:
            rate, narrowing = info.rate, 1.0
            if info.gain is not None and ops.is_tensor(estimate.harm.in_steps):
                narrowing = ops.where(estimate.harm.in_steps, ops.minimum(info.gain, 1.0), 1.0)
                slowing = ops.minimum(narrowing / _FULL_RATE, 1.0)
                rate = slowing if rate is None else rate * slowing
            gradients, extras = self._for_optimizer(state, estimate, narrowing)
            if gain is not None:
                gradients = [ops.cast(gain, g.dtype) * g for g in gradients]
            moved = self._context.descend(observed, gradients, rate)
            is_finite = trees.all_finite([moved.weights, moved.slots])
            kept = trees.select(ops.logical_and(estimate.informed, is_finite), observed, state)
            moved = moved.with_extras(**estimate.extras, **extras)
            after = trees.select(ops.logical_and(wanted, is_finite), moved, kept)
        passes = np.uint32(estimate.scores.shape[0]) if estimate.passes is None else estimate.passes
        report = Report(
            metrics,
            estimate.scores,
            ops.logical_and(estimate.informed, is_finite),
            passes,
            harm=estimate.harm,
            has_slopes=estimate.has_slopes,
            score=evaluator.clean.score,
        )
        return after, report

    def _gain(self, info: StepInfo) -> Tensor | None:
        """Undoes the division by an adapted sigma, where the scores' differences do not follow it.

        Across a step in the score they do not grow with it, and Adam would stall. Ranks do not
        shrink with it either, and SGD would take the larger steps the smaller sigma had to be.
        """
        if info.gain is None or not self._divides_by_sigma:
            return None
        return info.gain if self._is_shaped else ops.maximum(info.gain, 1.0)

    def _in_place(
        self, state: State, observed: State, estimate: Estimate, gain: Tensor | None, wanted: Tensor
    ) -> tuple[State, Tensor]:
        """A step of plain SGD, and whether it is finite. That is known before any weight moves."""
        assert estimate.add_to and self._context.count_step
        rate = ops.cast(self._context.learning_rate(), estimate.scores.dtype)
        rate = rate if gain is None else rate * ops.cast(gain, rate.dtype)
        applied = ops.logical_and(wanted, is_finite := ops.isfinite(rate))
        moved = observed._replace(slots=self._context.count_step(state.slots))
        after = trees.select(applied, moved.with_extras(**estimate.extras), state)
        weights = estimate.add_to(after.weights, ops.where(applied, -rate, 0.0))
        return after._replace(weights=weights), is_finite

    def _for_optimizer(
        self, state: State, estimate: Estimate, narrowing: Tensor
    ) -> tuple[list[Tensor], Tree]:
        """The gradients, and the extras that change."""
        places, gradients = self._context.decorrelates, _formed(estimate, state)
        if not places:
            return gradients, {}
        layers = [layer for layer in estimate.inputs if layer.indices in places]
        plain = dict(enumerate(gradients))
        for layer in layers:
            plain.update(zip(layer.indices, layer.stand_in, strict=False))
        means = dict(zip(places, state.extras["momentum"]["means"], strict=True))
        for place, layer in enumerate(layers):
            if layer.averaged:
                share = narrowing * layer.averaged
                steadier = momentum.averaged(layer.stand_in, means[layer.indices], share)
                layers[place] = layer._replace(stand_in=steadier)
        damped = decorrelated(gradients, layers, self._context.matmul)
        noisy = [layer.indices for layer in layers if not layer.fitted]
        gradients, held = momentum.followed(plain, damped, state.extras["momentum"], places, noisy)
        return gradients, {"momentum": held}


def _formed(estimate: Estimate, state: State) -> list[Tensor]:
    if estimate.add_to is None:
        return estimate.gradients
    zeros = [ops.zeros_like(weight) for weight in state.weights]
    return estimate.add_to(zeros, ops.ones((), estimate.scores.dtype))
