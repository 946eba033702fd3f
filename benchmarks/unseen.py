"""The defaults on networks and data that nothing was tuned on, each beside backprop.

    python benchmarks/unseen.py [RUN ...]

All get `optimizer="adam"`, batches of 32 and the same steps. The data comes with the packages.
"""

import functools
import time
from collections.abc import Callable

import keras
import numpy as np
import runs
from keras import layers
from sklearn import datasets
from statsmodels.datasets import co2

import keras_es

Problem = tuple[keras.Model, np.ndarray, np.ndarray, np.ndarray]  # the last marks the test rows


def tabular() -> Problem:
    """Wisconsin's diagnostic breast cancer data: 569 biopsies of 30 measurements."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    test = np.arange(len(x)) % 3 == 0
    body = [layers.Dense(64, "gelu"), layers.LayerNormalization(), layers.Dropout(0.2)]
    network = keras.Sequential(
        [keras.Input((30,)), *body, layers.Dense(32, "gelu"), layers.Dense(2)]
    )
    return network, (x - x[~test].mean(0)) / x[~test].std(0), y, test


def sequence() -> Problem:
    """Mauna Loa's weekly carbon dioxide: the rise in the next 8 weeks, from the last 32."""
    weeks = co2.load_pandas().data["co2"].interpolate().to_numpy()
    windows = np.lib.stride_tricks.sliding_window_view(weeks, 40)
    windows = (windows - windows[:, 31:32]) / 2
    inputs = keras.Input((32, 1))
    x = layers.Conv1D(16, 4, strides=4, activation="relu")(inputs)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    network = keras.Model(inputs, layers.Dense(1)(layers.Flatten()(x)))
    return network, windows[:, :32, None], windows[:, -1:], np.arange(len(windows)) >= 1700


def image() -> Problem:
    """Alpaydin and Kaynak's optical digits: 1,797 images of 8 x 8, by other writers than MNIST."""
    x, y = datasets.load_digits(return_X_y=True)
    body = [layers.Conv2D(12, 3, padding="same"), layers.BatchNormalization(momentum=0.9)]
    body += [layers.ReLU(), layers.SeparableConv2D(24, 3, 2, activation="relu"), layers.Flatten()]
    network = keras.Sequential([keras.Input((8, 8, 1)), *body, layers.Dense(10)])
    return network, x.reshape(-1, 8, 8, 1) / 16, y, np.arange(len(x)) % 3 == 0


def compare(make: Callable[[], Problem], steps: int) -> str:
    results = []
    for strategy in (None, "auto", "layerwise"):
        keras.utils.set_random_seed(0)
        network, x, y, test = make()
        model = keras_es.ESModel(network, strategy) if strategy else network
        if y.ndim == 1:
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            model.compile("adam", loss, metrics=["accuracy"])
        else:
            model.compile("adam", "mse", metrics=["r2_score"])
        picks = np.random.default_rng(0).choice(np.flatnonzero(~test), 32 * steps)
        start = time.perf_counter()
        model.fit(x[picks], y[picks], verbose=0)
        seconds, score = time.perf_counter() - start, model.evaluate(x[test], y[test], verbose=0)[1]
        results.append(f"{strategy or 'backprop'} {score:.3f} in {seconds:.0f} s")
    return "; ".join(results)


if __name__ == "__main__":
    lengths = {tabular: 500, sequence: 1500, image: 1500}
    runs.main(__doc__, {f.__name__: functools.partial(compare, f, n) for f, n in lengths.items()})
