"""The wait for the first epoch at the defaults, and a later step, beside backprop's.

    python benchmarks/waits.py [NETWORK ...]

Each method has a new process, in which a throwaway `fit` has loaded the libraries. It trains for
two epochs on 1,000 rows, whose last batch is short. Run nothing else meanwhile.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import time

import keras
import numpy as np
from keras import layers

import keras_es

NETWORKS = ("tabular", "text", "lstm", "conv", "deep")
ROWS, STEPS = 1000, 32


def network_and_inputs(name: str) -> tuple[keras.Model, np.ndarray]:
    shape: tuple[int, ...]
    if name == "tabular":
        shape, body = (30,), []
        for _ in range(2):
            body += [layers.Dense(64, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    elif name == "text":
        shape, body = (40,), [layers.Embedding(5000, 16), layers.GlobalAveragePooling1D()]
    elif name == "lstm":
        shape, body = (20, 4), [layers.LSTM(32)]
    elif name == "conv":
        shape, body = (28, 28, 1), []
        for filters in (8, 16):
            body += [layers.Conv2D(filters, 5, activation="relu"), layers.MaxPool2D()]
        body += [layers.Flatten()]
    else:
        shape, body = (32,), [layers.Dense(32, "tanh") for _ in range(40)]
    x = np.random.randint(50, size=(ROWS, *shape)).astype("int32" if name == "text" else "float32")
    return keras.Sequential([keras.Input(shape), *body, layers.Dense(10, "softmax")]), x


def measured(name: str, method: str) -> np.ndarray:
    """The seconds of the first epoch, of a step in the second, and the process's peak MiB."""
    network, x = network_and_inputs(name)
    y, throwaway = np.arange(ROWS) % 10, keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    throwaway.compile("adam", "mse")
    throwaway.fit(y[:2], y[:2], verbose=0)
    times = [time.perf_counter()]
    model = network if method == "backprop" else keras_es.ESModel(network)
    jit_compile = True if method == "xla" else "auto"
    model.compile("adam", "sparse_categorical_crossentropy", jit_compile=jit_compile)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: times.append(time.perf_counter())
    )
    model.fit(x, y, epochs=2, verbose=0, callbacks=[note])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return np.array([times[STEPS] - times[0], np.median(np.diff(times[STEPS + 1 :])), peak])


def in_new_process(name: str, method: str) -> np.ndarray:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measured, name, method).result()


def main() -> None:
    parser = argparse.ArgumentParser(description="The wait for the first epoch, beside backprop's.")
    parser.add_argument("networks", nargs="*", help=f"any of {', '.join(NETWORKS)}")
    parser.add_argument("--xla", action="store_true", help="also with XLA, as a long run has it")
    args = parser.parse_args()
    if unknown := set(args.networks) - set(NETWORKS):
        parser.error(f"unknown networks {sorted(unknown)}")
    for name in args.networks or NETWORKS:
        backprop = in_new_process(name, "backprop")
        for method in ("default", "xla")[: 1 + (args.xla and name != "conv")]:
            ours = in_new_process(name, method)
            epoch, step, peak = ours / backprop
            print(
                f"{name}, {method}: first epoch {ours[0]:.1f} s ({epoch:.1f} x backprop), step "
                f"{1000 * ours[1]:.1f} ms ({step:.1f} x), peak {ours[2]:.0f} MiB ({peak:.2f} x)",
                flush=True,
            )


if __name__ == "__main__":
    main()
