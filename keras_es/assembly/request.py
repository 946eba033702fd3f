"""What the user has asked for, and the choices that have been made for them."""

from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_es.assembly.strategy import BaseStrategy
from keras_es.core.devices import Devices
from keras_es.core.protocols import UpdateMetrics
from keras_es.core.settings import Default
from keras_es.core.types import Tensor, Tree
from keras_es.features.novelty import Novelty
from keras_es.features.sparsity import Sparsity
from keras_es.features.swarm.settings import Swarm
from keras_es.objectives.objective import Objective
from keras_es.objectives.scorer import Scorer


class Choices(NamedTuple):
    """The automatic choices that have been made. They are saved; None is still open."""

    per_example: bool | None = None  # whether "auto" has found a score for each example
    chunk_size: int | None = None
    jit_compile: bool | None = None
    sigma: float | None = None  # on a simulator; it follows from the shapes, so is not saved
    population_size: int | None = None  # where the user gave none, and the strategy has a rule
    first_rules: bool = False  # a run of the first release goes on under the rules that it had
    normalizes_in_front: bool = False  # see `Normalization`; it follows from the saved state

    def on_any_platform(self) -> "Choices":
        """Without those that were made for speed."""
        return self._replace(chunk_size=None, jit_compile=None, sigma=None)


class Request(NamedTuple):
    """The arguments of `ESModel`."""

    strategy: BaseStrategy | None  # None for "auto"
    automatic: Callable[[bool, Choices], BaseStrategy]  # is told whether the run `simulates`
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
    def calls_host(self) -> bool:
        return any(scorer.on_host for scorer in (self.scorer, self.reward) if scorer)

    @property
    def has_default_sigma(self) -> bool:
        return self.strategy is None or isinstance(self.strategy._sigma, Default)

    def strategy_under(self, choices: Choices) -> BaseStrategy:
        strategy = self.strategy or self.automatic(self.simulates, choices)
        if choices.population_size and strategy._has_default_population and not choices.first_rules:
            return strategy._with_default_population(choices.population_size)
        return strategy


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
