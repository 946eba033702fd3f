"""Fine-tuning on SST-2 as examples/finetune.py does it, beside frozen features, MeZO and backprop.

A pass is one sentence through the network. Ours count those without noise too.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import finetune
import keras
import numpy as np
import texts

from benchmarks.common.case import WITH_ONEDNN, Case, Result, Seeds
from benchmarks.common.data import SST2, rows_of_epochs
from benchmarks.common.job import cross_entropy
from benchmarks.common.tables import Results, markdown, spread
from benchmarks.common.tuning import HIGHER, LOWER, Run, Settings, grid, tune

MODELS = {"minilm": finetune.MODEL, "gpt2": "distilbert/distilgpt2"}
LORA_RANK = 4
LENGTH = 32
EPOCH = 6912  # the training sentences that fill batches of 16
SCORED_BY_GPT2 = 200


class Pretrained:
    """A network with LoRA, and its data. Each run starts from the same weights."""

    def __init__(self, name: str, path: Path) -> None:
        table = texts.read_table(path)
        self.train = np.flatnonzero(table.splits == "train")
        self.held_out = {
            "validation": np.flatnonzero(table.splits == "dev"),
            "test": np.flatnonzero(table.splits == "test"),
        }
        preset = f"hf://{MODELS[name]}"
        backbone = finetune.load_backbone(preset, LORA_RANK, None, dropout=0.0)
        task = finetune.task_class(backbone)
        self.data = finetune.encode(task, preset, table.texts, LENGTH)
        self.classifies = name == "minilm"
        if self.classifies:
            _, labels = texts.class_numbers(table, self.train, self.held_out["test"])
            self.data = self.data, labels, None
            self.network = finetune.classifier(backbone, 2)
            self.loss = cross_entropy()
        else:
            self.network = task(backbone, preprocessor=None)
            self.loss = finetune.token_loss()
            for split, rows in self.held_out.items():
                self.held_out[split] = np.random.default_rng(0).permutation(rows)[:SCORED_BY_GPT2]
        self._start = [weight.numpy() for weight in self.network.trainable_variables]

    def score(self) -> Run:
        """Accuracy in %, or perplexity. `keras.Model`'s methods skip those of a keras-hub task."""
        metrics = ["accuracy"] if self.classifies else None
        keras.Model.compile(self.network, loss=self.loss, metrics=metrics, jit_compile=False)
        scores = {}
        for split, rows in self.held_out.items():
            x, y, weights = finetune.rows_of(self.data, rows)
            logs = keras.Model.evaluate(self.network, x, y, 20, 0, weights, return_dict=True)
            scores[split] = 100 * logs["accuracy"] if self.classifies else math.exp(logs["loss"])
        return scores

    def fit(self, model: keras.Model, optimizer: Any, steps: int, batch_size: int) -> Run:
        for weight, value in zip(self.network.trainable_variables, self._start, strict=True):
            weight.assign(value)
        loss = None if getattr(model, "fitness", None) else self.loss
        keras.Model.compile(model, optimizer, loss, jit_compile=False)

        rows = self.train[rows_of_epochs(len(self.train), steps * batch_size)]
        x, y, weights = finetune.rows_of(self.data, rows)
        fit = keras.Model.fit if model is self.network else type(model).fit
        fit(model, x, y, batch_size, sample_weight=weights, shuffle=False, verbose=0)
        return self.score()


def make_optimizer(kind: Any, steps: int, rate: float, head_rate: float = 0.0) -> keras.Optimizer:
    rest = kind(keras.optimizers.schedules.CosineDecay(rate, steps))
    if not head_rate:
        return rest
    head = kind(keras.optimizers.schedules.CosineDecay(head_rate, steps))
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(rest, {"head/.*": head}))


def untrained(job: Pretrained, passes: int) -> Run:
    return job.score()


