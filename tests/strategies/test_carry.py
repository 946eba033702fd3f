"""The way from a recurrent cell's gates, through the states that it carries, to its outputs."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core import Batch
from keras_es.graph.analysis import Analysis
from keras_es.graph.network import PureNetwork
from keras_es.strategies.per_example.carry import Carry
from tests.helpers import assert_close, autodiff, compiled, numbers


@pytest.mark.parametrize(
    ("kind", "options"),
    [(layers.LSTM, {}), (layers.GRU, {"go_backwards": True})],
)
def test_without_a_recurrent_kernel_the_carry_is_the_whole_derivative(kind, options):
    rng = np.random.default_rng(0)
    x, y, at_outputs = (
        rng.normal(size=shape).astype("float32") for shape in [(3, 4, 2), (3, 5), (3, 4, 5)]
    )
    x[0, 2:] = x[1, 1] = 0  # masked
    rnn = kind(5, recurrent_initializer="zeros", use_cudnn=False, **options)
    network = keras.Sequential([keras.Input((4, 2)), layers.Masking(), rnn])
    analysis = Analysis(PureNetwork(network), Batch(ops.array(x), ops.array(y)))
    record = analysis.record(analysis.layers[0])
    carry = Carry(record)

    of_the_loss = np.zeros((3, 4, 5), "float32")
    of_the_loss[:, 0] = 2 * (ops.convert_to_numpy(analysis.predictions) - y) / y.size
    found = record.weight_gradients(carry.backward(ops.array(of_the_loss)))
    assert_close(numbers(found), autodiff(compiled(network), x, y), 0.05)

    movement = rng.normal(size=record.z.shape).astype("float32")
    moved, at_gates = numbers(
        [carry.forward(ops.array(movement)), carry.backward(ops.array(at_outputs))]
    )
    assert np.sum(moved * at_outputs) == pytest.approx(np.sum(movement * at_gates), rel=1e-4)
