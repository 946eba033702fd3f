"""How many evaluations `CMAES` needs to bring a function below 1e-8, beside the `cmaes` package.

    python benchmarks/cma.py [--seeds 9] [--dimensions 10]

Both start from the origin with a sigma of 0.5, and have the tutorial's population. Ours runs
through `fit` in float32, and its count includes the pass without noise that each step makes for the
logs. A run that ends in Rosenbrock's local minimum is reported, and left out of the median.
"""

import argparse
from collections.abc import Callable
from typing import Any

import cmaes
import keras
import numpy as np
from keras import ops
from scipy.stats import ortho_group

import keras_es
from keras_es.strategies.cma_es import CMAES

TARGET = 1e-8
SIGMA = 0.5
# From points of (points, n) to their values. The second argument is `numpy` or `keras.ops`.
Function = Callable[[Any, Any], Any]


def make_ellipsoid(n: int) -> Function:
    """It is rotated, has a condition of 1e6, and has its minimum where all coordinates are 1."""
    axes = ortho_group.rvs(n, random_state=0) * np.geomspace(1, 1e3, n)
    axes = axes.astype("float32")
    return lambda x, library: library.sum(library.matmul(x - 1, axes) ** 2, 1)


def rosenbrock(x: Any, library: Any) -> Any:
    return library.sum(100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (x[:, :-1] - 1) ** 2, 1)


def count_theirs(function: Function, n: int, seed: int, steps: int) -> float:
    """The evaluations until a candidate reaches the target; NaN if none does."""
    optimizer = cmaes.CMA(np.zeros(n), SIGMA, seed=seed)
    for step in range(1, steps + 1):
        points = np.array([optimizer.ask() for _ in range(optimizer.population_size)])
        values = function(points, np)
        if values.min() < TARGET:
            return step * len(points)
        optimizer.tell(list(zip(points, values, strict=True)))
    return np.nan


class Finish(keras.callbacks.Callback):
    """Stops once the network itself, which is the mean of the search, has reached the target."""

    evaluations = np.nan

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if logs["loss"] < TARGET and not self.model.stop_training:
            self.evaluations = logs["evaluations"] + batch + 1
            self.model.stop_training = True
        self.model.reset_metrics()  # so that the next loss is that of one step


def count_ours(function: Function, n: int, seed: int, steps: int) -> float:
    """The network's one input is 1, so its outputs are its weights."""
    layer = keras.layers.Dense(n, use_bias=False, kernel_initializer="zeros")
    network = keras.Sequential([keras.Input((1,)), layer])
    model = keras_es.ESModel(network, CMAES(initial_sigma=SIGMA), seed=seed)
    model.compile(loss=lambda _, x: function(x, ops))
    finish = Finish()
    ones = np.ones((steps, 1), "float32")
    model.fit(ones, ones, batch_size=1, callbacks=[finish], verbose=0)
    return finish.evaluations


def describe(counts: list[float]) -> str:
    spread = f"{np.nanmin(counts):,.0f} to {np.nanmax(counts):,.0f}"
    return f"{np.nanmedian(counts):,.0f} ({spread}; {np.isnan(counts).sum()} failed)"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=9)
    parser.add_argument("--dimensions", type=int, default=10)
    arguments = parser.parse_args()
    n = arguments.dimensions
    steps = 400 + 5 * n**2

    print("| function | `CMAES` | `cmaes` | ratio of the medians |\n| --- | --- | --- | --- |")
    for name, function in {
        "rotated ellipsoid": make_ellipsoid(n),
        "Rosenbrock": rosenbrock,
    }.items():
        ours = [count_ours(function, n, seed, steps) for seed in range(arguments.seeds)]
        theirs = [count_theirs(function, n, seed, steps) for seed in range(arguments.seeds)]
        ratio = np.nanmedian(ours) / np.nanmedian(theirs)
        print(f"| {name} | {describe(ours)} | {describe(theirs)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
