"""How much of a step on data runs at once, within the user's budget."""

from typing import Any

import keras

from keras_es import budget, planning
from keras_es.assembly.request import Choices, Request
from keras_es.core.population import Layout
from keras_es.core.types import Batch
from keras_es.fitness.layers import Plan
from keras_es.fitness.minibatch import Problem
from keras_es.taps.rule_survey import RuleSurvey


def sized(
    model: keras.Model,
    request: Request,
    choices: Choices,
    problem: Problem,
    batch: Batch,
    rules: RuleSurvey | None,
) -> tuple[Layout, Plan | None]:
    """The chunks of candidates and, given `rules`, the stages of probes."""
    strategy: Any = request.strategy_under(choices)
    sampling = getattr(strategy, "_sampling", None)
    weights, swarm, limit = problem.pure.weights, request.swarm, request.memory_budget
    perturbed = rules.rest if rules else list(range(len(weights)))
    factorable = frozenset(tap.indices[0] for tap in problem.survey.dense)
    model._build_optimizer()
    means = weights if getattr(strategy, "decorrelate", False) else []  # at the most
    size = budget.footprint(
        weights,
        problem.pure.buffers + model.optimizer.variables + means,
        problem.survey.activations,
        swarm.walkers + swarm.memory + 1 if swarm else 0,
        sampling,
        perturbed,
        factorable,
    )
    chunk_size = getattr(strategy, "chunk_size", None) or choices.chunk_size
    if not chunk_size and sampling and perturbed:
        most = planning.directions_at_once(size, limit)
        chunk_size = planning.chunk_size(model, problem, batch, sampling, most)
    layout = Layout(int(chunk_size or 2), factorable, model._devices())
    if limit:
        candidates = min(layout.chunk_size, sampling.size) if sampling else 1
        size.check(limit, max(candidates // size.signs, 1))
    if rules is None:
        return layout, None
    side_by_side = size.directions_within(limit) if limit else None
    return layout, planning.stages(model, problem, batch, rules, strategy.probes, side_by_side)
