"""Settles what a user has left open in a `Swarm`, and builds it around the step of one network."""

from keras import ops

from keras_es.sources import Source
from keras_es.sources.data import DataSource
from keras_es.sources.simulator import SimulatorSource
from keras_es.step.walker_planning import plan_walkers
from keras_es.strategies.base import BaseStrategy
from keras_es.swarm import Swarm, cloning
from keras_es.swarm.blending import BlendingSwarm
from keras_es.swarm.copying import CopyingSwarm, Walker
from keras_es.swarm.multipliers import make_multiplier_ranges

# The steps between two rounds of cloning, where the user has not set them.
_BLEND_EVERY = 10
_COPY_EVERY = 20


def build_swarm(swarm: Swarm, walker: Walker, strategy: BaseStrategy) -> CopyingSwarm:
    has_free_rate = strategy._uses_optimizer and not strategy._sizes_own_steps
    blends = swarm.cloning == "blend"
    if swarm.cloning == "auto":
        blends = has_free_rate and bool(swarm.clone_every)
    clone_every = _choose_interval(swarm, blends, strategy._uses_optimizer)
    distance = _choose_distance(swarm, walker.source)
    sigma = float(strategy._sigma_at(0))
    learning_rate = float(walker.learning_rate())
    ranges = make_multiplier_ranges(swarm, sigma, learning_rate, searches=blends and has_free_rate)
    layout = plan_walkers(swarm.walkers, walker.strategy, blends)
    if blends:
        assert clone_every is not None  # `Swarm` refuses blending without cloning
        # A simulator's returns are too noisy to tell the one best walker.
        first_keeps_best = ranges.spreads_rates and isinstance(walker.source, DataSource)
        return BlendingSwarm(walker, swarm, clone_every, distance, ranges, layout, first_keeps_best)
    return CopyingSwarm(walker, swarm, clone_every, distance, ranges, layout)


def _choose_interval(swarm: Swarm, blends: bool, uses_optimizer: bool) -> int | None:
    if not isinstance(swarm.clone_every, str):
        return swarm.clone_every
    if blends:
        return _BLEND_EVERY
    if uses_optimizer:
        return _COPY_EVERY
    return 1  # a random walk learns from nothing but cloning


def _choose_distance(swarm: Swarm, source: Source) -> cloning.Distance:
    if callable(swarm.distance):
        if isinstance(source, SimulatorSource):
            source.required_behavior("The swarm's `distance` function")
        return cloning.wrap_distance(swarm.distance)
    if swarm.distance in cloning.DISTANCES:
        return cloning.DISTANCES[swarm.distance]
    if isinstance(source, SimulatorSource) and not ops.is_tensor(source.behavior):
        return cloning.DISTANCES["weights"]
    return cloning.DISTANCES["predictions"]
