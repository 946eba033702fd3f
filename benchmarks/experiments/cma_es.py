"""How many evaluations `CMAES` needs to bring a function below 1e-8, beside the `cmaes` package.

Both start from the origin, and have the population of Hansen's tutorial. Ours runs through `fit` in
float32, and its count includes the pass without noise that each step makes for the logs.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from scipy.stats import ortho_group

import keras_es
from benchmarks.common.case import ON_JAX, Case, Result, Seeds
from benchmarks.common.tables import Results, markdown
from benchmarks.common.tuning import repeat

DIMENSIONS = 10
TARGET = 1e-8
SIGMA = 0.5
MOST_STEPS = 900
AXES = ortho_group.rvs(DIMENSIONS, random_state=0) * np.geomspace(1, 1e3, DIMENSIONS)
# From points of (points, DIMENSIONS) to their values. The second argument is numpy or keras.ops.
Function = Callable[[Any, Any], Any]


def ellipsoid(x: Any, library: Any) -> Any:
    """It is rotated, has a condition of 1e6, and has its minimum where all coordinates are 1."""
    return library.sum(library.matmul(x - 1, AXES.astype("float32")) ** 2, 1)


def rosenbrock(x: Any, library: Any) -> Any:
    return library.sum(100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (x[:, :-1] - 1) ** 2, 1)


FUNCTIONS = {
    "ellipsoid": ("a rotated ellipsoid", ellipsoid),
    "rosenbrock": ("Rosenbrock's", rosenbrock),
}


def count_theirs(function: Function, seed: int) -> dict[str, float]:
    """The evaluations until a candidate reaches the target. The run is empty if none does."""
    import cmaes

    optimizer = cmaes.CMA(np.zeros(DIMENSIONS), SIGMA, seed=seed)
    for step in range(1, MOST_STEPS + 1):
        points = np.array([optimizer.ask() for _ in range(optimizer.population_size)])
        values = function(points, np)
        if values.min() < TARGET:
            return {"evaluations": step * len(points)}
        optimizer.tell(list(zip(points, values, strict=True)))
    return {}


class Finish(keras.callbacks.Callback):
    """Stops once the network itself, which is the mean of the search, has reached the target."""

    def __init__(self) -> None:
        super().__init__()
        self.run: dict[str, float] = {}

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if logs["loss"] < TARGET and not self.run:
            self.run["evaluations"] = float(logs["evaluations"]) + batch + 1
            self.model.stop_training = True
        self.model.reset_metrics()  # so that the next loss is that of one step


def count_ours(function: Function, seed: int) -> dict[str, float]:
    """The network's one input is 1, so its outputs are its weights."""
    layer = keras.layers.Dense(DIMENSIONS, use_bias=False, kernel_initializer="zeros")
    network = keras.Sequential([keras.Input((1,)), layer])
    model = keras_es.ESModel(network, keras_es.strategies.CMAES(initial_sigma=SIGMA), seed=seed)
    model.compile(loss=lambda _, x: function(x, ops))
    finish = Finish()
    ones = np.ones((MOST_STEPS, 1), "float32")
    model.fit(ones, ones, batch_size=1, callbacks=[finish], verbose=0)
    return finish.run


def measure(function: Function, seeds: Seeds) -> Result:
    return {
        "ours": repeat(functools.partial(count_ours, function), seeds),
        "theirs": repeat(functools.partial(count_theirs, function), seeds),
    }


def table(results: Results) -> str:
    rows = []
    for name, (label, _) in FUNCTIONS.items():
        cells, medians = [], []
        for library in ("ours", "theirs"):
            runs = results[f"cma_es/{name}"][library]["runs"]
            counts = [run["evaluations"] for run in runs if run]
            medians.append(np.median(counts))
            cells.append(f"{medians[-1]:,.0f}; {len(counts)} of {len(runs)} runs arrive")
        rows.append([label, *cells, f"{medians[0] / medians[1]:.2f}"])
    return markdown(["function", "`CMAES`", "the package `cmaes`", "ratio"], rows)


CASES = [
    Case(
        f"cma_es/{name}",
        functools.partial(measure, function),
        seeds=tuple(range(9)),
        environment=ON_JAX,
    )
    for name, (_, function) in FUNCTIONS.items()
]
TABLES = {"cma_es": table}
