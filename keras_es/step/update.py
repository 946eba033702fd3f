"""One training step, as a pure function of a state. `Step._descend` lists its stages."""

import contextlib

import numpy as np
from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import Batch, Report, Restore, State, StepInfo, Tensor, Tree
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.lagrangian import LIMITS_ENTRY
from keras_es.preconditioning import Preconditioner
from keras_es.sampling import scales
from keras_es.sampling.adaptation import init_adaptation, limit_harm, update_adaptation
from keras_es.sampling.candidates import Pass
from keras_es.sampling.shaping import are_flat
from keras_es.simulation.normalization import fold_gradients
from keras_es.sources import Choices, Compiled, Request, Source, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.limited import LimitedSource
from keras_es.sources.rollout import RolloutSource
from keras_es.sources.simulator import HostSource
from keras_es.sparsity import Cut, restore_dense, show_weights
from keras_es.step import averaging
from keras_es.step.guard import apply_if_finite
from keras_es.step.multipliers import init_multipliers, shrink_gradients, update_multipliers
from keras_es.step.sigma_control import control_step
from keras_es.step.swarm_choice import build_swarm
from keras_es.strategies.base import BaseStrategy, Estimate, Estimator, Walk
from keras_es.strategies.choice import choose_strategy
from keras_es.strategies.unit_gradients import UnitGradientEstimator


