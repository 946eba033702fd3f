"""The defaults beside backprop, at equal steps, where credit for each example is hard to give.

    python benchmarks/credit.py MNIST.npz FASHION_MNIST.npz [RUN ...]

All get `optimizer="adam"`. Each run has three seeds.
"""

import functools
from collections.abc import Callable, Iterator

import keras
import networks
import numpy as np
import runs
from sklearn.metrics import f1_score, precision_recall_curve

import keras_es

_SHIRT = 6


def _beside_backprop(score: Callable[[bool], float]) -> Iterator[str]:
    pairs: list[list[float]] = []
    for seed in range(3):
        pairs.append([])
        for is_ours in (True, False):
            keras.utils.set_random_seed(seed)
            pairs[-1].append(score(is_ours))
        yield "seed {}: ours {:.4f}, backprop {:.4f}".format(seed, *pairs[-1])
    yield "means: ours {:.4f}, backprop {:.4f}".format(*np.mean(pairs, 0))


def digits(name: str, epochs: int, batch: int, mnist: str, fashion_mnist: str) -> Iterator[str]:
    train, test = networks.load(mnist)

    def accuracy(is_ours: bool) -> float:
        network = getattr(networks, name)()
        model = keras_es.ESModel(network) if is_ours else network
        model.compile("adam", networks.cross_entropy())
        model.fit(*train, batch, epochs, verbose=0)
        return networks.accuracy(network, test)

    return _beside_backprop(accuracy)


def shirts(mnist: str, fashion_mnist: str) -> Iterator[str]:
    """We train on F1 itself. Backprop has cross-entropy, and a threshold that is tuned after it."""
    (x, y), (x_test, y_test) = (
        (images, labels == _SHIRT) for images, labels in networks.load(fashion_mnist)
    )

    def f1(is_ours: bool) -> float:
        hidden = networks.mlp(128, 64).layers[:-1]
        model = network = keras.Sequential([*hidden, keras.layers.Dense(1, "sigmoid")])
        if is_ours:
            model = keras_es.ESModel(network, fitness=keras.metrics.F1Score(threshold=0.5))
        model.compile("adam", None if is_ours else "binary_crossentropy")
        model.fit(x, y[:, None].astype("float32"), 240, epochs=8, verbose=0)
        threshold = 0.5
        if not is_ours:
            precision, recall, cuts = precision_recall_curve(y, network.predict(x, 2000, verbose=0))
            threshold = cuts[np.argmax((precision * recall / (precision + recall + 1e-9))[:-1])]
        return float(f1_score(y_test, network.predict(x_test, 2000, verbose=0) >= threshold))

    return _beside_backprop(f1)


RUNS: dict[str, Callable[..., Iterator[str]]] = {
    "lstm": functools.partial(digits, "lstm", 3, 32),
    "batch_norm": functools.partial(digits, "batch_norm", 1, 128),
    "shirts": shirts,
}

if __name__ == "__main__":
    runs.main(__doc__, RUNS, "mnist", "fashion_mnist")
