"""Jobs on networks of many shapes. Backprop can train each of them as it is."""

import keras
import numpy as np
from keras import layers, ops
from sklearn.datasets import load_digits

from benchmarks.common.data import split
from benchmarks.common.job import Job, accuracy, binary_cross_entropy, cross_entropy


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Alpaydin and Kaynak's 1,797 optical digits, as rows of 64 pixels in [0, 1]."""
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    return x[order] / 16, y[order]


def two_towers() -> Job:
    """Does a signal show the kind that is named? A tower for each, and a dot product."""
    rng = np.random.default_rng(0)
    kind = rng.integers(10, size=4600)
    signal = rng.normal(size=(10, 16, 1))[kind] + 0.3 * rng.normal(size=(4600, 16, 1))
    named = np.where(rng.random(4600) < 0.5, kind, rng.integers(10, size=4600))

    def network() -> keras.Model:
        inputs = [keras.Input((16, 1)), keras.Input((), dtype="int32")]
        features = layers.Flatten()(layers.Conv1D(32, 3, activation="relu")(inputs[0]))
        towers = [layers.Dense(128)(features), layers.Embedding(10, 128)(inputs[1])]
        return keras.Model(inputs, layers.Dense(1)(layers.Dot(1)(towers)))

    data = split([signal, named], named == kind)
    loss = binary_cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=400, rate=0.003)


def siamese() -> Job:
    """Are two digits the same? One tower for both, and their distance."""
    x, y = digits()
    rng = np.random.default_rng(0)
    pairs = []
    for part in np.split(np.arange(len(x)), [1257, 1527]):  # no digit is in two splits
        for first in np.tile(part, 4):
            partners = part[y[part] == y[first]] if rng.random() < 0.5 else part
            pairs.append((first, rng.choice(partners)))
    left, right = np.transpose(pairs)

    def network() -> keras.Model:
        inputs = [keras.Input((64,)), keras.Input((64,))]
        tower = keras.Sequential([layers.Dense(160, "relu"), layers.Dense(16)])
        distance = ops.sum(ops.square(tower(inputs[0]) - tower(inputs[1])), 1, keepdims=True)
        return keras.Model(inputs, layers.Dense(1)(distance))

    data = split([x[left], x[right]], y[left] == y[right])
    loss = binary_cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=400, rate=0.01)


def lookup() -> Job:
    """Attention finds the value of a key, among four."""
    rng = np.random.default_rng(0)
    keys = np.argsort(rng.random((6000, 4)), 1)
    values = rng.integers(4, size=(6000, 4))
    query = rng.integers(4, size=(6000, 1))
    hot = np.eye(4)

    def network() -> keras.Model:
        inputs = [keras.Input((1, 4)), keras.Input((4, 8))]
        found = layers.MultiHeadAttention(4, 32, output_shape=32)(*inputs)
        return keras.Model(inputs, layers.Dense(4)(layers.Flatten()(found)))

    data = split([hot[query], np.dstack([hot[keys], hot[values]])], values[keys == query])
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=300, rate=0.01)


def u_net() -> Job:
    """Marks the strokes of a digit under noise, pixel by pixel."""
    images = digits()[0].reshape(-1, 8, 8, 1)
    noisy = images + 0.4 * np.random.default_rng(0).normal(size=images.shape)

    def network() -> keras.Model:
        inputs = keras.Input((8, 8, 1))
        fine = layers.Conv2D(8, 3, padding="same", activation="relu")(inputs)
        coarse = layers.Conv2D(16, 3, padding="same", activation="relu")(layers.MaxPool2D()(fine))
        joined = layers.Concatenate()([fine, layers.UpSampling2D()(coarse)])
        joined = layers.Conv2D(8, 3, padding="same", activation="relu")(joined)
        return keras.Model(inputs, layers.Conv2D(1, 1)(joined))

    data = split(noisy, images > 0.5)
    loss = binary_cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=150, rate=0.01)


def gated_mixture() -> Job:
    """Four linear laws, each in a region of its own. Four experts, and a gate with a wide layer."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 8))
    region = np.argmax(x @ rng.normal(size=(8, 4)), 1)
    y = np.sum(x * rng.normal(size=(4, 8))[region], 1, keepdims=True)

    def network() -> keras.Model:
        inputs = keras.Input((8,))
        gate = layers.Dense(4, "softmax")(layers.Dense(300, "relu")(inputs))
        experts = layers.Reshape((4, 8))(layers.Dense(32)(inputs))
        return keras.Model(inputs, layers.Dense(1)(layers.Dot(1)([gate, experts])))

    def squared_error(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.square(y - predicted)

    data = split(x, y)
    return Job(data=data, network=network, loss="mse", score=squared_error, steps=400, rate=0.01)


def graph() -> Job:
    """Labels each of 12 nodes by the colour that is most common within two steps of it."""
    rng = np.random.default_rng(0)
    edges = rng.random((3000, 12, 12)) < 0.1
    edges = edges | edges.swapaxes(1, 2) | np.eye(12, dtype=bool)
    neighbours = edges / edges.sum(2, keepdims=True)
    colours = np.eye(3)[rng.integers(3, size=(3000, 12))]

    def network() -> keras.Model:
        inputs = [keras.Input((12, 3)), keras.Input((12, 12))]
        nodes = inputs[0]
        for _ in range(2):
            nodes = layers.Dense(24, "relu")(ops.matmul(inputs[1], nodes))
        return keras.Model(inputs, layers.Dense(3)(nodes))

    data = split([colours, neighbours], np.argmax(neighbours @ neighbours @ colours, 2))
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=200, rate=0.01)


def tokens() -> Job:
    """A causal transformer predicts the next of 8 tokens, which the last two settle."""
    rng = np.random.default_rng(0)
    follows = rng.integers(8, size=(8, 8))
    text = rng.integers(8, size=(4000, 10))
    for place in range(2, 10):
        is_regular = rng.random(4000) < 0.8
        regular = follows[text[:, place - 2], text[:, place - 1]]
        text[:, place] = np.where(is_regular, regular, text[:, place])
    places = np.tile(np.arange(9), (4000, 1))

    def network() -> keras.Model:
        inputs = [keras.Input((9,), dtype="int32"), keras.Input((9,), dtype="int32")]
        h = layers.Embedding(8, 16)(inputs[0]) + layers.Embedding(9, 16)(inputs[1])
        h = layers.LayerNormalization()(h)
        h = h + layers.MultiHeadAttention(2, 8)(h, h, use_causal_mask=True)
        return keras.Model(inputs, layers.Dense(8)(layers.Dense(48, "relu")(h)))

    data = split([text[:, :-1], places], text[:, 1:])
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=300, rate=0.02)


def convolutions() -> Job:
    """Two convolutions with batch normalisation, and two Dense layers, on digits."""
    x, y = digits()

    def network() -> keras.Model:
        body = [layers.Conv2D(12, 3, padding="same"), layers.BatchNormalization(momentum=0.9)]
        body += [layers.ReLU(), layers.Conv2D(24, 3, 2, activation="gelu"), layers.Flatten()]
        body += [layers.Dense(32, "relu"), layers.Dense(10)]
        return keras.Sequential([keras.Input((8, 8, 1)), *body])

    data = split(x.reshape(-1, 8, 8, 1), y)
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=300, rate=0.005)


def recurrent() -> Job:
    """A GRU reads a digit row by row."""
    x, y = digits()

    def network() -> keras.Model:
        return keras.Sequential([keras.Input((8, 8)), layers.GRU(16), layers.Dense(10)])

    data = split(x.reshape(-1, 8, 8), y)
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=300, rate=0.02)
