"""The compiled loss, in all the forms that Keras takes it."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.core import Batch
from keras_es.core.compat import Scope
from keras_es.core.trees import to_tensors
from keras_es.strategies import OpenES, PerExampleES
from tests import families
from tests.helpers import (
    assert_agrees_with_autodiff,
    assert_close,
    class_data,
    compiled,
    every_evaluator,
    fit_steps,
    regression_data,
    small_network,
    unshaped,
)


@pytest.mark.parametrize(
    "reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight", None]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_each_example_gets_its_own_part_of_a_masked_sequence_loss(reduction, weighted):
    network, x = families.chain(families.tokens(), layers.Embedding(5, 3, mask_zero=True))
    rng = np.random.default_rng(0)
    y, weights = rng.integers(0, 3, x.shape), rng.uniform(size=x.shape) if weighted else None
    loss = keras.losses.SparseCategoricalCrossentropy(True, ignore_class=2, reduction=reduction)
    model = compiled(network, loss=loss, loss_weights=0.5)
    batch = Batch(*to_tensors((x, y, weights)))
    with Scope(lambda variable: None):
        predictions = model(batch.x)
        total = float(model._as_compiled().loss.total(batch, predictions))
        values = ops.convert_to_numpy(model._as_compiled().loss.per_example(batch, predictions))
    logits = ops.convert_to_numpy(predictions)
    terms = np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, y[..., None], -1)[..., 0]
    parts = (terms * (x != 0) * (y != 2) * (weights if weighted else 1)).sum(1)
    np.testing.assert_allclose(values, total * len(x) * parts / parts.sum(), rtol=1e-4)


@every_evaluator
def test_several_outputs_with_weights_of_every_kind(make_strategy):
    inputs = keras.Input((4,))
    hidden = layers.Dense(3, "tanh")(inputs)
    heads = {"size": layers.Dense(3)(hidden), "kind": layers.Dense(3, "softmax")(hidden)}
    (x, size), (_, kind) = regression_data(), class_data()
    y, ramp = {"size": size, "kind": kind}, np.linspace(0, 2, 16, dtype="float32")
    weights = {"size": ramp, "kind": 2 - ramp}
    settings = {
        "loss": {"size": "mae", "kind": "sparse_categorical_crossentropy"},
        "loss_weights": {"size": 2.0, "kind": 0.5},
        "metrics": {"kind": ["accuracy"]},
    }
    network = keras.Model(inputs, heads)
    strategy = unshaped(make_strategy, population_size=512, sigma=0.01)
    model = compiled(network, strategy, **settings)
    assert_agrees_with_autodiff(model, x, y, weights)
    network.compile(**settings, run_eagerly=True)
    wanted = network.test_on_batch(x, y, weights, return_dict=True)
    logs = model.train_on_batch(x, y, weights, return_dict=True)
    assert {name: logs[name] for name in wanted} == pytest.approx(wanted, rel=1e-4)


def test_class_weight_acts_as_the_sample_weights_that_it_stands_for():
    x, y = class_data()
    results = []
    for weights in (
        {"class_weight": {0: 0, 1: 1, 2: 5}},
        {"sample_weight": np.take([0, 1, 5.0], y)},
    ):
        keras.utils.set_random_seed(0)
        model = compiled(small_network(head="softmax"), loss="ce", optimizer="sgd")
        model.fit(x, y, shuffle=False, verbose=0, **weights)
        results.append(model.network.get_weights())
    assert_close(*results, tolerance=1e-5)


def test_a_networks_own_compute_loss_is_what_trains():
    class Pulled(keras.Sequential):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return super().compute_loss(x, y, y_pred, sample_weight) + ops.mean(y_pred) * 10

    network, (x, y) = Pulled(small_network().layers), regression_data()
    model = compiled(network)
    predictions = network.predict(x, verbose=0)
    wanted = np.mean((predictions - y) ** 2) + 10 * predictions.mean()
    assert model.train_on_batch(x, y) == pytest.approx(wanted, rel=1e-4)
    assert type(model.strategy) is OpenES
    assert (network.get_weights()[-1] < 0).all()  # the targets alone would raise these biases


def test_add_loss_alone_needs_no_labels():
    network, x = families.chain(families.floats(3), layers.Dense(2), families.Pull())
    model = compiled(network, loss=None, optimizer=keras.optimizers.Adam(0.05))
    fit_steps(model, 80, x)
    np.testing.assert_allclose(network.predict(x, verbose=0).mean(0), 1, atol=0.1)


@every_evaluator
def test_the_logged_loss_holds_the_penalties(make_strategy):
    network, x = families.penalties()
    y = np.zeros_like(network(x))
    network.compile(loss="mse", run_eagerly=True)
    wanted = network.test_on_batch(x, y)
    logged = compiled(network, make_strategy()).train_on_batch(x, y)
    assert logged == pytest.approx(wanted, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_the_default_sigma_suits_targets_of_any_size(scale):
    x, y = regression_data(64)
    network = small_network("relu")
    network.layers[1].kernel.assign(network.layers[1].kernel * scale)
    model = compiled(network, PerExampleES(population_size=256))
    # Noise of the default size smooths the kinks of a ReLU.
    assert_agrees_with_autodiff(model, x, y * scale, bias=0.15)
