"""What all strategies share: checked, read-only arguments and a config."""

import abc
import dataclasses
from typing import Any, ClassVar, Self, TypeAlias

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_es.core import checks, noise
from keras_es.core.population import Sampling
from keras_es.core.seams import Estimate
from keras_es.core.types import Key, Tensor

Sigma: TypeAlias = float | LearningRateSchedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(abc.ABC):
    """Arguments are read-only: a compiled step would not notice a change."""

    population_size: int
    sigma: Sigma
    noise_rank: int | None = None
    distribution: str = "rademacher"
    chunk_size: int | None = None

    # Whether `_estimate` needs an `ExampleEvaluator`.
    _per_example: ClassVar[bool] = False

    def __post_init__(self) -> None:
        size = checks.integer("population_size", self.population_size, minimum=2)
        if self._sampling.mirrored and size % 2:
            unmirrored = ", or pass `mirrored=False`" if hasattr(self, "mirrored") else ""
            raise ValueError(
                f"Mirrored sampling needs an even `population_size`. Use {size + 1}{unmirrored}. "
                f"Received: population_size={size}"
            )
        scheduled = isinstance(self.sigma, LearningRateSchedule)
        checks.positive("sigma", float(self._sigma_at(0)) if scheduled else self.sigma)
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        for name in ("noise_rank", "chunk_size"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), minimum=1)

    @property
    def _sampling(self) -> Sampling:
        mirrored = getattr(self, "mirrored", True)
        rank = self.noise_rank and int(self.noise_rank)
        return Sampling(int(self.population_size), mirrored, self.distribution, rank)

    def _sigma_at(self, step: Tensor) -> Tensor:
        scheduled = isinstance(self.sigma, LearningRateSchedule)
        sigma = self.sigma(ops.cast(step, "int")) if scheduled else self.sigma  # type: ignore[operator]
        return ops.cast(sigma, keras.config.floatx())

    @abc.abstractmethod
    def _estimate(self, weights: list[Tensor], evaluator: Any, key: Key, sigma: Tensor) -> Estimate:
        """One estimate, as a pure function of its arguments."""

    def get_config(self) -> dict[str, Any]:
        config = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
