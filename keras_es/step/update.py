"""One training step, as a pure function of a state."""

from typing import Any

import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Report, Restore, State, StepInfo, Tensor, trees
from keras_es.decorrelation import first_means, for_optimizer
from keras_es.objectives.scorers import Scorer
from keras_es.sampling import noise, scales
from keras_es.sampling.adaptation import adapted, first_adaptation, limited
from keras_es.sampling.candidates import Pass
from keras_es.sampling.shaping import are_flat
from keras_es.simulation.normalization import raw_gradients
from keras_es.sources import Choices, Compiled, Request, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.simulator import SimulatorSource
from keras_es.sparsity import Cut, dense, showing
from keras_es.strategies import chosen
from keras_es.strategies.base import (
    NOISE_STREAM,
    PASS_STREAM,
    BaseStrategy,
    Estimate,
    Estimator,
    SlopeEstimator,
    Walk,
)
from keras_es.swarm import Swarm, cloning, size_ranges
from keras_es.swarm.blending import BlendingSwarm
from keras_es.swarm.copying import CopyingSwarm

# A score that changes in steps has a slope only as far as the noise reaches. So once sigma has been
# lowered to this share of the default, the learning rate falls with it.
_FULL_RATE = 1 / 24
_BLEND_EVERY, _COPY_EVERY = 10, 20


