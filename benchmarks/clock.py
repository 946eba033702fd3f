"""Training time, in a unit that a machine's drifting speed does not change.

A tick is the time of one step of backprop on `cnn` with 64 images. It is measured afresh before
each run and during it. Compiling, testing and that measuring are left off the clock.
"""

import functools
import gc
import math
import time
from collections.abc import Callable
from typing import Any

import keras
import networks
import numpy as np

_RETIME_SECONDS = 6
# The shares of its budget at which a run is tested.
CHECKPOINTS = (0.002, 0.004, 0.008, 0.015, 0.03, 0.05, 0.075, *np.linspace(0.1, 1, 10))


@functools.cache
def _yardstick() -> keras.Model:
    network = networks.cnn()
    network.compile(keras.optimizers.Adam(0.0), networks.cross_entropy())
    return network


def tick_seconds(steps: int) -> float:
    ends: list[float] = []
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter())
    )
    x = np.random.default_rng(0).random((64 * steps, 28, 28, 1), "float32")
    _yardstick().fit(x, np.arange(len(x)) % 10, 64, verbose=0, callbacks=[note])
    return float(np.mean(np.diff(ends[3:])))


class Clock:
    """A trainer calls `step` after each of its steps, until `done`."""

    def __init__(
        self,
        ticks: float,
        checkpoints: tuple[float, ...] = CHECKPOINTS,
        measure_tick: Callable[[int], float] = tick_seconds,
    ) -> None:
        self.budget, self.ticks, self.seconds, self.steps = ticks, 0.0, 0.0, 0
        self.wait = math.nan  # until the end of the first step, which is not counted
        self.curve: list[tuple[float, float]] = []  # ticks and accuracy
        self._due = [share * ticks for share in checkpoints]
        gc.collect()  # TensorFlow can take a minute to free an earlier run's tf.data iterator
        self._measure_tick, self._tick, self._timed = measure_tick, measure_tick(160), 0.0
        self._last = time.perf_counter()

    @property
    def done(self) -> bool:
        return not self._due

    @property
    def cosine(self) -> float:
        """A multiplier on the learning rate, which falls to zero over the budget."""
        return (1 + math.cos(math.pi * min(self.ticks / self.budget, 1))) / 2

    def step(self, accuracy: Callable[[], float]) -> None:
        spent = time.perf_counter() - self._last
        if math.isnan(self.wait):
            self.wait = spent
        else:
            self.steps, self.seconds = self.steps + 1, self.seconds + spent
            self.ticks += spent / self._tick
        if self._due and self.ticks >= self._due[0]:
            self.curve.append((round(self.ticks, 1), round(accuracy(), 4)))
            self._due = [due for due in self._due if due > self.ticks]
        if self.seconds > self._timed + _RETIME_SECONDS:
            self._tick, self._timed = (self._tick + self._measure_tick(100)) / 2, self.seconds
        self._last = time.perf_counter()

    def record(self) -> dict[str, Any]:
        times = {"ticks": self.ticks, "seconds": self.seconds, "wait": self.wait}
        rounded = {name: round(value, 2) for name, value in times.items()}
        return {**rounded, "steps": self.steps, "curve": self.curve}
