"""The automatic choices: of strategy, of XLA and of chunk size."""

import contextlib
import re

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.strategies import OpenES, PerExampleES
from tests.helpers import BACKEND, compiled, prepare, regression_data, small_network, summary_of


def correlation(y, p):
    return -ops.mean((y - ops.mean(y, 0)) * (p - ops.mean(p, 0)), -1)


def ranking(y, p):
    better = ops.cast(y[:, None, 0] > y[None, :, 0], "float32")
    return ops.sum(better * ops.relu(1 - p[:, None, 0] + p[None, :, 0]), 1)


def neighbours(y, p):
    return ops.mean(ops.square(p - ops.roll(p, 4, 0) - y), -1)


def whole_batch(y, p):
    return ops.sqrt(ops.mean(ops.square(y - p)))


def has_shares(model):
    return type(model.strategy) is PerExampleES and "each example's share" in summary_of(model)


def chosen(network, data, **options):
    model = compiled(network, **options)
    prepare(model, *data)
    return model


@pytest.mark.parametrize("loss", [correlation, ranking, neighbours, whole_batch])
@pytest.mark.parametrize("count", [1, 14])  # 42 outputs, and 43 weights
def test_a_loss_that_couples_examples_gets_shares(loss, count):
    # Equal predictions and equal labels would both hide the coupling.
    network = small_network(kernel_initializer="zeros")
    x, y = regression_data(count)
    assert has_shares(chosen(network, (x, np.zeros_like(y)), loss=loss))


def test_per_example_es_refuses_such_a_loss_where_it_has_no_shares():
    model = compiled(
        keras.Sequential([small_network(), layers.PReLU()]), "per_example_es", loss=correlation
    )
    with pytest.raises(ValueError, match=r"no known range.*`OpenES`"):
        model.fit(*regression_data(), verbose=0)


def test_batch_norm_is_allowed_and_each_compile_chooses_again():
    network = keras.Sequential([small_network(), layers.BatchNormalization()])
    model = chosen(network, regression_data())
    assert not has_shares(model)
    model.compile("adam", correlation)
    model.fit(*regression_data(), verbose=0)
    assert has_shares(model)


def test_xla_follows_the_layers_unless_the_user_says():
    convolutional = keras.Sequential([keras.Input((4, 1)), layers.Conv1D(1, 2)])
    assert compiled(jit_compile="auto").jit_compile
    assert compiled(convolutional, jit_compile="auto").jit_compile == (BACKEND == "jax")
    assert compiled(convolutional, jit_compile=True).jit_compile
    assert not chosen(None, regression_data(), jit_compile=False).jit_compile
    model = compiled(jit_compile="auto")
    model.jit_compile = False
    prepare(model, *regression_data())
    assert not model.jit_compile


def test_a_loss_for_one_batch_size_only_gets_shares():
    def loss(y, p):
        return ops.reshape(ops.square(y - p), (8, 3))

    assert has_shares(chosen(None, regression_data(8), loss=loss))


def test_run_eagerly_shows_layers_real_values():
    seen = []

    class Peek(layers.Layer):
        def call(self, x):
            with contextlib.suppress(TypeError):  # on JAX, Keras builds the model from a trace
                seen.append(ops.convert_to_numpy(x).sum())
            return x

        def compute_output_shape(self, shape):
            return shape

    network = keras.Sequential([small_network(), Peek()])
    model = compiled(network, OpenES(population_size=6), run_eagerly=True, jit_compile="auto")
    model.train_on_batch(*regression_data())
    seen.clear()
    model.train_on_batch(*regression_data())
    assert len(set(seen)) == len(seen) == 1 + 6


def test_the_chunk_does_not_grow_with_the_population():
    network = keras.Sequential([keras.Input((4,)), layers.Dense(2048), layers.Dense(3)])
    models = (
        chosen(network, regression_data(), strategy=OpenES(population_size=n)) for n in (256, 25600)
    )
    sizes = [int(re.search(r"scored at once: (\d+)", summary_of(model))[1]) for model in models]
    assert 2 < sizes[0] == sizes[1] < 256
