import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.decorrelation import ROWS
from keras_es.rules.conv import PlainConvRule
from keras_es.strategies import OpenES, PerExampleES
from tests import reference
from tests.helpers import (
    Descent,
    assert_close,
    autodiff,
    compiled,
    cosine,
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
    # Five pairs are too few to fit the last layer. Probes of a squared error are exact.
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


def first_move(network, x, y, optimizer, **options):
    """What one step takes from the first kernel, and that layer's gradient."""
    model = compiled(network, PerExampleES(sigma=0.02, **options), optimizer=optimizer)
    before, gradient = network.get_weights(), autodiff(model, x, y)
    model.train_on_batch(x, y)
    move = before[0] - network.get_weights()[0]
    network.set_weights(before)
    return move, gradient[: len(network.layers[0].weights)]


def sampled_patches(layer, x, patches):
    """The sample of `patches` along which the layer's estimate is damped."""
    positions = {id(variable): index for index, variable in enumerate(layer.weights)}
    (rows,) = numbers([PlainConvRule(layer, positions).some_inputs(ops.array(x), ROWS)])
    rows = rows[:, :-1] if layer.use_bias else rows
    is_patch = (rows[:, None, None] == patches.reshape(len(x), -1, rows.shape[1])).all(-1)
    assert is_patch.any((1, 2)).all()
    assert is_patch.any((0, 2)).all()  # every example gives one
    return rows


@pytest.mark.parametrize("followers", [layers.MaxPool1D, layers.GlobalMaxPool1D, layers.Identity])
def test_credit_on_feature_maps_is_the_gradient_where_patches_are_orthogonal(followers):
    rng = np.random.default_rng(0)
    x = 30 * np.linalg.qr(rng.normal(size=(16, 4, 4))).Q.reshape(16, 16, 1).astype("float32")
    body = [layers.Conv1D(3, 4, 4, use_bias=False), layers.ReLU(), followers(), layers.Flatten()]
    network = keras.Sequential([keras.Input((16, 1)), *body, layers.Dense(1, trainable=False)])
    move, gradient = first_move(network, x, x[:, 0], Descent(1.0), population_size=4096)
    assert_close([move], reference.decorrelated(sampled_patches(body[0], x, x), *gradient), 0.1)


def test_a_convolution_learns_more_from_a_step_where_decorrelation_acts():
    rng = np.random.default_rng(0)
    x, y = (rng.normal(size=shape).astype("float32") for shape in [(32, 4, 4, 16), (32, 1)])
    body = [layers.Conv2D(4, 3, activation="relu"), layers.MaxPool2D(), layers.Flatten()]
    network = keras.Sequential([keras.Input((4, 4, 16)), *body, layers.Dense(1)])
    on_maps, gradient = first_move(network, x, y, Descent(1.0))
    under_sgd, _ = first_move(network, x, y, keras.optimizers.SGD(1.0))
    turned_off, _ = first_move(network, x, y, Descent(1.0), decorrelate=False)
    patches = np.stack([x[:, i : i + 3, j : j + 3] for i in (0, 1) for j in (0, 1)], 1)
    wanted = reference.decorrelated(sampled_patches(body[0], x, patches), *gradient)[0]
    assert cosine(on_maps, wanted) > max(0.7, cosine(on_maps, gradient[0]))
    assert cosine(under_sgd, gradient[0]) < 0.4
    assert_close([turned_off], [under_sgd])


@pytest.mark.parametrize(("optimizer", "credited"), [("adam", True), ("sgd", False)])
def test_a_convolution_before_a_batch_norm_is_credited_where_it_is_decorrelated(
    optimizer, credited
):
    body = [layers.Conv1D(2, 2), layers.BatchNormalization(), layers.Conv1D(3, 3), layers.Flatten()]
    model = compiled(keras.Sequential([keras.Input((4, 1)), *body]), optimizer=optimizer)
    x, y = regression_data()
    prepare(model, ops.array(x[..., None]), ops.array(y))
    assert summary_of(model).count("credited per example") == 2 * credited


@pytest.mark.parametrize(
    ("make_body", "sides"),
    [
        (lambda: [layers.Conv1D(2, 3, 2, "causal"), layers.GlobalMaxPool1D()], (None,)),
        (lambda: [layers.Conv2D(2, 2, dtype="mixed_float16"), layers.MaxPool2D()], (6, 6)),
        (lambda: [layers.Conv3D(2, 2, 2), layers.Conv3D(2, 2, dilation_rate=2)], (6, 6, 6)),
    ],
    ids=["any length", "float16", "three sides"],
)
def test_feature_maps_are_credited_in_batches_of_any_shape(make_body, sides):
    body = make_body()
    network = keras.Sequential([keras.Input((*sides, 1)), *body, layers.Flatten(), layers.Dense(1)])
    model, rng = compiled(network, PerExampleES(population_size=8)), np.random.default_rng(0)
    shapes = [(size, *(side or size for side in sides), 1) for size in (8, 5, 7)]
    batches = ((rng.random(shape, "float32"), np.ones((shape[0], 1))) for shape in shapes)
    before = body[0].kernel.numpy()
    model.fit(batches, steps_per_epoch=3, shuffle=False, verbose=0)
    assert model.optimizer.iterations.numpy() == 3
    assert np.all(body[0].kernel.numpy() != before)
