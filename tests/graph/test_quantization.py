import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core import Batch
from keras_es.graph.analysis import Analysis
from keras_es.graph.network import PureNetwork
from keras_es.strategies import Layerwise, PerExampleES
from tests.helpers import compiled


class Reading(layers.Dense):
    """A Dense layer that uses a function of its kernel."""

    def __init__(self, read, **options):
        super().__init__(3, **options)
        self.read = read

    def call(self, x):
        z = ops.matmul(x, self.read(self.kernel))
        return z + self.bias if self.use_bias else z


def binary(kernel):
    return ops.where(kernel >= 0, 1.0, -1.0)


@pytest.mark.parametrize(
    ("read", "wanted"),
    [
        (binary, {0: 1.0}),
        (lambda w: ops.round(w * 2) / 2, {0: 1.0}),
        (lambda w: ops.round(w * 1000) / 1000, {}),
        (lambda w: ops.sin(100 * w), {}),
        (lambda w: 0 * w, {}),
        (ops.relu, {}),
    ],
    ids=["binary", "coarse", "fine", "wavy", "unused", "kinked"],
)
def test_only_variables_that_act_in_large_steps_are_found(read, wanted):
    network = keras.Sequential([keras.Input((20,)), Reading(read), layers.Dense(2, ops.sign)])
    x = ops.array(np.random.default_rng(0).normal(size=(8, 20)), "float32")
    assert Analysis(PureNetwork(network), Batch(x)).find_quantized_weights() == wanted


@pytest.mark.parametrize("strategy", [PerExampleES(), Layerwise()])
def test_binary_weights_find_the_signs_that_made_the_targets(strategy):
    rng = np.random.default_rng(0)
    x, signs = rng.normal(size=(300 * 32, 8)).astype("float32"), np.sign(rng.normal(size=(8, 3)))
    layer = Reading(binary, use_bias=False, kernel_constraint=lambda w: ops.clip(w, -1, 1))
    network = keras.Sequential([keras.Input((8,)), layer])
    model, lines = compiled(network, strategy, optimizer=keras.optimizers.Adam(0.01)), []
    model.fit(x, x @ signs, verbose=0)
    np.testing.assert_array_equal(np.sign(layer.kernel.numpy()), signs)
    model.summary(print_fn=lines.append)
    assert "act in steps" in lines[-1]
