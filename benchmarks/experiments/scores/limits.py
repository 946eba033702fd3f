"""Training under a limit, beside a penalty and a tuned threshold.

Each row's labels are its class and its group. A penalty is the limit's violation times a factor,
taken off the objective.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from statsmodels.datasets import fair

import keras_es
from benchmarks.common.case import ON_JAX, Case, Result, Seeds
from benchmarks.common.data import MNIST, Split, Splits, load_small_digits, split
from benchmarks.common.tables import Results, markdown, mean, spread
from benchmarks.common.tuning import Run, grid, tune
from keras_es.fitness import AtLeast, AtMost, Limit

PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)
TOLERANCE = 0.01  # by which a penalty may miss the limit on the training set
METHODS = {
    "fitness": "a limit, with the objective as the fitness",
    "loss": "a limit, with cross-entropy",
    "penalty": "the best of five penalties",
    "threshold": "backprop and a tuned threshold",
}
Score = Callable[[Any, Any], Any]


def decide(y_pred: Any) -> Any:
    return ops.cast(y_pred[:, 0] > 0.5, "float32")


def recall(y: Any, y_pred: Any) -> Any:
    return ops.divide_no_nan(ops.sum(decide(y_pred) * y[:, 0]), ops.sum(y[:, 0]))


def precision(y: Any, y_pred: Any) -> Any:
    return ops.divide_no_nan(ops.sum(decide(y_pred) * y[:, 0]), ops.sum(decide(y_pred)))


def accuracy(y: Any, y_pred: Any) -> Any:
    return ops.mean(ops.cast(decide(y_pred) == y[:, 0], "float32"))


def gap(y: Any, y_pred: Any) -> Any:
    """Between the two groups' rates of positive predictions."""
    members = y[:, 1]
    others = 1 - members
    shares = ops.divide_no_nan(members, ops.sum(members))
    shares -= ops.divide_no_nan(others, ops.sum(others))
    return ops.abs(ops.sum(shares * decide(y_pred)))


def cross_entropy(y: Any, y_pred: Any) -> Any:
    return keras.losses.binary_crossentropy(y[:, :1], y_pred)


def load_nines(mnist: Path) -> Splits:
    """Pictures of 7 x 7 pixels, of which 18,000 are trained on."""
    splits = []
    for x, y in load_small_digits(mnist, 7):
        labels = np.stack([y == 9, np.zeros_like(y)], 1).astype("float32")
        splits.append(Split(4 * x[:18_000], labels[:18_000]))
    return Splits(*splits)


def load_affairs() -> Splits:
    """Fair's survey of 6,366 marriages. The groups are the more and the less religious."""
    survey = fair.load_pandas()
    is_religious = survey.exog["religious"].to_numpy() >= 3
    x = np.column_stack([survey.exog.to_numpy(), is_religious])
    x = (x - x.mean(0)) / x.std(0)
    y = np.stack([survey.endog.to_numpy() > 0, is_religious], 1)
    order = np.random.default_rng(0).permutation(len(x))
    return split(x[order], y[order])


class Task(NamedTuple):
    load: Callable[..., Splits]
    files: tuple[str, ...]
    objective: Score
    limit: Limit
    epochs: int

    def violation(self, y: Any, y_pred: Any) -> Any:
        return ops.relu(self.limit.sign * (self.limit.bound - self.limit.score(y, y_pred)))


TASKS = {
    "nines": Task(load_nines, (MNIST,), recall, AtLeast(precision, 0.95), epochs=12),
    "affairs": Task(load_affairs, (), accuracy, AtMost(gap, 0.03), epochs=30),
}


def apply_thresholds(thresholds: Any, y: np.ndarray, probabilities: Any) -> Any:
    """Decides each row by the threshold of its group."""
    own = ops.take(thresholds, y[:, 1:].astype(int))
    return ops.cast(probabilities > own, "float32")


def tune_thresholds(task: Task, y: np.ndarray, probabilities: Any) -> Any:
    """A threshold for each of the two groups: the best on these rows that meet the limit."""
    if y[:, 1].any():
        levels = np.linspace(0.3, 0.7, 41)
        pairs = ops.array([[first, second] for first in levels for second in levels], "float32")
    else:
        pairs = ops.array([[level, level] for level in np.linspace(0.002, 0.998, 499)], "float32")

    def score(pair: Any) -> tuple[Any, Any]:
        decisions = apply_thresholds(pair, y, probabilities)
        return task.violation(y, decisions), task.objective(y, decisions)

    violations, objectives = ops.vectorized_map(score, pairs)
    return pairs[np.lexsort([-np.asarray(objectives), np.asarray(violations)])[0]]


def train(task: Task, method: str, data: Split, penalty: float) -> keras.Model:
    def penalized(y: Any, y_pred: Any) -> Any:
        return task.objective(y, y_pred) - penalty * task.violation(y, y_pred)

    body = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")]
    model = network = keras.Sequential([keras.Input(data.x.shape[1:]), *body])
    if method == "fitness":
        model = keras_es.ESModel(network, fitness=task.objective, subject_to=[task.limit])
    elif method == "loss":
        model = keras_es.ESModel(network, subject_to=[task.limit])
    elif method == "penalty":
        model = keras_es.ESModel(network, fitness=penalized)
    loss = cross_entropy if method in ("loss", "threshold") else None
    model.compile(keras.optimizers.Adam(0.01), loss)
    model.fit(*data, batch_size=256, epochs=task.epochs, verbose=0)
    return network


def measure(task: Task, method: str, seeds: Seeds, *paths: Path) -> Result:
    data = task.load(*paths)

    def trial(seed: int, penalty: float) -> Run:
        network = train(task, method, data.train, penalty)
        pairs = [(y, network(x)) for x, y in data]
        if method == "threshold":
            thresholds = tune_thresholds(task, *pairs[0])
            pairs = [(y, apply_thresholds(thresholds, y, y_pred)) for y, y_pred in pairs]
        training, validation, test = pairs
        # A run that misses the limit ranks below all that meet it.
        violation = float(task.violation(*training))
        rank = float(task.objective(*validation)) if violation <= TOLERANCE else -violation
        return {
            "validation": rank,
            "test": float(task.objective(*test)),
            "limited_in_training": float(task.limit.score(*training)),
            "limited_in_test": float(task.limit.score(*test)),
        }

    return tune(trial, grid(penalty=PENALTIES if method == "penalty" else [0]), seeds)


def table(results: Results) -> str:
    header = ["method"]
    for task in TASKS.values():
        header += [task.objective.__name__, f"{task.limit.score.__name__} in training; in the test"]
    rows = []
    for method, label in METHODS.items():
        row = [label]
        for name in TASKS:
            result = results[f"scores/{name}/{method}"]
            in_training = spread(result, "limited_in_training", ".3f")
            in_test = mean(result, "limited_in_test")
            row += [spread(result, form=".3f"), f"{in_training}; {in_test:.3f}"]
        rows.append(row)
    return markdown(header, rows)


CASES = [
    Case(
        f"scores/{name}/{method}",
        functools.partial(measure, task, method),
        task.files,
        environment=ON_JAX,
    )
    for name, task in TASKS.items()
    for method in METHODS
]
TABLES = {"limits": table}
