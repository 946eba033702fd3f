"""What fine-tuning learns from SST-2, beside MeZO, a head on frozen features, and backprop.

    python benchmarks/finetuning.py sst2.tsv [RUN ...]

It needs `pip install ".[hub]" scikit-learn`, and TensorFlow. A pass is one sentence through the
network; ours count those without noise too. The runs `tune_...` score the `dev` split.
"""

import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import runs
from mezo import MeZO

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import finetune
import texts

import keras_es
from keras_es.strategies import PerExampleES

GPT2, RANK, LENGTH = "distilbert/distilgpt2", 4, 32
SCORED_BY_GPT2 = 400


class Job:
    """A network with LoRA, and its data. Each method starts from the same weights."""

    def __init__(self, path: str, model: str, tuning: bool = False) -> None:
        table, preset = texts.read_table(Path(path)), f"hf://{model}"
        self.train, _ = texts.split(table)
        self.scored = np.flatnonzero(table.splits == ("dev" if tuning else "test"))
        backbone = finetune.load_backbone(preset, RANK, None, dropout=0.0)
        task, self.classifies = finetune.task_class(backbone), model != GPT2
        self.data = finetune.encode(task, preset, table.texts, LENGTH)
        if self.classifies:
            self.data = self.data, texts.class_numbers(table, self.train, self.scored)[1], None
            self.network = finetune.classifier(backbone, 2)
            self.loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        else:
            self.network, self.loss = task(backbone, preprocessor=None), finetune.token_loss()
            self.scored = np.random.default_rng(0).permutation(self.scored)[:SCORED_BY_GPT2]
        self._start = [weight.numpy() for weight in self.network.trainable_variables]

    def score(self) -> str:
        metrics = ["accuracy"] if self.classifies else None
        keras.Model.compile(self.network, loss=self.loss, metrics=metrics, jit_compile=False)
        x, y, weights = finetune.rows_of(self.data, self.scored)
        logs = keras.Model.evaluate(self.network, x, y, 20, 0, weights, return_dict=True)
        if self.classifies:
            return f"{logs['accuracy']:.2%}, loss {logs['loss']:.3f}"
        return f"perplexity {math.exp(logs['loss']):.1f}"

    def fitted(self, model: keras.Model, optimizer: Any, steps: int, batch_size: int) -> str:
        """The score after training. A model with a fitness is given no loss."""
        for weight, value in zip(self.network.trainable_variables, self._start, strict=True):
            weight.assign(value)
        loss = None if getattr(model, "fitness", None) else self.loss
        keras.Model.compile(model, optimizer, loss, jit_compile=False)
        rng, count = np.random.default_rng(0), steps * batch_size
        epochs = [rng.permutation(self.train) for _ in range(math.ceil(count / len(self.train)))]
        rows = np.concatenate(epochs)[:count]
        if isinstance(model, MeZO):  # it drops padding, so it gets sentences of like lengths
            lengths = self.data[0]["padding_mask"].sum(1)[rows]
            rows = rows[np.lexsort((lengths, np.arange(count) // (20 * batch_size)))]
            rows = rng.permutation(rows.reshape(steps, batch_size)).ravel()
        x, y, weights = finetune.rows_of(self.data, rows)
        fit = keras.Model.fit if model is self.network else type(model).fit
        fit(model, x, y, batch_size, sample_weight=weights, shuffle=False, verbose=0)
        return self.score()

    def ours(self, passes: int) -> str:
        """With the settings of the example."""
        batch_size = finetune.batch_size_for(self.classifies)
        model = finetune.wrapped(self.network, self.classifies)
        steps = passes // (batch_size * (vars(model.strategy)["population_size"] + 1))
        optimizer = finetune.make_optimizer(steps, True, self.classifies)
        return f"ours, {passes:,} passes: {self.fitted(model, optimizer, steps, batch_size)}"

    def hybrid(self, rate: float, seed: int = 0) -> str:
        """One epoch on accuracy."""
        keras.utils.set_random_seed(seed)
        model = finetune.wrapped(self.network, True, "hybrid")
        steps = len(self.train) // 16
        optimizer = two_rates(keras.optimizers.Adam, steps, rate, 0)
        return f"Hybrid, {rate=}, {seed=}: {self.fitted(model, optimizer, steps, 16)}"

    def per_example(self, passes: int, batch_size: int, rate: float) -> str:
        model = keras_es.ESModel(self.network, PerExampleES(population_size=2, sigma=0.1))
        steps = passes // (3 * batch_size)
        score = self.fitted(
            model, two_rates(keras.optimizers.SGD, steps, rate, 0), steps, batch_size
        )
        return f"PerExampleES, {passes:,} passes, {batch_size=}, {rate=}: {score}"

    def mezo(self, passes: int, batch_size: int, rate: float, head_rate: float = 0.0) -> str:
        steps = passes // (2 * batch_size)
        optimizer = two_rates(keras.optimizers.SGD, steps, rate, head_rate)
        score = self.fitted(MeZO(self.network, 1e-3), optimizer, steps, batch_size)
        return f"MeZO, {passes:,} passes, {batch_size=}, {rate=}, {head_rate=}: {score}"

    def backprop(self, sentences: int, rate: float, head_rate: float = 0.0) -> str:
        optimizer = two_rates(keras.optimizers.Adam, sentences // 16, rate, head_rate)
        score = self.fitted(self.network, optimizer, sentences // 16, 16)
        return f"backprop, {sentences:,} sentences, {rate=}: {score}"


def two_rates(kind: Any, steps: int, rate: float, head_rate: float) -> keras.Optimizer:
    rest, head = (kind(keras.optimizers.schedules.CosineDecay(r, steps)) for r in (rate, head_rate))
    if not head_rate:
        return rest
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(rest, {"head/.*": head}))


def frozen(path: str) -> str:
    """Logistic regression on the mean of the tokens, with a cross-validated penalty."""
    from sklearn.linear_model import LogisticRegressionCV

    job = Job(path, finetune.MODEL)
    features = keras.Model(job.network.input, job.network.get_layer("head").input)
    (x, y), (test_x, test_y) = (
        (features.predict(finetune.rows_of(job.data[0], rows), verbose=0), job.data[1][rows])
        for rows in (job.train, job.scored)
    )
    return f"{LogisticRegressionCV(Cs=7, max_iter=500).fit(x, y).score(test_x, test_y):.2%}"


def sst2(path: str) -> Iterator[str]:
    job = Job(path, finetune.MODEL)
    yield job.ours(20_000)
    yield job.ours(100_000)


def sst2_hybrid(path: str) -> Iterator[str]:
    job = Job(path, finetune.MODEL)
    for seed in range(3):
        yield job.hybrid(finetune.HYBRID_LORA_RATE, seed)


def sst2_mezo(path: str) -> str:
    return Job(path, finetune.MODEL).mezo(200_000, 16, 1e-4, 0.005)


def sst2_backprop(path: str) -> str:
    return Job(path, finetune.MODEL).backprop(6920, 5e-3, 0.01)


def perplexity(path: str) -> Iterator[str]:
    job = Job(path, GPT2)
    yield f"before: {job.score()}"
    yield job.ours(1000)
    yield job.mezo(1000, 1, 3e-3)
    yield job.backprop(1000, 5e-3)


def tune_sst2(path: str) -> Iterator[str]:
    job = Job(path, finetune.MODEL, tuning=True)
    for rate, head_rate in ((2e-5, 0.01), (2e-4, 0.01), (1e-3, 0.02)):
        yield job.mezo(16_000, 16, rate, head_rate)


def tune_hybrid(path: str) -> Iterator[str]:
    job = Job(path, finetune.MODEL, tuning=True)
    for rate in (2e-3, 5e-3):
        yield job.hybrid(rate)


def tune_perplexity(path: str) -> Iterator[str]:
    job = Job(path, GPT2, tuning=True)
    for batch_size, rate in ((1, 1e-3), (1, 3e-3), (4, 1e-3), (4, 4e-3), (4, 1e-2), (16, 4e-3)):
        yield job.mezo(1000, batch_size, rate)


def tune_method(path: str) -> Iterator[str]:
    """Which of our strategies the example gives a language model."""
    job = Job(path, GPT2, tuning=True)
    yield f"before: {job.score()}"
    yield job.ours(1000)
    for rate in (1e-3, 5e-3):
        yield job.per_example(1000, 1, rate)


if __name__ == "__main__":
    chosen: list[Any] = [frozen, sst2, sst2_hybrid, sst2_mezo, sst2_backprop, perplexity]
    chosen += [tune_sst2, tune_hybrid, tune_perplexity, tune_method]
    runs.main(__doc__, {run.__name__: run for run in chosen}, "sst2")
