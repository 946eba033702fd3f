"""What a second worker gains on a simulator that keeps a core busy, and the bytes that it costs.

python benchmarks/workers.py [RUN ...]
"""

import collections
import functools
import pickle
import time
from typing import Any
from unittest import mock

import keras
import numpy as np
import runs

import keras_es
from keras_es.workers.processes import Process

POPULATION, ROUNDS = 64, 7


def busy(policy: Any, seed: int) -> float:
    """Pure Python, for some tens of milliseconds."""
    position, (push, *_) = 0.0, policy(np.ones((1, 24)))[0].tolist()
    for _ in range(1_000_000):
        position += 1e-6 * (push - position)
    return position


def model_for(**options: Any) -> keras_es.ESModel:
    """A policy of 6,020 weights."""
    body = [keras.layers.Dense(64, "tanh"), keras.layers.Dense(64, "tanh"), keras.layers.Dense(4)]
    model = keras_es.ESModel(
        keras.Sequential([keras.Input((24,)), *body]),
        keras_es.strategies.OpenES(population_size=POPULATION),
        fitness=keras_es.fitness.BlackBox(busy, **options),
    )
    model.compile("adam")
    return model


def speed(engine: str) -> str:
    """Two workers and this process take steps in turn, so that drift treats them alike."""
    alone, marks = model_for(), []

    def take_turn(*_: Any) -> None:
        marks.append(time.perf_counter())
        alone.train_on_batch()
        marks.append(time.perf_counter())

    turns = keras.callbacks.LambdaCallback(on_epoch_end=take_turn)
    model_for(workers=2, engine=engine).fit(epochs=ROUNDS + 1, callbacks=[turns], verbose=0)
    two, one = np.diff(marks[1:]).reshape(ROUNDS, 2).T
    return (
        f"a step takes {np.median(one):.2f} s in this process and {np.median(two):.2f} s on two "
        f"workers: {np.median(one / two):.2f} x, the median of {(one / two).round(2)}"
    )


def traffic() -> str:
    """The pickled size of each kind of message. The transport's own framing is left out."""
    sizes = collections.defaultdict(list)

    def counted(method: Any) -> Any:
        def call(worker: Process, *arguments: Any) -> Any:
            kind = "task"
            if len(arguments) > 1:
                kind = "lean job" if arguments[0].weights[0] is None else "job"
            sizes[kind].append(len(pickle.dumps(arguments)))
            future = method(worker, *arguments)
            if kind == "task":
                future.add_done_callback(
                    lambda done: sizes["outcome"].append(len(pickle.dumps(done.result())))
                )
            return future

        return call

    with mock.patch.multiple(Process, load=counted(Process.load), run=counted(Process.run)):
        model_for(workers=2).fit(epochs=2, verbose=0)
    parts = (f"{len(each) / 2:g} x {kind} of {np.mean(each):,.0f}" for kind, each in sizes.items())
    return f"{sum(map(sum, sizes.values())) / 2:,.0f} bytes a step: {', '.join(parts)}"


if __name__ == "__main__":
    engines = {engine: functools.partial(speed, engine) for engine in ("processes", "ray")}
    runs.main(__doc__, {**engines, "bytes": traffic})
