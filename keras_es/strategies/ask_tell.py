"""The base of a user's own strategy, and of the built-in ones that score each candidate once."""

import abc
import contextlib
import dataclasses
import json
import warnings
from collections.abc import Iterator
from typing import ClassVar

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Harm, Key, Restore, State, Tensor, Tree, checks
from keras_es.core.checks import Settings, argument_names
from keras_es.core.trees import copied, named_leaves
from keras_es.sampling import noise
from keras_es.sampling.adaptation import population_harm
from keras_es.sampling.candidates import Candidates, NoiseSpec, Pass
from keras_es.sampling.shaping import are_flat
from keras_es.simulation.novelty import NoveltyBonus
from keras_es.sources import Source, refusals
from keras_es.sources.simulator import SimulatorSource
from keras_es.strategies.base import BaseStrategy, Estimate, Estimator, Sigma
from keras_es.strategies.population import (
    Population,
    Sampling,
    ScoredPopulation,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Strategy(BaseStrategy):
    """The base of a strategy of your own. Write `tell`, and `init` and `ask` if you need them.

    In each step, `ask` says how to draw the candidates, each candidate gets one score, and `tell`
    turns those scores into an estimate of the gradient for the optimizer. The methods are compiled,
    so write them in `keras.ops`, and keep all that changes in the state. Chunks, devices, workers,
    saving and the swarm then work as they do for `OpenES`.

    A subclass is a frozen dataclass, or has an `__init__` that keeps each argument under its own
    name. Set the class attribute `divides_by_sigma` to `True` if the estimate is a difference of
    scores over sigma, so that it keeps its size when the default sigma grows.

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
            only. Defaults to `None`, a fixed rule on the network and the batch.
        sigma: The size of the noise on each weight: a number, or a Keras `LearningRateSchedule`
            over steps. Defaults to `0.02`, which is adapted to the scores.
    """

    population_size: int = 128
    chunk_size: int | None = None
    sigma: Sigma | None = None

    divides_by_sigma: ClassVar[bool] = False
    _default_sigma = 0.02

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
    def _given_sigma(self) -> Sigma | None:
        return self.sigma

    def _build(self, source: Source) -> Estimator:
        if type(self).get_config is Settings.get_config:
            _check_arguments(self)
        return _AskTell(self, source)


class _AskTell(Estimator):
    """Runs a `Strategy`, and checks what it returns."""

    def __init__(self, strategy: Strategy, source: Source) -> None:
        super().__init__(source)
        self._strategy, weights = strategy, backend.read(source.pure.weights)
        state, sigma = self._first_state(weights), strategy._sigma_at(0)
        spec, scales = self._asked(state, weights)
        if scales is None and not strategy._has_default_sigma:
            is_rounded = backend.rounds_products() and not source.request.simulates
            refusals.check_sigma(float(sigma), source.pure, is_rounded)
        self.layout, self.layers = source.plan(spec, strategy.chunk_size)
        self.population, self._bonus = spec, None
        if isinstance(source, SimulatorSource):  # on data, tracing checks `tell` before it runs
            sigmas, scores = [sigma] * len(weights), ops.arange(spec.size, dtype=sigma.dtype)
            candidates = Candidates(weights, sigmas, noise.key_of(0), spec, self.layout, scales)
            self._told(state, ScoredPopulation(candidates, sigma, scores), weights)
            if novelty := source.request.novelty:
                self._bonus = NoveltyBonus(novelty, source.required_behavior("`Novelty`").shape[0])

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        first = {"strategy": self._first_state(state.weights)}
        if self._bonus:
            first["novelty"] = self._bonus.init(self._strategy.population_size)
        return state.with_extras(**{name: restore(name, part) for name, part in first.items()})

    def estimate(self, clean: Pass, key: Key, sigma: Tensor) -> Estimate:
        weights, held = clean.state.weights, clean.state.extras
        own, extras, blend, harm = held["strategy"], {}, None, Harm()
        spec, scales = self._asked(own, weights)
        candidates = Candidates(weights, [sigma] * len(weights), key, spec, self.layout, scales)
        scores = clean.scores(candidates)
        if self._bonus:
            second, extras["novelty"] = self._bonus.scores(scores.behaviors, held["novelty"])
            blend = second, self._bonus.weight
        informed = ops.any(ops.isfinite(scores.compared))
        if self._strategy._has_default_sigma:
            harm = population_harm(*scores.beside_clean(), spec.mirrored)
        is_flat = are_flat(scores.compared)
        population = ScoredPopulation(candidates, sigma, scores.compared, blend)
        gradients, extras["strategy"] = self._told(own, population, weights)
        return Estimate(gradients, scores.logged, informed, extras, harm=harm, is_flat=is_flat)

    def gain(self, factor: Tensor) -> Tensor | None:
        """Ranks do not shrink with sigma either, and SGD's steps would grow as sigma fell."""
        if not self._strategy.divides_by_sigma:
            return None
        return factor if getattr(self._strategy, "shaping", None) else super().gain(factor)

    def learnt_scale(self, state: State) -> Tensor:
        if (scales := self._asked(state.extras["strategy"], state.weights)[1]) is None:
            return 1.0
        return ops.mean(
            ops.concatenate([ops.cast(ops.ravel(s), keras.config.floatx()) for s in scales])
        )

    def _first_state(self, weights: list[Tensor]) -> Tree:
        with _calling(self._strategy, "init") as name:
            state = self._strategy.init(list(weights))
        return _as_state(name, {} if state is None else state)

    def _asked(self, state: Tree, weights: list[Tensor]) -> tuple[NoiseSpec, list[Tensor] | None]:
        with _calling(self._strategy, "ask") as name:
            asked = self._strategy.ask(copied(state))
        if not isinstance(asked, Sampling):
            raise TypeError(f"{name} must return a `strategies.Sampling`. Received: {asked!r:.200}")
        if asked.mirrored:
            checks.pairs(self._strategy.population_size)
        rank = asked.rank and int(asked.rank)
        spec = NoiseSpec(
            int(self._strategy.population_size), asked.mirrored, asked.distribution, rank
        )
        if asked.scales is None:
            return spec, None
        spec = spec._replace(is_scaled=True)
        return spec, _like_weights(name, "`scales`", asked.scales, weights, or_numbers=True)

    def _told(self, state: Tree, population: Population, weights: list[Tensor]) -> Tree:
        with _calling(self._strategy, "tell") as name:
            # It may change the containers that it is given. A skipped step needs the old ones.
            result = self._strategy.tell(copied(state), population)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise TypeError(
                f"{name} must return a pair: `return gradients, state`. Received: {result!r:.200}"
            )
        gradients = _like_weights(name, "the gradients", result[0], weights)
        return gradients, _like_state(name, {} if result[1] is None else result[1], state)


@contextlib.contextmanager
def _calling(strategy: object, method: str) -> Iterator[str]:
    """Gives the method's full name, and adds it to whatever the method raises."""
    name, before = f"`{type(strategy).__name__}.{method}`", repr(vars(strategy))
    try:
        yield name
    except Exception as error:
        error.add_note(f"{name} raised this. It is compiled, so it must be written in `keras.ops`.")
        raise
    if repr(vars(strategy)) != before:
        raise ValueError(
            f"{name} changes the strategy's own attributes, which are neither saved nor cloned, "
            "and which a compiled step would not notice. Keep what changes in the state."
        )


def _check_arguments(strategy: object) -> None:
    """A schedule for sigma is Keras's own business."""
    kind = type(strategy).__name__
    for name in argument_names(type(strategy)):
        if not hasattr(strategy, name):
            raise ValueError(
                f"`{kind}` could not be saved, because it does not keep its argument `{name}`. "
                f"Store it as `self.{name}`, or override `get_config`."
            )
        if isinstance(
            value := getattr(strategy, name), keras.optimizers.schedules.LearningRateSchedule
        ):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                json.dumps(keras.saving.serialize_keras_object(value))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"`{kind}` could not be saved with its argument `{name}`. Pass numbers, text, "
                f"arrays or Keras objects, or override `get_config`. Received: {name}={value!r}"
            ) from error


