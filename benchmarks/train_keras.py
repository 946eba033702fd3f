"""Runs through `fit()` against a clock: our strategies, and backprop. Also plain inference."""

from collections.abc import Callable, Iterator
from typing import Any

import keras
import networks
import numpy as np
from clock import Clock
from networks import Split

import keras_es

_TENSORS: dict[int, list[Any]] = {}  # each cached split is copied to the backend once


class _Clocked(keras.callbacks.Callback):
    def __init__(self, clock: Clock, rate: float, accuracy: Callable[[], float]) -> None:
        super().__init__()
        self._clock, self._rate, self._accuracy = clock, rate, accuracy

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # waits for the device
        self._clock.step(lambda: self.model and self._accuracy())  # JAX writes the weights back
        if batch % 8 == 0:
            self.model.optimizer.learning_rate = self._rate * self._clock.cosine
        self.model.stop_training = self._clock.done


def batches(split: Split, size: int, seed: int) -> Iterator[Split]:
    """Whole shuffled batches without end, so that nothing is compiled in mid-run."""
    rng, count = np.random.default_rng(seed), len(split[0])
    while True:
        for rows in rng.permutation(count)[: count - count % size].reshape(-1, size):
            yield split[0][rows], split[1][rows]


def _dataset(split: Split, size: int, seed: int) -> Any:
    if keras.backend.backend() == "jax":
        return batches(split, size, seed)
    import tensorflow as tf

    rows = tf.data.Dataset.range(len(split[0])).shuffle(len(split[0]), seed).batch(size, True)
    if id(split) not in _TENSORS:
        with tf.device("CPU"):
            _TENSORS[id(split)] = list(map(tf.Variable, split))
    tensors = _TENSORS[id(split)]
    return rows.repeat().map(lambda r: tuple(tf.gather(part, r) for part in tensors)).prefetch(2)


def fit(
    network: keras.Model,
    data: tuple[Split, Split],
    make_clock: Callable[[], Clock],
    seed: int,
    *,
    batch: int,
    rate: float,
    decay: float = 0.05,
    jit_compile: bool | str = "auto",
    strategy: str | None = None,
    **arguments: Any,
) -> Clock:
    """With no `strategy`, it is backprop."""
    model = network
    if strategy:
        model = keras_es.ESModel(network, getattr(keras_es.strategies, strategy)(**arguments))
    optimizer = keras.optimizers.Adam(rate, weight_decay=decay)
    model.compile(optimizer, networks.cross_entropy(), jit_compile=jit_compile)
    tested = keras.Sequential([network])  # compiled apart, so that all are tested alike
    dataset, clock = _dataset(data[0], batch, seed), make_clock()
    callback = _Clocked(clock, rate, lambda: networks.accuracy(tested, data[1]))
    model.fit(dataset, steps_per_epoch=10**9, callbacks=[callback], verbose=0, shuffle=False)
    return clock


def infer(
    network: keras.Model,
    data: tuple[Split, Split],
    make_clock: Callable[[], Clock],
    seed: int,
    *,
    batch: int,
    jit_compile: bool,
) -> Clock:
    network.compile(jit_compile=jit_compile)
    x, clock = keras.ops.convert_to_tensor(data[0][0][:batch]), make_clock()
    while not clock.done:
        network.predict_on_batch(x)
        clock.step(lambda: 0.0)
    return clock
