"""Train under a limit, and compare that with five penalties and with a tuned threshold.

    python benchmarks/limits.py

- `nines`: the recall of MNIST's nines at a precision of at least 0.95, from pictures of 7 x 7.
- `affairs`: accuracy on Fair's survey of 6,366 marriages, which statsmodels ships, while the rates
  of positive predictions for the more and the less religious differ by at most 0.03.

All methods have the same network, optimizer and steps. A penalty is the limit's violation times a
factor, taken off the objective. The threshold is that of a network trained by backprop on
cross-entropy, with one for each group under the limit on the gap. A method's `*` marks that it held
the limit on the training set to within 0.01, in every seed.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops
from statsmodels.datasets import fair

import keras_es
from keras_es.fitness import AtLeast, AtMost, Limit

PENALTIES = (0.3, 1.0, 3.0, 10.0, 30.0)
Split = tuple[np.ndarray, np.ndarray]  # the inputs, and a label and a group for each row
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
    members = y[:, 1]
    others = 1 - members
    shares = ops.divide_no_nan(members, ops.sum(members))
    shares -= ops.divide_no_nan(others, ops.sum(others))
    return ops.abs(ops.sum(shares * decide(y_pred)))


def cross_entropy(y: Any, y_pred: Any) -> Any:
    return keras.losses.binary_crossentropy(y[:, :1], y_pred)


def load_nines(path: str) -> Split:
    with np.load(path) as data:
        pictures = data["x_train"][:24_000]
        is_nine = data["y_train"][:24_000] == 9
    x = pictures.reshape(-1, 7, 4, 7, 4).mean((2, 4)).reshape(-1, 49) / 64
    return x, np.stack([is_nine, np.zeros_like(is_nine)], 1)


def load_affairs() -> Split:
    table = fair.load_pandas()
    is_religious = table.exog["religious"].to_numpy() >= 3
    x = np.column_stack([table.exog.to_numpy(), is_religious])
    return (x - x.mean(0)) / x.std(0), np.stack([table.endog.to_numpy() > 0, is_religious], 1)


class Task(NamedTuple):
    data: Split
    objective: Score
    limit: Limit
    epochs: int

    def split(self, seed: int, validation: bool) -> tuple[Split, Split]:
        """A quarter of the rows are for testing, whatever the seed; another quarter validates."""
        x, y = (part.astype("float32") for part in self.data)
        quarter = np.random.default_rng(0).permutation(len(x)) % 4
        held_out = quarter == (1 + seed % 3 if validation else 0)
        trained = (quarter != 0) & ~held_out
        return (x[trained], y[trained]), (x[held_out], y[held_out])

    def violation(self, y: Any, y_pred: Any) -> Any:
        return self.limit.sign * (self.limit.bound - self.limit.score(y, y_pred))


def tune_thresholds(task: Task, y: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """A threshold for each of the two groups: the best on these rows that meet the limit."""
    groups = y[:, 1].astype(int)
    if groups.any():
        grid = np.linspace(0.3, 0.7, 41)
        pairs = [np.array([first, second]) for first in grid for second in grid]
    else:
        pairs = [np.array([level, level]) for level in np.linspace(0.002, 0.998, 499)]

    def score(pair: Any) -> tuple[Any, Any]:
        decisions = ops.cast(probabilities > ops.take(pair, groups)[:, None], "float32")
        return ops.relu(task.violation(y, decisions)), task.objective(y, decisions)

    violations, objectives = ops.vectorized_map(score, ops.array(pairs, "float32"))
    return pairs[np.lexsort([-np.asarray(objectives), np.asarray(violations)])[0]]


def compare(task: Task, seed: int, args: argparse.Namespace) -> dict[str, list[float]]:
    """For each method: the limit's score in training and on held-out data, and the objective."""
    splits = task.split(seed, args.validation)
    x, y = splits[0]

    def train(wrap: Callable[[keras.Model], keras.Model], loss: Score | None) -> list[np.ndarray]:
        keras.utils.set_random_seed(seed)
        layers = [keras.layers.Dense(16, "relu"), keras.layers.Dense(1, "sigmoid")]
        network = keras.Sequential([keras.Input(x.shape[1:]), *layers])
        model = wrap(network)
        model.compile(keras.optimizers.Adam(0.01), loss)
        model.fit(x, y, batch_size=256, epochs=task.epochs, verbose=0)
        return [ops.convert_to_numpy(network(inputs)) for inputs, _ in splits]

    def train_es(loss: Score | None = None, **options: Any) -> list[np.ndarray]:
        return train(lambda network: keras_es.ESModel(network, args.strategy, **options), loss)

    def penalize(factor: float) -> Score:
        variable = keras.Variable(factor, trainable=False)  # so that all compile alike
        return lambda y, p: task.objective(y, p) - variable * ops.relu(task.violation(y, p))

    predictions = {
        "limit, with the objective as fitness": train_es(
            fitness=task.objective, subject_to=[task.limit]
        ),
        "limit, with cross-entropy": train_es(cross_entropy, subject_to=[task.limit]),
    }
    for factor in args.penalties:
        predictions[f"penalty of {factor:g}"] = train_es(fitness=penalize(factor))
    probabilities = train(lambda network: network, cross_entropy)
    thresholds = tune_thresholds(task, y, probabilities[0])
    predictions["tuned threshold"] = [
        (part > thresholds[labels[:, 1:].astype(int)]).astype("float32")
        for part, (_, labels) in zip(probabilities, splits, strict=True)
    ]

    y_held_out = splits[1][1]
    scores = {}
    for method, (in_training, held_out) in predictions.items():
        scores[method] = [
            float(task.limit.score(y, in_training)),
            float(task.limit.score(y_held_out, held_out)),
            float(task.objective(y_held_out, held_out)),
        ]
    return scores


def report(task: Task, runs: list[dict[str, list[float]]]) -> None:
    for method in runs[0]:
        in_training, held_out, objective = np.array([run[method] for run in runs]).T
        holds = np.all(task.limit.sign * (in_training - task.limit.bound) >= -0.01)
        print(
            f"{'*' if holds else ' '} {method}: {task.limit.score.__name__} "
            f"{in_training.min():.3f} to {in_training.max():.3f} in training, "
            f"{held_out.mean():.3f} held out; {task.objective.__name__} {objective.mean():.3f} "
            f"held out (standard deviation {objective.std():.3f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Train under a limit, beside penalties.")
    parser.add_argument("--mnist", default="../shared/data/mnist.npz")
    parser.add_argument("--tasks", nargs="+", default=["nines", "affairs"])
    parser.add_argument("--strategy", default="auto")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--penalties", type=float, nargs="*", default=PENALTIES)
    parser.add_argument("--validation", action="store_true", help="leave the test rows unseen")
    args = parser.parse_args()
    for name in args.tasks:
        if name == "nines":
            task = Task(load_nines(args.mnist), recall, AtLeast(precision, 0.95), epochs=12)
        else:
            task = Task(load_affairs(), accuracy, AtMost(gap, 0.03), epochs=30)
        print(name, flush=True)
        report(task, [compare(task, seed, args) for seed in range(args.seeds)])


if __name__ == "__main__":
    main()
