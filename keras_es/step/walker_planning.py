"""Chooses the `WalkerLayout` of a swarm on data, by shapes and by trials on the first batch."""

import functools

from keras import ops

from keras_es.backends import backend, descent
from keras_es.core import State, Tensor, trees
from keras_es.core.compat.stateless_optimizers import updating_in_scope
from keras_es.objectives import NotPerExample
from keras_es.objectives.batch_probes import BatchProbes
from keras_es.sampling.candidates import NoiseSpec
from keras_es.sources import planning
from keras_es.sources.data import DataSource
from keras_es.strategies.base import BuiltStrategy, Estimator
from keras_es.swarm.layout import WalkerLayout


def plan_walkers(walkers: int, strategy: BuiltStrategy, blends: bool) -> WalkerLayout:
    """Only walkers that blend divide the batch, since only they pool what they learn from it."""
    source = strategy.source
    if not isinstance(source, DataSource):
        return WalkerLayout()
    batch_parts = 1
    if blends:
        batch_parts = _choose_batch_parts(walkers, strategy, source)
    return WalkerLayout(
        batch_parts=batch_parts,
        group_size=_choose_group_size(walkers, strategy, source),
        statelessly=functools.partial(updating_in_scope, source.compiled.optimizer),
    )


def _choose_batch_parts(walkers: int, strategy: BuiltStrategy, source: DataSource) -> int:
    """The walkers divide one network's work. What the population cannot give, the batch does."""
    if not isinstance(strategy, Estimator):
        return 1
    default_population = source.choices.population_size
    if strategy.population is None:
        parts = walkers
    elif default_population:
        parts = walkers * strategy.population.size // default_population
    else:  # the population is each walker's own
        parts = 1
    if parts <= 1 or not _scores_examples_apart(source):
        return 1
    if planning.try_few_examples(source.compiled, source.pure, source.batch) is None:
        return 1
    return parts


def _scores_examples_apart(source: DataSource) -> bool:
    """False for a score of the whole batch, such as F1, which is another score on a part."""
    try:
        scoring = source.plan_scoring(source.problem.objective, source.request.scorer)
    except NotPerExample:
        return False
    return not isinstance(scoring.probes, BatchProbes)


def _choose_group_size(walkers: int, strategy: BuiltStrategy, source: DataSource) -> int:
    """On an accelerator, as many walkers run side by side as fit in the memory of one chunk."""
    calls_host = source.request.calls_host or source.problem.calls_host
    if not backend.on_accelerator() or calls_host or strategy.layout.devices.count > 1:
        return 1
    spec = strategy.population or NoiseSpec(strategy.layout.chunk_size, False, "gaussian", None)
    # A walker's pass without noise counts as one more direction.
    candidates_each = min(strategy.layout.chunk_size, spec.size) + len(spec.signs)
    fitting_candidates = planning.choose_chunk_size(
        source.compiled,
        source.problem,
        source.measure_footprint(strategy.population, decorrelate=True),
        spec._replace(size=walkers * candidates_each),
        source.request.memory_budget,
    )
    most = fitting_candidates // candidates_each
    if most < 2 or not _updates_in_scope(source):
        return 1
    return max(size for size in range(1, most + 1) if walkers % size == 0)


def _updates_in_scope(source: DataSource) -> bool:
    """Whether the optimizer, traced in a scope, changes the state as it does otherwise."""
    optimizer = source.compiled.optimizer
    variables = source.pure.weights
    state = backend.read(State(variables, buffers=[], slots=list(optimizer.variables), extras={}))

    def measure_changes(state: State) -> list[Tensor]:
        gradients = [ops.ones_like(weight) for weight in state.weights]
        updated = descent.descend(optimizer, variables, state, gradients, rate=None)
        pairs = zip(updated.weights + updated.slots, state.weights + state.slots, strict=True)
        return [new - old for new, old in pairs]

    def measure_changes_in_scope(state: State) -> list[Tensor]:
        with updating_in_scope(optimizer):
            return measure_changes(state)

    traced = backend.compile_pure(measure_changes_in_scope)
    return trees.agrees(lambda: traced(state), measure_changes(state))
