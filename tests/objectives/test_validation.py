"""A score of whole batches covers the whole validation set."""

import keras
import numpy as np
import pytest
from keras import ops

from keras_es.fitness import Minimize, NumPy
from keras_es.strategies import OpenES
from tests.helpers import compiled

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 1)).astype("float32")
Y = (X + RNG.normal(size=X.shape) > 0).astype("float32")
WEIGHTS = RNG.uniform(0.1, 2, 60).astype("float32")
TOP = 20


def in_numpy(y, p, sample_weight=None):
    """The precision among the highest predictions."""
    top = np.argsort(-p[:, 0])[:TOP]
    return np.average(y[top, 0], weights=None if sample_weight is None else sample_weight[top])


def in_ops(y, p, sample_weight=None):
    top = ops.top_k(p[:, 0], TOP)[1]  # which fails on a smaller batch
    weights = ops.ones(TOP) if sample_weight is None else ops.take(sample_weight, top)
    return ops.sum(ops.take(y[:, 0], top) * weights) / ops.sum(weights)


def scored(fitness, shape=(1,), **options):
    """Its predictions are its inputs."""
    network = keras.Sequential(
        [keras.Input(shape), keras.layers.Dense(1, kernel_initializer="ones")]
    )
    strategy, optimizer = OpenES(population_size=2), keras.optimizers.SGD(0.0)
    return compiled(network, strategy, fitness=fitness, optimizer=optimizer, **options)


def batches(size):
    return ((X[i : i + size], Y[i : i + size], WEIGHTS[i : i + size]) for i in range(0, 60, size))


@pytest.mark.parametrize(("fitness", "steps"), [(in_ops, 2), (NumPy(in_numpy), 1)])
def test_neither_the_batch_size_nor_the_form_of_the_data_matters(fitness, steps):
    import tensorflow as tf

    model = scored(fitness, steps_per_execution=steps)
    wanted = pytest.approx([np.mean(WEIGHTS * (X - Y)[:, 0] ** 2), in_numpy(Y, X, WEIGHTS)], 1e-5)
    dataset = tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS)).batch(8)
    assert model.evaluate(X, Y, 8, 0, WEIGHTS) == wanted
    assert model.evaluate(dataset, verbose=0) == wanted
    assert model.evaluate(batches(8), verbose=0) == wanted
    assert float(model.get_metrics_result()["fitness"]) == pytest.approx(in_numpy(Y, X, WEIGHTS))
    part = model.evaluate(X, Y, 8, 0, WEIGHTS, steps=4)
    assert part[1] == pytest.approx(in_numpy(Y[:32], X[:32], WEIGHTS[:32]))


def test_callbacks_see_the_score_of_the_whole_set():
    model, seen = scored(Minimize(in_ops), loss=None, steps_per_execution=2), []
    watch = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: seen.append(dict(logs)))
    options = {"validation_data": (X, Y), "validation_batch_size": 15, "callbacks": [watch]}
    model.fit(X, Y, 30, epochs=2, shuffle=False, **options)
    halves = np.mean([in_numpy(Y[:30], X[:30]), in_numpy(Y[30:], X[30:])])
    assert [logs["val_fitness"] for logs in seen] == pytest.approx([-in_numpy(Y, X)] * 2)
    assert -seen[0]["fitness"] == pytest.approx(halves) != in_numpy(Y, X)
    assert model.test_on_batch(X, Y) == pytest.approx(-in_numpy(Y, X))


def test_values_that_depend_on_other_examples_are_of_the_whole_set():
    model = scored(NumPy(lambda y, p: y * (p - p.mean())), loss=None)
    assert model.evaluate(X, Y, 10, 0) == pytest.approx(np.mean(Y * (X - X.mean())), 1e-5)


def test_a_mean_over_examples_has_a_running_value():
    model, seen = scored(NumPy(lambda y, p: y * p), loss=None), []
    watch = keras.callbacks.LambdaCallback()
    watch.on_test_batch_end = lambda _, logs: seen.append(logs["fitness"])
    wanted = [np.average((X * Y)[:n, 0], weights=WEIGHTS[:n]) for n in (30, 60)]
    assert model.evaluate(X, Y, 30, 0, WEIGHTS, callbacks=[watch]) == pytest.approx(wanted[1], 1e-5)
    assert seen == pytest.approx(wanted, 1e-5)


def test_batches_that_cannot_be_joined_are_reported():
    model = scored(NumPy(lambda y, p: p.max()), shape=(None, 1), loss=None)
    ragged = ((np.full((2, n, 1), n, "float32"),) * 2 for n in (1, 2))
    with pytest.warns(UserWarning, match="Pad all batches to one shape"):
        assert model.evaluate(ragged, verbose=0) == 1.5
