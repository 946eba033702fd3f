"""Real training runs with default arguments and `optimizer="adam"`: nothing is tuned.

python benchmarks/defaults.py MNIST.npz [RUN ...]
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import runs
from keras import layers
from networks import cross_entropy, load, mlp
from sklearn.datasets import load_diabetes
from sklearn.metrics import root_mean_squared_error

import keras_es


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


def regression(path: str, width: int, epochs: int) -> Iterator[str]:
    """scikit-learn's diabetes data, whose targets have a mean of 152 and a deviation of 77."""
    x, targets = load_diabetes(return_X_y=True)
    x, test = x / x.std(0), np.arange(len(x)) % 4 == 0
    picks = np.tile(np.flatnonzero(~test), epochs)  # one long epoch has less overhead

    def error(wrap: Callable[[keras.Model], keras.Model], y: np.ndarray, seed: int) -> float:
        keras.utils.set_random_seed(seed)
        hidden = [layers.Dense(width, "relu"), layers.Dense(width, "relu")]
        model = wrap(keras.Sequential([keras.Input((10,)), *hidden, layers.Dense(1)]))
        model.compile("adam", "mse", steps_per_execution=64)
        model.fit(x[picks], y[picks], verbose=0)
        return root_mean_squared_error(y[test], model.predict(x[test], verbose=0))

    for scale, offset in itertools.product((0.001, 1, 1000), (False, True)):
        y = scale * (targets if offset else targets - targets.mean())
        ours, backprops = (
            np.mean([error(wrap, y, seed) for seed in range(3)])
            for wrap in (keras_es.ESModel, lambda network: network)
        )
        yield (
            f"scale {scale}, {'with' if offset else 'no'} offset: test RMSE {ours:.4g}, "
            f"backprop's {backprops:.4g}, ratio {ours / backprops:.2f}"
        )


RUNS: dict[str, Callable[[str], str | Iterator[str]]] = {
    "mlp": lambda path: classify(mlp(), path, 5),
    "sign": lambda path: classify(mlp(activation=keras.ops.sign), path, 5),
    "accuracy": lambda path: classify(mlp(), path, 10, fitness="accuracy"),
    "residual": residual,
    "residual_layerwise": functools.partial(residual, strategy="layerwise"),
    "diabetes": functools.partial(regression, width=16, epochs=600),
    "diabetes_wide": functools.partial(regression, width=64, epochs=300),
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "mnist")
