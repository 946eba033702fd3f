"""The time of a step through `fit()`, as ratios within one run. Run nothing else meanwhile.

    python benchmarks/speed.py [RUN ...]

The things compared take turns, and each reports its median round, so that a machine whose speed
drifts treats them alike. Compiling is left out.
"""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import runs
from networks import Split, cross_entropy, mlp

import keras_es
from keras_es.strategies import Layerwise, OpenES, PerExampleES

ROUNDS = 5
Timer = Callable[[], float]  # runs a few steps, and gives the milliseconds of one


def random_data(network: keras.Model, count: int) -> Split:
    rng = np.random.default_rng(0)
    return rng.random((count, *network.input_shape[1:]), "float32"), rng.integers(0, 10, count)


def predicting(network: keras.Model, batch: int, steps: int) -> Timer:
    x = keras.ops.convert_to_tensor(random_data(network, batch)[0])

    def milliseconds() -> float:
        network.predict_on_batch(x)
        return 1000 * timeit.timeit(lambda: network.predict_on_batch(x), number=steps) / steps

    return milliseconds


def fitting(network: keras.Model, strategy: Any, batch: int, steps: int, **features: Any) -> Timer:
    """A `strategy` of None stands for backprop."""
    model = network if strategy is None else keras_es.ESModel(network, strategy, **features)
    model.compile(keras.optimizers.Adam(1e-4), cross_entropy())
    (x, y), ends = random_data(network, batch * steps), list[float]()
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )

    def milliseconds() -> float:
        model.fit(x, y, batch, callbacks=[note], verbose=0)
        return 1000 * float(np.mean(np.diff(ends[-steps:])))

    return milliseconds


def medians(*timers: Timer) -> list[float]:
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def rank() -> Iterator[str]:
    for kind, size in ((OpenES, 128), (PerExampleES, 64)):
        full, low = medians(
            fitting(mlp(1024, 1024), kind(population_size=size), 16, 4),
            fitting(mlp(1024, 1024), kind(population_size=size, noise_rank=1), 16, 20),
        )
        yield f"{kind.__name__}: {full:.0f} ms, or {low:.0f} ms at rank 1: {full / low:.1f} x"


def tenfold() -> Iterator[str]:
    """From `mlp` with batches of 64, and 32 candidates or 16 probes."""
    makers: dict[str, Callable[[int], Any]] = {
        "OpenES": lambda pairs: OpenES(population_size=2 * pairs),
        "PerExampleES": lambda pairs: PerExampleES(population_size=2 * pairs),
        "Layerwise": lambda pairs: Layerwise(probes=pairs),
    }
    for name, make in makers.items():
        base, *larger = medians(
            fitting(mlp(), make(16), 64, 40),
            fitting(mlp(), make(160), 64, 6),
            fitting(mlp(), make(16), 640, 6),
            fitting(mlp(2560), make(16), 64, 6),
        )
        population, batch, weights = (f"{cost / base:.1f} x" for cost in larger)
        yield f"{name}: {base:.1f} ms; population {population}, batch {batch}, weights {weights}"


if __name__ == "__main__":
    runs.main(__doc__, {"rank": rank, "tenfold": tenfold})
