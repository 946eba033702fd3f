"""A network, data and a score, on which keras_es and backprop get the same steps."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

import keras_es
from benchmarks.common.data import Split, Splits, Tree, as_one_epoch
from benchmarks.common.tuning import Run

Score = Callable[[Tree, np.ndarray], Any]  # of the labels and the predictions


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

    def train(self, strategy: str | None) -> keras.Model:
        """Trains a new network with this strategy, or by backprop if there is none."""
        x, y = self.data.train
        if strategy is None:
            model = network = (self.rival_network or self.network)()
            y = self.rival_labels(y)
        else:
            network = self.network()
            model = keras_es.ESModel(network, strategy, fitness=self.fitness)
        schedule = keras.optimizers.schedules.CosineDecay(self.rate, self.steps)
        uses_loss = strategy is None or self.fitness is None
        model.compile(keras.optimizers.Adam(schedule), self.loss if uses_loss else None)
        x, y = as_one_epoch(Split(x, y), self.steps * self.batch_size, self.shuffle)
        model.fit(x, y, self.batch_size, shuffle=False, verbose=0)
        return network

    def evaluate(self, network: keras.Model, split: Split) -> float:
        predictions = keras.ops.convert_to_numpy(network(split.x))
        return float(np.mean(self.score(split.y, predictions)))

    def run(self, strategy: str | None) -> Run:
        """Trains and scores. The seconds are processor time, and include compiling."""
        start = time.process_time()
        network = self.train(strategy)
        seconds = time.process_time() - start
        return {
            "validation": self.evaluate(network, self.data.validation),
            "test": self.evaluate(network, self.data.test),
            "seconds": seconds,
        }


def accuracy(y: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """In %. One logit stands for two classes."""
    chosen = logits[..., 0] > 0 if logits.shape[-1] == 1 else logits.argmax(-1)
    return 100.0 * (chosen == y.reshape(chosen.shape))


def held_out_accuracies(predict: Callable[[np.ndarray], Any], data: Splits) -> Run:
    """For data sets that are too large for one call of the network."""
    scores = {}
    for name, (x, y) in {"validation": data.validation, "test": data.test}.items():
        logits = np.concatenate([predict(batch) for batch in np.array_split(x, len(x) // 500)])
        scores[name] = float(accuracy(y, logits).mean())
    return scores


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def binary_cross_entropy() -> keras.Loss:
    return keras.losses.BinaryCrossentropy(from_logits=True)
