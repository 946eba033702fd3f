"""The networks that the benchmarks share."""

import keras
from keras import layers


def mlp(*widths: int, activation: object = "relu") -> keras.Model:
    hidden = [layers.Dense(width, activation) for width in widths or (256,)]
    return keras.Sequential([keras.Input((28, 28, 1)), layers.Flatten(), *hidden, layers.Dense(10)])


def cnn() -> keras.Model:
    body: list[keras.Layer] = []
    for filters in (8, 16):
        body += [layers.Conv2D(filters, 5, padding="same", activation="relu"), layers.MaxPool2D()]
    return keras.Sequential([keras.Input((28, 28, 1)), *body, layers.Flatten(), layers.Dense(10)])


def cross_entropy() -> keras.Loss:
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
