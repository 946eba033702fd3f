"""Wraps a strategy's stepper in those of the features that were asked for."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_es.assembly import decorrelating, descent, refusals
from keras_es.assembly.request import Choices, Request
from keras_es.assembly.sources import Source, UpdateMetrics, data_source, simulator_source
from keras_es.backends import backend
from keras_es.core import noise, trees
from keras_es.core.adaptation import AdaptingStepper
from keras_es.core.seams import Recall, Stepper, Tools
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Batch, State, Tensor, Tree
from keras_es.novelty import GuidedStrategy
from keras_es.simulation.evaluator import SimulatedStrategy
from keras_es.sparsity import Cut, CuttingStepper, ShowingStepper
from keras_es.strategies.base import EstimatingStrategy, Strategy
from keras_es.swarm import distances, step_sizes
from keras_es.swarm.settings import Swarm
from keras_es.swarm.stepper import SwarmStepper


@dataclasses.dataclass(frozen=True)
class Training:
    """All that is settled on the first batch after `compile`."""

    strategy: Strategy
    source: Source
    core: Stepper  # the strategy's own
    stepper: Stepper  # the same, wrapped
    variables: State  # the model's own, without a memory
    obstacles: dict[tuple[int, ...], str | None]  # to decorrelation: see `decorrelating.settle`
    adapts_sigma: bool

    def first_state(self, recall: Recall, is_new: bool) -> State:
        state = backend.read(self.variables)
        if is_new:
            state = state._replace(weights=self.strategy._first_weights(state.weights))
        for simulation in self.source.simulations[:1]:
            if moments := trees.to_tensors(simulation.first_moments):
                state = state.remember(observations=recall("observations", moments))
        return self.stepper.init(state, recall)


def assemble(
    model: keras.Model, request: Request, choices: Choices, batch: Batch, update: UpdateMetrics
) -> Training:
    """Put together the step of a compiled `ESModel`, eagerly, on a real batch."""
    refusals.check_compiled(model, request)
    make_source = simulator_source if request.simulates else data_source
    source = make_source(model, request, choices, batch, update)
    pure, strategy = source.pure, request.strategy_under(source.choices)
    optimizer = model.optimizer
    model._build_optimizer()
    refusals.check_precision(optimizer)
    descent.start_averages(optimizer)
    slots = list(optimizer.variables) if strategy._uses_optimizer else []
    variables = State(pure.weights, pure.buffers, slots, {})
    obstacles = decorrelating.settle(optimizer, request, strategy, source)
    tools = Tools(
        source.make_evaluator,
        functools.partial(descent.descend, optimizer, variables),
        functools.partial(descent.learning_rate, optimizer),
        pure.constrain,
        {layer: fed for layer, fed in source.on_units.items() if obstacles[layer] is None},
        backend.exact_matmul,
    )

    @functools.cache
    def behavior() -> Tree:
        return source.make_plain(backend.read(variables), batch, noise.key_of(0)).clean.behavior

    stepper = core = strategy._stepper(tools)
    if request.simulates and isinstance(strategy, EstimatingStrategy):
        estimator: Any = strategy
        if request.novelty:
            shape = (estimator._sampling.size, _required(behavior(), "`Novelty`").shape[0])
            estimator = GuidedStrategy(estimator, request.novelty, shape)
        stepper = core = OptimizerStepper(SimulatedStrategy(estimator), tools)
    if request.sparsity:
        cut = Cut(request.sparsity, pure.weights)
        stepper = CuttingStepper(stepper, cut, request.sparsity.every)
    if swarm := request.swarm:
        automatic = 20 if strategy._uses_optimizer else 1
        stepper = SwarmStepper(
            stepper,
            swarm,
            tools._replace(make_evaluator=source.make_plain),
            automatic if swarm.clone_every == "auto" else swarm.clone_every,  # type: ignore[arg-type]
            _distance(swarm, behavior if request.simulates else None),
            source.make_judge,
            step_sizes.bounds(swarm, float(strategy._sigma_at(0)), float(tools.learning_rate())),
        )
    if adapts_sigma := _adapts_sigma(request):
        stepper = AdaptingStepper(stepper, strategy._divides_by_sigma)
    if request.sparsity:
        stepper = ShowingStepper(stepper, cut)
    return Training(strategy, source, core, stepper, variables, obstacles, adapts_sigma)


def _adapts_sigma(request: Request) -> bool:
    """Whether the user has left sigma to us."""
    if request.swarm and request.swarm.sigma_range:
        return False
    return request.has_default_sigma


def _distance(swarm: Swarm, behavior: Callable[[], Tree] | None) -> distances.Distance:
    """`behavior` is None on data. On a simulator it costs a rollout."""
    if callable(swarm.distance):
        if behavior is not None:
            _required(behavior(), "The swarm's `distance` function")
        return distances.from_function(swarm.distance)
    if swarm.distance in distances.NAMES:
        return distances.NAMES[swarm.distance]
    comparable = behavior is None or ops.is_tensor(behavior())
    return distances.NAMES["predictions" if comparable else "weights"]


def _required(behavior: Tree, reader: str) -> Tensor:
    if not ops.is_tensor(behavior):
        raise ValueError(
            f"{reader} has no behaviour to read: the `BlackBox` function returns only a score. "
            "Return `(score, behavior)`, with a vector such as the final position."
        )
    return behavior