def _as_state(name: str, state: Tree, path: str = "state") -> Tree:
    """The state, as tensors in plain dicts, lists and tuples."""
    if isinstance(state, dict):
        for key in state:
            if not (isinstance(key, str) and key.isidentifier()):
                raise ValueError(
                    f"{name} returned a state that cannot be saved: the keys of its dicts must be "
                    f"names, such as 'path_1'. Received: the key {key!r} in {path}"
                )
        return {key: _as_state(name, part, f"{path}[{key!r}]") for key, part in state.items()}
    if isinstance(state, list | tuple):
        parts = [_as_state(name, part, f"{path}[{index}]") for index, part in enumerate(state)]
        return getattr(state, "_make", type(state))(parts)
    if not _is_numeric(state):
        raise ValueError(
            f"{name} returned a state that cannot be saved. Use only tensors, arrays and numbers, "
            f"in dicts, lists and tuples. Received: {path}={state!r:.200}"
        )
    if not ops.is_tensor(state) and np.asarray(state).dtype == np.float64:
        return ops.convert_to_tensor(state, keras.config.floatx())
    return ops.convert_to_tensor(state)


def _like_state(name: str, state: Tree, before: Tree) -> Tree:
    """The new state, in the form and dtypes of the one `before`."""
    new, old = named_leaves(_as_state(name, state), ".state"), named_leaves(before, ".state")
    for path in sorted(new.keys() | old.keys()):
        shapes = [tuple(part[path].shape) if path in part else "nothing" for part in (old, new)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{name} must return a state with the entries and shapes that `init` gave. "
                f"Received: {shapes[1]} for `{path}`, in place of {shapes[0]}"
            )
    return keras.tree.pack_sequence_as(before, [ops.cast(new[p], v.dtype) for p, v in old.items()])


def _like_weights(
    name: str, what: str, values: Tree, weights: list[Tensor], or_numbers: bool = False
) -> list[Tensor]:
    """`values` as a tensor for each of the weights, of its shape and dtype."""
    wanted = [tuple(weight.shape) for weight in weights]
    given: object = type(values).__name__
    if isinstance(values, list | tuple):
        given = [
            tuple(np.shape(v) if np.isscalar(v) else v.shape) if _is_numeric(v) else v
            for v in values
        ]
        pairs = list(zip(given, wanted, strict=False))
        if len(values) == len(weights) and all(
            a == b or (or_numbers and a == ()) for a, b in pairs
        ):
            cast = (ops.cast(v, w.dtype) for v, w in zip(values, weights, strict=True))
            return [
                v if a == b else ops.broadcast_to(v, b)
                for v, (a, b) in zip(cast, pairs, strict=True)
            ]
    raise ValueError(
        f"{name} must return {what} as a list with a tensor for each trainable variable, of the "
        f"shapes {wanted}. Received: {given}"
    )


def _is_numeric(value: object) -> bool:
    if isinstance(value, int | float | np.generic | np.ndarray):
        return np.asarray(value).dtype.kind in "biuf"
    return bool(ops.is_tensor(value)) and "str" not in keras.backend.standardize_dtype(value.dtype)  # type: ignore[attr-defined]
