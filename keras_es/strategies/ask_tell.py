"""The base of a user's own strategy, and of the built-in ones that score each candidate once."""

import abc
import dataclasses
import math
from typing import ClassVar, NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Harm, Key, Restore, State, Tensor, Tree, checks
from keras_es.core.checks import Settings
from keras_es.core.trees import copied
from keras_es.sampling import noise
from keras_es.sampling.adaptation import population_harm
from keras_es.sampling.candidates import Candidates, NoiseSpec, Pass
from keras_es.sampling.shaping import are_flat
from keras_es.simulation.novelty import NoveltyBonus
from keras_es.sources import Source, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.limited import LimitedSource
from keras_es.sources.passes import BatchPass
from keras_es.sources.simulator import SimulatorSource
from keras_es.strategies import correlated_noise
from keras_es.strategies.ask_tell_checks import (
    check_arguments_can_be_saved,
    convert_like_state,
    convert_like_weights,
    convert_state,
    convert_transform,
    guard_call,
)
from keras_es.strategies.base import BaseStrategy, Estimate, Estimator, Sigma
from keras_es.strategies.boundary import Boundary
from keras_es.strategies.population import Bonus, Population, Sampling, ScoredPopulation


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(BaseStrategy):
    """The base of a strategy of your own. Write `tell`, and `init` and `ask` if you need them.

    In each step, `ask` says how to draw the candidates, each candidate gets one score, and `tell`
    turns those scores into an estimate of the gradient for the optimizer. The methods are compiled,
    so write them in `keras.ops`, and keep all that changes in the state. Chunks, devices, workers,
    saving and the swarm then work as they do for `OpenES`.

    A subclass is a frozen dataclass, or has an `__init__` that keeps each argument under its own
    name. Set the class attribute `divides_by_sigma` to `True` if the estimate is a difference of
    scores over sigma, so that it keeps its size when the default sigma grows. Set the class
    attribute `sizes_own_steps` to `True` if the weights must move by exactly minus the estimate,
    and the strategy controls the size of its noise. `SGD(1.0)` then replaces the optimizer in
    `compile`.

    ```python
    class FollowTheBest(keras_es.strategies.Strategy):
        def tell(self, state, population):
            best = population.by_rank([1] + [0] * (population.size - 1))
            return population.combine_noise(-population.sigma * best), state


    model = keras_es.ESModel(network, FollowTheBest(population_size=8))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    model.fit(x, y)
    ```

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`: it follows from the sizes of the network and the batch.
        sigma: The size of the noise on each weight: a number, or a Keras `LearningRateSchedule`
            over steps. Defaults to `None`: it starts at 0.02, and is adapted to the scores.
    """

    population_size: int = 128
    chunk_size: int | None = None
    sigma: Sigma | None = None

    divides_by_sigma: ClassVar[bool] = False
    sizes_own_steps: ClassVar[bool] = False
    _default_sigma = 0.02

    def __post_init__(self) -> None:
        size = self.population_size
        has_rule = type(self).choose_population_size is not Strategy.choose_population_size
        if size is None and has_rule:
            size = self.choose_population_size(1)
        checks.population(size, self.chunk_size)
        super().__post_init__()

    def choose_population_size(self, weight_count: int) -> int:
        """The number of candidates for so many trainable weights, if `population_size` is None.

        Only a strategy that overrides this accepts None.
        """
        return self.population_size

    def init(self, weights: list[Tensor]) -> Tree:
        """The first state, given the trainable weights. By default there is none.

        A state is tensors or numbers, in any dicts, lists and tuples. Its shapes never change.
        """
        return {}

    def ask(self, state: Tree) -> Sampling:
        """How to draw this step's candidates. By default, with independent Gaussian noise."""
        return Sampling()

    @abc.abstractmethod
    def tell(self, state: Tree, population: Population) -> tuple[list[Tensor], Tree]:
        """An estimate of the gradient, and the next state.

        The estimate has a tensor for each trainable variable. The optimizer descends, so under
        `SGD(1.0)` the weights move by minus the estimate.
        """

    @property
    def _sizes_own_steps(self) -> bool:
        return self.sizes_own_steps

    def _build(self, source: Source) -> Estimator:
        if type(self).get_config is Settings.get_config:
            check_arguments_can_be_saved(self)
        return _AskTellEstimator(self, source)


