"""Fine-tunes a trained network on a score without a gradient, beside more backprop on its loss.

    python benchmarks/own_score.py MNIST.npz [RUN ...]

Both go on from the same weights for five epochs, with `optimizer="adam"` and batches of 32. Half of
the data is held out.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import runs
from keras import layers, ops
from networks import cross_entropy, load

import keras_es

SEEDS, EPOCHS = (3, 4, 5), 5  # the rule for sigma was chosen on seeds 0 to 2


class Problem(NamedTuple):
    body: list[keras.Layer]
    x: np.ndarray
    y: np.ndarray
    loss: Any
    score: Callable[[Any, Any], Any]
    epochs: int  # of the first training


def regressor(path: str, rng: np.random.Generator) -> Problem:
    """The share of predictions within 0.05 of a smooth function of three inputs."""
    x = rng.uniform(-1, 1, (8192, 3)).astype("float32")
    y = np.sin(3 * x[:, :1]) + x[:, 1:2] * x[:, 2:]
    body = [layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(1)]
    return Problem(body, x, y, "mse", lambda y, p: ops.cast(ops.abs(y - p) < 0.05, "float32"), 20)


def classifier(path: str, rng: np.random.Generator) -> Problem:
    """The accuracy on 16,384 of MNIST's training images."""
    x, y = load(path)[0]
    rows = rng.permutation(len(x))[:16384]
    body = [layers.AveragePooling2D(2), layers.Flatten(), layers.Dense(64, "relu")]
    accuracy = keras.metrics.sparse_categorical_accuracy
    return Problem([*body, layers.Dense(10)], x[rows], y[rows], cross_entropy(), accuracy, 10)


def ranker(path: str, rng: np.random.Generator) -> Problem:
    """The mean reciprocal rank of the item that a noisy user picks from a list of ten."""
    x = rng.normal(size=(8192, 10, 6)).astype("float32")
    worth = np.tanh(x[..., 0] + x[..., 1]) + x[..., 2] * x[..., 3] - np.abs(x[..., 4])
    y = np.argmax(worth + rng.normal(0, 0.2, worth.shape), 1).astype("int32")

    def reciprocal_rank(y: Any, p: Any) -> Any:
        picked = ops.take_along_axis(p, ops.reshape(y, (-1, 1)), 1)
        return 1 / ops.sum(ops.cast(p >= picked, "float32"), 1)

    body = [layers.Dense(32, "relu"), layers.Dense(32, "relu"), layers.Dense(1), layers.Flatten()]
    return Problem(body, x, y, cross_entropy(), reciprocal_rank, 10)


def one_seed(problem: Problem) -> list[float]:
    """The held-out score at the start, after more backprop, and after our fine-tuning."""
    (x, other_x), (y, other_y) = np.split(problem.x, 2), np.split(problem.y, 2)
    network = keras.Sequential([keras.Input(x.shape[1:]), *problem.body])
    rate = keras.optimizers.schedules.CosineDecay(0.01, problem.epochs * len(x) // 64)
    network.compile(keras.optimizers.Adam(rate), problem.loss)
    network.fit(x, y, batch_size=64, epochs=problem.epochs, verbose=0)

    def held_out() -> float:
        return float(np.mean(problem.score(other_y, network(other_x))))

    trained, scores = network.get_weights(), [held_out()]
    ours = keras_es.ESModel(network, fitness=problem.score)
    for model, loss in ((network, problem.loss), (ours, None)):
        network.set_weights(trained)
        model.compile("adam", loss)
        model.fit(x, y, epochs=EPOCHS, verbose=0)
        scores.append(held_out())
    return scores


def compare(make: Callable[[str, np.random.Generator], Problem], path: str) -> Iterator[str]:
    rows = []
    for seed in SEEDS:
        keras.utils.set_random_seed(seed)
        rows.append(one_seed(make(path, np.random.default_rng(seed))))
    for name, scores in zip(("start", "backprop", "keras_es"), np.transpose(rows), strict=True):
        yield f"{name} {scores.mean():.4f} ({', '.join(f'{score:.4f}' for score in scores)})"


if __name__ == "__main__":
    problems = regressor, classifier, ranker
    runs.main(__doc__, {f.__name__: functools.partial(compare, f) for f in problems}, "mnist")
