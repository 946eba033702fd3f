"""The default's time and memory beside backprop's, and how a step's time grows with its size."""

import functools
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import layers

import keras_es
from benchmarks.common.case import Case, Result, Seeds
from benchmarks.common.data import MNIST, as_one_epoch, load_images
from benchmarks.common.job import cross_entropy, held_out_accuracies
from benchmarks.common.networks import mlp
from benchmarks.common.tables import Results, markdown, mean
from benchmarks.common.timing import StepEnds, fitting, medians
from benchmarks.common.tuning import Run, repeat
from keras_es.strategies import Layerwise, OpenES, PerExampleES

METHODS = ("backprop", "default")
STEPS, BATCH_SIZE, RATE = 900, 64, 0.005  # of a whole run
ROWS = 1000  # of a first epoch, whose last batch is short
Body = Callable[[Any], Any]


def dense(widths: list[int], x: Any, activation: str = "relu") -> Any:
    x = layers.Flatten()(x)
    for width in widths:
        x = layers.Dense(width, activation)(x)
    return x


def lstm(x: Any) -> Any:
    return layers.LSTM(32)(x)


def attention(x: Any) -> Any:
    places = np.random.default_rng(0).normal(0, 0.3, (28, 32))
    x = layers.Dense(32)(x) + keras.ops.convert_to_tensor(places, "float32")
    for _ in range(2):
        normalized = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16)(normalized, normalized)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(x)


def tabular(x: Any) -> Any:
    for _ in range(2):
        x = layers.Dropout(0.2)(layers.BatchNormalization()(layers.Dense(64, "relu")(x)))
    return x


def embedding(x: Any) -> Any:
    return layers.GlobalAveragePooling1D()(layers.Embedding(5000, 16)(x))


def convolutions(x: Any) -> Any:
    for filters in (8, 16):
        x = layers.MaxPool2D()(layers.Conv2D(filters, 5, activation="relu")(x))
    return layers.Flatten()(x)


WHOLE_RUNS: dict[str, tuple[str, Body]] = {
    "narrow": ("layers of 64 and 32", functools.partial(dense, [64, 32])),
    "wide": ("a layer of 256", functools.partial(dense, [256])),
    "deep": ("eight layers of 64", functools.partial(dense, [64] * 8)),
    "lstm": ("an LSTM", lstm),
    "attention": ("two blocks of attention", attention),
}
FIRST_EPOCHS: dict[str, tuple[str, Body, tuple[int, ...]]] = {
    "tabular": ("two Dense layers with batch normalisation", tabular, (30,)),
    "text": ("an embedding of 5,000 words", embedding, (40,)),
    "lstm": ("an LSTM", lstm, (20, 4)),
    "conv": ("two convolutions", convolutions, (28, 28, 1)),
    "deep": ("40 Dense layers", functools.partial(dense, [32] * 40, activation="tanh"), (32,)),
}
STRATEGIES: dict[str, Callable[[int], Any]] = {
    "PerExampleES": lambda pairs: PerExampleES(population_size=2 * pairs),
    "OpenES": lambda pairs: OpenES(population_size=2 * pairs),
    "Layerwise": lambda pairs: Layerwise(probes=pairs),
}


def time_fit(network: keras.Model, method: str, optimizer: Any, *data: Any, **options: Any) -> Run:
    """The seconds of `fit`, with compiling, after a small one has loaded the libraries."""
    throwaway = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    throwaway.compile("adam", "mse")
    throwaway.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)

    ends = StepEnds()
    start = time.perf_counter()
    model = network if method == "backprop" else keras_es.ESModel(network)
    model.compile(optimizer, cross_entropy())
    model.fit(*data, verbose=0, callbacks=[ends], **options)
    return {
        "seconds": ends.times[-1] - start,
        "later_step": float(np.median(np.diff(ends.times))),
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


def whole_run(body: Body, method: str, seeds: Seeds, mnist: Path) -> Result:
    data = load_images(mnist)

    def trial(seed: int) -> Run:
        inputs = keras.Input((28, 28, 1))
        rows = layers.Reshape((28, 28))(inputs)
        network = keras.Model(inputs, layers.Dense(10)(body(rows)))
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(RATE, STEPS))
        x, y = as_one_epoch(data.train, STEPS * BATCH_SIZE)
        times = time_fit(network, method, optimizer, x, y, batch_size=BATCH_SIZE)
        return times | held_out_accuracies(network.predict_on_batch, data)

    return repeat(trial, seeds)


