"""The time of a step, without compiling.

The things compared take turns, and each reports its median round, so that a machine whose speed
drifts treats them alike.
"""

import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_es
from benchmarks.common.data import Split
from benchmarks.common.job import cross_entropy

ROUNDS = 5
Timer = Callable[[], float]  # runs a few steps, and gives the milliseconds of one


class StepEnds(keras.callbacks.Callback):
    """Notes the time at which each step ends."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.times.append(time.perf_counter())


def random_data(network: keras.Model, count: int) -> Split:
    rng = np.random.default_rng(0)
    x = rng.random((count, *network.input_shape[1:]), "float32")
    return Split(x, rng.integers(0, 10, count))


def predicting(network: keras.Model, batch: int, steps: int) -> Timer:
    x = keras.ops.convert_to_tensor(random_data(network, batch).x)

    def milliseconds() -> float:
        network.predict_on_batch(x)
        return 1000 * timeit.timeit(lambda: network.predict_on_batch(x), number=steps) / steps

    return milliseconds


def fitting(network: keras.Model, strategy: Any, batch: int, steps: int, **features: Any) -> Timer:
    """A `strategy` of None stands for backprop."""
    model = network if strategy is None else keras_es.ESModel(network, strategy, **features)
    model.compile(keras.optimizers.Adam(1e-4), cross_entropy())
    x, y = random_data(network, batch * steps)

    def milliseconds() -> float:
        ends = StepEnds()
        model.fit(x, y, batch, callbacks=[ends], verbose=0)
        return 1000 * float(np.mean(np.diff(ends.times)))

    return milliseconds


def medians(*timers: Callable[[], float]) -> list[float]:
    rounds = [[timer() for timer in timers] for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]
