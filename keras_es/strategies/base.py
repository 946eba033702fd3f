"""What all strategies share, and what those share that credit each example apart."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import keras
from keras import ops
from keras.optimizers.schedules import LearningRateSchedule

from keras_es.backends import backend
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
from keras_es.decorrelation import LayerInputs
from keras_es.graph.records import LayerInfo
from keras_es.objectives import NotPerExample, Objective, joint_penalty, separable_slope
from keras_es.objectives.failures import score_alone
from keras_es.objectives.scorers import Scorer
from keras_es.rules.base import LayerRule
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule
from keras_es.sampling.candidates import Candidates, Chunk, Direction, Layout, NoiseSpec
from keras_es.sampling.shaping import are_flat, mirrored_gains
from keras_es.sources import Request, Source, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.passes import BatchPass, ExampleScores
from keras_es.sources.planning import Footprint

Sigma: TypeAlias = float | LearningRateSchedule
PASS_STREAM, NOISE_STREAM = 0, 1  # of a step's key: for layers or episodes, and for the strategy
NO_RULE = "there is no rule for this kind of layer"
PROBE_SIGMA = 0.1  # the default of the strategies that probe units
_WHOLE_PAIRS = 32  # in which those perturb a variable that has no rule
_WHOLE_SHARE = 0.2  # of their sigma, for such a variable


@dataclasses.dataclass(frozen=True, kw_only=True)
class BaseStrategy(Settings, abc.ABC):
    """What every strategy is: its settings, and a way to build them for one network."""

    _uses_optimizer: ClassVar[bool] = True
    _default_sigma: ClassVar[float]  # where sigma starts, if the user gives none

    def __post_init__(self) -> None:
        scheduled = isinstance(self._sigma, LearningRateSchedule)
        checks.positive(self._sigma_name, float(self._sigma_at(0)) if scheduled else self._sigma)

    @abc.abstractmethod
    def _build(self, source: Source) -> "Estimator | Walk":
        """Settle, on the first batch, how it trains this network."""

    @property
    @abc.abstractmethod
    def _given_sigma(self) -> Sigma | None: ...

    @property
    def _sigma(self) -> Sigma:
        return self._default_sigma if self._given_sigma is None else self._given_sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        """Why it cannot serve the request, if that is known before any data is seen."""
        return iter(())

    def _sigma_at(self, step: Tensor) -> Tensor:
        sigma = self._sigma
        value = sigma(ops.cast(step, "int")) if callable(sigma) else float(sigma)
        return ops.cast(value, keras.config.floatx())

    @property
    def _has_default_sigma(self) -> bool:
        return self._given_sigma is None

    @property
    def _sigma_name(self) -> str:
        return "initial_sigma" if "initial_sigma" in argument_names(type(self)) else "sigma"

    def _with_choices(self, **choices: object) -> Self:
        """A copy with other attributes. It skips the checks, which could not run in a trace."""
        chosen = copy.copy(self)
        vars(chosen).update(choices)
        return chosen


class Estimate(NamedTuple):
    """A strategy's answer for one step."""

    gradients: list[Tensor]  # signed for an optimizer that descends
    scores: Tensor  # the candidates' raw scores, as a vector
    informed: Tensor  # False where nothing at all was finite
    extras: Mapping[str, Tree] = NOTHING  # those of the state's that change
    passes: Tensor | None = None  # how often each example was scored, if not once for each score
    inputs: Sequence[LayerInputs] = ()  # of the layers whose estimate is to be decorrelated
    harm: Harm = Harm()
    is_flat: Tensor | None = None  # as in `Report`, if the `scores` are too rounded to tell
    logs: Mapping[str, Tensor] = NOTHING


class BuiltStrategy:
    """A strategy for one network and one objective. Making one is eager; its methods are pure."""

    layout: Layout
    population: NoiseSpec | None = None  # of the whole-model candidates, if there are any
    remarks: Sequence[str] = ()  # for the summary

    def __init__(self, source: Source) -> None:
        self.source = source

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        """`state`, with the extras that it keeps. `is_new` says that the run has made no step."""
        return state

    def adopt(self, state: State) -> State:
        """`state`, with extras that suit weights which a user has set."""
        return state

    @property
    def sigma_rule(self) -> SigmaRule:
        """How a default sigma adapts."""
        return SigmaRule()

    def learnt_scale(self, state: State) -> Tensor:
        """What the strategy itself has multiplied sigma by, on average."""
        return 1.0

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        """How it perturbs a layer, whose own trainable weights have these positions."""
        rank = self.population and self.population.rank
        kind = f"rank-{rank}" if rank and indices & self.layout.factorable else "full-rank"
        return f"{kind} noise, credited {self._credit_of(layer)}"

    def _credit_of(self, layer: keras.Layer) -> str:
        return "per episode" if self.source.request.simulates else "per batch"


