"""The layers of networks with a hard part, for digits of 14 x 14 pixels."""

from typing import Any, NamedTuple

import keras
from keras import layers, ops

import keras_es
from benchmarks.common.ternary import Ternary, ternarize
from benchmarks.rivals.surrogates import (
    Function,
    add_codebook_losses,
    softmax,
    straight_through,
    with_surrogate,
)


class Method(NamedTuple):
    """A rival's surrogate and its width. Without a surrogate, it is ours."""

    surrogate: str | None = None
    width: float = 1.0

    def wrap(self, function: Function) -> Function:
        if self.surrogate is None:
            return function
        return with_surrogate(function, self.surrogate, self.width)


def step(x: Any) -> Any:
    return ops.cast(x > 0, x.dtype)


def winner(x: Any) -> Any:
    return ops.one_hot(ops.argmax(x, -1), x.shape[-1])


class Neurons(layers.Layer):
    """A cell of leaky integrate-and-fire neurons."""

    def __init__(self, units: int, fire: Function) -> None:
        super().__init__()
        self.state_size = units
        self.current = layers.Dense(units)
        self.fire = layers.Activation(fire)

    def build(self, shape: tuple[int, ...]) -> None:
        self.current.build(shape)

    def call(self, x: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        volts = 0.8 * states[0] + self.current(x)
        spikes = self.fire(volts - 1)
        return spikes, [volts - ops.stop_gradient(spikes)]


class Experts(layers.Layer):
    """Each example goes to one of eight narrow experts."""

    def __init__(self, choose: Function) -> None:
        super().__init__()
        self.choose = choose
        self.router = layers.Dense(8)
        self.experts = layers.EinsumDense("ab,bcd->acd", (8, 8), "relu", "cd")

    def build(self, shape: tuple[int, ...]) -> None:
        self.router.build(shape)
        self.experts.build(shape)

    def call(self, x: Any) -> Any:
        gates = self.choose(self.router(x))
        return ops.reshape(gates[..., None] * self.experts(x), (-1, 64))


class Codebook(layers.Layer):
    """The nearest of 32 vectors. The rival's width weighs the commitment of van den Oord et al."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.method = method
        self.codes = self.add_weight((32, 4), keras.initializers.RandomNormal(stddev=0.5))

    def call(self, z: Any) -> Any:
        distances = ops.sum(ops.square(self.codes), -1) - 2 * z @ ops.transpose(self.codes)
        nearest = ops.take(self.codes, ops.argmin(distances, -1), axis=0)
        if self.method.surrogate is None:
            return nearest
        add_codebook_losses(self, z, nearest, commitment=0.25 * self.method.width**4)
        return straight_through(nearest, z)


def signs(method: Method) -> list[keras.Layer]:
    return [*[layers.Dense(128, method.wrap(ops.sign)) for _ in range(3)], layers.Dense(10)]


def spikes(method: Method) -> list[keras.Layer]:
    """The image is shown two rows at a time."""
    neurons = layers.RNN(Neurons(64, method.wrap(step)), return_sequences=True)
    return [layers.Reshape((7, 28)), neurons, layers.Flatten(), layers.Dense(10)]


def ternary(method: Method) -> list[keras.Layer]:
    quantize = method.wrap(ternarize) if method.surrogate else keras_es.smoothed(ternarize)
    return [Ternary(128, "relu", quantize), Ternary(10, None, quantize)]


def ternary_unmarked(method: Method) -> list[keras.Layer]:
    """The same layers without `smoothed`, so that the noise goes through their products."""
    quantize = method.wrap(ternarize)
    return [Ternary(128, "relu", quantize), Ternary(10, None, quantize)]


def routing(method: Method) -> list[keras.Layer]:
    def switch(logits: Any) -> Any:
        """The chosen expert's own probability, as in Fedus et al. 2022."""
        return winner(logits) * softmax(logits, method.width)

    choose = switch if method.surrogate == "switch" else method.wrap(winner)
    return [Experts(choose), layers.Dense(10)]


def choices(method: Method) -> list[keras.Layer]:
    """Eight choices of one in eight."""
    encoder = [layers.Dense(128, "relu"), layers.Dense(64), layers.Reshape((8, 8))]
    decoder = [layers.Flatten(), layers.Dense(64, "relu"), layers.Dense(10)]
    return [*encoder, layers.Activation(method.wrap(winner)), *decoder]


def codes(method: Method) -> list[keras.Layer]:
    """An autoencoder with four quantised vectors."""
    encoder = [layers.Dense(128, "relu"), layers.Dense(16), layers.Reshape((4, 4))]
    decoder = [layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(196)]
    return [*encoder, Codebook(method), *decoder]
