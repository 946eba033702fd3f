"""Simulators, scores in NumPy and limits, for the `fitness` and `subject_to` of an `ESModel`."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from keras_es.core import checks

__all__ = ["AtLeast", "AtMost", "BlackBox", "Gym", "Minimize", "NumPy", "Rollout"]

BEHAVIORS = ("final_state", "reward_to_go")
MOST_WORKERS = {"processes": 1024, "ray": 100_000}  # by the engine


@dataclasses.dataclass(frozen=True, kw_only=True)
class OnWorkers:
    """The settings of a fitness that other processes may run. `BlackBox` describes each."""

    workers: int = 1
    timeout: float | None = None
    engine: str = "processes"
    address: str | None = None

    def __post_init__(self) -> None:
        checks.choice("engine", self.engine, MOST_WORKERS)
        checks.integer("workers", self.workers, minimum=1, maximum=MOST_WORKERS[self.engine])
        if self.timeout is not None:
            checks.positive("timeout", self.timeout)
        is_ray_address = self.engine == "ray" and isinstance(self.address, str)
        if self.address is not None and not is_ray_address:
            raise ValueError(
                '`address` is the text that `ray.init` takes, and needs `engine="ray"`. '
                f"Received: address={self.address!r}, engine={self.engine!r}"
            )


@dataclasses.dataclass(frozen=True)
class NumPy(OnWorkers):
    """A fitness written in plain Python, such as a solver's plan or a scikit-learn score.

    If it gives a value for each example, `PerExampleES`, `Hybrid` and `Layerwise` find each
    example's gradient by moving the network's last units. A step then scores each example
    `probes + 1` times, whatever the population, and the function gets all those rows in one call.

    Under a strategy such as `OpenES`, the function scores every candidate instead. It also does so
    under the default, with a population of `probes`, if the network has fewer weights than one
    example has outputs.

    ```python
    def profit(prices, predicted):
        return np.take_along_axis(prices, predicted.argmax(1, keepdims=True), 1)


    model = keras_es.ESModel(network, fitness=keras_es.fitness.NumPy(profit))
    model.compile("adam")
    model.fit(x, y)
    ```

    Args:
        fn: A function `(y_true, y_pred)` of NumPy arrays. It returns one number for the batch, or
            one for each example; higher is better, and NaN or an infinity marks a solve that
            failed. It may be random or inexact. If it has a parameter named `sample_weight`, it is
            given the batch's weights. If it has one named `seed`, it is given an integer array with
            a seed for each row, which all of an example's probes and candidates share in a step.
        probes: How often a step solves each example with noise; even. The strategy's `sigma` sets
            the size of that noise. Defaults to `16`.
        workers: The number of processes that share the rows during `fit` and `evaluate`, with the
            limits of `BlackBox`. The result does not depend on it. Defaults to `1`: this process,
            unless there is a `timeout`.
        timeout: The seconds that one example's solve may take. One that takes longer counts as
            failed, and its worker is replaced. Defaults to `None`: no limit.
        engine: As in `BlackBox`. Defaults to `"processes"`.
        address: As in `BlackBox`. Defaults to `None`.
    """

    fn: Callable[..., Any]
    _: dataclasses.KW_ONLY
    probes: int = 16

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`fn` must be a function (y_true, y_pred). Received: fn={self.fn!r}")
        probes = checks.integer("probes", self.probes, minimum=2, maximum=2**12)
        if probes % 2:
            raise ValueError(
                f"Probes come in mirrored pairs, so `probes` must be even. Use {self.probes + 1}. "
                f"Received: probes={self.probes}"
            )
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class Minimize:
    """Turns a score round, so that lower is better. The logs show its negative as `fitness`.

    ```python
    model = keras_es.ESModel(network, fitness=keras_es.fitness.Minimize("mae"))
    ```

    Args:
        fitness: Anything that `fitness=` takes, or a Keras loss, an error metric, or its name.
    """

    fitness: Any


@dataclasses.dataclass(frozen=True)
class Limit:
    """The settings of a limit on a score. `AtLeast` describes each."""

    score: Any
    bound: float
    _: dataclasses.KW_ONLY
    name: str | None = None

    sign: ClassVar[float]  # 1 where higher values of the score are allowed, and -1 where lower are

    def __post_init__(self) -> None:
        is_number = isinstance(self.bound, numbers.Real) and not isinstance(self.bound, bool)
        if not (is_number and math.isfinite(self.bound)):
            raise ValueError(
                "`bound` must be a finite number, and comes after the score, as in "
                f"`{type(self).__name__}('precision', 0.9)`. Received: bound={self.bound!r}"
            )
        if self.name is not None and not (isinstance(self.name, str) and self.name.isidentifier()):
            raise ValueError(
                "`name` must be a word of letters, digits and underscores, or None. "
                f"Received: name={self.name!r}"
            )


@dataclasses.dataclass(frozen=True)
class AtLeast(Limit):
    """A limit for `ESModel(subject_to=[...])`: on the training set, a score must reach a bound.

    Its Lagrange multiplier is learnt, so there is no penalty to tune. If training cannot meet the
    limit, `fit` ends with a warning that gives the value that it reached.

    ```python
    limit = keras_es.fitness.AtLeast("precision", 0.9)
    model = keras_es.ESModel(network, fitness="recall", subject_to=[limit])
    ```

    Args:
        score: Anything that `fitness=` takes on data: a Keras metric or its name, a function
            `(y_true, y_pred)` in `keras.ops`, or a `NumPy`.
        bound: The lowest value that is allowed.
        name: The score's key in the logs, where its multiplier is `NAME_multiplier`. Defaults to
            `None`: the name of the metric or the function.
    """

    sign = 1.0


@dataclasses.dataclass(frozen=True)
class AtMost(Limit):
    """A limit like `AtLeast`, for a score that must not exceed a bound.

    The class attribute `sign` tells the two apart: it is -1 here, and 1 in `AtLeast`.

    ```python
    model = keras_es.ESModel(network, subject_to=[keras_es.fitness.AtMost("mae", 0.5)])
    ```

    Args:
        score: As in `AtLeast`; or a Keras loss, an error metric, or its name.
        bound: The highest value that is allowed.
        name: As in `AtLeast`. Defaults to `None`.
    """

    sign = -1.0


@dataclasses.dataclass(frozen=True)
class BlackBox(OnWorkers):
    """A fitness that is any Python code. Train with `model.fit(epochs=, steps_per_epoch=)`.

    ```python
    def stillness(policy, seed):
        observations = np.random.default_rng(seed).normal(size=(10, 4))
        return -np.abs(policy(observations)).mean()


    model = keras_es.ESModel(policy, fitness=keras_es.fitness.BlackBox(stillness))
    ```

    Args:
        fn: A function `(policy, seed)` that returns a score, or a pair of a score and a behaviour
            vector. `policy(x)` runs the candidate on a batch of NumPy inputs, and
            `policy.weights` lists its weights as `network.get_weights()` does. All candidates of
            a step get the same integer `seed`.
        workers: The number of processes that call `fn`: at most 1,024, or 100,000 on a Ray
            cluster. The result does not depend on it. Defaults to `1`: this process, unless there
            is a `timeout`.
        timeout: The seconds that a worker may take for each candidate before it is replaced.
            Defaults to `None`: no limit.
        engine: What runs the workers: `"processes"` on this machine (the default), or `"ray"`.
        address: A Ray cluster to join, such as `"auto"` or `"head:6379"`. Defaults to `None`: the
            Ray that this process is connected to, or else a new local one.
    """

    fn: Callable[[Any, int], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"`fn` must be a function (policy, seed). Received: fn={self.fn!r}")
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class Gym(OnWorkers):
    """The return in a Gymnasium environment. Train with `model.fit(epochs=, steps_per_epoch=)`.

    The network gets a `Box` or `MultiBinary` observation in its own shape, and a `Discrete` or
    `MultiDiscrete` one as one-hot vectors. It takes the parts of a `Dict` or `Tuple` as inputs of
    that structure, or, if it has one input, all in one vector. An RNN with `stateful=True` starts
    afresh in each episode.

    For a `Discrete` action the network has one output for each choice, and the largest wins; a
    `MultiDiscrete` has such a group for each entry. A `MultiBinary` action is 1 where the output is
    above 0, or above 0.5 after a sigmoid. For a `Box` the outputs are clipped to the bounds, and
    rounded towards zero if it holds integers. A `Dict` or `Tuple` takes outputs of that structure,
    or one output with its parts end to end.

    ```python
    model = keras_es.ESModel(policy, fitness=keras_es.fitness.Gym("CartPole-v1"))
    model.compile(keras.optimizers.Adam(0.03))
    model.fit(epochs=1, steps_per_epoch=2)
    ```

    Args:
        env_id: An id for `gymnasium.make`, or a function that makes an environment.
        episodes: How many episodes a candidate's score is the mean of, at most 10,000.
            Defaults to `1`.
        max_steps: Episodes are cut off after this many steps, at most 10^9. Defaults to `None`:
            the environment's own limit.
        normalize: Whether to search as if observations had a mean of 0 and a standard deviation
            of 1, and images of `uint8` went up to 1. The statistics are folded into the Dense,
            convolutional or recurrent layers that read the observations, so the network always
            takes raw ones. Defaults to `True`.
        behavior: What `Novelty` and a `Swarm` compare: `"final_state"` (the default),
            `"reward_to_go"`, or a function `(observations, actions, rewards)` of one episode's
            arrays that gives a vector. There is one more observation than there are actions.
            Observations other than a `Box` come as `gymnasium.spaces.flatten` gives them.
        action_noise: The standard deviation of Gaussian noise on the candidates' `Box` actions.
            Defaults to `0.0`.
        workers: As in `BlackBox`. Defaults to `1`.
        timeout: As in `BlackBox`. Defaults to `None`.
        engine: As in `BlackBox`. Defaults to `"processes"`.
        address: As in `BlackBox`. Defaults to `None`.
    """

    env_id: str | Callable[[], Any]
    _: dataclasses.KW_ONLY
    episodes: int = 1
    max_steps: int | None = None
    normalize: bool = True
    behavior: str | Callable[[Any, Any, Any], Any] = "final_state"
    action_noise: float = 0.0

    def __post_init__(self) -> None:
        if not (isinstance(self.env_id, str) or callable(self.env_id)):
            raise TypeError(
                "`env_id` must be an id such as 'CartPole-v1', or a function that makes a new "
                f"environment at each call. Received: env_id={self.env_id!r}"
            )
        checks.integer("episodes", self.episodes, minimum=1, maximum=10_000)
        if self.max_steps is not None:
            checks.integer("max_steps", self.max_steps, minimum=1, maximum=10**9)
        checks.choice("normalize", self.normalize, (True, False))
        if not callable(self.behavior):
            checks.choice("behavior", self.behavior, BEHAVIORS)
        checks.positive("action_noise", self.action_noise, or_zero=True)
        super().__post_init__()


@dataclasses.dataclass(frozen=True)
class Rollout:
    """The return in a simulator that is written in `keras.ops`, and runs inside the compiled step.

    Both functions work on a batch of episodes, so each tensor has a row for each. Their `seed` is a
    `keras.random.SeedGenerator`, and all candidates of a step get the same numbers from it. On JAX
    they may be any pure JAX functions, and `seed.next()` gives them a key.

    An episode fails if a reward, an observation or an output of the network is NaN. An RNN with
    `stateful=True` starts afresh in each episode. Train with
    `model.fit(epochs=, steps_per_epoch=)`.

    ```python
    def reset(episodes, seed):
        position = keras.random.normal((episodes, 4), seed=seed)
        return position, position


    def step(position, outputs, seed):
        position = position + 0.1 * keras.ops.tile(outputs, (1, 2))
        distance = keras.ops.norm(position, axis=1)
        return position, position, -distance, distance < 0.1


    homing = keras_es.fitness.Rollout(reset, step, max_steps=20, episodes=4)
    model = keras_es.ESModel(policy, fitness=homing)
    ```

    Args:
        reset: A function `(episodes, seed)` that returns `(state, observation)`. Each is a tensor,
            or several in tuples, lists and dicts. The network takes an observation of several parts
            as inputs of that structure, or, if it has one input, all in one vector.
        step: A function `(state, outputs, seed)` that returns `(state, observation, reward, done)`.
            `outputs` are the network's. The state and the observation keep their form.
        max_steps: Episodes are cut off after this many steps, at most 10^7.
        episodes: How many episodes a candidate's score is the mean of, at most 10,000.
            Defaults to `8`.
        normalize: As in `Gym`. Defaults to `True`.
        behavior: What `Novelty` and a `Swarm` compare: `"final_state"` (the default), which is the
            last observation, `"reward_to_go"`, or a function of the last `state` that gives a row
            for each episode.
    """

    reset: Callable[[int, Any], Any]
    step: Callable[[Any, Any, Any], Any]
    _: dataclasses.KW_ONLY
    max_steps: int
    episodes: int = 8
    normalize: bool = True
    behavior: str | Callable[[Any], Any] = "final_state"

    def __post_init__(self) -> None:
        for name, arguments in (("reset", "episodes, seed"), ("step", "state, outputs, seed")):
            if not callable(getattr(self, name)):
                raise TypeError(
                    f"`{name}` must be a function ({arguments}). "
                    f"Received: {name}={getattr(self, name)!r}"
                )
        checks.integer("max_steps", self.max_steps, minimum=1, maximum=10**7)
        checks.integer("episodes", self.episodes, minimum=1, maximum=10_000)
        checks.choice("normalize", self.normalize, (True, False))
        if not callable(self.behavior):
            checks.choice("behavior", self.behavior, BEHAVIORS)


Simulator: TypeAlias = BlackBox | Gym | Rollout
