"""Accuracy on MNIST and CIFAR-10 after equal times of training."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
from keras import ops

import keras_es
from benchmarks.common import networks
from benchmarks.common.case import SEEDS, WITH_ONEDNN, Case, Result, Seeds
from benchmarks.common.clock import Clock
from benchmarks.common.data import CIFAR10, MNIST, Split, Splits, load_images
from benchmarks.common.job import cross_entropy, held_out_accuracies
from benchmarks.common.tables import Results, markdown, spread
from benchmarks.common.tuning import Run, Settings, grid, tune
from benchmarks.rivals.surrogates import with_surrogate
from keras_es import strategies

METHODS = {
    "default": "the default",
    "hybrid": "`Hybrid`",
    "local_heads": "`LocalHeads`",
    "layerwise": "`Layerwise`",
    "open_es": "`OpenES`",
    "evosax": "evosax's `Open_ES`",
    "backprop": "backprop",
}
STRATEGIES = {
    "default": strategies.PerExampleES,
    "hybrid": strategies.Hybrid,
    "local_heads": strategies.LocalHeads,
    "layerwise": strategies.Layerwise,
    "open_es": strategies.OpenES,
}
STEPS_BETWEEN_RATES = 8


class Task(NamedTuple):
    """`settings` has each method's candidates. What they share was chosen on held-out images."""

    label: str
    network: Callable[..., keras.Model]
    activation: Any
    file: str
    seconds: int
    settings: dict[str, list[Settings]]
    repeated: tuple[str, ...] = ()  # the methods that get every seed, where the others get one


OPEN_ES: dict[str, list[Any]] = {"sigma": [0.01], "noise_rank": [1]}
CONVNET = {
    method: grid(batch=[64], rate=[0.003, 0.01])
    for method in ("default", "local_heads", "backprop")
}
TASKS = {
    "sign": Task(
        "MNIST, one layer of signs",
        networks.mlp,
        ops.sign,
        MNIST,
        10,
        {
            "default": grid(batch=[128], rate=[0.003, 0.01]),
            "hybrid": grid(batch=[128], rate=[0.003, 0.01]),
            "layerwise": grid(batch=[256], rate=[0.005, 0.01], sigma=[0.5]),
            "open_es": grid(batch=[64], rate=[0.004, 0.01], population_size=[256], **OPEN_ES),
            "evosax": grid(
                batch=[256],
                rate=[0.01],
                population_size=[32],
                sigma=[0.008, 0.03],
                use_vmap=[False],
            ),
            "backprop": grid(batch=[128], rate=[0.003, 0.01], jit_compile=[True]),
        },
        ("default", "hybrid", "backprop"),
    ),
    "lenet": Task(
        "CIFAR-10, LeNet",
        networks.lenet,
        "tanh",
        CIFAR10,
        30,
        {
            "default": grid(batch=[64], rate=[0.002, 0.004], decay=[0.15]),
            "layerwise": grid(batch=[128], rate=[0.002, 0.005], decay=[0.15]),
            "open_es": grid(batch=[32], rate=[0.003, 0.008], population_size=[64], **OPEN_ES),
            "evosax": grid(
                batch=[16], rate=[0.004, 0.01], population_size=[32], sigma=[0.02], use_vmap=[True]
            ),
            "backprop": grid(batch=[128], rate=[0.002, 0.004], decay=[0.15]),
        },
        ("default", "backprop"),
    ),
    "convnet": Task("CIFAR-10, four convolutions", networks.convnet, "relu", CIFAR10, 60, CONVNET),
    "sign_convnet": Task(
        "the same with signs",
        networks.convnet,
        ops.sign,
        CIFAR10,
        60,
        CONVNET | {"hybrid": CONVNET["backprop"]},
    ),
}


class Clocked(keras.callbacks.Callback):
    """Lowers the learning rate as the time runs out, and then stops."""

    def __init__(self, clock: Clock, rate: float) -> None:
        super().__init__()
        self._clock = clock
        self._rate = rate

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        float(logs["loss"])  # waits for the device
        self._clock.tick()
        if batch % STEPS_BETWEEN_RATES == 0:
            self.model.optimizer.learning_rate = self._rate * self._clock.cosine
        self.model.stop_training = self._clock.is_done


def endless_dataset(data: Split, batch: int) -> Any:
    import tensorflow as tf

    with tf.device("CPU"):
        x = tf.Variable(data.x)
        y = tf.Variable(data.y)
    rows = tf.data.Dataset.range(len(data.x)).shuffle(len(data.x)).batch(batch, True).repeat()
    return rows.map(lambda rows: (tf.gather(x, rows), tf.gather(y, rows))).prefetch(2)


def fit(
    network: keras.Model,
    method: str,
    data: Splits,
    seconds: float,
    *,
    batch: int,
    rate: float,
    decay: float = 0.05,
    jit_compile: bool | str = "auto",
    **arguments: Any,
) -> Run:
    """The further `arguments` are the strategy's."""
    model = network
    if method != "backprop":
        model = keras_es.ESModel(network, STRATEGIES[method](**arguments))
    optimizer = keras.optimizers.Adam(rate, weight_decay=decay)
    model.compile(optimizer, cross_entropy(), jit_compile=jit_compile)
    dataset = endless_dataset(data.train, batch)
    clock = Clock(seconds)
    callbacks = [Clocked(clock, rate)]
    model.fit(dataset, steps_per_epoch=10**9, callbacks=callbacks, verbose=0, shuffle=False)
    return held_out_accuracies(network.predict_on_batch, data) | clock.record()


def measure(task: Task, method: str, seeds: Seeds, path: Path) -> Result:
    data = load_images(path)
    activation = task.activation
    if method == "backprop" and activation is ops.sign:
        activation = with_surrogate(ops.sign, "clipped", width=1.0)

    def trial(seed: int, **settings: Any) -> Run:
        network = task.network(activation=activation)
        if method == "evosax":
            from benchmarks.rivals import evosax_es

            return evosax_es.classify(network, data, task.seconds, seed, **settings)
        return fit(network, method, data, task.seconds, **settings)

    return tune(trial, task.settings[method], seeds)


def table(results: Results) -> str:
    rows = []
    for method, label in METHODS.items():
        row = [label]
        for name, task in TASKS.items():
            has_run = method in task.settings
            row.append(spread(results[f"images/{name}/{method}"]) if has_run else "")
        rows.append(row)
    return markdown(["", *(f"{task.label}, {task.seconds} s" for task in TASKS.values())], rows)


CASES = [
    Case(
        f"images/{name}/{method}",
        functools.partial(measure, task, method),
        (task.file,),
        seeds=SEEDS if method in task.repeated else SEEDS[:1],
        is_timed=True,
        environment=WITH_ONEDNN,
    )
    for name, task in TASKS.items()
    for method in task.settings
]
TABLES = {"images": table}
