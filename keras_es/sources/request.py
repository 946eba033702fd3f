"""What the user has asked of a run, and what has been chosen for them."""

import math
from typing import NamedTuple

from keras_es.fitness import Rollout
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.limits import LimitScorer
from keras_es.simulation.novelty import Novelty
from keras_es.sparsity import Sparsity
from keras_es.swarm import Swarm


class Request(NamedTuple):
    """The arguments of `ESModel`, but for its strategy."""

    scorer: Scorer | None = None  # of the fitness
    swarm: Swarm | None = None
    reward: Scorer | None = None  # the swarm's
    novelty: Novelty | None = None
    sparsity: Sparsity | None = None
    memory_budget: int | None = None
    limits: tuple[LimitScorer, ...] = ()

    @property
    def scorers(self) -> list[Scorer]:
        """Those of the fitness, the swarm's reward and the limits, as far as there are any."""
        scorers = [self.scorer, self.reward, *(limit.scorer for limit in self.limits)]
        return [scorer for scorer in scorers if scorer is not None]

    @property
    def simulates(self) -> bool:
        """Whether the fitness is a `Gym`, a `BlackBox` or a `Rollout`."""
        return self.scorer is not None and self.scorer.simulator is not None

    @property
    def plays_in_python(self) -> bool:
        """Whether the fitness is a simulator that cannot be traced, so that steps run eagerly."""
        return self.simulates and not is_rollout(self.scorer)

    @property
    def solvers(self) -> list[HostScorer]:
        """The scorers that are a `fitness.NumPy`."""
        return [scorer for scorer in self.scorers if isinstance(scorer, HostScorer)]

    @property
    def calls_host(self) -> bool:
        """Whether scoring calls back from a step into NumPy."""
        return bool(self.solvers)

    def walker_population(self, population: int) -> int:
        """One walker's share of a default population. A swarm divides it in mirrored pairs."""
        if self.swarm is None:
            return population
        pairs = math.ceil(population / 2 / self.swarm.walkers)
        return 2 * pairs


def is_rollout(scorer: Scorer | None) -> bool:
    return scorer is not None and isinstance(scorer.simulator, Rollout)


class Choices(NamedTuple):
    """The automatic choices that have been made. They are saved; None is still open."""

    per_example: bool | None = None  # whether "auto" has found a score for each example
    chunk_size: int | None = None
    jit_compile: bool | None = None
    sigma: float | None = None  # on a simulator; it follows from the shapes, so is not saved
    population_size: int | None = None  # where the user gave none, and the strategy has a rule

    def without_speed_choices(self) -> "Choices":
        """The choices without those that were made for speed."""
        return self._replace(chunk_size=None, jit_compile=None, sigma=None)
