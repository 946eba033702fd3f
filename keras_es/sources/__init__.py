"""Private: where a step's scores come from, minibatches or a simulator, and what they are told."""

import abc
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_es.core import Batch, Clean, Devices, Key, State, Tensor, Tree
from keras_es.graph.network import PureNetwork
from keras_es.graph.records import LayerInfo
from keras_es.objectives import Objective
from keras_es.objectives.scorers import HostScorer, Scorer
from keras_es.sampling.candidates import Layout, NoiseSpec, Pass
from keras_es.simulation.normalization import Normalization
from keras_es.simulation.novelty import Novelty
from keras_es.simulation.simulation import Simulation
from keras_es.sparsity import Sparsity
from keras_es.swarm import Swarm

# Counts the clean predictions in the model's metrics; returns the values of their variables.
UpdateMetrics: TypeAlias = Callable[[Batch, Tree], list[Tensor]]


class Choices(NamedTuple):
    """The automatic choices that have been made. They are saved; None is still open."""

    per_example: bool | None = None  # whether "auto" has found a score for each example
    chunk_size: int | None = None
    jit_compile: bool | None = None
    sigma: float | None = None  # on a simulator; it follows from the shapes, so is not saved
    population_size: int | None = None  # where the user gave none, and the strategy has a rule
    normalizes_in_front: bool = False  # see `Normalization`; it follows from the saved state

    def on_any_platform(self) -> "Choices":
        """Without those that were made for speed."""
        return self._replace(chunk_size=None, jit_compile=None, sigma=None)


class Request(NamedTuple):
    """The arguments of `ESModel`, but for its strategy."""

    scorer: Scorer | None = None
    swarm: Swarm | None = None
    reward: Scorer | None = None  # the swarm's
    novelty: Novelty | None = None
    sparsity: Sparsity | None = None
    memory_budget: int | None = None

    @property
    def simulates(self) -> bool:
        return self.scorer is not None and self.scorer.simulator is not None

    @property
    def solvers(self) -> list[HostScorer]:
        return [one for one in (self.scorer, self.reward) if isinstance(one, HostScorer)]

    @property
    def calls_host(self) -> bool:
        return bool(self.solvers)

    def for_each_walker(self, population: int) -> int:
        """A swarm divides a default population among its walkers, in pairs."""
        return 2 * math.ceil(population / 2 / self.swarm.walkers) if self.swarm else population


class Compiled(NamedTuple):
    """All that a step needs of a compiled `ESModel`."""

    network: keras.Model
    optimizer: keras.Optimizer
    loss: Objective
    has_loss_or_metrics: bool
    penalties: Callable[[], list[Tensor]]  # of the latest pass: regularisers and `add_loss` terms
    update_metrics: UpdateMetrics
    metrics_variables: Callable[[], list[keras.Variable]]  # a metric builds at its first update
    run_eagerly: bool
    jit_compile: bool | None  # None where the choice is left to us
    supports_xla: bool
    devices: Callable[[bool], Devices]  # is told whether XLA is used
    compile_function: Callable[[Callable[..., Tree]], Callable[..., Tree]]


class Source(abc.ABC):
    """Minibatches or a simulator. Making one looks at the network, eagerly."""

    sign = 1.0  # a score, times this, is what the logs show
    remarks: Sequence[str] = ()  # sentences on how the objective is credited
    simulations: Sequence[Simulation] = ()  # the fitness's, then the reward's
    normalization: Normalization | None = None  # of a simulator's observations

    def __init__(self, compiled: Compiled, request: Request, choices: Choices) -> None:
        self.compiled, self.request, self.pure = compiled, request, PureNetwork(compiled.network)
        self.choices = choices  # complete once the strategy has asked for a layout

    @abc.abstractmethod
    def run(self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()) -> Pass:
        """The network without noise. It keeps a record of these layers."""

    @abc.abstractmethod
    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        """Its outcome by the swarm's own reward."""

    @abc.abstractmethod
    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        """How to run candidates that get one score each, and the layers to record for them."""


def no_metrics(batch: Batch, predictions: Tree) -> list[Tensor]:
    return []
