"""Whole runs of the default beside backprop's, compiling included, at equal steps.

    python benchmarks/pace.py mnist.npz [NETWORK ...]

Each run has a new process, in which a throwaway `fit` has loaded the libraries. Accuracy is on the
last 5,000 training images, which no run trains on. Run nothing else meanwhile.
"""

import argparse
import concurrent.futures
import functools
import multiprocessing
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

import keras_es

BATCH_SIZE = 64
HELD_OUT = 5000


def dense(widths: list[int], x: Any) -> Any:
    x = layers.Flatten()(x)
    for width in widths:
        x = layers.Dense(width, "relu")(x)
    return x


def lstm(x: Any) -> Any:
    return layers.LSTM(32)(x)


def attention(x: Any) -> Any:
    places = np.random.default_rng(0).normal(0, 0.3, (28, 32))
    x = layers.Dense(32)(x) + keras.ops.convert_to_tensor(places, "float32")
    for _ in range(2):
        normalized = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(2, 16)(normalized, normalized)
        x = x + layers.Dense(32)(layers.Dense(64, "gelu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(x)


NETWORKS: dict[str, Callable[[Any], Any]] = {
    "narrow": functools.partial(dense, [64, 32]),
    "mlp": functools.partial(dense, [256]),
    "deep": functools.partial(dense, [64] * 8),
    "lstm": lstm,
    "attention": attention,
}


class Run(NamedTuple):
    accuracy: float
    seconds: float
    first_step: float
    later_step: float  # the median
    peak: float  # of the process's memory, in MiB

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.1%} in {self.seconds:.1f} s (first step {self.first_step:.1f} s, "
            f"later {1000 * self.later_step:.1f} ms, peak {self.peak:.0f} MiB)"
        )


def load_libraries() -> None:
    throwaway = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    throwaway.compile("adam", "mse")
    throwaway.fit(np.ones((2, 1)), np.ones((2, 1)), verbose=0)


def measure(name: str, is_backprop: bool, args: argparse.Namespace) -> Run:
    with np.load(args.mnist) as file:
        images, labels = file["x_train"], file["y_train"].astype("int32")
    rows = np.random.default_rng(args.seed).integers(
        len(images) - HELD_OUT, size=BATCH_SIZE * args.steps
    )
    x = images[rows].astype("float32") / 255
    load_libraries()

    keras.utils.set_random_seed(args.seed)
    inputs = keras.Input((28, 28))
    model = network = keras.Model(inputs, layers.Dense(10)(NETWORKS[name](inputs)))
    if not is_backprop:
        strategy = keras_es.strategies.PerExampleES(population_size=args.population)
        model = keras_es.ESModel(network, strategy if args.population else "auto")
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.005, args.steps))
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    clock = time.process_time if args.processor_time else time.perf_counter
    ends = [clock()]
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: ends.append(clock()))
    model.fit(x, labels[rows], BATCH_SIZE, verbose=0, callbacks=[note])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    logits = network.predict(images[-HELD_OUT:].astype("float32") / 255, 1000, verbose=0)
    accuracy = float(np.mean(logits.argmax(-1) == labels[-HELD_OUT:]))
    steps = np.diff(ends)
    return Run(accuracy, steps.sum(), steps[0], float(np.median(steps)), peak)


def in_new_process(name: str, is_backprop: bool, args: argparse.Namespace) -> Run:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, name, is_backprop, args).result()


def main() -> None:
    parser = argparse.ArgumentParser(description="Whole runs of the default beside backprop's.")
    parser.add_argument("mnist", type=Path, help="mnist.npz, as `keras.datasets.mnist` keeps it")
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(NETWORKS)}")
    parser.add_argument("--steps", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--population", type=int, help="instead of the default's own choice")
    parser.add_argument("--processor-time", action="store_true", help="instead of the clock's")
    args = parser.parse_intermixed_args()
    if unknown := set(args.networks) - set(NETWORKS):
        parser.error(f"unknown networks {sorted(unknown)}")
    if not args.mnist.is_file():
        parser.error(f"there is no file {args.mnist}")
    for name in args.networks or NETWORKS:
        backprop = in_new_process(name, True, args)
        ours = in_new_process(name, False, args)
        ratio = ours.seconds / backprop.seconds
        print(f"{name}: backprop {backprop}; default {ours}; {ratio:.1f} x", flush=True)


if __name__ == "__main__":
    main()