class Step:
    """Making one settles all that `compile` has left open, eagerly and on a real batch.

    Between steps, the variables hold the network as its user should see it: sparse, and taking raw
    observations. Within a step, the weights are dense, and take normalised observations. Under
    limits, the variables hold a running mean of the weights that steps move.

    Attributes:
        source: Where the scores come from.
        strategy: The `Estimator` or `Walk` that the strategy's settings have built for the network.
        variables: The model's variables that a step changes, without the extras.
        swarm: The swarm that runs `update` for each of its walkers, or None.
        adapts_sigma: Whether sigma follows the scores.
    """

    def __init__(
        self,
        given_strategy: BaseStrategy | None,
        compiled: Compiled,
        request: Request,
        choices: Choices,
        batch: Batch,
    ) -> None:
        """`given_strategy` is the user's, or None for "auto"."""
        refusals.check_compiled(compiled, request)
        self.source = _build_source(given_strategy, compiled, request, choices, batch)
        settings = choose_strategy(given_strategy, request, self.source.choices)
        self._optimizer = compiled.optimizer
        refusals.check_precision(self._optimizer)
        self.strategy = settings._build(self.source)

        self._preconditioner = None
        if isinstance(self.strategy, Estimator) and self.strategy.preconditioned:
            self._preconditioner = Preconditioner(self.strategy.preconditioned)

        descent.start_averages(self._optimizer)
        slots = list(self._optimizer.variables) if settings._uses_optimizer else []
        pure = self.source.pure
        self.variables = State(pure.weights, pure.buffers, slots, {})
        self._normalization = self.source.normalization
        if self._normalization:
            self._normalization.averages = descent.find_average_slots(
                self._optimizer, self.variables
            )

        self._limits = request.limits
        self._cut = None
        if request.sparsity:
            self._cut = Cut(request.sparsity, pure.weights)

        self.swarm = None
        self.adapts_sigma = settings._has_default_sigma
        if request.swarm:
            self.swarm = build_swarm(request.swarm, self, settings)
            if request.swarm.sigma_range:  # the swarm searches sigma itself
                self.adapts_sigma = False

        if isinstance(self.source, DataSource):
            del self.source.analysis  # it holds every layer's output on the first batch

    def run(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """The model's step: `update` of its one network or of every walker, and sigma's change."""
        if self._limits:
            state = averaging.restore_trained(state)
        state = self._to_training_form(state)
        sigma_rule = self.strategy.sigma_rule
        adaptation = state.extras.get("adaptation")
        if adaptation:
            state = state.without("adaptation")  # all walkers share it
            info = limit_harm(info, adaptation, sigma_rule)

        if self.swarm:
            state, report = self.swarm.step(state, batch, info)
        else:
            state, report = self.update(state, batch, info)

        if adaptation:
            state = state.with_extras(
                adaptation=update_adaptation(adaptation, info, report, sigma_rule)
            )
        if self._normalization:
            self._normalization.check_precision(state, info.step)
        state = self._to_user_form(state, state.weights)
        if self._limits:
            state = averaging.show_average(state, self.source.pure)
        return state, report

    def update(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """The step of one network."""
        if isinstance(self.strategy, Walk):  # `RandomWalk` and `NoisyBackprop`
            state, report = self.strategy.move(state, batch, info)
        else:
            state, report = self._descend(self.strategy, state, batch, info)
        if self._cut:
            state = self._cut.after_step(state, info.step, report.applied, self._idle_inputs(state))
        return state, report

    def _descend(
        self, estimator: Estimator, state: State, batch: Batch, info: StepInfo
    ) -> tuple[State, Report]:
        # 1. The estimate, from a pass without noise and from the candidates around it.
        with self._pooling(state):
            clean, estimate = estimator.run(state, batch, info.key, info.sigma)
        state = clean.state
        gradients = estimate.gradients
        extras = dict(estimate.extras)
        if self._limits:
            extras[LIMITS_ENTRY] = self._learn_multipliers(clean, estimate, batch, info)
            if isinstance(estimator, UnitGradientEstimator):  # the others shape their scores
                gradients = shrink_gradients(state.extras[LIMITS_ENTRY], gradients)

        # 2. The control of sigma, which says how the later stages make up for its changes.
        control = control_step(estimator, estimate, info)

        # 3. The preconditioner.
        if self._preconditioner:
            gradients, extras["momentum"] = self._preconditioner.apply(
                gradients, estimate.layer_inputs, state.extras["momentum"], control.averaging_factor
            )
        gradients = self._normalize_quantized(gradients)
        gradients = control.scale(gradients)

        # 4. The user's optimizer.
        observed = clean.observed(state)
        updated = descent.descend(
            self._optimizer, self.variables.weights, observed, gradients, control.rate_factor
        )
        updated = updated.with_extras(**extras)

        # 5. The guard against NaN.
        guarded = apply_if_finite(
            state, observed, updated, estimate.has_finite_score, control.is_tolerated
        )
        report = _make_report(clean, estimate, guarded.is_finite)
        return guarded.state, report._replace(latest={**report.latest, **self.source.count(clean)})

    def _pooling(self, state: State) -> contextlib.AbstractContextManager[None]:
        if isinstance(self.source, LimitedSource):
            return self.source.pooling(state.extras[LIMITS_ENTRY]["counts"])
        return contextlib.nullcontext()

    def _learn_multipliers(
        self, clean: Pass, estimate: Estimate, batch: Batch, info: StepInfo
    ) -> Tree:
        assert isinstance(self.source, LimitedSource)
        state = clean.state
        predictions = clean.result.behavior
        with self._pooling(state):
            slacks = self.source.measure_slacks(state, batch, predictions, info.key)
        rate = averaging.averaging_rate(state)
        entry = state.extras[LIMITS_ENTRY]
        entry = update_multipliers(entry, slacks, estimate.gradient_sizes, rate)
        return entry | {"counts": self.source.next_counts(entry["counts"], batch, predictions)}

    def _normalize_quantized(self, gradients: list[Tensor]) -> list[Tensor]:
        """Scales the gradients of weights that act in steps to a root mean square of 1.

        They shrink as the noise crosses fewer steps, and Adam would stall on its memory of the
        first ones. A weight with a regulariser is left alone, since the penalty's share in its
        gradient would change.
        """
        gradients = list(gradients)
        for index, _ in self.strategy.layout.quantized:
            if self.variables.weights[index].regularizer is None:
                gradient = gradients[index]
                size = ops.cast(scales.root_mean_square(gradient), gradient.dtype)
                gradients[index] = ops.divide_no_nan(gradient, size)
        return gradients

    def first_state(self, restore: Restore, is_new: bool) -> State:
        """The variables' values, with the extras of every stage. `is_new`: no step was made yet."""

        def add_extras(state: State) -> State:
            weights = state.weights
            state = self.strategy.init(state, restore, is_new)
            if self._preconditioner:
                momentum = restore("momentum", self._preconditioner.init(weights))
                state = state.with_extras(momentum=momentum)
            if self.swarm:
                state = self.swarm.init(state, restore)
            if self.adapts_sigma:
                adaptation = restore("adaptation", init_adaptation(self.strategy.sigma_rule))
                state = state.with_extras(adaptation=adaptation)
            if self._cut:
                sparsity = restore("sparsity", {"dense": weights, "shown": weights})
                state = state.with_extras(sparsity=sparsity)
            if isinstance(self.source, LimitedSource):
                limits = init_multipliers(len(self._limits))
                limits = restore(LIMITS_ENTRY, limits | {"counts": self.source.first_counts()})
                average = restore(averaging.AVERAGE_ENTRY, averaging.init_average(weights))
                state = state.with_extras(limits=limits, average=average)
            return state

        state = backend.read(self.variables)
        if self._normalization:
            with self._normalization.in_numpy():
                return self._normalization.first_state(state, restore, add_extras)
        return add_extras(state)

    def publish(self, state: State) -> State:
        """The state with its weights cut to their sparsity. The next step goes on as before."""
        with self._normalization.in_numpy() if self._normalization else contextlib.nullcontext():
            state = self._to_training_form(state)
            weights = state.weights
            if self._cut:
                weights = self._cut(weights, self._idle_inputs(state))
            return self._to_user_form(state, weights)

    def estimate_gradient(
        self, estimator: Estimator, state: State, batch: Batch, info: StepInfo
    ) -> list[Tensor]:
        """The estimate as the strategy makes it, before any later stage adjusts it."""
        training_state = state
        if self._normalization:
            training_state = self._normalization.to_normalized(state)
        estimate = estimator.run(training_state, batch, info.key, info.sigma).estimate
        if self._normalization:
            return fold_gradients(self._normalization.folds(state), estimate.gradients)
        return estimate.gradients

    def check_fitness(self, scorer: Scorer | None) -> None:
        """Refuses another fitness at once, if it is known not to give what the strategy needs."""
        if isinstance(self.source, DataSource):
            objective = self.source.make_objective(scorer)
            if isinstance(self.strategy, UnitGradientEstimator):
                self.strategy.check_objective(objective, scorer)

    def _idle_inputs(self, state: State) -> dict[int, Tensor]:
        """By a kernel's index, the input channels that normalising leaves at zero."""
        if self._normalization:
            return self._normalization.idle_inputs(state)
        return {}

    def _to_training_form(self, state: State) -> State:
        """The state with dense weights, which take normalised observations."""
        if self._normalization:
            state = self._normalization.to_normalized(state)
        if self._cut:
            state = restore_dense(state)
        return state

    def _to_user_form(self, state: State, visible_weights: list[Tensor]) -> State:
        """The inverse of `_to_training_form`. Under sparsity, the user sees `visible_weights`."""
        if self._cut:
            state = show_weights(state, visible_weights)
        if self._normalization:
            state = self._normalization.to_raw(state)
        return state

    # With `source` and `update`, these two make the step a swarm's `Walker`.

    def adopt(self, state: State) -> State:
        return self.strategy.adopt(state)

    def learning_rate(self) -> Tensor:
        return descent.learning_rate(self._optimizer)


def _build_source(
    given_strategy: BaseStrategy | None,
    compiled: Compiled,
    request: Request,
    choices: Choices,
    batch: Batch,
) -> Source:
    """Under "auto", the source's `choices` then say whether examples are credited apart."""
    if request.plays_in_python:
        return HostSource(compiled, request, choices, batch)
    if request.simulates:
        return RolloutSource(compiled, request, choices, batch)
    make_source = LimitedSource if request.limits else DataSource
    source = make_source(compiled, request, choices, batch)
    if given_strategy is None and choices.per_example is not False:
        per_example = source.should_credit_examples(choices.per_example)
        source.choices = source.choices._replace(per_example=per_example)
    return source


def _make_report(clean: Pass, estimate: Estimate, is_finite: Tensor) -> Report:
    passes = estimate.passes
    if passes is None:
        passes = np.uint32(estimate.scores.shape[0])
    is_flat = estimate.is_flat
    if is_flat is None:
        is_flat = are_flat(estimate.scores)
    return Report(
        metrics=clean.result.metrics,
        scores=estimate.scores,
        applied=is_finite,
        passes=passes,
        harm=estimate.harm,
        latest=estimate.logs,
        is_flat=is_flat,
        score=clean.result.score,
    )
