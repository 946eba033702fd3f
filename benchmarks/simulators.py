"""Environment steps per second on CartPole, as ratios within one run. Run nothing else meanwhile.

    python benchmarks/simulators.py

Every contender plays perturbed copies of one good policy, so that episodes are long. They take
turns, and each reports its median round. Starting processes and compiling are left out.
"""

import statistics
import time
from collections.abc import Callable

import gymnasium
import keras
import loky
import numpy as np

import keras_es

ENV, POPULATION, SIGMA, ROUNDS = "CartPole-v1", 64, 0.01, 3
Weights = list[np.ndarray]


def good_network() -> keras.Model:
    body = [keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)]
    network = keras.Sequential([keras.Input((4,)), *body])
    first, second = np.outer([0.1, 0.5, 5, 1], np.ones(32)), np.outer(np.ones(32), [-1, 1])
    network.set_weights([first, np.zeros(32), second, np.zeros(2)])
    return network


def candidates(count: int) -> list[Weights]:
    rng, weights = np.random.default_rng(0), good_network().get_weights()
    return [[w + SIGMA * rng.normal(size=w.shape) for w in weights] for _ in range(count)]


def episode(act: Callable[[np.ndarray], int]) -> int:
    with gymnasium.make(ENV) as environment:
        (observation, _), steps, ends = environment.reset(seed=0), 0, [False]
        while not any(ends):
            observation, _, *ends, _ = environment.step(act(observation))
            steps += 1
    return steps


def in_numpy(weights: Weights) -> int:
    return episode(
        lambda x: (np.tanh(x @ weights[0] + weights[1]) @ weights[2] + weights[3]).argmax()
    )


def timed(work: Callable[[], int]) -> Callable[[], float]:
    def rate() -> float:
        start = time.perf_counter()
        return work() / (time.perf_counter() - start)

    work()
    return rate


def usual_loop() -> Callable[[], float]:
    network, (weights,) = good_network(), candidates(1)

    def work() -> int:
        network.set_weights(weights)
        return episode(lambda x: int(np.argmax(network(x[None]))))

    return timed(work)


def ours(workers: int) -> Callable[[], float]:
    gym = keras_es.fitness.Gym(ENV, workers=workers, normalize=False)
    strategy = keras_es.strategies.OpenES(population_size=POPULATION, sigma=SIGMA)
    model = keras_es.ESModel(good_network(), strategy, fitness=gym)
    model.compile("adam")

    def rate() -> float:
        marks: list[tuple[float, float]] = []
        mark = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda _, logs: marks.append(
                (logs["environment_steps"], time.perf_counter())
            )
        )
        model.fit(epochs=3, callbacks=[mark], verbose=0)
        steps, seconds = np.subtract(marks[-1], marks[0])
        return steps / seconds

    return rate


def main() -> None:
    population = candidates(POPULATION)
    with loky.ProcessPoolExecutor(2) as pool:
        contenders = {
            "the usual loop": usual_loop(),
            "keras_es": ours(1),
            "keras_es, 2 workers": ours(2),
            "NumPy policy, 2 processes": timed(lambda: sum(pool.map(in_numpy, population))),
            "the bare environment, 1 process": timed(
                lambda: sum(episode(lambda x: int(x[2] + x[3] > 0)) for _ in population)
            ),
        }
        rounds = [[rate() for rate in contenders.values()] for _ in range(ROUNDS)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, rate in zip(contenders, rates, strict=True):
        print(f"{name}: {rate:,.0f} steps a second, {rate / rates[0]:.0f} x the usual loop")


if __name__ == "__main__":
    main()
