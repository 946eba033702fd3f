"""Training for a given time, with a learning rate that falls to zero over it."""

import math
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.common.data import Split
from benchmarks.common.tuning import Run


class Clock:
    """A trainer calls `tick` after each step, until `is_done`. The first step is not counted."""

    def __init__(self, seconds: float) -> None:
        self._budget = seconds
        self._ends = [time.perf_counter()]

    def tick(self) -> None:
        self._ends.append(time.perf_counter())

    @property
    def progress(self) -> float:
        return (self._ends[-1] - self._ends[1]) / self._budget if len(self._ends) > 1 else 0.0

    @property
    def is_done(self) -> bool:
        return self.progress >= 1

    @property
    def cosine(self) -> float:
        """The multiplier on the learning rate."""
        return (1 + math.cos(math.pi * min(self.progress, 1))) / 2

    def record(self) -> Run:
        return {"steps": len(self._ends) - 1, "first_step": self._ends[1] - self._ends[0]}


def endless_batches(data: Split, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """All are whole, so that nothing is compiled in mid-run."""
    count = len(data.x)
    while True:
        order = np.random.permutation(count)[: count - count % size]
        for rows in order.reshape(-1, size):
            yield data.x[rows], data.y[rows]
