"""What the assembly asks of every strategy. `strategies.Strategy` answers it for users' own."""

import abc
import copy
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeAlias

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_es.core import checks
from keras_es.core.protocols import Context, E, Stepper
from keras_es.core.settings import Default, DefaultCount, Settings, argument_names
from keras_es.core.types import State, Tensor

if TYPE_CHECKING:
    from keras_es.assembly.request import Request
    from keras_es.assembly.source import Scoring, Source

Sigma: TypeAlias = float | LearningRateSchedule


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseStrategy(Settings, abc.ABC, Generic[E]):
    """`E` is the kind of evaluator that it works with."""

    _uses_optimizer: ClassVar[bool] = True

    def __post_init__(self) -> None:
        scheduled = isinstance(self._sigma, LearningRateSchedule)
        checks.positive(self._sigma_name, float(self._sigma_at(0)) if scheduled else self._sigma)

    @abc.abstractmethod
    def _scoring(self, source: "Source") -> "Scoring[E]":
        """Ask the source for the kind of scores that the strategy needs."""

    @abc.abstractmethod
    def _stepper(self, context: Context[E]) -> Stepper: ...

    @property
    @abc.abstractmethod
    def _sigma(self) -> Sigma: ...

    def _conflicts(self, request: "Request") -> Iterator[str]:
        """Why it cannot serve the request, if that is known before any data is seen."""
        return iter(())

    def _learnt_scale(self, state: State) -> Tensor:
        """What the strategy itself has multiplied sigma by, on average."""
        return 1.0

    def _sigma_at(self, step: Tensor) -> Tensor:
        sigma = self._sigma
        value = sigma(ops.cast(step, "int")) if callable(sigma) else float(sigma)
        return ops.cast(value, keras.config.floatx())

    def _narrowing(self, sigma: Tensor) -> Tensor:
        """How far a step's sigma has fallen below the default, if the user gave none."""
        is_default = isinstance(self._sigma, Default)
        return ops.minimum(sigma / self._sigma_at(0), 1.0) if is_default else 1.0

    @property
    def _sigma_name(self) -> str:
        return "initial_sigma" if "initial_sigma" in argument_names(type(self)) else "sigma"

    @property
    def _has_default_population(self) -> bool:
        """Whether a rule may choose the population."""
        return isinstance(self._arguments.get("population_size"), DefaultCount)

    def _with_default_population(self, size: int | None = None) -> Self:
        """A copy whose population counts as one that the user did not give."""
        size, new = DefaultCount(size or self._arguments["population_size"]), copy.copy(self)
        object.__setattr__(new, "population_size", size)  # the checks could not run in a trace
        return new

    def _with_default_sigma(self) -> Self:
        """The same for sigma. A file loses these marks."""
        if not isinstance(sigma := self._arguments.get(self._sigma_name), float):
            return self
        return type(self)(**self._arguments | {self._sigma_name: Default(sigma)})

    @property
    def _arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name, None) for name in argument_names(type(self))}
