"""What every source of scores offers a strategy, and what it is given of the compiled model."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras

from keras_es.core import Batch, Clean, Devices, Key, Logs, State, Tensor, Tree
from keras_es.graph.network import PureNetwork
from keras_es.graph.records import LayerInfo
from keras_es.objectives import Objective
from keras_es.sampling.candidates import Layout, NoiseSpec, Pass
from keras_es.simulation.normalization import Normalization
from keras_es.simulation.simulation import Simulation
from keras_es.sources.request import Choices, Request

# Counts the clean predictions in the model's metrics; returns the values of their variables.
UpdateMetrics: TypeAlias = Callable[[Batch, Tree], list[Tensor]]


def no_metrics(batch: Batch, predictions: Tree) -> list[Tensor]:
    """The `UpdateMetrics` of a pass that must not show in the logs."""
    return []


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
        self.compiled = compiled
        self.request = request
        self.pure = PureNetwork(compiled.network)
        self.choices = choices  # complete once the strategy has asked for a layout

    @abc.abstractmethod
    def run(self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()) -> Pass:
        """Run the network without noise, and keep a record of these layers."""

    @abc.abstractmethod
    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        """The outcome of the network without noise, scored by the swarm's own reward."""

    def count(self, clean: Pass) -> Logs:
        """What a finished pass adds to the run's counters, by their names in the logs."""
        return {}

    @abc.abstractmethod
    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        """How to run candidates that get one score each, and the layers to record for them."""
