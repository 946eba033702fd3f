"""What a second worker gains on a simulator that keeps a core busy, and the bytes that it costs.

python benchmarks/workers.py [RUN ...]
"""

import collections
import functools
import pickle
import statistics
import time
from typing import Any
from unittest import mock

import keras
import numpy as np
import runs

import keras_es
from keras_es.simulation.processes import Process

POPULATION = 64


def busy(policy: Any, seed: int) -> float:
    """Pure Python, for some tens of milliseconds."""
    position, (push, *_) = 0.0, policy(np.ones((1, 24)))[0].tolist()
    for _ in range(1_500_000):
        position += 1e-6 * (push - position)
    return position


def step_seconds(steps: int, **options: Any) -> float:
    """The median, on a policy of 6,020 weights."""
    body = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(64, "tanh"), keras.layers.Dense(4)]
    model = keras_es.ESModel(
        keras.Sequential([keras.Input((24,)), *body]),
        keras_es.strategies.OpenES(population_size=POPULATION),
        fitness=keras_es.fitness.BlackBox(busy, **options),
    )
    model.compile("adam")
    ends: list[float] = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.perf_counter()))
    model.fit(epochs=steps + 1, callbacks=[note], verbose=0)
    return float(np.median(np.diff(ends)))


def speed(engine: str) -> str:
    before, two, after = step_seconds(3), step_seconds(8, workers=2, engine=engine), step_seconds(3)
    one = statistics.mean([before, after])
    return (
        f"a step takes {one:.2f} s in this process, {two:.2f} s on two workers: {one / two:.2f} x"
    )


def traffic() -> str:
    """The pickled size of each kind of message. The transport's own framing is left out."""
    sizes = collections.defaultdict(list)

    def counted(method: Any) -> Any:
        def call(worker: Process, *arguments: Any) -> Any:
            kind = "task" if len(arguments) == 1 else "job" if arguments[0].weights else "lean job"
            sizes[kind].append(len(pickle.dumps(arguments)))
            future = method(worker, *arguments)
            if kind == "task":
                future.add_done_callback(
                    lambda done: sizes["outcome"].append(len(pickle.dumps(done.result())))
                )
            return future

        return call

    with mock.patch.multiple(Process, load=counted(Process.load), run=counted(Process.run)):
        step_seconds(1, workers=2)
    parts = (f"{len(each) / 2:g} x {kind} of {np.mean(each):,.0f}" for kind, each in sizes.items())
    return f"{sum(map(sum, sizes.values())) / 2:,.0f} bytes a step: {', '.join(parts)}"


if __name__ == "__main__":
    engines = {engine: functools.partial(speed, engine) for engine in ("processes", "ray")}
    runs.main(__doc__, {**engines, "bytes": traffic})