def frozen(job: Pretrained, passes: int) -> Run:
    """Logistic regression on the mean of the tokens, with a cross-validated penalty."""
    from sklearn.linear_model import LogisticRegressionCV

    encoder = keras.Model(job.network.input, job.network.get_layer("head").input)

    def features_and_labels(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, _ = finetune.rows_of(job.data, rows)
        return encoder.predict(x, verbose=0), y

    head = LogisticRegressionCV(Cs=7, max_iter=500).fit(*features_and_labels(job.train))
    scores = {}
    for split, rows in job.held_out.items():
        scores[split] = 100 * float(head.score(*features_and_labels(rows)))
    return scores


def ours(job: Pretrained, passes: int, strategy: str, sgd_rate: float = 0.0) -> Run:
    """With the example's optimizer, unless there is a rate for SGD."""
    model = finetune.wrapped(job.network, job.classifies, strategy)
    batch_size = finetune.batch_size_for(job.classifies)
    passes_for_a_sentence = 1 + getattr(model.strategy, "population_size", 0)
    steps = passes // (batch_size * passes_for_a_sentence)
    optimizer = finetune.make_optimizer(steps, True, job.classifies, strategy)
    if sgd_rate:
        optimizer = make_optimizer(keras.optimizers.SGD, steps, sgd_rate)
    return job.fit(model, optimizer, steps, batch_size)


def mezo(job: Pretrained, passes: int, batch_size: int, **rates: float) -> Run:
    from benchmarks.rivals.mezo import MeZO

    steps = passes // (2 * batch_size)
    optimizer = make_optimizer(keras.optimizers.SGD, steps, **rates)
    return job.fit(MeZO(job.network, 1e-3), optimizer, steps, batch_size)


def backprop(job: Pretrained, passes: int, **rates: float) -> Run:
    steps = passes // 16
    return job.fit(job.network, make_optimizer(keras.optimizers.Adam, steps, **rates), steps, 16)


class Method(NamedTuple):
    """Lone `settings` were chosen on the split `dev`, but backprop's are not tuned."""

    label: str
    train: Callable[..., Run]
    passes: int
    settings: list[Settings]


METHODS = {
    "minilm": {
        "default": Method("`PerExampleES`", ours, 20_000, grid(strategy=["per_example_es"])),
        "hybrid": Method("`Hybrid` on accuracy", ours, EPOCH, grid(strategy=["hybrid"])),
        "frozen": Method("logistic regression on frozen features", frozen, 6920, grid()),
        "backprop": Method("backprop", backprop, EPOCH, grid(rate=[5e-3], head_rate=[0.01])),
    },
    "gpt2": {
        "untrained": Method("before training", untrained, 0, grid()),
        "open_es": Method("`OpenES`", ours, 1000, grid(strategy=["open_es"])),
        "per_example_es": Method(
            "`PerExampleES`", ours, 1000, grid(strategy=["per_example_es"], sgd_rate=[1e-3, 5e-3])
        ),
        "mezo": Method("MeZO", mezo, 1000, grid(batch_size=[1], rate=[3e-3])),
        "backprop": Method("backprop", backprop, 1000, grid(rate=[5e-3])),
    },
}


def measure(name: str, method: Method, seeds: Seeds, sst2: Path) -> Result:
    keras.utils.set_random_seed(seeds[0])  # for the factors of LoRA
    job = Pretrained(name, sst2)

    def trial(seed: int, **settings: Any) -> Run:
        return method.train(job, method.passes, **settings)

    return tune(trial, method.settings, seeds, HIGHER if job.classifies else LOWER)


def table(name: str, title: str, score: str, results: Results) -> str:
    rows = []
    for key, method in METHODS[name].items():
        result = results[f"finetuning/{name}/{key}"]
        scores = [spread(result, split) for split in ("validation", "test")]
        rows.append([method.label, f"{method.passes:,}", *scores])
    return markdown([title, "passes", f"{score} on `dev`", "on `test`"], rows)


CASES = [
    Case(
        f"finetuning/{name}/{key}",
        functools.partial(measure, name, method),
        (SST2,),
        seeds=(0,),
        environment=WITH_ONEDNN,
        needs_hub=True,
    )
    for name, methods in METHODS.items()
    for key, method in methods.items()
]
TABLES = {
    "minilm": functools.partial(table, "minilm", "MiniLM", "accuracy"),
    "gpt2": functools.partial(table, "gpt2", "DistilGPT2", "perplexity"),
}
