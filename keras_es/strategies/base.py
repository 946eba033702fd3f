"""What strategies share: checked arguments, and the way from a strategy to a step."""

import abc
import dataclasses
from typing import Any, ClassVar, Literal, TypeAlias

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_es.core import checks, noise
from keras_es.core.population import Population, Sampling
from keras_es.core.seams import Estimate, Evaluator, Recall, Stepper, Tools
from keras_es.core.settings import Default, Settings
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Key, State, Tensor, Tree

Sigma: TypeAlias = float | LearningRateSchedule

WEIGHT_SIGMA = Default(0.02)
_MOST_CANDIDATES, _MOST_RANK = 2**22, 2**16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(Settings, abc.ABC):
    # What one score is credited to. It decides which kind of evaluator the strategy is given.
    _credit: ClassVar[Literal["batch", "example", "layer"]] = "batch"
    _sigma_name: ClassVar[str] = "sigma"
    _uses_optimizer: ClassVar[bool] = True
    _divides_by_sigma: ClassVar[bool] = False  # whether its estimate is a difference over sigma

    def __post_init__(self) -> None:
        scheduled = isinstance(self._sigma, LearningRateSchedule)
        checks.positive(self._sigma_name, float(self._sigma_at(0)) if scheduled else self._sigma)

    @property
    def _sigma(self) -> Any:
        return getattr(self, self._sigma_name)

    def _sigma_at(self, step: Tensor) -> Tensor:
        scheduled = isinstance(self._sigma, LearningRateSchedule)
        sigma = self._sigma(ops.cast(step, "int")) if scheduled else float(self._sigma)
        return ops.cast(sigma, keras.config.floatx())

    def _adaptation(self, memory: dict[str, Tree]) -> Tensor:
        """What the strategy itself has multiplied sigma by, on average."""
        return 1.0

    def _first_weights(self, weights: list[Tensor]) -> list[Tensor]:
        return weights

    @abc.abstractmethod
    def _stepper(self, tools: Tools) -> Stepper: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class EstimatingStrategy(Strategy):
    """Hands an estimate of the gradient to the optimizer."""

    def _stepper(self, tools: Tools) -> Stepper:
        return OptimizerStepper(self, tools)

    def _init(self, state: State, recall: Recall) -> State:
        return state

    @abc.abstractmethod
    def _estimate(self, state: State, evaluator: Any, key: Key, sigma: Tensor) -> Estimate:
        """One estimate, as a pure function of its arguments."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class PopulationStrategy(EstimatingStrategy):
    """Its candidates perturb the whole model."""

    population_size: int = 128
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        size = checks.integer(
            "population_size", self.population_size, minimum=2, maximum=_MOST_CANDIDATES
        )
        for name, most in (("noise_rank", _MOST_RANK), ("chunk_size", None)):
            if getattr(self, name, None) is not None:
                checks.integer(name, getattr(self, name), minimum=1, maximum=most)
        if self._sampling.mirrored and size % 2:
            unmirrored = ", or pass `mirrored=False`" if hasattr(self, "mirrored") else ""
            raise ValueError(
                f"Mirrored sampling needs an even `population_size`. Use {size + 1}{unmirrored}. "
                f"Received: population_size={size}"
            )
        checks.choice("distribution", self._sampling.distribution, noise.DISTRIBUTIONS)
        super().__post_init__()

    @property
    def _sampling(self) -> Sampling:
        """Full-rank Gaussian pairs, unless the strategy has arguments that say otherwise."""
        rank = getattr(self, "noise_rank", None)
        return Sampling(
            int(self.population_size),
            getattr(self, "mirrored", True),
            getattr(self, "distribution", "gaussian"),
            rank and int(rank),
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdaptiveStrategy(PopulationStrategy):
    """Learns a sigma for each weight. It remembers them as multiples of `initial_sigma`."""

    initial_sigma: Sigma = WEIGHT_SIGMA

    _sigma_name: ClassVar[str] = "initial_sigma"

    def _init(self, state: State, recall: Recall) -> State:
        return state.remember(spreads=recall("spreads", list(map(ops.ones_like, state.weights))))

    def _population(
        self, state: State, evaluator: Evaluator, key: Key, sigma: Tensor
    ) -> Population:
        spreads = state.memory["spreads"]
        sigmas = [sigma] * len(spreads)
        return Population(state.weights, sigmas, key, self._sampling, evaluator.layout, spreads)

    def _adaptation(self, memory: dict[str, Tree]) -> Tensor:
        spreads = [ops.cast(ops.ravel(s), keras.config.floatx()) for s in memory["spreads"]]
        return ops.mean(ops.concatenate(spreads))
