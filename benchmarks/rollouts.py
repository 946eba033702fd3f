"""Simulators in `keras.ops`: the speed of `fitness.Rollout` beside evosax, and what it learns.

    python benchmarks/rollouts.py speed     # time steps in a second, on a cart-pole
    python benchmarks/rollouts.py race      # the time to a return of 900 in the swing-up
    python benchmarks/rollouts.py quality   # the swing-up and an inventory, at the defaults

Each contender of the first two runs in a process of its own, and needs `pip install ".[bench]"`.
All have the same simulator and policy, and 64 candidates with 8 episodes each.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

import keras_es
from keras_es.fitness import Minimize, Rollout

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import swing_up

CANDIDATES = 64
STEPS_PER_EPOCH = 25
TEST_EPISODES = 100
GOAL = 900
MOST_RACE_STEPS = 600
LEARNING_RATE = 0.1
EVOSAX_SIGMA = 0.16  # where ours starts on the swing-up
WARM_UP_DAYS = 10
COUNTED_DAYS = 30


def reset_cart_pole(episodes: int, seed: Any) -> tuple[Any, Any]:
    state = keras.random.normal((episodes, 4), stddev=0.03, seed=seed)
    return state, state


def step_cart_pole(state: Any, outputs: Any, seed: Any) -> tuple[Any, Any, Any, Any]:
    _, speed, angle, spin = ops.unstack(state, axis=1)
    force = ops.where(outputs[:, 1] > outputs[:, 0], 10.0, -10.0)
    push = (force + 0.05 * spin**2 * ops.sin(angle)) / 1.1
    inertia = 0.5 * (4 / 3 - ops.cos(angle) ** 2 / 11)
    turning = (9.8 * ops.sin(angle) - ops.cos(angle) * push) / inertia
    acceleration = push - 0.05 * turning * ops.cos(angle) / 1.1
    state = state + 0.02 * ops.stack([speed, acceleration, spin, turning], axis=1)
    stands = ops.logical_and(ops.abs(state[:, 0]) < 2.4, ops.abs(state[:, 2]) < 0.21)
    return state, state, ops.cast(stands, "float32"), ops.logical_not(stands)


def reset_shop(episodes: int, seed: Any) -> tuple[Any, Any]:
    """The stock, and then the three orders that are on their way."""
    pipeline = ops.full((episodes, 4), 5.0)
    return (pipeline, ops.zeros((episodes,))), pipeline


def step_shop(state: Any, outputs: Any, seed: Any) -> tuple[Any, Any, Any, Any]:
    """A day with a Poisson demand of mean 5. An item costs 1 to keep, and a lost sale costs 9."""
    pipeline, day = state
    counts = np.arange(1, 30)
    thresholds = np.cumsum(np.exp(-5) * np.cumprod([1, *(5 / counts)])).astype("float32")
    draw = keras.random.uniform((day.shape[0], 1), seed=seed)
    left = pipeline[:, :1] - ops.sum(ops.cast(draw > thresholds, "float32"), 1, keepdims=True)
    arrivals = [ops.relu(left) + pipeline[:, 1:2], pipeline[:, 2:], ops.round(5 * outputs)]
    pipeline = ops.concatenate(arrivals, axis=1)
    cost = ops.maximum(left, -9 * left)[:, 0] / COUNTED_DAYS
    return (pipeline, day + 1), pipeline, ops.where(day < WARM_UP_DAYS, 0.0, cost), False


def make_policy(*sizes: int, head: str | None = None) -> keras.Model:
    hidden = [keras.layers.Dense(units, "tanh") for units in sizes[1:-1]]
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, keras.layers.Dense(sizes[-1], head)])


class Progress(NamedTuple):
    """Where a run stands after an epoch."""

    time_steps: float  # that its episodes have lasted, in all
    evaluate: Callable[[], float]  # the mean return in new episodes


def train_ours(task: Rollout, policy: keras.Model, seed: int) -> Iterator[Progress]:
    model = keras_es.ESModel(policy, fitness=task, seed=seed)
    model.compile(keras.optimizers.Adam(LEARNING_RATE))
    while True:
        logs = model.fit(steps_per_epoch=STEPS_PER_EPOCH, verbose=0).history
        time_steps = logs["environment_steps"][-1]
        yield Progress(time_steps, lambda: model.evaluate(steps=TEST_EPISODES, verbose=0))


def train_evosax(task: Rollout, policy: keras.Model, seed: int) -> Iterator[Progress]:
    """Ask, play and tell in one jitted step. On JAX, `keras.random` takes a key as its seed."""
    import jax
    import optax
    from evosax.algorithms import Open_ES

    def play(weights: list[Any], key: Any, episodes: int) -> tuple[Any, Any]:
        def advance(carried: Any, _: None) -> tuple[Any, None]:
            state, observation, is_live, returns, lengths = carried
            hidden = observation
            for kernel, bias in zip(weights[:-2:2], weights[1:-2:2], strict=True):
                hidden = jax.numpy.tanh(hidden @ kernel + bias)
            outputs = hidden @ weights[-2] + weights[-1]
            state, observation, reward, done = task.step(state, outputs, None)
            returns += jax.numpy.where(is_live, reward, 0)
            return (state, observation, is_live & ~done, returns, lengths + is_live), None

        zeros = jax.numpy.zeros(episodes)
        first = (*task.reset(episodes, key), zeros == 0, zeros, zeros)
        (*_, returns, lengths), _ = jax.lax.scan(advance, first, length=task.max_steps)
        return returns.mean(), lengths.sum()

    weights = [jax.numpy.array(weight) for weight in policy.get_weights()]
    sigma = optax.constant_schedule(EVOSAX_SIGMA)
    strategy = Open_ES(CANDIDATES, weights, True, optax.adam(LEARNING_RATE), sigma)
    params = strategy.default_params

    @jax.jit
    def step(state: Any, key: Any, time_steps: Any) -> tuple[Any, Any, Any]:
        key, ask_key, play_key, tell_key = jax.random.split(key, 4)
        population, state = strategy.ask(ask_key, state, params)
        returns, lengths = jax.vmap(lambda one: play(one, play_key, task.episodes))(population)
        state, _ = strategy.tell(tell_key, population, -returns, state, params)
        return state, key, time_steps + lengths.sum()

    evaluate = jax.jit(lambda state, key: play(strategy.get_mean(state), key, TEST_EPISODES)[0])
    key = jax.random.PRNGKey(seed)
    # Without weak types, so that the step is compiled once.
    state = jax.tree.map(np.asarray, strategy.init(key, weights, params))
    time_steps = np.float32(0)
    while True:
        for _ in range(STEPS_PER_EPOCH):
            state, key, time_steps = step(state, key, time_steps)
        yield Progress(float(time_steps), lambda: float(evaluate(state, key)))  # noqa: B023


TRAINERS = {"keras_es": train_ours, "evosax": train_evosax}
CONTENDERS = [("keras_es", "tensorflow"), ("keras_es", "jax"), ("evosax", "jax")]


def measure_speed(library: str, seed: int, clock: Callable[[], float]) -> dict[str, float]:
    """The first epochs teach the policy to stand, so that nearly all episodes run to their end."""
    task = Rollout(reset_cart_pole, step_cart_pole, max_steps=200)
    epochs = TRAINERS[library](task, make_policy(4, 32, 2), seed)
    start = clock()
    next(epochs)
    first_epoch = clock() - start
    before = next(epochs)
    start = clock()
    for _ in range(12):
        after = next(epochs)
    seconds = clock() - start
    return {
        "million time steps a second": (after.time_steps - before.time_steps) / seconds / 1e6,
        "ms a step": 1000 * seconds / (12 * STEPS_PER_EPOCH),
        "seconds for the first epoch": first_epoch,
    }


def measure_race(library: str, seed: int, clock: Callable[[], float]) -> dict[str, float]:
    """The clock runs from the start, compiling included, and stops for the evaluations."""
    task = Rollout(swing_up.reset, swing_up.step, max_steps=swing_up.TIME_STEPS)
    epochs = TRAINERS[library](task, make_policy(5, 16, 16, 1), seed)
    seconds: list[float] = []
    mean_return = 0.0
    while mean_return < GOAL and len(seconds) * STEPS_PER_EPOCH < MOST_RACE_STEPS:
        start = clock()
        progress = next(epochs)
        seconds.append(clock() - start)
        mean_return = progress.evaluate()
    return {
        "return": mean_return,
        "steps": len(seconds) * STEPS_PER_EPOCH,
        "seconds": sum(seconds),
        "seconds for the first epoch": seconds[0],
    }


def measure_quality(seed: int) -> dict[str, float]:
    keras.utils.set_random_seed(seed)
    cart = swing_up.make_model(steps=400)
    cart.fit(steps_per_epoch=400, verbose=0)

    days = WARM_UP_DAYS + COUNTED_DAYS
    inventory = Minimize(Rollout(reset_shop, step_shop, max_steps=days, episodes=32))
    shop = keras_es.ESModel(make_policy(4, 16, 1, head="softplus"), fitness=inventory)
    shop.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, 200)))
    shop.fit(steps_per_epoch=200, verbose=0)
    return {
        "swing-up return": cart.evaluate(steps=1024, verbose=0),
        "inventory cost": -shop.evaluate(steps=6400, verbose=0),
    }


def print_row(label: str, figures: dict[str, float]) -> None:
    described = ", ".join(f"{name} {value:.4g}" for name, value in figures.items())
    print(f"{label}: {described}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=["speed", "race", "quality"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    parser.add_argument("--only", choices=TRAINERS, help="run this library here, and print JSON")
    args = parser.parse_args()

    for seed in args.seeds:
        if args.job == "quality":
            print_row(f"seed {seed}", measure_quality(seed))
        elif args.only:
            keras.utils.set_random_seed(seed)
            measure = measure_speed if args.job == "speed" else measure_race
            print(json.dumps(measure(args.only, seed, getattr(time, args.clock))))
        else:
            for library, backend in CONTENDERS:
                command = [sys.executable, __file__, args.job, "--only", library]
                command += ["--seeds", str(seed), "--clock", args.clock]
                output = subprocess.check_output(
                    command, env=os.environ | {"KERAS_BACKEND": backend}
                )
                print_row(
                    f"seed {seed}, {library} on {backend}", json.loads(output.splitlines()[-1])
                )


if __name__ == "__main__":
    main()
