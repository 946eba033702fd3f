"""Where a step's scores come from: minibatches, or a simulator."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras

from keras_es import planning
from keras_es.assembly import assignments, refusals, sizing
from keras_es.assembly.request import Choices, Request
from keras_es.core.population import Layout
from keras_es.core.seams import MakeEvaluator
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness import outputs, penalties
from keras_es.fitness.layers import MinibatchLayerEvaluator, Plan
from keras_es.fitness.loss import LossObjective
from keras_es.fitness.minibatch import (
    CleanPass,
    MinibatchEvaluator,
    MinibatchExampleEvaluator,
    Problem,
)
from keras_es.fitness.objective import NotPerExample, Objective
from keras_es.fitness.probe import Probe
from keras_es.fitness.scorer import FitnessObjective, Scorer
from keras_es.simulation.evaluator import SimulatorEvaluator
from keras_es.simulation.policy import Compiling
from keras_es.simulation.runner import compiled
from keras_es.simulation.simulation import Simulation
from keras_es.strategies.base import EstimatingStrategy
from keras_es.taps import quantization
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.rule_survey import survey_rules
from keras_es.taps.survey import Survey, survey
from keras_es.taps.watcher import Watcher

UpdateMetrics = Callable[[Batch, Tree], list[Tensor]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Source:
    pure: PureNetwork
    choices: Choices
    layout: Layout
    make_evaluator: MakeEvaluator
    make_plain: MakeEvaluator  # for the clean network alone
    make_judge: MakeEvaluator | None  # for the swarm's reward
    sign: float = 1.0  # a score, times this, is what the logs show
    # On data.
    probe: Probe | None = None
    survey: Survey | None = None
    plan: Plan | None = None
    # The layers whose estimates could be decorrelated, and the outputs that each one feeds.
    on_units: dict[tuple[int, ...], tuple[int, ...]] = dataclasses.field(default_factory=dict)
    has_joint_penalty: bool = False
    # On a simulator: the fitness's, then the reward's.
    simulations: tuple[Simulation, ...] = ()


def objective_of(model: keras.Model, scorer: Scorer | None, probe: Probe) -> Objective:
    if scorer is None:
        return LossObjective(model)
    objective = FitnessObjective(model, scorer)
    probe.check_pairing(objective)
    return objective


def data_source(
    model: keras.Model, request: Request, choices: Choices, batch: Batch, update: UpdateMetrics
) -> Source:
    if not model.built:
        model(batch.x, training=False)
    pure = PureNetwork(model.network)
    watcher = Watcher(pure, batch.x)
    is_stateful = assignments.carry_state(pure, watcher, request)
    with Scope(lambda variable: None) as scope:  # losses and metrics build at their first call
        update(batch, pure.run(batch.x, {}))  # a pass in this scope, for its `add_loss` terms
        has_joint_penalty = penalties.joint_penalty(scope, pure.weights) is not None
        if request.reward:
            request.reward.update_state(batch.y, watcher.predictions, batch.sample_weight)
    refusals.check_trainable(pure)
    probe = Probe(batch, watcher.predictions)
    objective = objective_of(model, request.scorer, probe)
    if request.strategy is None and choices.strategy is None:
        choices = choices._replace(strategy=_automatic_strategy(objective, probe))
    strategy: Any = request.strategy_under(choices)
    refusals.check_objective(objective, strategy, probe)

    found = survey(pure, batch, watcher, projects=strategy._credit == "example")
    per_example = strategy._credit in ("example", "layer")
    reaches = outputs.reaches(pure, objective, batch) if per_example else ()
    problem = Problem(pure, found, objective, update, reaches)
    _settle_xla(model, request, choices, problem, batch)
    rules = survey_rules(pure, batch, watcher) if strategy._credit == "layer" else None
    layout, plan = sizing.sized(model, request, choices, problem, batch, rules)
    if per_example and request.has_default_sigma:
        stepped = quantization.quantized(pure, batch.x).items()
        layout = layout._replace(quantized=tuple(stepped))
    kind: Any = MinibatchExampleEvaluator if strategy._credit == "example" else MinibatchEvaluator
    taps = [role.tap for role in found.roles if role.projected or role.tail is not None]
    if plan:
        if is_stateful:  # its state has a row for each example of a whole batch
            plan = plan._replace(resamples=False)
        taps = [layer.tap for layer in plan.survey.layers if not layer.on_weights]
        kind = functools.partial(MinibatchLayerEvaluator, plan)
    elif not isinstance(strategy, EstimatingStrategy):
        kind = CleanPass

    plain: Any = functools.partial(CleanPass, problem, layout)
    judge: Any = None
    if request.reward:
        reward = FitnessObjective(None, request.reward)
        probe.check_pairing(reward)
        judge = functools.partial(CleanPass, Problem(pure, found, reward, _no_metrics), layout)
    return Source(
        pure=pure,
        choices=Choices(choices.strategy, layout.chunk_size, bool(model.jit_compile)),
        layout=layout,
        make_evaluator=functools.partial(kind, problem, layout),
        make_plain=plain,
        make_judge=judge,
        sign=objective.sign,
        probe=probe,
        survey=found,
        plan=plan,
        on_units={tap.indices: reaches[tap.indices[0]] for tap in taps if tap.has_one_matrix},
        has_joint_penalty=has_joint_penalty,
    )


def simulator_source(
    model: keras.Model, request: Request, choices: Choices, batch: Batch, update: UpdateMetrics
) -> Source:
    automatic = None if planning.prefers_xla(model) else False
    jit_compile = automatic if model._jit_is_automatic else model.jit_compile
    compiling = Compiling(model.run_eagerly, jit_compile)
    scorers: list[Any] = list(filter(None, (request.scorer, request.reward)))
    simulations = [Simulation(model.network, s.simulator, s.sign, compiling) for s in scorers]
    pure = PureNetwork(model.network)
    refusals.check_trainable(pure)
    asked = getattr(request.strategy, "chunk_size", None)
    matrices = frozenset(i for i, weight in enumerate(pure.weights) if len(weight.shape) == 2)
    layout = Layout(int(asked or simulations[0].block_size), matrices, bind=compiled)
    makers = [
        functools.partial(SimulatorEvaluator, simulation, pure, layout, counter)
        for simulation, counter in zip(simulations, (update, _no_metrics), strict=False)
    ]
    return Source(
        pure=pure,
        choices=Choices(sigma=planning.policy_sigma(pure.weights)),
        layout=layout,
        make_evaluator=makers[0],
        make_plain=makers[0],
        make_judge=makers[1] if request.reward else None,
        simulations=tuple(simulations),
    )


def _settle_xla(
    model: keras.Model, request: Request, choices: Choices, problem: Problem, batch: Batch
) -> None:
    if model._jit_is_automatic and not model.run_eagerly:
        model._jit_compile = choices.jit_compile
        if choices.jit_compile is None:
            preferred = model._resolve_auto_jit_compile()
            model._jit_compile = preferred and planning.can_use_xla(problem, batch, request.reward)


def _automatic_strategy(objective: Objective, probe: Probe) -> str:
    try:
        probe.check_per_example(objective)
    except NotPerExample:
        return "open_es"
    return "per_example_es"


def _no_metrics(batch: Batch, predictions: Tree) -> list[Tensor]:
    return []
