"""The fractal swarm. `Swarm` holds its settings, and the rest is private."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Key, Tensor, Tree, checks
from keras_es.core.checks import Settings
from keras_es.sampling import noise
from keras_es.swarm.cloning import DISTANCES

_LIMITS = {
    "walkers": (2, 100_000),
    "memory": (0, 100_000),
    "clone_every": (1, 1_000_000_000),
    "reward_batches": (1, 1_000_000_000),
}


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Swarm(Settings):
    """Trains several whole networks, which clone better ones by the fractal rule.

    Every walker moves by the model's strategy, with a sigma and a learning rate of its own. Now and
    then each picks another at random, and may become a clone of it if that one has the higher
    virtual reward: its reward times its distance from others, both rescaled. That is the fractal
    rule. `model.network` holds one more walker, the elite, which takes no steps of its own.

    ```python
    swarm = keras_es.Swarm(walkers=4, learning_rate_range=(1e-4, 1e-1))
    model = keras_es.ESModel(network, swarm=swarm)
    ```

    Args:
        walkers: The number of walkers that move, from 2 to 100,000. Defaults to `8`.
        clone_every: The number of steps between clonings, at most a billion. `None` leaves the
            walkers independent. Defaults to `"auto"`: 10 where walkers blend, 1 under
            `RandomWalk`, and else 20.
        balance: The power of the reward in the virtual reward, beside a power of 1 for the
            distance. Defaults to `1.0`.
        distance: `"predictions"`, `"weights"`, `"wasserstein"` or `"entropy"`; a `keras.ops`
            function of two walkers' predictions (or behaviours) that gives one number; or `None`,
            to clone by reward alone. Defaults to `"auto"`: predictions on data, and behaviour or
            else weights on a simulator.
        reward: What walkers are compared by: anything that `fitness=` takes. A walker whose reward
            is NaN or infinite on every example is dead. Defaults to `None`: the objective of the
            moves.
        reward_batches: A reward is a running mean over about this many minibatches, at most a
            billion. Defaults to `1`.
        memory: How many past walkers are remembered, at most 100,000. A walker that is far from
            them is more likely to survive. Defaults to `0`.
        sigma_range: `(lowest, highest)`. Each walker gets its own sigma; they start spread evenly
            over this range on a log scale, and stay within it. Defaults to `None`: walkers that
            blend search around the strategy's sigma, and others keep it.
        learning_rate_range: The same, for the optimizer's learning rate. Defaults to `None`.
        jitter: The largest factor by which a clone's sigma and learning rate differ from its
            source's. Defaults to `1.5`.
        cloning: Under `"blend"`, related walkers take their mean at each cloning, and the elite is
            a running mean of them. Under `"copy"`, the rule as published, a clone only copies its
            source, and the elite is the best walker so far. Defaults to `"auto"`: `"blend"`, but
            under `RandomWalk` or with `clone_every=None`.
    """

    walkers: int = 8
    clone_every: int | str | None = "auto"
    balance: float = 1.0
    distance: str | Callable[[Tree, Tree], Tensor] | None = "auto"
    reward: Any = None
    reward_batches: int = 1
    memory: int = 0
    sigma_range: tuple[float, float] | None = None
    learning_rate_range: tuple[float, float] | None = None
    jitter: float = 1.5
    cloning: str = "auto"

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value = getattr(self, name)
            if name != "clone_every" or value not in (None, "auto"):
                self._set(name, checks.integer(name, value, minimum=least, maximum=most))
        self._set("balance", checks.positive("balance", self.balance, or_zero=True))
        self._set("jitter", checks.positive("jitter", self.jitter))
        if self.jitter < 1:
            raise ValueError(f"`jitter` is a factor of at least 1. Received: jitter={self.jitter}")
        for name in ("distance", "cloning"):
            if isinstance(value := getattr(self, name), str):
                self._set(name, value.lower())
        checks.choice("cloning", self.cloning, ("auto", "blend", "copy"))
        if self.cloning == "blend" and self.clone_every is None:
            raise ValueError(
                "Walkers blend when they clone, so `cloning='blend'` needs a `clone_every`. Leave "
                "one of them out. Received: clone_every=None"
            )
        if not callable(self.distance):
            checks.choice("distance", self.distance, ("auto", *DISTANCES, None))
        for name in ("sigma_range", "learning_rate_range"):
            if getattr(self, name) is not None:
                self._set(name, _range(name, getattr(self, name)))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


def _range(name: str, value: Any) -> tuple[float, float]:
    ends = [checks.positive(name, end) for end in value] if np.ndim(value) == 1 else []
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}` must be a pair (lowest, highest). Received: {name}={value!r}")
    return ends[0], ends[1]


# Where no range is given: for sigma and for the rate, how far from the model's own the walkers
# start, and how far they may go.
_FIRST, _FURTHEST = np.array([3.0, 30.0]), np.array([100.0, 1000.0])
_RATIO = 2.65  # the most between the first values of two neighbours, so that few walkers lie close


class Ranges(NamedTuple):
    """Of each walker's own sigma and learning rate, which are two columns of multipliers.

    Being multipliers, they leave schedules and callbacks in force. Row 0 has the lowest, and row 1
    the highest.
    """

    first: np.ndarray
    bounds: np.ndarray
    has_rates: bool


def size_ranges(swarm: Swarm, sigma: float, learning_rate: float, searches: bool) -> Ranges:
    """Given the model's own values. If the swarm `searches`, a value needs no range to vary."""
    if swarm.learning_rate_range and not learning_rate > 0:
        raise ValueError(
            "`learning_rate_range` scales the optimizer's learning rate, so that must start above "
            f"0. Start a warm-up from a small number. Received: learning_rate={learning_rate}"
        )
    pairs = ((swarm.sigma_range, sigma), (swarm.learning_rate_range, learning_rate))

    def table(factors: np.ndarray) -> np.ndarray:
        columns = [
            np.divide(ends, own) if ends else (1 / factor, factor)
            for (ends, own), factor in zip(pairs, factors if searches else (1, 1), strict=True)
        ]
        return np.stack(columns, 1).astype(keras.config.floatx())

    start = np.minimum(_FIRST, _RATIO ** (min(swarm.walkers - 1, 8) / 2))
    return Ranges(table(start), table(_FURTHEST), searches or bool(swarm.learning_rate_range))


def first_sizes(limits: np.ndarray, walkers: int) -> np.ndarray:
    """Spread evenly on a log scale; the elite's, last, are in the middle."""
    table = np.geomspace(limits[0], limits[1], walkers)
    # In another order, so that a large sigma does not always come with a large rate.
    table[:, 0] = table[np.argsort(np.arange(walkers) * 0.618034 % 1), 0]
    return np.vstack([table, np.sqrt(limits.prod(0))]).astype(limits.dtype)


def jittered(key: Key, table: Tensor, cloned: Tensor, jitter: float, limits: Tensor) -> Tensor:
    powers = ops.cast(2 * noise.uniform(key, tuple(table.shape)) - 1, table.dtype)
    moved = ops.minimum(ops.maximum(table * jitter**powers, limits[0]), limits[1])
    return ops.where(cloned[:, None], moved, table)
