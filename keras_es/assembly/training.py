"""Wraps a strategy's stepper in those of the features that were asked for."""

import dataclasses
import functools

from keras_es.assembly import decorrelating, descent, refusals, swarms
from keras_es.assembly.data_source import DataSource
from keras_es.assembly.request import Choices, Compiled, Request
from keras_es.assembly.simulator_source import SimulatorSource
from keras_es.assembly.source import Scoring, Source
from keras_es.backends import backend
from keras_es.core import noise, trees
from keras_es.core.protocols import Context, Restore, Stepper
from keras_es.core.types import Batch, State, Tree
from keras_es.evaluators.simulation.normalization import NormalizingStepper
from keras_es.features.adaptation import AdaptingStepper
from keras_es.features.novelty import NoveltyBonus
from keras_es.features.sparsity import Cut, CuttingStepper, ShowingStepper


@dataclasses.dataclass(frozen=True)
class Training:
    """All that is settled on the first batch after `compile`."""

    compiled: Compiled
    source: Source
    scoring: Scoring
    stepper: Stepper
    variables: State  # the model's own, without extras
    obstacles: dict[tuple[int, ...], str | None]  # to decorrelation: see `decorrelating.settle`
    adapts_sigma: bool
    in_place: bool  # whether a step needs no second copy of the weights

    def first_state(self, restore: Restore) -> State:
        state = _with_statistics(backend.read(self.variables), self.source, restore)
        return self.stepper.init(state, restore)


def assemble(
    compiled: Compiled, request: Request, choices: Choices, batch: Batch, is_new: bool
) -> Training:
    """Put together the step of a compiled `ESModel`, eagerly, on a real batch."""
    refusals.check_compiled(compiled, request)
    source: Source = (
        SimulatorSource(compiled, request, choices)
        if request.simulates
        else DataSource(compiled, request, choices, batch)
    )
    pure, strategy = source.pure, request.strategy_under(source.choices)
    optimizer = compiled.optimizer
    refusals.check_precision(optimizer)
    scoring = strategy._scoring(source)
    descent.start_averages(optimizer)
    slots = list(optimizer.variables) if strategy._uses_optimizer else []
    variables = State(pure.weights, pure.buffers, slots, {})
    obstacles = decorrelating.settle(optimizer, request, source, scoring)
    if (unbiased := scoring.unbiased) and all(
        obstacle for layer, obstacle in obstacles.items() if layer not in unbiased.on_units
    ):
        scoring = unbiased

    @functools.cache
    def behavior() -> Tree:
        state = _with_statistics(backend.read(variables), source, lambda _, first: first)
        return source.make_plain(state, batch, noise.key_of(0)).clean.behavior

    bonus = None
    if request.novelty:
        bonus = NoveltyBonus(request.novelty, refusals.required(behavior(), "`Novelty`").shape[0])
    context = Context(
        scoring.make_evaluator,
        functools.partial(descent.descend, optimizer, variables),
        functools.partial(descent.learning_rate, optimizer),
        pure.constrain,
        {layer: fed for layer, fed in scoring.on_units.items() if obstacles[layer] is None},
        backend.exact_matmul,
        bonus,
        is_new,
        unbiased.make_evaluator if unbiased else None,
        scoring.extras,
    )
    in_place = scoring.layout.regenerates and not (request.swarm or request.sparsity)
    if in_place := in_place and descent.is_plain_sgd(optimizer, pure.weights):
        context = context._replace(count_step=functools.partial(descent.count_step, optimizer))
    stepper = strategy._stepper(context)
    if request.sparsity:
        cut = Cut(request.sparsity, pure.weights)
        stepper = CuttingStepper(stepper, cut, request.sparsity.every)
    if request.swarm:
        plain = context._replace(make_evaluator=source.make_plain)
        stepper = swarms.around(stepper, request, source, plain, behavior)
    if adapts_sigma := _adapts_sigma(request):
        stepper = AdaptingStepper(stepper)
    if request.sparsity:
        stepper = ShowingStepper(stepper, cut)
    if source.normalization and source.normalization.layers:
        averages = descent.average_slots(optimizer, variables)
        stepper = NormalizingStepper(stepper, source.normalization, averages)
    source.finish()
    return Training(
        compiled, source, scoring, stepper, variables, obstacles, adapts_sigma, in_place
    )


def _with_statistics(state: State, source: Source, restore: Restore) -> State:
    if source.normalization is None:
        return state
    first = trees.to_tensors(source.normalization.first)
    return state.with_extras(observations=restore("observations", first))


def _adapts_sigma(request: Request) -> bool:
    """Whether the user has left sigma to us."""
    if request.swarm and request.swarm.sigma_range:
        return False
    return request.has_default_sigma
