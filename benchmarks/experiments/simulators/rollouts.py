"""`fitness.Rollout` beside evosax. All have the same simulator, policy, population and rate."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import keras
import swing_up
from keras import ops

import keras_es
from benchmarks.common.case import ON_JAX, Case, Result, Seeds
from benchmarks.common.tables import Results, markdown, spread, values
from benchmarks.common.tuning import Run, repeat
from keras_es.fitness import Rollout

STEPS_PER_EPOCH = 25
TIMED_EPOCHS = 12
TEST_EPISODES = 100
GOAL = 900
MOST_EPOCHS = 24
RATE = 0.1
# After each epoch: the time steps so far, and a function that gives the mean return.
Epochs = Iterator[tuple[float, Callable[[], float]]]
Trainer = Callable[[Rollout, keras.Model, int], Epochs]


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


def make_policy(*sizes: int) -> keras.Model:
    hidden = [keras.layers.Dense(units, "tanh") for units in sizes[1:-1]]
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, keras.layers.Dense(sizes[-1])])


def train_ours(task: Rollout, policy: keras.Model, seed: int) -> Epochs:
    model = keras_es.ESModel(policy, fitness=task, seed=seed)
    model.compile(keras.optimizers.Adam(RATE))
    while True:
        logs = model.fit(steps_per_epoch=STEPS_PER_EPOCH, verbose=0).history
        yield logs["environment_steps"][-1], lambda: model.evaluate(steps=TEST_EPISODES, verbose=0)


def train_evosax(task: Rollout, policy: keras.Model, seed: int) -> Epochs:
    """With our default population, and the sigma at which ours starts on the swing-up."""
    from benchmarks.rivals import evosax_es

    return evosax_es.control(
        task,
        policy,
        seed,
        population_size=64,
        sigma=0.16,
        rate=RATE,
        steps_per_epoch=STEPS_PER_EPOCH,
        test_episodes=TEST_EPISODES,
    )


CONTENDERS: dict[str, tuple[str, Trainer, dict[str, str]]] = {
    "tensorflow": ("`fitness.Rollout` on TensorFlow", train_ours, {}),
    "jax": ("`fitness.Rollout` on JAX", train_ours, ON_JAX),
    "evosax": ("evosax's `Open_ES`", train_evosax, ON_JAX),
}


def time_steps_in_a_second(train: Trainer, seed: int) -> float:
    """The first epochs teach the policy to stand, so that nearly all episodes run to their end."""
    task = Rollout(reset_cart_pole, step_cart_pole, max_steps=200)
    epochs = train(task, make_policy(4, 32, 2), seed)
    next(epochs)
    before, _ = next(epochs)
    start = time.perf_counter()
    for _ in range(TIMED_EPOCHS):
        after, _ = next(epochs)
    return float(after - before) / (time.perf_counter() - start)


def race(train: Trainer, seed: int) -> Run:
    """The clock runs from the start, compiling included, and stops for the evaluations."""
    task = Rollout(swing_up.reset, swing_up.step, max_steps=swing_up.TIME_STEPS)
    epochs = train(task, make_policy(5, 16, 16, 1), seed)
    seconds = 0.0
    for _ in range(MOST_EPOCHS):
        start = time.perf_counter()
        _, evaluate = next(epochs)
        seconds += time.perf_counter() - start
        if (mean_return := float(evaluate())) >= GOAL:
            break
    return {"seconds": seconds, "return": mean_return}


def measure(train: Trainer, seeds: Seeds) -> Result:
    def trial(seed: int) -> Run:
        return race(train, seed) | {"millions": time_steps_in_a_second(train, seed) / 1e6}

    return repeat(trial, seeds)


def table(results: Results) -> str:
    rows = []
    for name, (label, _, _) in CONTENDERS.items():
        result = results[f"simulators/rollout/{name}"]
        returns = values(result, "return")
        arrivals = f"{sum(one >= GOAL for one in returns)} of {len(returns)}"
        rows.append([label, spread(result, "millions"), spread(result, "seconds"), arrivals])
    speed = "cart-pole: million time steps in a second"
    return markdown(["", speed, f"swing-up: seconds to a return of {GOAL}", "runs there"], rows)


CASES = [
    Case(
        f"simulators/rollout/{name}",
        functools.partial(measure, train),
        is_timed=True,
        environment=environment,
    )
    for name, (_, train, environment) in CONTENDERS.items()
]
TABLES = {"rollouts": table}
