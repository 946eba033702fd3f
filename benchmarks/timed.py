"""Training through `fit()` for a given time, with the learning rate on a cosine over that time."""

import math
import time
from typing import Any

import keras
from networks import Split


class _Clock(keras.callbacks.Callback):
    def __init__(self, seconds: float) -> None:
        super().__init__()
        self.seconds, self.steps, self.start = seconds, 0, math.nan

    def on_train_begin(self, logs: Any = None) -> None:
        self.peak, self.called = float(self.model.optimizer.learning_rate), time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps += 1
        if self.steps == 1:
            self.start = time.perf_counter()
        elif self.steps % 10 == 0:
            spent = (time.perf_counter() - self.start) / self.seconds
            self.model.optimizer.learning_rate = self.peak * (1 + math.cos(math.pi * spent)) / 2
            self.model.stop_training = spent >= 1


def fit_for(model: keras.Model, split: Split, batch_size: int, seconds: float) -> tuple[int, float]:
    """Returns the steps made, and the wait for the first. That wait is not part of `seconds`."""
    clock = _Clock(seconds)
    # Whole batches only: a shorter last one would be compiled for, in the middle of the timing.
    x, y = (part[: len(part) - len(part) % batch_size] for part in split)
    model.fit(x, y, batch_size, epochs=10**6, callbacks=[clock], verbose=0)
    return clock.steps, clock.start - clock.called
