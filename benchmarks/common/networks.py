"""The networks for images. MNIST's have 28 x 28 x 1 inputs, and CIFAR-10's 32 x 32 x 3."""

from typing import Any

import keras
from keras import layers, ops


def mlp(units: int = 256, activation: Any = "relu") -> keras.Model:
    body = [layers.Flatten(), layers.Dense(units, activation), layers.Dense(10)]
    return keras.Sequential([keras.Input((28, 28, 1)), *body])


def batch_norm() -> keras.Model:
    """Two convolutions for MNIST, each with batch normalisation."""
    body: list[keras.Layer] = []
    for filters in (8, 16):
        body += [layers.Conv2D(filters, 5, padding="same", use_bias=False)]
        body += [layers.BatchNormalization(momentum=0.9), layers.ReLU(), layers.MaxPool2D()]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Flatten(), layers.Dense(10)])


def lenet(activation: Any = "tanh") -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (6, 16):
        body += [layers.Conv2D(filters, 5, activation=activation), layers.MaxPool2D()]
    body += [layers.Flatten(), layers.Dense(120, activation), layers.Dense(84, activation)]
    return keras.Sequential([keras.Input((32, 32, 3)), *body, layers.Dense(10)])


def _convolve(x: Any, filters: int, strides: int = 1) -> Any:
    x = layers.Conv2D(filters, 3, strides, "same", use_bias=False)(x)
    return layers.BatchNormalization(momentum=0.9)(x)


def convnet(activation: Any = "relu") -> keras.Model:
    x = inputs = keras.Input((32, 32, 3))
    for filters in (32, 64, 128, 128):
        x = layers.Activation(activation)(_convolve(x, filters))
        if filters < 128:
            x = layers.MaxPool2D()(x)
    features = layers.Flatten()(layers.AveragePooling2D(4)(x))
    return keras.Model(inputs, layers.Dense(10)(features))


def resnet20() -> keras.Model:
    """He et al. 2015, for CIFAR-10, with the paper's shortcuts that have no weights."""
    inputs = keras.Input((32, 32, 3))
    x = layers.ReLU()(_convolve(inputs, 16))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        strides = 1 if filters == x.shape[-1] else 2
        branch = _convolve(layers.ReLU()(_convolve(x, filters, strides)), filters)
        if strides == 2:
            x = ops.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(0, filters // 2)])
        x = layers.ReLU()(branch + x)
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
