"""Where a score is probed, and which layers may have a feedback matrix."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core import Batch
from keras_es.graph.agreement import sign_agreement
from keras_es.graph.ends import EndFinder, NoEnds
from keras_es.graph.network import PureNetwork
from keras_es.strategies import PerExampleES
from tests.families import chain, floats
from tests.helpers import compiled, prepare, summary_of


class Scale(keras.Layer):
    def build(self, shape):
        self.factor = self.add_weight((), "ones")

    def call(self, x):
        return self.factor * x


class Bounded(Scale):
    def call(self, x):
        return ops.tanh(self.factor * x)


def finder_for(network, x):
    return EndFinder(PureNetwork(network), Batch(ops.convert_to_tensor(x)))


def residual():
    inputs = keras.Input((3,))
    hidden = layers.Dense(2, "tanh", name="a")(layers.Dense(4)(inputs))
    return keras.Model(inputs, hidden + layers.Dense(2, name="b")(hidden)), floats(3)


def frozen_tail():
    body = layers.Dense(3), layers.Dense(3, "relu", name="a"), layers.Dense(2, trainable=False)
    return chain(floats(3), *body, layers.Activation(ops.round))


@pytest.mark.parametrize(
    ("make", "wanted"),
    [
        (residual, {"a", "b"}),
        (frozen_tail, {"a"}),
        (lambda: chain(floats(3), layers.Dense(3), Scale(name="a"), layers.Softmax()), {"a"}),
        (lambda: chain(floats(3), layers.Dense(3), layers.LayerNormalization(name="a")), {"a"}),
        (lambda: chain(floats(3), layers.Dense(3, "sigmoid", lora_rank=1, name="a")), {"a"}),
    ],
    ids=["residual", "frozen tail", "affine", "normalisation", "LoRA"],
)
def test_the_ends_are_the_last_layers_that_all_weights_act_through(make, wanted):
    assert {layer.name for layer in finder_for(*make()).find().layers} == wanted


def test_units_are_replaced_in_front_of_a_distributed_activation():
    finder = finder_for(*chain(floats(3, 2), layers.TimeDistributed(layers.Dense(2, "tanh"))))
    units = 5 * floats(3, 2)
    found = finder.predict(finder.find(), [ops.array(units)])
    np.testing.assert_allclose(found, np.tanh(units), atol=1e-6)


@pytest.mark.parametrize("make_last", [Bounded, lambda: layers.GRU(2)], ids=["custom", "GRU"])
def test_a_layer_that_may_bound_its_outputs_is_no_end(make_last):
    with pytest.raises(NoEnds, match="no known range"):
        finder_for(*chain(floats(3, 2), layers.Dense(2), make_last())).find()


def test_the_agreement_is_that_of_all_pairs_of_different_examples():
    changes = np.random.default_rng(0).normal(0.5, 1, (7, 3))
    products = [a * b for i, a in enumerate(changes) for b in changes[:i]]
    assert sign_agreement(changes) == pytest.approx(np.sum(products) / np.abs(products).sum())


@pytest.mark.parametrize(
    ("join", "mapped"),
    [
        (lambda a, b: ops.relu(a + b), {"first", "a", "b"}),
        (lambda a, b: ops.sigmoid(a) * b, {"b"}),
        (lambda a, b: ops.square(a - b), set()),
        (lambda a, b: ops.sum(a * b, 1, keepdims=True), set()),
    ],
    ids=["sum", "gate", "distance", "dot product"],
)
@pytest.mark.parametrize("batch_size", [1, 32])
def test_only_a_layer_that_acts_alike_on_all_examples_has_a_map(join, mapped, batch_size):
    inputs = keras.Input((3,))
    a = layers.Dense(70, name="a")(layers.Dense(70, "relu", name="first")(inputs))
    network = keras.Model(inputs, layers.Dense(1)(join(a, layers.Dense(70, name="b")(inputs))))
    x = np.random.default_rng(0).normal(size=(batch_size, 3)).astype("float32")
    model = prepare(compiled(network, PerExampleES(population_size=4)), x, x[:, :1])
    lines = dict(line.strip().split(" (Dense): ") for line in summary_of(model).splitlines()[-4:])
    assert {name for name, text in lines.items() if "by a feedback matrix" in text} == mapped
    if "a" not in mapped:
        assert "no feedback matrix, since its effect on dense" in lines["a"]
        assert "no feedback matrix, since it acts through a," in lines["first"]
