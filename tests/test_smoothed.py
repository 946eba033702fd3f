"""`smoothed`, and the blocks into which a function's input falls."""

import keras
import numpy as np
import pytest
from keras import layers, ops

import keras_es
from keras_es.backends import backend
from keras_es.smoothing.blocks import find_blocks
from tests.helpers import assert_close, compiled, fit_steps, numbers, regression_data

RNG = np.random.default_rng(0)
INPUTS = RNG.normal(size=(12, 40))


@pytest.mark.parametrize(
    ("function", "output_axes"),
    [
        (np.sign, (0, 1)),
        (lambda x: np.sign(x).T, (1, 0)),
        (lambda x: np.round(x / np.abs(x).mean()), (0, 1)),
        (lambda x: np.round(2 * x + np.random.normal(0, 0.5, x.shape)), (0, 1)),
        (lambda x: np.eye(40)[x.argmax(1)], (0, None)),
        (lambda x: np.cumsum(x > 0, 1), (0, None)),
        (lambda kernel: INPUTS @ np.sign(kernel), (None, 1)),
        (lambda x: np.sort(x, None).reshape(x.shape), (None, None)),
    ],
)
def test_blocks_are_the_axes_along_which_nothing_mixes(function, output_axes):
    rng = np.random.default_rng(0)
    blocks = find_blocks(function, lambda: rng.normal(size=(40, 40)), has_rows=True)
    assert blocks.output_axes == output_axes
    assert blocks.size == 40 ** output_axes.count(None)


def gradients_of(function, *arrays):
    tensors = [ops.array(array, "float32") for array in arrays]
    return numbers(backend.gradient(lambda inputs: (function(*inputs), ()), tensors)[0])


def test_each_argument_of_a_smooth_function_gets_its_derivative():
    def function(x, *, kernel):
        return {"product": ops.transpose(x @ kernel), "choice": ops.argmax(x, 1)}

    def loss(function):
        return lambda x, kernel: ops.sum(ops.sin(function(x, kernel=kernel)["product"]))

    arrays = RNG.normal(size=(200, 4)), RNG.normal(size=(4, 200)) / 2
    estimates = gradients_of(loss(keras_es.smoothed(function, width=0.001)), *arrays)
    for estimate, wanted in zip(estimates, gradients_of(loss(function), *arrays), strict=True):
        is_close = np.abs(estimate - wanted) < 0.01 * np.abs(wanted).max()
        assert is_close.mean() > 0.98  # the probes of the extreme entries are cut short


def test_it_computes_only_the_function_until_it_is_differentiated():
    calls = []

    def sign(x):
        calls.append(x)
        return ops.sign(x)

    x = np.linspace(-2, 2, 41, dtype="float32")
    np.testing.assert_array_equal(keras_es.smoothed(sign)(x), np.sign(x))
    assert len(calls) == 1
    size = 0.5 * x.std()
    (gradient,) = gradients_of(lambda x: ops.sum(keras_es.smoothed(sign)(x)), x)
    assert_close([gradient], [(np.abs(x) < size) / size])


class BinaryCell(layers.SimpleRNNCell):
    @keras_es.smoothed
    def binarize(self, kernel):
        return ops.sign(kernel)

    def call(self, x, states):
        outputs = x @ self.binarize(self.kernel) + 0.1 * states[0] @ self.recurrent_kernel
        return outputs, [outputs]


@pytest.mark.parametrize("strategy", [None, "hybrid"])
def test_binary_weights_in_a_loop_find_the_true_signs(strategy):
    x, _ = regression_data(64)
    signs = np.sign(RNG.normal(size=(4, 3)))
    cell = BinaryCell(3, use_bias=False)
    model = keras.Sequential([keras.Input((4,)), layers.RepeatVector(2), layers.RNN(cell)])
    if strategy:
        model = keras_es.ESModel(model, strategy)
    model.compile(keras.optimizers.Adam(0.1), "mse")
    fit_steps(model, 30, x, x @ signs)
    np.testing.assert_array_equal(np.sign(cell.kernel.numpy()), signs)


def test_a_saved_network_computes_the_function_and_any_strategy_trains_it(tmp_path):
    x, y = regression_data()
    inputs = keras.Input((4,))
    hidden = layers.Dense(5, keras_es.smoothed(ops.sign, width=2))(inputs)
    network = keras.Model(inputs, keras_es.smoothed(ops.round)(layers.Dense(3)(hidden)))
    compiled(network, keras_es.strategies.PerExampleES(population_size=4)).train_on_batch(x, y)
    network.save(tmp_path / "network.keras")
    loaded = keras.saving.load_model(tmp_path / "network.keras")
    first, bias, second, last_bias = network.get_weights()
    wanted = np.round(np.sign(x @ first + bias) @ second + last_bias)
    np.testing.assert_array_equal(loaded(x), wanted)
    assert loaded.layers[1].activation.get_config()["width"] == 2


def test_bad_input_is_refused_with_the_way_out():
    class Scaled(layers.Dense):
        def call(self, x):
            size = ops.mean(ops.abs(x))
            return x @ keras_es.smoothed(lambda kernel: ops.round(kernel / size))(self.kernel)

    model = compiled(keras.Sequential([Scaled(3, use_bias=False)]), "hybrid")
    with pytest.raises(ValueError, match="pass that tensor as an argument"):
        model.fit(*regression_data(), verbose=0)
    with pytest.raises(TypeError, match="`fn` must be a function"):
        keras_es.smoothed("sign")
