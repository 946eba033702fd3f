"""Each example's share in a score of the whole batch."""

import keras
import numpy as np
import pytest
from keras import layers, ops
from scipy.special import expit
from sklearn.metrics import f1_score

from keras_es import fitness
from keras_es.strategies import Layerwise, OpenES, PerExampleES
from tests.helpers import compiled, cosine, fit_steps, mean_estimate, regression_data, summary_of
from tests.strategies.test_projections import prepared

on_shares = pytest.mark.parametrize("make_strategy", [PerExampleES, Layerwise])


def correlation(y, predictions):
    a, b = y - ops.mean(y), predictions - ops.mean(predictions)
    return ops.sum(a * b) / ops.sqrt(ops.sum(a * a) * ops.sum(b * b))


def linear(activation=None):
    return keras.Sequential([keras.Input((4,)), layers.Dense(1, activation)])


@on_shares
def test_the_mean_estimate_is_the_slope_of_a_correlation(make_strategy):
    x, y = regression_data(64)
    network = linear()
    kernel = 20 * network.get_weights()[0].astype("float64")  # so that the smoothing is slight
    network.set_weights([kernel, np.zeros(1)])
    model = compiled(network, make_strategy(), loss=None, fitness=correlation)
    found = mean_estimate(model, x, y[:, :1])[0][:, 0]

    def score(moved):
        return np.corrcoef(x @ moved, y[:, 0])[0, 1]

    steps = 1e-4 * np.eye(4)
    wanted = np.array([score(kernel[:, 0] - e) - score(kernel[:, 0] + e) for e in steps]) / 2e-4
    assert cosine(found, wanted) > 0.98
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(wanted), rel=0.15)
    assert "each example's share in it is found" in summary_of(model)


@on_shares
def test_f1_recovers_from_a_start_that_is_sure_and_wrong(make_strategy):
    x = regression_data(64)[0]
    y, network = (x[:, :1] > 0.5).astype("float32"), linear("sigmoid")
    network.set_weights([np.zeros((4, 1)), np.array([-30.0])])  # no nearby probe changes F1
    score, optimizer = keras.metrics.F1Score(threshold=0.5), keras.optimizers.Adam(0.5)
    model = compiled(network, make_strategy(), loss=None, fitness=score, optimizer=optimizer)
    fit_steps(model, 150, x, y)
    kernel, bias = network.get_weights()
    assert f1_score(y, expit(x @ kernel + bias) > 0.5) > 0.9


def test_a_numpy_function_of_the_batch_trains_by_shares():
    x, y = regression_data(32)
    score = fitness.NumPy(lambda y, predictions: np.corrcoef(y.ravel(), predictions.ravel())[0, 1])
    optimizer = keras.optimizers.Adam(0.1)
    model = compiled(
        linear(), PerExampleES(), loss=None, fitness=score, optimizer=optimizer, jit_compile="auto"
    )
    fit_steps(model, 100, x, y[:, :1])
    assert np.corrcoef(model.predict_on_batch(x)[:, 0], y[:, 0])[0, 1] > 0.95


def test_auto_searches_the_weights_or_the_outputs_whichever_are_fewer():
    x, y = regression_data(6)
    few = prepared(linear(), x, y[:, :1], loss=None, fitness=correlation)
    assert isinstance(few.strategy, OpenES)
    assert "6 outputs. The 5 weights are fewer" in summary_of(few)
    many = prepared(linear(ops.sign), x[:5], y[:5, :1], loss=None, fitness=correlation)
    assert isinstance(many.strategy, PerExampleES)


def test_a_last_layer_of_unknown_range_falls_back_to_open_es_with_the_reason():
    x, y = regression_data()
    network = keras.Sequential([keras.Input((4,)), layers.Dense(20), layers.PReLU(name="bent")])
    options = {"loss": None, "fitness": correlation}
    model = prepared(network, x, y[:, :1], **options)
    assert isinstance(model.strategy, OpenES)
    assert "last layer 'bent' have no known range" in summary_of(model)
    with pytest.raises(ValueError, match=r"'bent' have no known range.*Use `OpenES`"):
        prepared(network, x, y[:, :1], "layerwise", **options)


def test_a_huge_offset_and_a_failed_example_leave_a_correlation_to_learn():
    x, y = regression_data(32)

    def score(y, predictions):
        values = np.full(len(y), 1e9 + np.corrcoef(y.ravel(), predictions.ravel())[0, 1])
        return np.where(y[:, 0] == y.max(), np.nan, values)

    options = {"loss": None, "fitness": fitness.NumPy(score), "jit_compile": "auto"}
    model = compiled(linear(), PerExampleES(), optimizer=keras.optimizers.Adam(0.1), **options)
    fit_steps(model, 100, x, y[:, :1])
    assert np.corrcoef(model.predict_on_batch(x)[:, 0], y[:, 0])[0, 1] > 0.95
