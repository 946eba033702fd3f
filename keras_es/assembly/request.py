"""What the user has asked for, and the choices that have been made for them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from keras_es import strategies
from keras_es.core.settings import Default
from keras_es.fitness.function import SimulatorScorer
from keras_es.fitness.scorer import Scorer
from keras_es.novelty import Novelty
from keras_es.sparsity import Sparsity
from keras_es.strategies.base import Strategy
from keras_es.swarm.settings import Swarm

_STRATEGIES: dict[str, Callable[[], Strategy]] = {
    "open_es": strategies.OpenES,
    "per_example_es": strategies.PerExampleES,
    "layerwise": strategies.Layerwise,
    "pgpe": strategies.PGPE,
    "snes": strategies.SNES,
    "ars": strategies.ARS,
    "random_walk": strategies.RandomWalk,
    "noisy_backprop": strategies.NoisyBackprop,
}


class Choices(NamedTuple):
    """The automatic choices that have been made. They are saved; None is still open."""

    strategy: str | None = None
    chunk_size: int | None = None
    jit_compile: bool | None = None
    sigma: float | None = None  # on a simulator; it follows from the shapes, so is not saved


class Request(NamedTuple):
    strategy: Strategy | None = None  # None for "auto"
    scorer: Scorer | None = None
    swarm: Swarm | None = None
    reward: Scorer | None = None  # the swarm's
    novelty: Novelty | None = None
    sparsity: Sparsity | None = None
    memory_budget: int | None = None

    @property
    def simulates(self) -> bool:
        return isinstance(self.scorer, SimulatorScorer)

    @property
    def has_default_sigma(self) -> bool:
        return self.strategy is None or isinstance(self.strategy._sigma, Default)

    def strategy_under(self, choices: Choices) -> Strategy:
        if self.strategy is not None:
            return self.strategy
        if self.simulates:
            # Ranks would count a small gain for as much as the rare rollout that finds a new way.
            # A plain z-score would see nothing but the marks of failed runs.
            sigma = choices.sigma or 0.1
            return strategies.OpenES(population_size=64, sigma=sigma, shaping="clipped_z_score")
        return get_strategy(choices.strategy or "per_example_es")


def get_strategy(identifier: Any) -> Strategy:
    if isinstance(identifier, Strategy):
        return identifier
    if isinstance(identifier, str) and identifier.lower() in _STRATEGIES:
        return _STRATEGIES[identifier.lower()]()
    raise ValueError(
        f"Unknown `strategy`. Use one of {', '.join(map(repr, ('auto', *_STRATEGIES)))}, or an "
        f"instance such as `keras_es.strategies.OpenES()`. Received: strategy={identifier!r}"
    )
