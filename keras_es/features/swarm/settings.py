"""`Swarm`: what the user asks of the walkers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.core import checks
from keras_es.core.settings import Settings
from keras_es.core.types import Tensor, Tree
from keras_es.features.swarm.distances import NAMES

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
            is NaN or infinite is dead. Defaults to `None`: the objective of the moves.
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
            checks.choice("distance", self.distance, ("auto", *NAMES, None))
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
