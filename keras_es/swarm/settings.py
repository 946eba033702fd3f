"""The settings of the fractal swarm, and their checks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.core import Tensor, Tree, checks
from keras_es.core.checks import Settings
from keras_es.swarm.cloning import DISTANCES

_MOST_WALKERS = 100_000
_MOST_STEPS = 1_000_000_000


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Swarm(Settings):
    """Trains several copies of the network, called walkers, which now and then clone better ones.

    Every walker moves by the model's strategy, with a sigma and a learning rate of its own. At each
    cloning it picks another at random, and may become a clone of it if that one has the higher
    virtual reward: its reward times its distance from others, both rescaled. That is the rule of
    FractalAI. The result is in `model.network`, and is called the elite.

    The walkers divide the default population of `PerExampleES` among them. Where that is too small
    to divide, or the strategy has none, walkers that blend divide the batch.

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
            is NaN or infinite on every example always clones. Defaults to `None`: the model's
            fitness, or else its loss.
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
        cloning: Under `"blend"`, the walkers also take their mean weights at each cloning, if that
            mean scores no worse than they do, and the elite is a running mean of them. Under
            `"copy"`, the rule as published, a clone only copies its source, and the elite is the
            best walker so far. Defaults to `"auto"`: `"copy"` with `clone_every=None`, `RandomWalk`
            or a strategy that sizes its own steps, such as `CMAES`, and else `"blend"`.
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
        self._check_count("walkers", 2, _MOST_WALKERS)
        self._check_count("memory", 0, _MOST_WALKERS)
        if self.clone_every not in (None, "auto"):
            self._check_count("clone_every", 1, _MOST_STEPS)
        self._check_count("reward_batches", 1, _MOST_STEPS)
        self._set("balance", checks.positive("balance", self.balance, or_zero=True))
        self._set("jitter", checks.positive("jitter", self.jitter))
        if self.jitter < 1:
            raise ValueError(f"`jitter` is a factor of at least 1. Received: jitter={self.jitter}")

        for name in ("distance", "cloning"):
            value = getattr(self, name)
            if isinstance(value, str):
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
            value = getattr(self, name)
            if value is not None:
                self._set(name, _check_range(name, value))

    def _check_count(self, name: str, minimum: int, maximum: int) -> None:
        """Refuses a setting outside these limits, and stores it as a plain `int`."""
        count = checks.integer(name, getattr(self, name), minimum=minimum, maximum=maximum)
        self._set(name, count)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)  # the dataclass is frozen


def _check_range(name: str, value: Any) -> tuple[float, float]:
    """Returns `(lowest, highest)` as floats, or refuses the value."""
    ends = []
    if np.ndim(value) == 1:
        ends = [checks.positive(name, end) for end in value]
    if len(ends) != 2 or ends[0] > ends[1]:
        raise ValueError(f"`{name}` must be a pair (lowest, highest). Received: {name}={value!r}")
    return ends[0], ends[1]
