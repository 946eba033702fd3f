"""Time steps in a second on Gymnasium's CartPole.

Every method plays perturbed copies of one good policy, so that episodes are long. Starting
processes and compiling are left out.
"""

import time
from collections.abc import Callable
from typing import Any

import gymnasium
import keras
import loky
import numpy as np

import keras_es
from benchmarks.common.case import Case, Result, Seeds
from benchmarks.common.tables import Results, markdown, mean
from benchmarks.common.timing import medians
from benchmarks.common.tuning import Run, repeat

ENVIRONMENT = "CartPole-v1"
POPULATION = 64
SIGMA = 0.01
METHODS = {
    "loop": "the usual loop: `set_weights`, and the model on one observation at a time",
    "ours": "`fitness.Gym`",
    "ours_workers": "`fitness.Gym` with two workers",
    "numpy": "a policy in NumPy, on two processes",
}
Weights = list[np.ndarray]


def good_network() -> keras.Model:
    body = [keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)]
    network = keras.Sequential([keras.Input((4,)), *body])
    first = np.outer([0.1, 0.5, 5, 1], np.ones(32))
    second = np.outer(np.ones(32), [-1, 1])
    network.set_weights([first, np.zeros(32), second, np.zeros(2)])
    return network


def episode_length(act: Callable[[np.ndarray], int]) -> int:
    with gymnasium.make(ENVIRONMENT) as environment:
        observation, _ = environment.reset(seed=0)
        steps = 0
        terminated = truncated = False
        while not (terminated or truncated):
            observation, _, terminated, truncated, _ = environment.step(act(observation))
            steps += 1
    return steps


def play_in_keras(network: keras.Model, weights: Weights) -> int:
    network.set_weights(weights)
    return episode_length(lambda x: int(np.argmax(network(x[None]))))


def play_in_numpy(weights: Weights) -> int:
    first, first_bias, second, second_bias = weights
    return episode_length(
        lambda x: (np.tanh(x @ first + first_bias) @ second + second_bias).argmax()
    )


def timed(work: Callable[[], int]) -> Callable[[], float]:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    work()
    return rate


def ours(workers: int) -> Callable[[], float]:
    gym = keras_es.fitness.Gym(ENVIRONMENT, workers=workers, normalize=False)
    strategy = keras_es.strategies.OpenES(population_size=POPULATION, sigma=SIGMA)
    model = keras_es.ESModel(good_network(), strategy, fitness=gym)
    model.compile("adam")

    def rate() -> float:
        marks = []

        def mark(epoch: int, logs: Any) -> None:
            marks.append((logs["environment_steps"], time.perf_counter()))

        callback = keras.callbacks.LambdaCallback(on_epoch_end=mark)
        model.fit(epochs=3, callbacks=[callback], verbose=0)
        steps, seconds = np.subtract(marks[-1], marks[0])
        return float(steps / seconds)

    return rate


def trial(seed: int) -> Run:
    network = good_network()
    population = []
    for _ in range(POPULATION):
        population.append([np.random.normal(weight, SIGMA) for weight in network.get_weights()])
    with loky.ProcessPoolExecutor(2) as pool:
        rates = medians(
            timed(lambda: play_in_keras(network, population[0])),
            ours(workers=1),
            ours(workers=2),
            timed(lambda: sum(pool.map(play_in_numpy, population))),
        )
    return dict(zip(METHODS, rates, strict=True))


def measure(seeds: Seeds) -> Result:
    return repeat(trial, seeds)


def table(results: Results) -> str:
    rates = {name: mean(results["simulators/gym"], name) for name in METHODS}
    rows = []
    for name, label in METHODS.items():
        rows.append([label, f"{round(rates[name], -1):,.0f}", f"{rates[name] / rates['loop']:.0f}"])
    return markdown(["method", "time steps in a second", "over the usual loop"], rows)


CASES = [Case("simulators/gym", measure, seeds=(0,), is_timed=True)]
TABLES = {"gym": table}
