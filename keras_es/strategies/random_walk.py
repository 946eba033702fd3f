"""Seeded noise as the only move, so that a walker is its chain of seeds."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Key, Report, Restore, State, StepInfo, Tensor, checks, trees
from keras_es.sampling import noise
from keras_es.sources import Request, Source, refusals
from keras_es.sources.data import DataSource
from keras_es.strategies.base import NOISE_STREAM, PASS_STREAM, BaseStrategy, Sigma, Walk

_MAX_CAPACITY = 10**8
_INITIAL_STD = 0.1  # of the weights that an `initial_seed` gives


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomWalk(BaseStrategy):
    """A step adds `+-sigma` to each weight. The `Swarm`'s cloning does all the learning.

    It uses no optimizer, and any fitness will do. `keras_es.save_chain` writes the best walker as
    its list of seeds.

    ```python
    strategy = keras_es.strategies.RandomWalk(initial_seed=0)
    model = keras_es.ESModel(network, strategy, swarm=keras_es.Swarm(walkers=16))
    model.compile(loss="mse")
    ```

    Args:
        sigma: A number, or a Keras `LearningRateSchedule` over steps. Defaults to `None`: it
            starts at 0.01, and is adapted to the scores.
        capacity: The most seeds in a chain. A full chain folds into new base weights, which a
            chain's file must then hold. Defaults to `10000`.
        initial_seed: If set, the first step replaces the trainable weights with a draw of
            N(0, 0.1^2) from this seed, so that a chain's file need not hold them. Defaults to
            `None`: the chain starts from the network's own weights.
    """

    sigma: Sigma | None = None
    capacity: int = 10_000
    initial_seed: int | None = None

    _uses_optimizer: ClassVar[bool] = False
    _default_sigma = 0.01

    def __post_init__(self) -> None:
        checks.integer("capacity", self.capacity, minimum=1, maximum=_MAX_CAPACITY)
        if self.initial_seed is not None:
            checks.integer("initial_seed", self.initial_seed, minimum=0)
        super().__post_init__()

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.swarm is None:
            yield "`RandomWalk` learns only by cloning. Pass `swarm=keras_es.Swarm()` as well."
        elif request.swarm.learning_rate_range:
            yield "`RandomWalk` has no learning rate for `learning_rate_range`. Use `sigma_range`."
        elif request.swarm.cloning == "blend":
            yield "A mean of walkers is no chain of seeds, so `RandomWalk` needs `cloning='copy'`."
        if request.sparsity:
            yield (
                "`Sparsity` cannot go with `RandomWalk`: a chain of seeds could not rebuild the "
                "weights that it cuts. Use another strategy, or leave `sparsity` out."
            )
        if request.novelty and request.simulates:
            yield (
                "`Novelty` compares the candidates of a population, and `RandomWalk` has none. Use "
                "`OpenES`, or rely on the swarm's `distance`."
            )

    def _build(self, source: Source) -> Walk:
        if isinstance(source, DataSource):
            assignments = refusals.assigning_own_weights(source.analysis)
            if assignments:
                raise ValueError(
                    f"{assignments[0]}, which a chain of seeds could not rebuild. Use another "
                    "strategy than `RandomWalk`, or a constraint."
                )
        return _RandomWalk(self, source)


def draw_initial_weights(key: Key, like: list[Tensor]) -> list[Tensor]:
    """Draws the weights that a chain starts from, with the shapes and dtypes of `like`."""
    draws = noise.draw_one(key, [tuple(weight.shape) for weight in like], "gaussian")
    weights = []
    for drawn, weight in zip(draws, like, strict=True):
        weights.append(ops.cast(_INITIAL_STD * drawn, weight.dtype))
    return weights


def follow(
    weights: list[Tensor],
    seed: Tensor,
    sigma: Tensor,
    constrain: Callable[[list[Tensor]], list[Tensor]],
) -> list[Tensor]:
    """The weights after one link of a chain. Its `seed` is a key's two words, as (2,)."""
    key = Key(seed[0], seed[1])
    return constrain(noise.added(weights, key, sigma))


class Chain(NamedTuple):
    """All that rebuilds a walker's weights. The names of the fields are part of the file format."""

    base: list[Tensor]  # the weights before the first link
    seeds: Tensor  # (capacity, 2) uint32
    sigmas: Tensor  # (capacity,)
    length: Tensor  # uint32: the number of links in use


class _RandomWalk(Walk):
    """`RandomWalk`, built for one network."""

    def __init__(self, strategy: RandomWalk, source: Source) -> None:
        super().__init__(source)
        self._capacity = int(strategy.capacity)
        self._initial_seed = strategy.initial_seed

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        if is_new and self._initial_seed is not None:
            key = noise.key_of(self._initial_seed)
            state = state._replace(weights=draw_initial_weights(key, state.weights))
        chain = Chain(
            base=state.weights,
            seeds=np.zeros((self._capacity, 2), "uint32"),
            sigmas=ops.zeros((self._capacity,)),
            length=np.uint32(0),
        )
        return state.with_extras(chain=restore("chain", trees.to_tensors(chain)))

    def adopt(self, state: State) -> State:
        return state.with_extras(chain=_restart_chain(state.extras["chain"], state.weights))

    def move(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        chain = state.extras["chain"]
        is_full = chain.length == np.uint32(self._capacity)
        chain = trees.select(is_full, _restart_chain(chain, state.weights), chain)

        seed = ops.stack(noise.fold_in(info.key, NOISE_STREAM))
        chain = _append_link(chain, seed, info.sigma)
        weights = follow(state.weights, seed, info.sigma, self.source.pure.constrain)
        state = state._replace(weights=weights).with_extras(chain=chain)

        # This pass only updates running statistics. Where there are none, the compiler drops it.
        pass_key = noise.fold_in(info.key, PASS_STREAM)
        state = self.source.run(state, batch, pass_key).observed(state)
        report = Report(
            metrics=[],
            scores=ops.zeros((0,)),
            applied=ops.convert_to_tensor(True),
            passes=np.uint32(0),
        )
        return state, report


def _restart_chain(chain: Chain, base: list[Tensor]) -> Chain:
    return chain._replace(base=base, length=chain.length * np.uint32(0))


def _append_link(chain: Chain, seed: Tensor, sigma: Tensor) -> Chain:
    index = ops.reshape(ops.cast(chain.length, "int32"), (1, 1))
    return chain._replace(
        seeds=ops.scatter_update(chain.seeds, index, seed[None]),
        sigmas=ops.scatter_update(chain.sigmas, index, ops.reshape(sigma, (1,))),
        length=chain.length + np.uint32(1),
    )
