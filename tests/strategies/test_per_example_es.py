import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.strategies import OpenES, PerExampleES
from tests import reference
from tests.helpers import (
    assert_close,
    autodiff,
    compiled,
    cosine,
    mean_estimate,
    numbers,
    prepare,
    regression_data,
    small_network,
    summary_of,
    unshaped,
)


def numpy_estimate(strategy, weights, x, y, activation):
    inputs = [x, activation(x @ weights[0] + weights[1])]
    pre = [inputs[0] @ weights[0] + weights[1], inputs[1] @ weights[2] + weights[3]]
    rows = [np.c_[layer_input, np.ones(len(x))] for layer_input in inputs]
    sigmas = [
        strategy.sigma * share * min(z.std(), 1) / np.sqrt(np.mean(np.sum(r**2, 1)))
        for share, z, r in zip((1, 0.4 * (3 / 5) ** (1 / 3)), pre, rows, strict=True)
    ]
    pairs = strategy.population_size // 2
    totals = [np.zeros((5, 5)), np.zeros((6, 3))]
    for pair in range(pairs):
        drawn = reference.direction(1, 0, pair, weights, strategy.distribution, strategy.noise_rank)
        steps = [sigmas[i // 2] * e for i, e in enumerate(drawn)]
        plus, minus = (
            reference.squared_errors(
                [w + sign * s for w, s in zip(weights, steps, strict=True)], x, y, activation
            )
            for sign in (1, -1)
        )
        noise, sigma = np.vstack(drawn[:2]), sigmas[0]
        for i, (row, z) in enumerate(zip(rows[0], pre[0], strict=True)):
            seen = row @ noise
            moved = activation(z + sigma * seen) != activation(z - sigma * seen)
            credit = (plus[i] - minus[i]) / 2 * seen * moved
            totals[0] += np.outer(row, credit) / (sigma * row @ row * pairs * len(x))
    # The last layer is probed, and probes of a squared error are exact.
    totals[1] = rows[1].T @ (2 * (pre[1] - y) / y.size)
    return [part for total in totals for part in (total[:-1], total[-1])]


@pytest.mark.parametrize(
    ("activation", "numpy_activation", "options"),
    [
        ("tanh", np.tanh, {"distribution": "gaussian", "chunk_size": 4}),
        ("relu", lambda z: np.maximum(z, 0), {"noise_rank": 2}),
        (ops.sign, np.sign, {"chunk_size": 2}),
    ],
)
def test_a_step_equals_a_numpy_loop(activation, numpy_activation, options):
    x, y = regression_data()
    strategy = PerExampleES(population_size=10, sigma=0.5, **options)
    xla = {"jit_compile": "auto"} if activation == "relu" else {}
    model = compiled(
        small_network(activation), strategy, optimizer=keras.optimizers.SGD(1.0), **xla
    )
    before = model.network.get_weights()
    model.train_on_batch(x, y)
    moves = [b - a for b, a in zip(before, model.network.get_weights(), strict=True)]
    assert moves[0].any()
    assert_close(moves, numpy_estimate(strategy, before, x, y, numpy_activation))


def test_one_estimate_is_far_better_than_open_es_from_as_many_candidates():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 100)).astype("float32"), rng.normal(size=(64, 1)).astype("float32")
    network = keras.Sequential(
        [keras.Input((100,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1)]
    )
    cosines = {}
    for make in (OpenES, PerExampleES):
        model = compiled(network, unshaped(make, population_size=64, sigma=0.01))
        cosines[make] = cosine(numbers(model.estimate_gradient(x, y))[0], autodiff(model, x, y)[0])
    assert cosines[PerExampleES] > 0.6
    assert cosines[OpenES] < 0.25


def test_one_bad_example_does_not_stop_the_others_from_training():
    x, y = regression_data()
    spoilt = x.copy()
    spoilt[0] = np.nan
    model = compiled(strategy=PerExampleES(population_size=2048, sigma=0.05))
    estimate = numbers(model.estimate_gradient(spoilt, y))
    for got, want in zip(estimate, autodiff(model, x[1:], y[1:]), strict=True):
        assert cosine(got, want) > 0.95


@pytest.mark.parametrize(("optimizer", "credited"), [("adam", 3), ("sgd", 1)])
def test_layers_before_a_batch_norm_are_credited_where_they_are_decorrelated(optimizer, credited):
    body = [layers.Dense(2, "tanh"), layers.Dense(2), layers.BatchNormalization(), layers.Dense(3)]
    model = compiled(keras.Sequential([keras.Input((4,)), *body]), optimizer=optimizer)
    prepare(model, *regression_data())
    assert summary_of(model).count("credited per example") == credited


def test_a_last_layer_learns_from_examples_far_from_the_jump_of_their_score():
    """For a step at the distance d, the mean gradient is E[1 / (2 s) if s > d], over reaches s."""
    distances = np.float32([0.1, 0.1, 1.0, 3.0])
    x = np.tile(np.eye(4, dtype="float32"), (500, 1))
    network = keras.Sequential([keras.Input((4,)), layers.Dense(1, use_bias=False)])
    network.set_weights([-distances[:, None]])
    strategy = PerExampleES(population_size=16, sigma=0.3)
    model = compiled(
        network, strategy, loss=None, fitness=lambda _, p: ops.cast(p[:, 0] > 0, "float32")
    )
    (found,) = mean_estimate(model, x, np.zeros(len(x)), steps=10)

    uniform = np.random.default_rng(0).random(10**6)
    reaches = 0.3 * min(distances.std(), 1) * 2.5 * np.sqrt(uniform / (1 - uniform))
    wanted = [np.mean((reaches > d) / (2 * reaches)) / 4 for d in distances]
    np.testing.assert_allclose(-found.ravel(), wanted, rtol=0.2)