class Walk(BuiltStrategy, abc.ABC):
    """One that moves the weights itself."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.layout = source.plan(None, None)[0]

    @abc.abstractmethod
    def move(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]: ...


class Estimator(BuiltStrategy, abc.ABC):
    """One that gives the optimizer an estimate of the gradient."""

    layers: Sequence[LayerInfo] = ()  # of which it needs a record
    # For each decorrelated layer, by its weights' positions: the outputs that it feeds.
    decorrelated: Mapping[tuple[int, ...], tuple[int, ...]] = {}

    def run(self, state: State, batch: Batch, key: Key) -> Any:
        """The `Pass` without noise that `estimate` builds on."""
        return self.source.run(state, batch, key, self.layers)

    @abc.abstractmethod
    def estimate(self, clean: Any, key: Key, sigma: Tensor) -> Estimate:
        """Draws noise from the key, scores what it makes of the network, and weighs it by that."""

    def gain(self, factor: Tensor) -> Tensor | None:
        """What the estimate is multiplied by, where sigma has been adapted by this factor.

        Across a step in the score, differences do not grow with sigma, and Adam would stall.
        """
        return ops.maximum(factor, 1.0)

    def unbiased(self) -> "Estimator":
        """The one that `estimate_gradient` uses."""
        return self


class SlopeEstimator(Estimator):
    """What `PerExampleES`, `Layerwise` and `LocalHeads` share.

    Each records a pass, finds every example's slopes along each layer's units in a way of its own,
    and has the layer's rule multiply them by its inputs.
    """

    source: DataSource

    def __init__(self, strategy: BaseStrategy, source: Source, decorrelate: bool) -> None:
        assert isinstance(source, DataSource)  # a simulator is among the strategy's `_conflicts`
        super().__init__(source)
        self._strategy, self._decorrelate = strategy, decorrelate
        self.obstacles = source.analysis.obstacles  # to crediting a layer's examples apart
        self.undecorrelated: dict[tuple[int, ...], str | None] = {}  # why, as in `decorrelated`
        self.check_objective(source.problem.objective, source.request.scorer)
        if not strategy._has_default_sigma:
            sigma = float(strategy._sigma_at(0))
            refusals.check_sigma(sigma, source.pure, backend.rounds_products(), on_units=True)

    @property
    def sigma_rule(self) -> SigmaRule:
        probes = self.source.problem.probes
        return probes.sigma_rule if probes else SigmaRule(restarts=bool(self.layout.quantized))

    def gain(self, factor: Tensor) -> Tensor | None:
        """The noise of probes follows the units too, so the factor does not tell its size."""
        return None if self.source.problem.probes else super().gain(factor)

    def sigma_within(self, sigma: Tensor) -> Tensor:
        """For the network's own layers, which have no use for the width of a solver's probes."""
        widest = self.sigma_rule.widest
        if widest == 1 or not self._strategy._has_default_sigma:
            return sigma
        return ops.clip(self._strategy._sigma_at(0), sigma / widest, sigma)

    def check_objective(self, objective: Objective, scorer: Scorer | None) -> None:
        try:
            self.source.plan_scoring(objective, scorer)
        except NotPerExample as reason:
            raise ValueError(
                f"`{type(self._strategy).__name__}` needs a score for each example, and cannot "
                f"find one, since {reason}. Use `OpenES`, which takes any objective: wrap the "
                "network in a new `ESModel` with `strategy='open_es'`."
            ) from None

    def _settle_layout(self, size: Footprint, spec: NoiseSpec, chunk_size: int | None) -> None:
        self.layout = self.source.layout(size, spec, chunk_size)
        if self._strategy._has_default_sigma:
            quantized = self.source.analysis.quantized()
            self.layout = self.layout._replace(quantized=tuple(quantized.items()))

    def _settle_decorrelation(
        self, rules: Iterable[LayerRule], reaches: Sequence[tuple[int, ...]]
    ) -> None:
        """Of the `rules` that get slopes along units. `reaches` has each weight's outputs."""
        obstacle, unwanted = self.source.obstacle_to_decorrelation, "`decorrelate` is False"
        layers = [rule.indices for rule in rules if rule.has_one_matrix]
        self.undecorrelated = {i: obstacle(i) if self._decorrelate else unwanted for i in layers}
        self.decorrelated = {i: reaches[i[0]] for i in layers if not self.undecorrelated[i]}


