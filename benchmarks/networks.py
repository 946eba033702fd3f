"""The networks and the data that the benchmarks share."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers, ops

Split = tuple[np.ndarray, np.ndarray]


def mlp(*widths: int, activation: object = "relu") -> keras.Model:
    hidden = [layers.Dense(width, activation) for width in widths or (256,)]
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), *hidden, layers.Dense(10)])


def with_slope_of(hard: Callable[..., Any], soft: Callable[..., Any]) -> Callable[..., Any]:
    """An activation that computes `hard`, and that backprop takes for `soft`."""
    return lambda z: ops.stop_gradient(hard(z)) + (soft(z) - ops.stop_gradient(soft(z)))


def _sign(width: float | None) -> Callable[..., Any]:
    """With a `width`, backprop passes straight through the units that are that near to zero."""
    return with_slope_of(ops.sign, lambda z: ops.clip(z / width, -1, 1)) if width else ops.sign


def sign(width: float | None = None) -> keras.Model:
    return mlp(activation=_sign(width))


class _Spiking(keras.Layer):
    """Leaky integrate-and-fire neurons, in layers of 128 and 64, that run for eight time steps."""

    def __init__(self, spike: Callable[..., Any]) -> None:
        super().__init__()
        self.spike = spike
        self.first, self.second, self.last = (layers.Dense(units) for units in (128, 64, 10))

    def build(self, shape: tuple[int, ...]) -> None:
        for layer, fan_in in ((self.first, shape[-1]), (self.second, 128), (self.last, 64)):
            layer.build((None, fan_in))

    def fired(self, voltage: Any, current: Any) -> tuple[Any, Any]:
        voltage = 0.9 * voltage + current
        spikes = self.spike(voltage - 1)
        return voltage - ops.stop_gradient(spikes), spikes

    def call(self, x: Any) -> Any:
        current, lower, upper, total = self.first(x), 0.0, 0.0, 0.0
        for _ in range(8):
            lower, spikes = self.fired(lower, current)
            upper, spikes = self.fired(upper, self.second(spikes))
            total += spikes
        return self.last(total / 8)


def spiking(width: float | None = None) -> keras.Model:
    """With a `width`, backprop has the fast sigmoid's surrogate gradient (Zenke, Ganguli 2018)."""

    def step(z: Any) -> Any:
        return ops.cast(z > 0, z.dtype)

    spike = with_slope_of(step, lambda z: z / (1 + ops.abs(z) / width)) if width else step
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), _Spiking(spike)])


def lstm() -> keras.Model:
    """Reads a digit as a sequence of 14 rows."""
    body = [layers.AveragePooling2D(2), layers.Reshape((14, 14)), layers.LSTM(24), layers.Dense(10)]
    return keras.Sequential([keras.Input((28, 28, 1)), *body])


def batch_norm() -> keras.Model:
    """`cnn`, with a BatchNorm after each convolution."""
    body: list[keras.Layer] = []
    for filters in (8, 16):
        body += [layers.Conv2D(filters, 5, padding="same", use_bias=False)]
        body += [layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.MaxPool2D()]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Flatten(), layers.Dense(10)])


def linear() -> keras.Model:
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), layers.Dense(10)])


def cnn() -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (8, 16):
        body += [layers.Conv2D(filters, 5, padding="same", activation="relu"), layers.MaxPool2D()]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Flatten(), layers.Dense(10)])


def lenet() -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (6, 16):
        body += [layers.Conv2D(filters, 5, activation="tanh"), layers.MaxPool2D()]
    body += [layers.Flatten(), layers.Dense(120, "tanh"), layers.Dense(84, "tanh")]
    return keras.Sequential([keras.Input((32, 32, 3)), *body, layers.Dense(10)])


def _convolved(x: Any, filters: int, strides: int = 1) -> Any:
    x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def convnet(activation: object = "relu") -> keras.Model:
    x = inputs = keras.Input((32, 32, 3))
    for filters in (32, 64, 128, 128):
        x = layers.Activation(activation)(_convolved(x, filters))
        x = layers.MaxPool2D()(x) if filters < 128 else x
    return keras.Model(inputs, layers.Dense(10)(layers.Flatten()(layers.AveragePooling2D(4)(x))))


def sign_convnet(width: float | None = None) -> keras.Model:
    return convnet(_sign(width))


def resnet20() -> keras.Model:
    """He et al. 2015, for CIFAR-10, with the paper's shortcuts that have no weights."""
    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(_convolved(inputs, 16))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        strides = 1 if filters == x.shape[-1] else 2
        branch = _convolved(layers.ReLU()(_convolved(x, filters, strides)), filters)
        if strides == 2:
            x = ops.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, filters // 2)])
        x = layers.ReLU()(branch + x)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)


@functools.cache
def load(path: str) -> tuple[Split, Split]:
    """MNIST in [0, 1] or CIFAR-10 in [-1, 1]: the training set, shuffled, and the test set."""
    splits = []
    with np.load(path) as file:
        for name in ("train", "test"):
            order = np.random.default_rng(0).permutation(len(file[f"y_{name}"]))
            x, y = file[f"x_{name}"][order].astype("float32"), file[f"y_{name}"][order]
            x /= 255 if x.ndim == 3 else 127.5
            x -= x.ndim == 4
            splits.append((x.reshape(*x.shape[:3], -1), y.ravel().astype("int32")))
    return splits[0], splits[1]


@functools.cache
def held_out(path: str) -> tuple[Split, Split]:
    """For tuning: the training set less 5,000 images, and those."""
    x, y = load(path)[0]
    return (x[5000:], y[5000:]), (x[:5000], y[:5000])


def accuracy(network: keras.Model, split: Split) -> float:
    return float(np.mean(network.predict(split[0], 500, verbose=0).argmax(-1) == split[1]))
