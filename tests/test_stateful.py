"""Layers that keep state between batches, or assign their own weights."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_es import Swarm
from keras_es.strategies import RandomWalk
from tests.helpers import (
    BACKEND,
    assert_close,
    compiled,
    every_evaluator,
    jax_only,
    numbers,
    regression_data,
    sized,
    tensorflow_only,
)

X = np.random.default_rng(0).normal(size=(12, 2, 3)).astype("float32")


def recurrent():
    keras.utils.set_random_seed(0)
    body = [layers.SimpleRNN(4, stateful=True), layers.Dense(3)]
    return keras.Sequential([keras.Input(batch_shape=(4, 2, 3)), *body])


def normalized():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.SpectralNormalization(layers.Dense(3))])


def at_rate_zero(make_network, make_strategy, x, y):
    """Our network and backprop's after three batches, each with its logged loss."""
    ours, plain = make_network(), make_network()
    plain.compile(keras.optimizers.SGD(0.0), "mse")
    strategy = sized(make_strategy, population_size=4)
    model = compiled(ours, strategy, optimizer=keras.optimizers.SGD(0.0))
    logs = [m.fit(x, y, batch_size=4, shuffle=False, verbose=0).history for m in (model, plain)]
    assert logs[0]["loss"] == pytest.approx(logs[1]["loss"], rel=1e-4)
    return ours, plain


@tensorflow_only
@every_evaluator
def test_a_stateful_rnn_carries_its_state_as_under_backprop(make_strategy):
    networks = at_rate_zero(recurrent, make_strategy, X, X[:, 0])
    ours, plain = (numbers(network.layers[0].states) for network in networks)
    assert plain[0].any()
    assert_close(ours, plain)


@every_evaluator
def test_spectral_normalization_assigns_its_kernel_as_under_backprop(make_strategy):
    ours, plain = at_rate_zero(normalized, make_strategy, *regression_data(12))
    assert np.linalg.norm(ours.get_weights()[0], 2) == pytest.approx(1, rel=0.1)
    if BACKEND == "tensorflow":  # on JAX, Keras's own step drops the assignment
        assert_close(ours.get_weights(), plain.get_weights())
    assert not np.allclose(ours.get_weights()[0], normalized().get_weights()[0])


@jax_only
def test_jax_refuses_a_stateful_rnn():
    with pytest.raises(ValueError, match=r"SimpleRNN\) is stateful.*Use TensorFlow"):
        compiled(recurrent()).train_on_batch(X[:4], X[:4, 0])


def test_a_swarm_and_a_chain_refuse_what_they_cannot_hold():
    with pytest.raises(ValueError, match=r"SimpleRNN\) is stateful.*Leave `swarm` out"):
        compiled(recurrent(), swarm=Swarm(walkers=2)).train_on_batch(X[:4], X[:4, 0])
    model = compiled(normalized(), RandomWalk(), swarm=Swarm(walkers=2))
    with pytest.raises(ValueError, match=r"SpectralNormalization\) assigns its own"):
        model.train_on_batch(*regression_data())