class _Asked(NamedTuple):
    """The result of `Strategy.ask`, once it has been checked."""

    spec: NoiseSpec
    scales: list[Tensor] | None = None  # of the weights' shapes
    transform: Tensor | None = None  # (weights, weights)


class _Told(NamedTuple):
    """The result of `Strategy.tell`, once it has been checked."""

    gradients: list[Tensor]
    state: Tree


class _AskTellEstimator(Estimator):
    """Runs a `Strategy`, and checks what it returns."""

    def __init__(self, strategy: Strategy, source: Source) -> None:
        super().__init__(source)
        self._strategy = strategy
        weights = backend.read(source.pure.weights)
        self._weight_count = sum(math.prod(weight.shape) for weight in weights)
        self._population_size = strategy.population_size
        if self._population_size is None:
            self._population_size = strategy.choose_population_size(self._weight_count)
            checks.population(self._population_size, strategy.chunk_size)
            self.remarks = [f"A step has {self._population_size} candidates."]

        strategy_state = self._call_init(weights)
        sigma = strategy._sigma_at(0)
        asked = self._call_ask(strategy_state, weights)
        if not asked.spec.is_scaled and not strategy._has_default_sigma:
            is_rounded = backend.rounds_products() and not source.request.simulates
            refusals.check_sigma(float(sigma), source.pure, is_rounded)
        if asked.transform is not None and isinstance(source, DataSource):
            name = type(strategy).__name__
            correlated_noise.check_budget(name, self._weight_count, source.request)
        self.layout, self.layers = source.plan(asked.spec, strategy.chunk_size)
        self.population = asked.spec
        has_constraints = any(variable.constraint is not None for variable in source.pure.weights)
        self._has_boundary = has_constraints and asked.spec.is_given and strategy.sizes_own_steps

        self._novelty: NoveltyBonus | None = None
        if source.request.plays_in_python:
            # Try `tell` on made-up scores. In any other step, tracing checks it before it runs.
            candidates = self._make_candidates(weights, sigma, noise.key_of(0), asked)
            scores = ops.arange(asked.spec.size, dtype=sigma.dtype)
            self._call_tell(strategy_state, ScoredPopulation(candidates, sigma, scores), weights)
        if isinstance(source, SimulatorSource) and source.request.novelty is not None:
            behavior_size = source.required_behavior("`Novelty`").shape[0]
            self._novelty = NoveltyBonus(source.request.novelty, behavior_size)

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        first = {"strategy": self._call_init(state.weights)}
        if self._has_boundary:
            first["overshoot"] = [ops.zeros_like(weight) for weight in state.weights]
        if self._novelty is not None:
            first["novelty"] = self._novelty.init(self._population_size)
        restored = {name: restore(name, entry) for name, entry in first.items()}
        return state.with_extras(**restored)

    def estimate(self, clean: Pass, key: Key, sigma: Tensor) -> Estimate:
        weights = clean.state.weights
        extras = clean.state.extras
        new_extras = {}

        asked = self._call_ask(extras["strategy"], weights)
        candidates = self._make_candidates(weights, sigma, key, asked)
        scored = candidates
        boundary = None
        if self._has_boundary:
            boundary = Boundary(self.source.pure, weights, extras["overshoot"])
            repair = boundary.repair(candidates.scales, sigma)
            scored = Candidates(
                weights, candidates.sigmas, key, asked.spec, self.layout, repair.noise
            )
        scores = clean.scores(scored)
        gradient_sizes = None
        if isinstance(self.source, LimitedSource):
            assert isinstance(clean, BatchPass)
            scores, gradient_sizes = self.source.add_limit_scores(clean, scored, scores)
        told_scores = scores.compared
        if boundary is not None:
            told_scores = repair.penalize(scores.compared)

        bonus = None
        if self._novelty is not None:
            novelty_scores, archive = self._novelty.scores(scores.behaviors, extras["novelty"])
            new_extras["novelty"] = archive
            bonus = Bonus(novelty_scores, self._novelty.weight)

        has_finite_score = ops.any(ops.isfinite(scores.compared))
        harm = Harm()
        if self._strategy._has_default_sigma:
            candidate_scores, clean_score = scores.beside_clean()
            harm = population_harm(candidate_scores, clean_score, asked.spec.mirrored)
            if self._strategy.sizes_own_steps:
                # Two controls of sigma would fight. But its own learns nothing if all fail.
                harm = Harm(ops.where(has_finite_score, 0.0, harm.excess))

        population = ScoredPopulation(candidates, sigma, told_scores, bonus)
        gradients, new_extras["strategy"] = self._call_tell(extras["strategy"], population, weights)
        if boundary is not None:
            gradients, new_extras["overshoot"] = boundary.move(gradients)
        return Estimate(
            gradients,
            scores=scores.logged,
            has_finite_score=has_finite_score,
            extras=new_extras,
            harm=harm,
            is_flat=are_flat(scores.compared),
            gradient_sizes=gradient_sizes,
        )

    def gradient_scale(self, factor: Tensor) -> Tensor | None:
        """What the estimate is multiplied by, where sigma has been adapted by this factor."""
        if not self._strategy.divides_by_sigma:
            return None
        if getattr(self._strategy, "shaping", None):
            # Shaped scores neither grow nor shrink with sigma. SGD's steps would grow as it fell.
            return factor
        # Across a jump in the score, differences do not grow with sigma, and Adam would stall.
        return ops.maximum(factor, 1.0)

    def learnt_scale(self, state: State) -> Tensor:
        asked = self._call_ask(state.extras["strategy"], state.weights)
        if asked.transform is not None:
            return ops.mean(ops.norm(asked.transform, axis=1))
        if asked.scales is None:
            return 1.0
        flat_scales = [ops.cast(ops.ravel(scale), keras.config.floatx()) for scale in asked.scales]
        return ops.mean(ops.concatenate(flat_scales))

    def _make_candidates(
        self, weights: list[Tensor], sigma: Tensor, key: Key, asked: _Asked
    ) -> Candidates:
        sigmas = [sigma] * len(weights)
        if asked.transform is None:
            return Candidates(weights, sigmas, key, asked.spec, self.layout, asked.scales)
        shapes = tuple(tuple(weight.shape) for weight in weights)
        draw = self.layout.bind(correlated_noise.draw, asked.spec, shapes)
        return Candidates(weights, sigmas, key, asked.spec, self.layout, draw(key, asked.transform))

    def _call_init(self, weights: list[Tensor]) -> Tree:
        with guard_call(self._strategy, "init") as method:
            state = self._strategy.init(list(weights))
        if state is None:
            state = {}
        return convert_state(method, state)

    def _call_ask(self, state: Tree, weights: list[Tensor]) -> _Asked:
        with guard_call(self._strategy, "ask") as method:
            sampling = self._strategy.ask(copied(state))
        if not isinstance(sampling, Sampling):
            raise TypeError(
                f"{method} must return a `strategies.Sampling`. Received: {sampling!r:.200}"
            )
        if sampling.mirrored:
            checks.pairs(self._population_size)

        spec = NoiseSpec(
            size=int(self._population_size),
            mirrored=sampling.mirrored,
            distribution=sampling.distribution,
            rank=None if sampling.rank is None else int(sampling.rank),
            is_scaled=sampling.scales is not None or sampling.transform is not None,
            is_given=sampling.transform is not None,
        )
        if sampling.transform is not None:
            transform = convert_transform(method, sampling.transform, self._weight_count)
            return _Asked(spec, transform=transform)
        if sampling.scales is None:
            return _Asked(spec)
        scales = convert_like_weights(method, "`scales`", sampling.scales, weights, or_numbers=True)
        return _Asked(spec, scales)

    def _call_tell(self, state: Tree, population: Population, weights: list[Tensor]) -> _Told:
        with guard_call(self._strategy, "tell") as method:
            # `tell` may change the containers that it is given. A skipped step needs the old ones.
            result = self._strategy.tell(copied(state), population)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{method} must return a pair: `return gradients, state`. Received: {result!r:.200}"
            )
        gradients, new_state = result
        gradients = convert_like_weights(method, "the gradients", gradients, weights)
        if new_state is None:
            new_state = {}
        return _Told(gradients, convert_like_state(method, new_state, state))
