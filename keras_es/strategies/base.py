"""The base of a user's own strategy, and of the built-in ones that score each candidate once."""

import abc
import dataclasses
from typing import ClassVar

import keras
from keras import ops

from keras_es.assembly import refusals
from keras_es.assembly.source import Scoring, Source
from keras_es.assembly.strategy import BaseStrategy, Sigma
from keras_es.backends import backend
from keras_es.core import checks, harm, noise
from keras_es.core.candidates import Candidates, NoiseSpec
from keras_es.core.protocols import Bonus, CandidateEvaluator, Context, Estimate, Stepper
from keras_es.core.settings import Default, Settings
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.trees import all_finite, copied, finite_part
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.strategies import contract
from keras_es.strategies.population import (
    ListeningPopulation,
    Population,
    Sampling,
    ScoredPopulation,
)

_SIGMA = Default(0.02)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(BaseStrategy[CandidateEvaluator]):
    """The base of a strategy of your own. Write `tell`, and `init` and `ask` if you need them.

    In each step, `ask` says how to draw the candidates, each candidate gets one score, and `tell`
    turns those scores into an estimate of the gradient for the optimizer. The methods are compiled,
    so write them in `keras.ops`, and keep all that changes in the state. Chunks, devices, workers,
    saving and the swarm then work as they do for `OpenES`.

    A subclass is a frozen dataclass, or has an `__init__` that keeps each argument under its own
    name. Set the class attribute `divides_by_sigma` to `True` if the estimate is a difference of
    scores over sigma, so that it keeps its size when the default sigma grows.

    Args:
        population_size: The number of candidates in a step. Defaults to `128`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
        sigma: The size of the noise on each weight: a number, or a Keras `LearningRateSchedule`
            over steps. Defaults to `0.02`, which is adapted to the scores.
    """

    population_size: int = 128
    chunk_size: int | None = None
    sigma: Sigma = _SIGMA

    divides_by_sigma: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.population(self.population_size, self.chunk_size)
        super().__post_init__()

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
    def _sigma(self) -> Sigma:
        return self.sigma

    def _scoring(self, source: Source) -> Scoring[CandidateEvaluator]:
        if type(self).get_config is Settings.get_config:
            contract.check_arguments(self)
        weights = backend.read(source.pure.weights)
        state = self._first_state(weights)
        spec, scales = self._asked(state, weights)
        if scales is None and not isinstance(self.sigma, Default):
            refusals.check_sigma(float(self._sigma_at(0)), weights)
        scoring = source.batch_scores(spec, self.chunk_size)
        if source.simulations:  # on data, tracing the step makes these checks before it runs
            sigma, scores = self._sigma_at(0), ops.arange(spec.size, dtype=keras.config.floatx())
            sigmas = [sigma] * len(weights)
            candidates = Candidates(weights, sigmas, noise.key_of(0), spec, scoring.layout, scales)
            self._told(state, ScoredPopulation(candidates, sigma, scores), weights)
        return scoring

    def _stepper(self, context: Context[CandidateEvaluator]) -> Stepper:
        bonus = context.bonus

        def first_extras(weights: list[Tensor]) -> dict[str, Tree]:
            extras = {"novelty": bonus.init(self.population_size)} if bonus else {}
            return {"strategy": self._first_state(weights), **extras}

        def estimate(
            state: State, evaluator: CandidateEvaluator, key: Key, sigma: Tensor
        ) -> Estimate:
            return self._estimate(state, evaluator, key, sigma, bonus)

        is_shaped = getattr(self, "shaping", None) not in (None, "none")
        return OptimizerStepper(context, estimate, self.divides_by_sigma, first_extras, is_shaped)

    def _estimate(
        self,
        state: State,
        evaluator: CandidateEvaluator,
        key: Key,
        sigma: Tensor,
        bonus: Bonus | None,
    ) -> Estimate:
        weights, own, extras, blend = state.weights, state.extras["strategy"], {}, None
        spec, scales = self._asked(own, weights)
        candidates = Candidates(
            weights, [sigma] * len(weights), key, spec, evaluator.layout, scales
        )
        scores = evaluator.scores(candidates)
        if bonus:
            second, extras["novelty"] = bonus.scores(scores.behaviors, state.extras["novelty"])
            blend = second, bonus.weight
        informed, along = ops.any(ops.isfinite(scores.compared)), None
        done = harm.Harm()
        if isinstance(self.sigma, Default):
            done = harm.of_population(*scores.beside_clean(), spec.mirrored)
        # A state might keep the sum of the noise, which then has to be formed.
        if evaluator.layout.regenerates and not keras.tree.flatten(own):
            listener = ListeningPopulation(candidates, sigma, scores.compared, blend)
            along = listener.coefficients_of(self._told(own, listener, weights)[0])
        if along is None:
            population = ScoredPopulation(candidates, sigma, scores.compared, blend)
            gradients, extras["strategy"] = self._told(own, population, weights)
            return Estimate(gradients, scores.logged, informed, extras, harm=done)

        def add_to(weights: list[Tensor], factor: Tensor) -> list[Tensor]:
            return candidates.add_to(weights, finite_part(factor * along))

        informed = ops.logical_and(informed, all_finite(along))
        return Estimate([], scores.logged, informed, extras, harm=done, add_to=add_to)

    def _learnt_scale(self, state: State) -> Tensor:
        if (scales := self._asked(state.extras["strategy"], state.weights)[1]) is None:
            return 1.0
        return ops.mean(
            ops.concatenate([ops.cast(ops.ravel(s), keras.config.floatx()) for s in scales])
        )

    def _first_state(self, weights: list[Tensor]) -> Tree:
        with contract.calling(self, "init") as name:
            state = self.init(list(weights))
        return contract.as_state(name, {} if state is None else state)

    def _asked(self, state: Tree, weights: list[Tensor]) -> tuple[NoiseSpec, list[Tensor] | None]:
        with contract.calling(self, "ask") as name:
            asked = self.ask(copied(state))
        if not isinstance(asked, Sampling):
            raise TypeError(f"{name} must return a `strategies.Sampling`. Received: {asked!r:.200}")
        if asked.mirrored:
            checks.pairs(self.population_size)
        rank = asked.rank and int(asked.rank)
        spec = NoiseSpec(int(self.population_size), asked.mirrored, asked.distribution, rank)
        if asked.scales is None:
            return spec, None
        spec = spec._replace(is_scaled=True)
        return spec, contract.like_weights(name, "`scales`", asked.scales, weights, or_numbers=True)

    def _told(self, state: Tree, population: Population, weights: list[Tensor]) -> Tree:
        with contract.calling(self, "tell") as name:
            # It may change the containers that it is given. A skipped step needs the old ones.
            result = self.tell(copied(state), population)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{name} must return a pair: `return gradients, state`. Received: {result!r:.200}"
            )
        gradients = contract.like_weights(name, "the gradients", result[0], weights)
        return gradients, contract.like_state(name, {} if result[1] is None else result[1], state)
