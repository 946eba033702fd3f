"""The memory of a process that trains. Each figure is measured in a new process.

python benchmarks/memory.py [RUN ...]
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import runs
from networks import cross_entropy, mlp

import keras_es
from keras_es.strategies import Layerwise, OpenES, PerExampleES

_LARGE = (4700, 4550)  # hidden widths that make 25.1 million weights


def peak_mib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def peak_of_training(strategy: Any, *widths: int) -> float:
    """With no strategy, it is backprop."""
    model = keras_es.ESModel(mlp(*widths), strategy) if strategy else mlp(*widths)
    model.compile("adam", cross_entropy())
    rng = np.random.default_rng(0)
    x, y = rng.random((256, 28, 28, 1), "float32"), rng.integers(0, 10, 256)
    model.fit(x, y, batch_size=128, verbose=0)
    return peak_mib()


def quarters(strategy: Any) -> str:
    """100,000 steps of a small network."""
    body = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1)]
    model = keras_es.ESModel(keras.Sequential([keras.Input((8,)), *body]), strategy)
    model.compile("adam", "mse")
    x, marks = np.random.default_rng(0).random((8 * 5000, 8), "float32"), []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: marks.append((time.perf_counter(), peak_mib()))
    )
    model.fit(x, x.prod(1), batch_size=8, epochs=21, callbacks=[note], verbose=0)
    ends, peaks = np.transpose(marks[::5])  # the first epoch compiles
    return f"{(np.diff(ends) / 25).round(2)} ms a step, and {peaks[1:].round()} MiB, by quarter"


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def growth(kind: type) -> float:
    small, large = (apart(peak_of_training, kind(population_size=size)) for size in (256, 2560))
    return large / small - 1


def weights() -> str:
    backprop = apart(peak_of_training, None, *_LARGE)
    strategies = (OpenES(population_size=16), PerExampleES(population_size=16), Layerwise())
    ratios = {type(s).__name__: apart(peak_of_training, s, *_LARGE) / backprop for s in strategies}
    return f"backprop {backprop:.0f} MiB; " + ", ".join(f"{k} {v:.2f} x" for k, v in ratios.items())


RUNS = {
    "population": lambda: f"OpenES {growth(OpenES):+.1%}, PerExampleES {growth(PerExampleES):+.1%}",
    "weights": weights,
    "steps": lambda: apart(quarters, PerExampleES(population_size=16)),
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS)
