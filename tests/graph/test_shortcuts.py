"""Networks for which a shortcut would be wrong. Each must get the gradient all the same."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core.trees import agrees
from keras_es.strategies import Layerwise, OpenES, PerExampleES
from tests.families import chain, floats
from tests.helpers import (
    BACKEND,
    assert_agrees_with_autodiff,
    assert_identical,
    compiled,
    fit_steps,
    summary_of,
)


def test_a_shortcut_agrees_only_if_it_runs_and_gives_the_plain_numbers():
    plain = [np.array([1.0, np.nan]), np.array([[100.0]])]
    assert agrees(lambda: [np.array([1.01, 7]), np.array([[99.0]])], plain)
    assert not agrees(lambda: [np.array([1.2, 7]), np.array([[100.0]])], plain)
    assert not agrees(lambda: [np.array([np.nan, 7]), np.array([[100.0]])], plain)
    assert not agrees(lambda: [plain[0], np.array([100.0])], plain)
    assert not agrees(lambda: 1 / 0, plain)


def backward(u, t):
    if BACKEND == "jax":
        import jax

        return jax.grad(lambda t: u(t).sum())(t)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(t)
        values = u(t)
    return tape.gradient(values, t)


def forward(u, t):
    if BACKEND == "jax":
        import jax

        return jax.jvp(u, (t,), (ops.ones_like(t),))[1]
    import tensorflow as tf

    with tf.autodiff.ForwardAccumulator(t, tf.ones_like(t)) as accumulator:
        values = u(t)
    return accumulator.jvp(values)


def difference(u, t):
    return (u(t + 0.01) - u(t - 0.01)) / 0.02


def stacked_difference(u, t):
    both = u(ops.stack([t + 0.01, t - 0.01], 1))
    return (both[:, 0] - both[:, 1]) / 0.02


class Slope(keras.Model):
    def __init__(self, derivative):
        super().__init__()
        self.derivative = derivative
        self.hidden = layers.Dense(8, "tanh")
        self.last = layers.Dense(1)
        self.hidden.build((None, 1))
        self.last.build((None, 8))

    def call(self, t):
        return self.derivative(lambda t: t * self.last(self.hidden(t)), t)


@pytest.mark.parametrize("strategy", [PerExampleES, Layerwise, OpenES])
@pytest.mark.parametrize("derivative", [backward, forward])
def test_a_network_that_takes_a_derivative_gets_the_gradient(derivative, strategy):
    options = {"shaping": None} if strategy is OpenES else {}
    model = compiled(Slope(derivative), strategy(sigma=0.01, **options))
    assert_agrees_with_autodiff(model, floats(1), np.cos(floats(1)))
    assert strategy is OpenES or "takes a derivative" in summary_of(model)


@pytest.mark.parametrize("derivative", [backward, difference, stacked_difference])
def test_the_defaults_solve_a_differential_equation(derivative):
    t = np.linspace(-2, 2, 32, dtype="float32")[:, None]
    model = compiled(Slope(derivative), optimizer=keras.optimizers.Adam(0.03))
    fit_steps(model, 120, t, np.cos(t))
    assert model.test_on_batch(t, np.cos(t)) < 0.03


@pytest.mark.parametrize("strategy", [PerExampleES, Layerwise])
def test_a_negative_token_trains_the_row_that_keras_reads(strategy):
    tokens = np.array([[0, -1], [1, -2]] * 3, "int32")
    network, x = chain(tokens, layers.Embedding(5, 3), layers.Flatten(), layers.Dense(2))
    assert_agrees_with_autodiff(compiled(network, strategy(sigma=0.01)), x, floats(2))


@pytest.mark.parametrize("strategy", [PerExampleES, Layerwise])
def test_a_normalisation_with_other_options_gets_the_gradient(strategy):
    with pytest.warns(UserWarning, match="rms_scaling"):
        norm = layers.LayerNormalization(rms_scaling=True)
    network, x = chain(floats(3), layers.Dense(4, "sigmoid"), norm, layers.Dense(2))
    assert_agrees_with_autodiff(compiled(network, strategy(sigma=0.01)), x, floats(2))


def test_float8_is_refused_by_name_unless_it_is_frozen():
    network, x = chain(floats(3), layers.Dense(4, name="narrow"), layers.Dense(2))
    network.layers[0].quantize("float8")
    before = network.get_weights()
    with pytest.raises(ValueError, match=r"'narrow'.*float8\. Freeze"):
        compiled(network).train_on_batch(x, floats(2))
    assert_identical(network.get_weights(), before)
    network.layers[0].trainable = False
    assert np.isfinite(compiled(network).train_on_batch(x, floats(2)))


class Sorting(keras.Layer):
    def call(self, x):
        return np.sort(x)

    def compute_output_shape(self, shape):
        return shape


def test_plain_numpy_in_a_layer_is_refused_by_name():
    network, x = chain(floats(3), layers.Dense(4), Sorting(name="order"), layers.Dense(2))
    with pytest.raises(ValueError, match=r"'order' \(Sorting\) needs plain numbers.*`keras.ops`"):
        compiled(network).fit(x, floats(2), verbose=0)
