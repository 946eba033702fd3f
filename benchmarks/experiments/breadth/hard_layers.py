"""Jobs on networks with a part that has no derivative. Backprop gets a made-up one."""

from typing import Any

import keras
import numpy as np
from keras import layers, ops

import keras_es
from benchmarks.common.data import split
from benchmarks.common.job import Job, accuracy, cross_entropy
from benchmarks.common.ternary import Ternary, ternarize
from benchmarks.experiments.breadth.architectures import digits
from benchmarks.rivals.surrogates import add_codebook_losses, straight_through, with_surrogate


def ternary() -> Job:
    """Two layers of ternary weights, on digits."""
    quantize = with_surrogate(ternarize, "identity", width=1.0)

    def network() -> keras.Model:
        body = [Ternary(64, "relu", quantize), Ternary(10, None, quantize)]
        return keras.Sequential([keras.Input((64,)), *body])

    data = split(*digits())
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=300, rate=0.01)


class Codebook(layers.Layer):
    """Replaces each group of four numbers by the nearest of 16 learnt vectors."""

    def __init__(self, for_backprop: bool) -> None:
        super().__init__()
        self.for_backprop = for_backprop
        self.codes = self.add_weight((16, 4), keras.initializers.RandomNormal(stddev=0.5))

    def call(self, z: Any) -> Any:
        distances = ops.sum(ops.square(z[..., None, :] - self.codes), -1)
        nearest = ops.take(self.codes, ops.argmin(distances, -1), axis=0)
        if not self.for_backprop:
            return nearest
        add_codebook_losses(self, z, nearest, commitment=0.25)
        return straight_through(nearest, z)


def quantised_codes() -> Job:
    """A vector-quantised autoencoder of digits."""
    x = digits()[0]

    def network(for_backprop: bool = False) -> keras.Model:
        encoder = [layers.Dense(16), layers.Reshape((4, 4)), Codebook(for_backprop)]
        decoder = [layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(64)]
        return keras.Sequential([keras.Input((64,)), *encoder, *decoder])

    return Job(
        data=split(x, x),
        network=network,
        rival_network=lambda: network(for_backprop=True),
        loss="mse",
        score=lambda y, predicted: np.square(y - predicted),
        steps=300,
        rate=0.01,
    )


def spikes(current: Any) -> Any:
    """How often a leaky integrate-and-fire neuron fires in four time steps."""
    volts = count = ops.zeros_like(current)
    for _ in range(4):
        volts = 0.8 * volts + current
        fired = straight_through(ops.cast(volts > 1, volts.dtype), ops.softsign(volts - 1))
        volts -= ops.stop_gradient(fired)
        count += fired
    return count


def silent_spikes() -> Job:
    """A spiking network whose inputs are so weak that no neuron fires at first."""
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=1000)
    x = 0.02 * (rng.uniform(size=(3, 10))[y] + 0.1 * rng.normal(size=(1000, 10)))

    def network() -> keras.Model:
        body = [layers.Dense(16, spikes), layers.Dense(3, spikes)]
        return keras.Sequential([keras.Input((10,)), *body])

    data = split(x, y)
    loss = cross_entropy()
    return Job(data=data, network=network, loss=loss, score=accuracy, steps=400, rate=0.05)


class Chip(layers.Layer):
    """`read_out`, in a form that backprop can pass."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x: Any) -> Any:
        level = 2 * x + keras.random.normal(ops.shape(x), stddev=0.5, seed=self.seeds)
        return ops.clip(straight_through(ops.round(level), level), 0, 7) / 2


def read_out(x: np.ndarray) -> np.ndarray:
    """A converter of three bits, with noise of its own."""
    return np.clip(np.round(2 * x + 0.5 * np.random.normal(size=x.shape)), 0, 7) / 2


def noisy_chip() -> Job:
    """A layer in NumPy with read noise, on digits."""

    def network(chip: keras.Layer) -> keras.Model:
        return keras.Sequential([keras.Input((64,)), layers.Dense(32), chip, layers.Dense(10)])

    return Job(
        data=split(*digits()),
        network=lambda: network(keras_es.layers.NumPy(read_out, (32,))),
        rival_network=lambda: network(Chip()),
        loss=cross_entropy(),
        score=accuracy,
        steps=150,
        rate=0.01,
    )


class Shop(layers.Layer):
    """One day of a shop that loses unmet demand. An order takes four days to arrive.

    The state is the stock and the three orders on their way, each less the mean demand of 5.
    """

    state_size = 4
    output_size = 1

    def __init__(self) -> None:
        super().__init__()
        body = [layers.Dense(16, "tanh"), layers.Dense(1, "softplus")]
        self.policy = keras.Sequential([keras.Input((4,)), *body])

    def build(self, shape: tuple[int, ...]) -> None:
        """The policy is built already."""

    def call(self, demand: Any, states: list[Any]) -> tuple[Any, list[Any]]:
        stock = states[0] + 5
        wanted = 5 * self.policy(states[0] / 5)
        order = straight_through(ops.round(wanted), wanted)
        left = stock[:, :1] - demand
        stock = ops.concatenate([ops.relu(left) + stock[:, 1:2], stock[:, 2:], order], 1)
        return ops.maximum(left, -9 * left), [stock - 5]


def inventory() -> Job:
    """A policy orders whole units, in a rollout of 40 days. The score is the daily cost."""
    demand = np.random.default_rng(0).poisson(5, (9000, 40, 1)).astype("float32")

    def network() -> keras.Model:
        return keras.Sequential([keras.Input((40, 1)), layers.RNN(Shop(), return_sequences=True)])

    def cost(_: Any, daily: Any) -> Any:
        return ops.mean(daily[:, 10:], (1, 2))

    data = split(demand, np.zeros(len(demand)))
    return Job(data=data, network=network, loss=cost, score=cost, steps=200, rate=0.03)
