"""What a job of the benchmark is, and how one method is trained and scored on it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

import keras_es

Tree = Any  # arrays, in any lists and dicts
Score = Callable[[Tree, np.ndarray], Any]  # of the labels and the predictions


class Split(NamedTuple):
    x: Tree
    y: Tree


class Splits(NamedTuple):
    train: Split
    validation: Split
    test: Split


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Every method gets the same steps of Adam, on a cosine decay.

    Attributes:
        network: Makes the network that keras_es trains, on the `fitness` or else on the `loss`.
        loss: Backprop always trains on this.
        score: What is reported, as its mean over the examples.
        rival_network: Makes the network for backprop, if that needs another.
        rival_labels: Makes the labels for backprop from the job's, if that needs others.
    """

    data: Splits
    network: Callable[[], keras.Model]
    loss: Any
    score: Score
    steps: int
    rate: float
    fitness: Any = None
    batch_size: int = 32
    shuffle: bool = True
    rival_network: Callable[[], keras.Model] | None = None
    rival_labels: Callable[[Tree], Tree] = lambda y: y

    def train(self, strategy: str | None, rate: float) -> keras.Model:
        """Trains a new network with this strategy, or by backprop if there is none."""
        x, y = self.data.train
        if strategy is None:
            model = network = (self.rival_network or self.network)()
            y = self.rival_labels(y)
        else:
            network = self.network()
            model = keras_es.ESModel(network, strategy, fitness=self.fitness)
        schedule = keras.optimizers.schedules.CosineDecay(rate, self.steps)
        uses_loss = strategy is None or self.fitness is None
        model.compile(keras.optimizers.Adam(schedule), self.loss if uses_loss else None)
        x, y = take((x, y), self._rows())
        model.fit(x, y, self.batch_size, shuffle=False, verbose=0)
        return network

    def evaluate(self, network: keras.Model, split: Split) -> float:
        predictions = keras.ops.convert_to_numpy(network(split.x))
        return float(np.mean(self.score(split.y, predictions)))

    def _rows(self) -> np.ndarray:
        """The rows of all steps, as one epoch: TensorFlow is slow to start an epoch."""
        size = len(keras.tree.flatten(self.data.train)[0])
        wanted = self.steps * self.batch_size
        order = np.random.permutation if self.shuffle else np.arange
        return np.hstack([order(size) for _ in range(math.ceil(wanted / size))])[:wanted]


def take(arrays: Tree, rows: np.ndarray) -> Tree:
    return keras.tree.map_structure(lambda array: array[rows], arrays)


def split(x: Tree, y: Tree) -> Splits:
    """The first 70% of the rows for training, then 15% for validation and 15% for testing."""

    def narrow(array: np.ndarray) -> np.ndarray:
        return array.astype("float32" if array.dtype.kind in "fb" else "int32")

    x, y = keras.tree.map_structure(narrow, (x, y))
    size = len(keras.tree.flatten(x)[0])
    parts = np.split(np.arange(size), [int(0.7 * size), int(0.85 * size)])
    return Splits(*(Split(take(x, rows), take(y, rows)) for rows in parts))


def accuracy(y: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """In %. One logit stands for two classes."""
    chosen = logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)
    return 100.0 * (chosen == y.reshape(chosen.shape))


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def binary_cross_entropy() -> keras.Loss:
    return keras.losses.BinaryCrossentropy(from_logits=True)


def straight_through(hard: Any, soft: Any) -> Any:
    """The values of `hard`, with the derivative of `soft`."""
    return soft + keras.ops.stop_gradient(hard - soft)