def with_probes(estimate: Estimate, examples: ExampleScores) -> Estimate:
    """Adds what probes of the score have shown. The estimate's scores are then only changes."""
    if not examples.probed:
        return estimate
    outcomes = examples.of.outcomes
    score = score_alone(outcomes).scores[0] if outcomes else examples.of.score
    excess = ops.maximum(estimate.harm.excess, examples.probed.harm.excess)
    return estimate._replace(
        scores=ops.cast(score, estimate.scores.dtype) + estimate.scores,
        harm=examples.probed.harm._replace(excess=excess),
        is_flat=are_flat(estimate.scores),
        logs={"probe_noise": examples.probed.noise},
    )


class Gradients:
    """A step's estimate, as it is summed up. It starts with the L1 and L2 penalties' own."""

    def __init__(self, clean: BatchPass, sigmas: list[Tensor]) -> None:
        variables = clean.problem.pure.weights
        self.parts = list(map(separable_slope, variables, clean.state.weights, sigmas))

    def add(self, indices: Iterable[int], parts: Iterable[Tensor]) -> None:
        for index, part in zip(indices, parts, strict=True):
            self.parts[index] += ops.cast(part, self.parts[index].dtype)


class ProbedGradients(Gradients):
    """For a strategy without candidates. Where it cannot probe, it perturbs variables whole."""

    def __init__(
        self, clean: BatchPass, key: Key, sigma: Tensor, spec: NoiseSpec, layout: Layout
    ) -> None:
        self._clean, self._key, self._spec, self._running = clean, key, spec, layout
        shares = {index: size / PROBE_SIGMA for index, size in layout.quantized}
        sizes = enumerate(zip(clean.state.weights, clean.variable_sizes(), strict=True))
        self._sigmas = [
            ops.cast(sigma, w.dtype) * shares.get(i, _WHOLE_SHARE) * size for i, (w, size) in sizes
        ]
        super().__init__(clean, self._sigmas)

    @staticmethod
    def spec(pairs: int | None) -> NoiseSpec:
        return NoiseSpec(2 * int(pairs or _WHOLE_PAIRS), True, "rademacher", None)

    def add_whole(
        self,
        indices: Sequence[int],
        stream: int,
        score: Callable[[dict[int, Tensor]], Tensor],
        clean: Tensor,
    ) -> Tensor:
        """Add these variables' estimate for the mean of `score`. Returns each candidate's mean."""
        weights, sigmas = (
            [values[i] for i in indices] for values in (self._clean.state.weights, self._sigmas)
        )
        sizes = dict(self._running.quantized)
        places = tuple((at, sizes[index]) for at, index in enumerate(indices) if index in sizes)
        key, layout = noise.fold_in(self._key, stream), self._running._replace(quantized=places)
        candidates = Candidates(weights, sigmas, key, self._spec, layout)

        def pair(direction: Direction) -> Tensor:
            parts = list(zip(indices, weights, candidates.sigmas, direction, strict=True))
            moved = ({i: w + sign * s * e.formed() for i, w, s, e in parts} for sign in (1, -1))
            return ops.stack([score(values) for values in moved])

        def visit(chunk: Chunk) -> tuple[Tensor, list[Tensor]]:
            scores = chunk.map(pair)
            gains = ops.where(chunk.live, ops.mean(mirrored_gains(scores, clean), 1), 0.0)
            return ops.mean(scores, -1), [e.weighted_sum(gains) for e in chunk.directions]

        scores, sums = candidates.scan(visit, list(map(ops.zeros_like, weights)))
        pairs = zip(sums, candidates.sigmas, strict=True)
        self.add(indices, (-total / (self._spec.directions * size) for total, size in pairs))
        return scores

    def add_penalties(self, stream: int) -> None:
        """Add the estimate for any terms of the loss that belong to no example."""
        clean = self._clean

        def score(weights: dict[int, Tensor]) -> Tensor:
            with clean.scope(weights) as scope:
                clean.rerun({})
                return -ops.reshape(joint_penalty(scope, clean.problem.pure.weights), (1,))

        if clean.penalty is not None:
            self.add_whole(range(len(self.parts)), stream, score, -ops.reshape(clean.penalty, (1,)))


def needing_examples(strategy: BaseStrategy, request: Request) -> Iterator[str]:
    """The `_conflicts` of a strategy that needs them."""
    if request.simulates:
        yield (
            f"`{type(strategy).__name__}` credits each example apart, but a simulator gives one "
            "score for a whole episode. Use `OpenES`, or `strategy='auto'`."
        )
