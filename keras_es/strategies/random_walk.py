"""Seeded noise as the only move, so that a walker is its chain of seeds."""

import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import checks, noise, trees
from keras_es.core.seams import Recall, Report, Stepper, Tools
from keras_es.core.settings import Default
from keras_es.core.stepper import EVALUATOR_STREAM, STRATEGY_STREAM
from keras_es.core.types import Batch, Key, State, Tensor, Tick
from keras_es.strategies.base import Sigma, Strategy

_SIGMA = Default(0.01)
_MOST_SEEDS = 10**8
_FIRST_SPREAD = 0.1


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomWalk(Strategy):
    """A step adds `+-sigma` to each weight. The `Swarm`'s cloning does all the learning.

    It uses no optimizer, and any fitness will do. `keras_es.save_chain` writes the best walker as
    its list of seeds.

    Args:
        sigma: A number, or a Keras `LearningRateSchedule` over steps. Defaults to `0.01`.
        capacity: The most seeds in a chain. A full chain folds into new base weights, which a
            chain's file must then hold. Defaults to `10000`.
        initial_seed: If set, the first step replaces the trainable weights with a draw of
            N(0, 0.1^2) from this seed, so that a chain's file need not hold them. Defaults to
            `None`: the chain starts from the network's own weights.
    """

    sigma: Sigma = _SIGMA
    capacity: int = 10_000
    initial_seed: int | None = None

    _uses_optimizer: ClassVar[bool] = False

    def __post_init__(self) -> None:
        checks.integer("capacity", self.capacity, minimum=1, maximum=_MOST_SEEDS)
        if self.initial_seed is not None:
            checks.integer("initial_seed", self.initial_seed, minimum=0)
        super().__post_init__()

    def _first_weights(self, weights: list[Tensor]) -> list[Tensor]:
        if self.initial_seed is None:
            return weights
        return seeded_weights(noise.key_of(self.initial_seed), weights)

    def _stepper(self, tools: Tools) -> Stepper:
        return _WalkStepper(int(self.capacity), tools)


def seeded_weights(key: Key, like: list[Tensor]) -> list[Tensor]:
    drawn = noise.draw_one(key, [tuple(weight.shape) for weight in like], "gaussian")
    return [ops.cast(_FIRST_SPREAD * e, w.dtype) for e, w in zip(drawn, like, strict=True)]


def follow(
    weights: list[Tensor],
    seed: Tensor,
    sigma: Tensor,
    constrain: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """The weights after one link of a chain."""
    return constrain(noise.added(weights, Key(seed[0], seed[1]), sigma))


class Chain(NamedTuple):
    base: list[Tensor]
    seeds: Tensor  # (capacity, 2) uint32
    sigmas: Tensor  # (capacity,)
    length: Tensor


class _WalkStepper(Stepper):
    def __init__(self, capacity: int, tools: Tools) -> None:
        self._capacity, self._tools = capacity, tools

    def init(self, state: State, recall: Recall) -> State:
        seeds, sigmas = np.zeros((self._capacity, 2), "uint32"), ops.zeros((self._capacity,))
        chain = trees.to_tensors(Chain(state.weights, seeds, sigmas, np.uint32(0)))
        return state.remember(chain=recall("chain", chain))

    def adopt(self, state: State) -> State:
        chain = state.memory["chain"]
        return state.remember(chain=_emptied(chain, state.weights))

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        chain = state.memory["chain"]
        full = chain.length == np.uint32(self._capacity)
        chain = trees.select(full, _emptied(chain, state.weights), chain)
        seed = ops.stack(noise.fold_in(tick.key, STRATEGY_STREAM))
        place = ops.reshape(ops.cast(chain.length, "int32"), (1, 1))
        chain = chain._replace(
            seeds=ops.scatter_update(chain.seeds, place, seed[None]),
            sigmas=ops.scatter_update(chain.sigmas, place, ops.reshape(tick.sigma, (1,))),
            length=chain.length + np.uint32(1),
        )
        weights = follow(state.weights, seed, tick.sigma, self._tools.constrain)
        state = state._replace(weights=weights).remember(chain=chain)
        # Where the network has no running statistics, the compiler drops this pass.
        key = noise.fold_in(tick.key, EVALUATOR_STREAM)
        state = self._tools.make_evaluator(state, batch, key).observed(state)
        return state, Report([], ops.zeros((0,)), ops.convert_to_tensor(True), np.uint32(0))


def _emptied(chain: Chain, base: list[Tensor]) -> Chain:
    return chain._replace(base=base, length=chain.length * np.uint32(0))
