"""Speed through `fit()`, as ratios within one run. Run nothing else meanwhile.

    python benchmarks/speed.py

The things compared take turns, and each reports its median round, so that a machine whose speed
drifts treats them alike. Compiling is left out.
"""

import statistics
import time
from collections.abc import Callable

import keras
import numpy as np
from networks import cnn, cross_entropy, mlp

import keras_es
from keras_es.strategies import OpenES, PerExampleES

ROUNDS = 5
Timer = Callable[[], float]  # runs for a second or so, and gives examples per second


def images(count: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.random((count, 28, 28, 1), "float32"), rng.integers(0, 10, count)


def timer(work: Callable[[], object], examples: int) -> Timer:
    def rate() -> float:
        start = time.perf_counter()
        work()
        return examples / (time.perf_counter() - start)

    work()
    return rate


def fitting(network: keras.Model, strategy: OpenES | PerExampleES, batch: int, steps: int) -> Timer:
    model = keras_es.ESModel(network, strategy)
    model.compile(keras.optimizers.Adam(1e-4), cross_entropy())
    x, y = images(batch * steps)
    return timer(lambda: model.fit(x, y, batch, verbose=0), len(x) * strategy.population_size)


def predicting(network: keras.Model, jit_compile: bool, calls: int) -> Timer:
    network.compile(jit_compile=jit_compile)
    x, _ = images(1024)
    return timer(lambda: [network.predict_on_batch(x) for _ in range(calls)], 1024 * calls)


def medians(*timers: Timer) -> list[float]:
    rounds = [[rate() for rate in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    for name, make, steps, calls in (("mlp", mlp, 30, 100), ("cnn", cnn, 2, 10)):
        es, graph, xla = medians(
            fitting(make(), OpenES(), 128, steps),
            predicting(make(), False, calls),
            predicting(make(), True, calls),
        )
        print(
            f"{name}: OpenES scores {es / 1e3:.0f}k candidates x examples a second; "
            f"predict_on_batch {graph / 1e3:.0f}k, or {xla / 1e3:.0f}k under XLA: "
            f"{es / max(graph, xla):.0%} of the faster"
        )
    for kind, size in ((OpenES, 128), (PerExampleES, 64)):
        full, low = medians(
            fitting(mlp(1024, 1024), kind(population_size=size), 16, 5),
            fitting(mlp(1024, 1024), kind(population_size=size, noise_rank=1), 16, 30),
        )
        step = 16 * size * 1e3
        print(
            f"784-1024-1024-10, {kind.__name__}: a step takes {step / full:.0f} ms, "
            f"or {step / low:.0f} ms with noise_rank=1: {low / full:.1f} times as fast"
        )


if __name__ == "__main__":
    main()