class Step:
    """Making one settles, eagerly and on a real batch, all that `compile` has left open.

    Attributes:
        source: Where the scores come from.
        strategy: The one in use, built for the network.
        variables: The model's own that a step changes, without extras.
    """

    def __call__(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """The step of the model: of its one network, or of every walker, with cloning after."""
        state, adaptation = self._searched(state), state.extras.get("adaptation")
        rule = self.strategy.sigma_rule
        if adaptation:
            state, info = state.without("adaptation"), limited(info, adaptation, rule)
        state, report = (self.swarm.step if self.swarm else self.update)(state, batch, info)
        if adaptation:
            state = state.with_extras(adaptation=adapted(adaptation, info, report, rule))
        if self.source.normalization:
            self.source.normalization.check_precision(state, info.step)
        return self._shown(state, state.weights), report

    def update(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """The step of one network: seeds, candidates, scores, estimate, optimizer, sparsity."""
        if isinstance(strategy := self.strategy, Walk):  # `RandomWalk` and `NoisyBackprop`
            state, report = strategy.move(state, batch, info)
        else:
            clean = strategy.run(state, batch, noise.fold_in(info.key, PASS_STREAM))
            estimate = strategy.estimate(clean, noise.fold_in(info.key, NOISE_STREAM), info.sigma)
            state, report = self._descended(strategy, clean, estimate, info)
        if self._cut:
            state = self._cut.after_step(state, info.step, report.applied, self._idle(state))
        return state, report

    def __init__(
        self,
        given: BaseStrategy | None,
        compiled: Compiled,
        request: Request,
        choices: Choices,
        batch: Batch,
    ) -> None:
        """`given` is the user's strategy, or None for "auto"."""
        refusals.check_compiled(compiled, request)
        kind = SimulatorSource if request.simulates else DataSource
        self.source = source = kind(compiled, request, choices, batch)
        if given is None and choices.per_example is not False and isinstance(source, DataSource):
            per_example = source.should_credit_examples(choices.per_example)
            source.choices = source.choices._replace(per_example=per_example)
        settings, pure = chosen(given, request, source.choices), source.pure
        self._optimizer = optimizer = compiled.optimizer
        refusals.check_precision(optimizer)
        self.strategy = settings._build(source)
        descent.start_averages(optimizer)
        slots = list(optimizer.variables) if settings._uses_optimizer else []
        self.variables = State(pure.weights, pure.buffers, slots, {})
        self._cut = request.sparsity and Cut(request.sparsity, pure.weights)
        self.swarm = request.swarm and self._swarm(request.swarm, settings)
        is_searched = bool(request.swarm and request.swarm.sigma_range)
        self.adapts_sigma = settings._has_default_sigma and not is_searched
        if source.normalization:
            source.normalization.averages = descent.average_slots(optimizer, self.variables)
        if isinstance(source, DataSource):
            del source.analysis

    def first_state(self, restore: Restore, is_new: bool) -> State:
        """The variables' values, with the extras of every part. `is_new`: no step has been made."""

        def init(state: State) -> State:
            weights, state = state.weights, self.strategy.init(state, restore, is_new)
            if isinstance(self.strategy, Estimator) and (layers := self.strategy.decorrelated):
                state = state.with_extras(
                    momentum=restore("momentum", first_means(weights, layers))
                )
            if self.swarm:
                state = self.swarm.init(state, restore)
            if self.adapts_sigma:
                first = first_adaptation(self.strategy.sigma_rule)
                state = state.with_extras(adaptation=restore("adaptation", first))
            if self._cut:
                held = restore("sparsity", {"dense": weights, "shown": weights})
                state = state.with_extras(sparsity=held)
            return state

        state, normalization = backend.read(self.variables), self.source.normalization
        return normalization.started(state, restore, init) if normalization else init(state)

    def published(self, state: State) -> State:
        """The state as the user should see it. The next step goes on as if from `state`."""
        state = self._searched(state)
        weights = self._cut(state.weights, self._idle(state)) if self._cut else state.weights
        return self._shown(state, weights)

    def estimate_gradient(
        self, estimator: Estimator, state: State, batch: Batch, info: StepInfo
    ) -> list[Tensor]:
        """The estimate as the strategy makes it, before anything adjusts it for the optimizer."""
        normalization = self.source.normalization
        searched = normalization.searched(state) if normalization else state
        clean = estimator.run(searched, batch, noise.fold_in(info.key, PASS_STREAM))
        estimate = estimator.estimate(clean, noise.fold_in(info.key, NOISE_STREAM), info.sigma)
        gradients = estimate.gradients
        return raw_gradients(normalization.folds(state), gradients) if normalization else gradients

    def check_fitness(self, scorer: Scorer | None) -> None:
        """Refuse another fitness at once, if it is known not to give what the strategy needs."""
        if isinstance(self.source, DataSource):
            objective = self.source.objective_of(scorer)
            if isinstance(self.strategy, SlopeEstimator):
                self.strategy.check_objective(objective, scorer)

    def _descended(
        self, strategy: Estimator, clean: Pass, estimate: Estimate, info: StepInfo
    ) -> tuple[State, Report]:
        """The state after the optimizer's update. One that is not finite changes nothing."""
        state, metrics, wanted = clean.state, clean.clean.metrics, estimate.informed
        observed, gain = (
            clean.observed(state),
            None if info.gain is None else strategy.gain(info.gain),
        )
        if info.most_excess is not None:
            wanted = ops.logical_and(wanted, estimate.harm.excess <= info.most_excess)
        rate, narrowing = info.rate, 1.0
        if info.gain is not None and ops.is_tensor(estimate.harm.in_steps):
            narrowing = ops.where(estimate.harm.in_steps, ops.minimum(info.gain, 1.0), 1.0)
            slowing = ops.minimum(narrowing / _FULL_RATE, 1.0)
            rate = slowing if rate is None else rate * slowing
        gradients, extras = estimate.gradients, dict(estimate.extras)
        if layers := strategy.decorrelated:
            gradients, extras["momentum"] = for_optimizer(
                gradients, estimate.inputs, layers, state.extras["momentum"], narrowing
            )
        gradients = self._normalize_stepped(gradients)
        if gain is not None:
            gradients = [ops.cast(gain, g.dtype) * g for g in gradients]
        moved = descent.descend(self._optimizer, self.variables.weights, observed, gradients, rate)
        is_finite = trees.all_finite([moved.weights, moved.slots])
        kept = trees.select(ops.logical_and(estimate.informed, is_finite), observed, state)
        after = trees.select(ops.logical_and(wanted, is_finite), moved.with_extras(**extras), kept)
        return after, Report(
            metrics,
            estimate.scores,
            ops.logical_and(estimate.informed, is_finite),
            np.uint32(estimate.scores.shape[0]) if estimate.passes is None else estimate.passes,
            harm=estimate.harm,
            latest=estimate.logs,
            is_flat=are_flat(estimate.scores) if estimate.is_flat is None else estimate.is_flat,
            score=clean.clean.score,
        )

    def _normalize_stepped(self, gradients: list[Tensor]) -> list[Tensor]:
        """Scales the estimates for weights that act in steps to a root mean square of 1.

        They shrink as the noise crosses fewer steps, and Adam would stall on its memory of the
        first ones. A regulariser's share in an estimate would change, so that one stays as it is.
        """
        gradients = list(gradients)
        for index, _ in self.strategy.layout.quantized:
            if self.variables.weights[index].regularizer is None:
                size = ops.cast(scales.root_mean_square(gradients[index]), gradients[index].dtype)
                gradients[index] = ops.divide_no_nan(gradients[index], size)
        return gradients

    def _idle(self, state: State) -> dict[int, np.ndarray]:
        """By a kernel's place, its input channels that normalising leaves at zero."""
        return self.source.normalization.idle_inputs(state) if self.source.normalization else {}

    def _searched(self, state: State) -> State:
        """With the weights that training works on: dense, and for normalised observations."""
        if self.source.normalization:
            state = self.source.normalization.searched(state)
        return dense(state) if self._cut else state

    def _shown(self, state: State, weights: list[Tensor]) -> State:
        """The inverse of that, where the user is to see these weights."""
        if self._cut:
            state = showing(state, weights)
        return self.source.normalization.shown(state) if self.source.normalization else state

    def _swarm(self, swarm: Swarm, strategy: BaseStrategy) -> CopyingSwarm:
        every: Any = swarm.clone_every
        has_steps = strategy._uses_optimizer
        blends = swarm.cloning == "blend" or (swarm.cloning == "auto" and has_steps and bool(every))
        if every == "auto":
            every = _BLEND_EVERY if blends else _COPY_EVERY if has_steps else 1
        simulator = self.source if isinstance(self.source, SimulatorSource) else None
        if callable(swarm.distance):
            if simulator:
                simulator.required_behavior("The swarm's `distance` function")
            distance = cloning.distance_from(swarm.distance)
        elif swarm.distance in cloning.DISTANCES:
            distance = cloning.DISTANCES[swarm.distance]
        else:
            is_comparable = not simulator or ops.is_tensor(simulator.behavior)
            distance = cloning.DISTANCES["predictions" if is_comparable else "weights"]
        own = float(strategy._sigma_at(0)), float(self.learning_rate())
        ranges = size_ranges(swarm, *own, searches=blends)
        return (BlendingSwarm if blends else CopyingSwarm)(self, swarm, every, distance, ranges)

    # The rest of what a swarm asks of a `Walker`.

    def adopt(self, state: State) -> State:
        return self.strategy.adopt(state)

    def learning_rate(self) -> Tensor:
        return descent.learning_rate(self._optimizer)
