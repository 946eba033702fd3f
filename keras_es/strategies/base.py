"""What all strategies share.

A `BaseStrategy` is only settings. On the first batch it builds a `BuiltStrategy` for the network:
an `Estimator`, which hands the optimizer an estimate of the gradient, or a `Walk`, which moves the
weights itself.
"""

import abc
import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_es.core import (
    NOTHING,
    Batch,
    Harm,
    Key,
    Report,
    Restore,
    State,
    StepInfo,
    Tensor,
    Tree,
    checks,
)
from keras_es.core.checks import Settings, argument_names
from keras_es.graph.records import LayerInfo
from keras_es.preconditioning import LayerInputs
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.sources import Request, Source

Sigma: TypeAlias = float | LearningRateSchedule

# A step's key is split into two streams of random numbers.
PASS_STREAM = 0  # for the network's own layers, such as dropout, or for a simulator's episodes
NOISE_STREAM = 1  # for the strategy's noise


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseStrategy(Settings, abc.ABC):
    """What every strategy is: its settings, and a way to build them for one network."""

    _uses_optimizer: ClassVar[bool] = True
    _default_sigma: ClassVar[float]  # where sigma starts, if the user gives none

    def __post_init__(self) -> None:
        first_sigma = self._sigma
        if isinstance(first_sigma, LearningRateSchedule):
            first_sigma = float(self._sigma_at(0))
        checks.positive(self._sigma_name, first_sigma)

    @abc.abstractmethod
    def _build(self, source: Source) -> "Estimator | Walk":
        """Settles, on the first batch, how the strategy trains this network."""

    def _conflicts(self, request: Request) -> Iterator[str]:
        """The reasons why it cannot serve the request that are known before any data is seen."""
        return iter(())

    @property
    def _sizes_own_steps(self) -> bool:
        """Whether the weights must move by exactly minus the estimate."""
        return False

    @property
    def _given_sigma(self) -> Sigma | None:
        """The user's sigma. None means that it starts at the default, and is adapted."""
        # Each strategy declares `sigma` itself, so that it has its own place in the signature.
        return self.sigma  # type: ignore[attr-defined]

    @property
    def _has_default_sigma(self) -> bool:
        return self._given_sigma is None

    @property
    def _sigma(self) -> Sigma:
        if self._given_sigma is None:
            return self._default_sigma
        return self._given_sigma

    @property
    def _sigma_name(self) -> str:
        """The name of the argument that sets sigma."""
        if "initial_sigma" in argument_names(type(self)):
            return "initial_sigma"
        return "sigma"

    def _sigma_at(self, step: Tensor) -> Tensor:
        """Sigma in that step, before adaptation, callbacks or a swarm have scaled it."""
        sigma = self._sigma
        if callable(sigma):
            return ops.cast(sigma(ops.cast(step, "int")), keras.config.floatx())
        return ops.cast(float(sigma), keras.config.floatx())

    def _with_choices(self, **choices: object) -> Self:
        """A copy with other attributes. It skips the checks, which could not run in a trace."""
        chosen = copy.copy(self)
        vars(chosen).update(choices)
        return chosen


class Estimate(NamedTuple):
    """An estimator's answer for one step.

    Attributes:
        gradients: One for each trainable weight, signed for an optimizer that descends.
        scores: The candidates' raw scores, as a vector.
        has_finite_score: False if no score at all was finite.
        extras: The entries of the state's extras that this step changes.
        passes: How often each example was scored, if not once for each of the `scores`.
        layer_inputs: What the preconditioner needs of each layer that it serves.
        harm: What the noise did to the scores, by which sigma is adapted.
        is_flat: Whether the noise changed no score, if the `scores` are too rounded to tell.
        logs: Further values for the logs.
        gradient_sizes: In a run with limits, how large the objective's gradient is and then each
            limit's, by any one measure.
    """

    gradients: list[Tensor]
    scores: Tensor
    has_finite_score: Tensor
    extras: Mapping[str, Tree] = NOTHING
    passes: Tensor | None = None
    layer_inputs: Sequence[LayerInputs] = ()
    harm: Harm = Harm()
    is_flat: Tensor | None = None
    logs: Mapping[str, Tensor] = NOTHING
    gradient_sizes: Tensor | None = None


class Outcome(NamedTuple):
    """What a step's passes have found."""

    clean: Any  # the pass without noise, with the `state`, `result` and `observed` of a `Pass`
    estimate: Estimate


class BuiltStrategy:
    """A strategy for one network and one objective. Making one is eager; its methods are pure."""

    layout: Layout
    population: NoiseSpec | None = None  # how whole-model candidates are drawn, if there are any
    remarks: Sequence[str] = ()  # sentences for the summary

    def __init__(self, source: Source) -> None:
        self.source = source

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        """`state`, with the extras that the strategy keeps. `is_new`: no step was made yet."""
        return state

    def adopt(self, state: State) -> State:
        """`state`, with extras that suit weights which a user has set."""
        return state

    @property
    def sigma_rule(self) -> SigmaRule:
        """How a default sigma adapts."""
        return SigmaRule()

    def learnt_scale(self, state: State) -> Tensor:
        """What the strategy itself has multiplied sigma by, on average over the weights."""
        return 1.0

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        """For the summary: how it perturbs a layer, whose trainable weights have these indices."""
        kind = "full-rank"
        if self.population and self.population.rank and indices & self.layout.factorable:
            kind = f"rank-{self.population.rank}"
        return f"{kind} noise, credited {self._describe_credit(layer)}"

    def _describe_credit(self, layer: keras.Layer) -> str:
        """For the summary: which scores the layer learns from."""
        if self.source.request.simulates:
            return "per episode"
        return "per batch"


class Walk(BuiltStrategy, abc.ABC):
    """A built strategy that moves the weights itself."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.layout, _ = source.plan(None, None)

    @abc.abstractmethod
    def move(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """One step of one network."""


class Estimator(BuiltStrategy):
    """A built strategy that gives the optimizer an estimate of the gradient."""

    layers: Sequence[LayerInfo] = ()  # the layers of which the pass without noise keeps a record
    # By the indices of a preconditioned layer's weights: the network's outputs that it feeds.
    preconditioned: Mapping[tuple[int, ...], tuple[int, ...]] = {}

    def run(self, state: State, batch: Batch, key: Key, sigma: Tensor) -> Outcome:
        """One step's passes. An estimator overrides either this or `estimate`."""
        clean = self.run_clean(state, batch, noise.fold_in(key, PASS_STREAM))
        return Outcome(clean, self.estimate(clean, noise.fold_in(key, NOISE_STREAM), sigma))

    def run_clean(self, state: State, batch: Batch, key: Key) -> Any:
        """Runs the network without noise. Returns the `Pass` that `estimate` builds on."""
        return self.source.run(state, batch, key, self.layers)

    def estimate(self, clean: Any, key: Key, sigma: Tensor) -> Estimate:
        """Draws noise from the key, scores the perturbed network, and weighs the noise by that."""
        raise NotImplementedError

    def gradient_scale(self, sigma_factor: Tensor) -> Tensor | None:
        """What to multiply the estimate by, once sigma was adapted by this factor; None for 1."""
        return None

    def unbiased(self) -> "Estimator":
        """The estimator that `ESModel.estimate_gradient` uses."""
        return self