def first_epoch(body: Body, shape: tuple[int, ...], method: str, seeds: Seeds) -> Result:
    def trial(seed: int) -> Run:
        dtype = "int32" if body is embedding else "float32"
        inputs = keras.Input(shape, dtype=dtype)
        network = keras.Model(inputs, layers.Dense(10)(body(inputs)))
        x = np.random.randint(50, size=(ROWS, *shape)).astype(dtype)
        return time_fit(network, method, "adam", x, np.arange(ROWS) % 10)

    return repeat(trial, seeds)


def tenfold(make: Callable[[int], Any], seeds: Seeds) -> Result:
    def trial(seed: int) -> Run:
        milliseconds = medians(
            fitting(mlp(), make(16), 64, 40),
            fitting(mlp(), make(160), 64, 6),
            fitting(mlp(), make(16), 640, 6),
            fitting(mlp(2560), make(16), 64, 6),
        )
        return dict(zip(("start", "population", "batch", "weights"), milliseconds, strict=True))

    return repeat(trial, seeds)


def ratios(ours: Result, backprop: Result) -> list[str]:
    keys = ("seconds", "later_step", "peak_mib")
    return [f"{mean(ours, key) / mean(backprop, key):.1f}" for key in keys]


RATIOS = ["time over backprop's", "a later step over backprop's", "peak memory over backprop's"]


def whole_runs_table(results: Results) -> str:
    rows = []
    for name, (label, _) in WHOLE_RUNS.items():
        backprop, ours = (results[f"costs/whole_run/{name}/{method}"] for method in METHODS)
        rows.append([label, f"{mean(ours):.1f}", f"{mean(backprop):.1f}", *ratios(ours, backprop)])
    return markdown(["network", "accuracy", "backprop's", *RATIOS], rows)


def first_epochs_table(results: Results) -> str:
    rows = []
    for name, (label, _, _) in FIRST_EPOCHS.items():
        backprop, ours = (results[f"costs/first_epoch/{name}/{method}"] for method in METHODS)
        rows.append([label, f"{mean(ours, 'seconds'):.1f} s", *ratios(ours, backprop)])
    return markdown(["network", "first epoch", *RATIOS], rows)


def tenfold_table(results: Results) -> str:
    grown = ("population", "batch", "weights")
    rows = []
    for name in STRATEGIES:
        result = results[f"costs/tenfold/{name}"]
        start = mean(result, "start")
        factors = [f"{mean(result, key) / start:.1f}" for key in grown]
        rows.append([f"`{name}`", f"{start:.1f} ms", *factors])
    return markdown(["strategy", "a step", *(f"ten times the {key}" for key in grown)], rows)


def make_cases() -> list[Case]:
    """Each method has a process of its own, so that the peak of memory is its own."""
    timed = functools.partial(Case, seeds=(0,), is_timed=True)
    cases = []
    for name, (_, body) in WHOLE_RUNS.items():
        for method in METHODS:
            measure = functools.partial(whole_run, body, method)
            cases.append(timed(f"costs/whole_run/{name}/{method}", measure, (MNIST,)))
    for name, (_, body, shape) in FIRST_EPOCHS.items():
        for method in METHODS:
            measure = functools.partial(first_epoch, body, shape, method)
            cases.append(timed(f"costs/first_epoch/{name}/{method}", measure))
    for name, make in STRATEGIES.items():
        cases.append(timed(f"costs/tenfold/{name}", functools.partial(tenfold, make)))
    return cases


CASES = make_cases()
TABLES = {
    "whole_runs": whole_runs_table,
    "first_epochs": first_epochs_table,
    "tenfold": tenfold_table,
}
