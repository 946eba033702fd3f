"""Real training runs with default arguments and `optimizer="adam"`: nothing is tuned.

python benchmarks/defaults.py MNIST.npz [RUN ...]
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import runs
from keras import layers
from networks import cross_entropy, load, mlp
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score

import keras_es
from keras_es.strategies import PerExampleES


def classify(
    network: keras.Model,
    path: str,
    epochs: int,
    fitness: str | None = None,
    strategy: str = "auto",
    **fit: Any,
) -> str:
    model = keras_es.ESModel(network, strategy, fitness=fitness)
    model.compile("adam", None if fitness else cross_entropy(), metrics=["accuracy"])
    train, report = load(path)
    history = model.fit(*train, **{"batch_size": 128, **fit}, epochs=epochs, verbose=0)
    test = model.evaluate(*report, 250, verbose=0, return_dict=True)
    return (
        f"test accuracy {test['accuracy']:.2%}, training {history.history['accuracy'][-1]:.2%}, "
        f"{int(model.optimizer.iterations.numpy())} steps"
    )


def residual(path: str, strategy: str = "auto") -> str:
    """Two residual blocks with BatchNorm, on digits pooled to 7 x 7."""
    inputs = keras.Input((28, 28, 1))
    x = layers.Dense(32)(layers.Flatten()(layers.AveragePooling2D(4)(inputs)))
    for _ in range(2):
        x = x + layers.Dense(32)(layers.ReLU()(layers.BatchNormalization()(x)))
    network = keras.Model(inputs, layers.Dense(10)(layers.ReLU()(layers.BatchNormalization()(x))))
    largest: list[float] = []
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: largest.append(
            max(np.abs(weight.numpy()).max() for weight in network.trainable_weights)
        )
    )
    result = classify(network, path, 12, strategy=strategy, callbacks=[watch], batch_size=32)
    return (
        f"{result}; largest weight by epoch: {', '.join(f'{size:.2f}' for size in largest[2::3])}"
    )


def lstm(path: str) -> str:
    """Reads a digit as a sequence of 14 rows."""
    body = [layers.AveragePooling2D(2), layers.Reshape((14, 14)), layers.LSTM(24), layers.Dense(10)]
    return classify(keras.Sequential([keras.Input((28, 28, 1)), *body]), path, 3, batch_size=32)


def regression(path: str, scale: float, epochs: int, strategy: Any = "auto") -> str:
    """scikit-learn's diabetes data, with the targets scaled to a mean of `scale`."""
    x, y = load_diabetes(return_X_y=True)
    x, y, test = x / x.std(0), y / y.mean() * scale, np.arange(len(x)) % 4 == 0
    scores = []
    for wrap in (lambda network: keras_es.ESModel(network, strategy), lambda network: network):
        keras.utils.set_random_seed(0)
        hidden = [layers.Dense(16, "relu"), layers.Dense(16, "relu")]
        model = wrap(keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1)]))
        model.compile("adam", "mse")
        picks = np.tile(np.flatnonzero(~test), epochs)  # one long epoch has less overhead
        model.fit(x[picks], y[picks], verbose=0)
        scores.append(r2_score(y[test], model.predict(x[test], verbose=0)))
    return f"test R2 {scores[0]:.3f}; backprop's {scores[1]:.3f}"


RUNS: dict[str, Callable[[str], str]] = {
    "mlp": lambda path: classify(mlp(), path, 5),
    "sign": lambda path: classify(mlp(activation=keras.ops.sign), path, 5),
    "accuracy": lambda path: classify(mlp(), path, 10, fitness="accuracy"),
    "residual": residual,
    "residual_layerwise": functools.partial(residual, strategy="layerwise"),
    "lstm": lstm,
    "thousands": functools.partial(regression, scale=3000, epochs=600),
    "thousands_plain": lambda path: regression(path, 3000, 600, PerExampleES(decorrelate=False)),
    "thousandths": functools.partial(regression, scale=0.001, epochs=600),
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "mnist")
