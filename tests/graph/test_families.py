"""Every family of layer, under every kind of strategy, against plain Keras."""

import itertools

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.strategies import Layerwise, OpenES, PerExampleES
from keras_es.strategies.per_example import estimator
from tests import families, reference
from tests.helpers import (
    Noting,
    assert_agrees_with_autodiff,
    assert_close,
    assert_unbiased,
    autodiff,
    compiled,
    cosine,
    every_evaluator,
    fit_steps,
    flat,
    loss_function,
    mean_estimate,
    numbers,
    regression_data,
    sized,
    small_network,
    unshaped,
    whole_model,
)

TARGETS = np.random.default_rng(1).normal(1, 1, (families.COUNT, 2)).astype("float32")


@pytest.mark.parametrize("family", families.FAMILIES)
def test_open_es_scores_candidates_as_keras_does(family):
    network, x = family()
    model = compiled(network, OpenES(population_size=8, sigma=0.05, shaping=None))
    estimate = numbers(model.estimate_gradient(x, TARGETS, step=0))
    loss, weights = loss_function(model, x, TARGETS), numbers(network.trainable_variables)
    wanted = [np.zeros_like(weight) for weight in weights]
    for pair in range(4):
        noise = reference.direction(1, 0, pair, weights)
        plus, minus = (
            float(loss([np.float32(w + s * e) for w, e in zip(weights, noise, strict=True)]))
            for s in (0.05, -0.05)
        )
        for total, e in zip(wanted, noise, strict=True):
            total += (plus - minus) * e / (8 * 0.05)
    assert_close([flat(estimate)], [flat(wanted)])


class NotingAsSGD(Noting, keras.optimizers.SGD):
    """SGD gets the estimate as it is."""

    def __init__(self):
        keras.optimizers.SGD.__init__(self)


def updates(family, strategy, optimizer):
    """A function that makes a training step and gives what the optimizer got; and the gradient."""
    network, x = family()
    model = compiled(network, strategy, optimizer=optimizer)

    def update(_=None):
        model.train_on_batch(x, TARGETS)
        return numbers(optimizer.latest)

    update()
    return update, autodiff(model, x, TARGETS), network


@pytest.mark.parametrize("make_strategy", [PerExampleES, Layerwise])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_mean_update_under_sgd_is_the_gradient(make_strategy, family):
    size = 128
    if make_strategy is PerExampleES and family is families.masked_rnn:
        size = 1024  # its estimates are so noisy that 128 would take over a thousand steps
    strategy = sized(make_strategy, population_size=size, sigma=0.001)  # too small to cross a kink
    assert_unbiased(*updates(family, strategy, NotingAsSGD())[:2])


@pytest.mark.parametrize("family", families.FAMILIES)
def test_the_defaults_update_follows_the_gradient_in_every_layer(family):
    """Any other optimizer gets a biased estimate, which each layer may scale as it likes."""
    update, gradient, network = updates(family, PerExampleES(sigma=0.01), Noting())
    steps = [update() for _ in range(100)][30:]
    owners = np.array([v.path.rpartition("/")[0] for v in network.trainable_variables])
    for owner in set(owners):
        wanted, *got = (
            flat(itertools.compress(all_, owners == owner)) for all_ in (gradient, *steps)
        )
        # Only backprop may excuse a layer, and never the update that is being tested.
        if np.linalg.norm(wanted) > 0.05 * np.linalg.norm(flat(gradient)):
            assert cosine(np.mean(got, 0), wanted) > 0.5, owner


@pytest.mark.parametrize(
    "family", [families.tied_and_subclassed, families.dense_inside_loops, families.penalties]
)
def test_low_rank_noise_reaches_kernels_that_are_read_or_called_elsewhere(family):
    network, x = family()
    strategy = PerExampleES(population_size=512, sigma=0.01, noise_rank=1)
    assert_agrees_with_autodiff(compiled(network, strategy), x, TARGETS)


def lookup(z, take, index):
    return take(np.array([-1.0, 0.5, 0.0, 2.0, 1.0], "float32"), index(z, -1))[:, None] + 0 * z


@pytest.mark.parametrize(
    ("activation", "in_numpy"),
    [
        (ops.round, np.round),
        (lambda z: lookup(z, ops.take, ops.argmax), lambda z: lookup(z, np.take, np.argmax)),
    ],
    ids=["rounding", "argmax and lookup"],
)
@whole_model
def test_a_layer_with_no_gradient_follows_the_smoothed_loss(
    make_strategy, activation, in_numpy, monkeypatch
):
    monkeypatch.setattr(estimator, "_MOST_PROBED_UNITS", 0)  # so it learns from the candidates
    x, y = regression_data()
    network = small_network(activation)
    network.layers[1].trainable = False
    sigma = 0.2 if make_strategy is OpenES else 0.5
    strategy = unshaped(make_strategy, population_size=2048, sigma=sigma, distribution="gaussian")
    estimate = mean_estimate(compiled(network, strategy), x, y, steps=10)[0]

    kernel, bias, *rest = network.get_weights()
    if make_strategy is PerExampleES:
        sigma *= min((x @ kernel).std(), 1) / np.sqrt(np.mean(np.sum(x**2, 1)) + 1)
    rng, wanted = np.random.default_rng(0), np.zeros_like(kernel)
    for _ in range(10_000):
        e, f = sigma * rng.normal(size=kernel.shape), sigma * rng.normal(size=bias.shape)
        plus, minus = (
            reference.squared_errors([kernel + s * e, bias + s * f, *rest], x, y, in_numpy).mean()
            for s in (1, -1)
        )
        wanted += (plus - minus) * e / (2 * sigma**2 * 10_000)
    assert cosine(estimate, wanted) > 0.97
    assert np.linalg.norm(estimate) == pytest.approx(np.linalg.norm(wanted), rel=0.1)


@whole_model
def test_candidates_share_dropout_masks_and_steps_do_not(make_strategy):
    # The prediction is the mask, whatever the weights are.
    inputs = keras.Input((4,))
    network = keras.Model(inputs, layers.Dropout(0.5)(inputs) + 0 * layers.Dense(4)(inputs))
    model, x = compiled(network, make_strategy()), regression_data()[0]
    logs = [model.train_on_batch(x, x + 1, return_dict=True) for _ in range(3)]
    assert len({log["loss"] for log in logs}) == 3
    for log in logs:
        assert log["population_best"] == pytest.approx(log["loss"], rel=1e-6)
        assert log["population_std"] < 1e-5


def test_layers_that_were_given_one_seed_stay_in_step():
    inputs = keras.Input((4, 4, 1))
    image, mask, other = (layers.RandomFlip(seed=seed)(inputs) for seed in (3, 3, 4))
    gaps = [ops.mean(ops.abs(image - flipped), (1, 2)) for flipped in (mask, other)]
    network = keras.Model(inputs, [gaps[0], gaps[1] + 0 * layers.Dense(1)(gaps[0])])
    model = compiled(network, OpenES(population_size=2), loss=["mae", "mae"])
    zeros = np.zeros((families.COUNT, 1))
    _, same, different = model.train_on_batch(families.floats(4, 4, 1), [zeros, zeros])
    assert same == 0 < different


@every_evaluator
def test_batch_norm_statistics_advance_once_from_the_clean_pass(make_strategy):
    x, y = regression_data()
    norm = layers.BatchNormalization(momentum=0.5)
    network = keras.Sequential([small_network(), norm])
    clean = network.layers[0].predict(x, verbose=0)
    compiled(network, sized(make_strategy, population_size=4), run_eagerly=True).train_on_batch(
        x, y
    )
    statistics = numbers([norm.moving_mean, norm.moving_variance])
    assert_close(statistics, [clean.mean(0) / 2, (1 + clean.var(0)) / 2], tolerance=1e-5)


@every_evaluator
def test_a_regulariser_shrinks_its_kernel_and_a_constraint_holds(make_strategy):
    network = keras.Sequential(
        [
            keras.Input((4,)),
            layers.Dense(5, kernel_regularizer=keras.regularizers.L2(10.0)),
            layers.Dense(3, kernel_constraint="non_neg"),
        ]
    )
    before = np.linalg.norm(network.get_weights()[0])
    model = compiled(network, make_strategy(), optimizer=keras.optimizers.Adam(0.02))
    fit_steps(model, 60, *regression_data())
    assert np.linalg.norm(network.get_weights()[0]) < before / 4
    assert network.get_weights()[2].min() >= 0


@pytest.mark.parametrize(
    ("make_strategy", "policy"),
    [(OpenES, "mixed_float16"), (PerExampleES, "mixed_bfloat16"), (Layerwise, "mixed_float16")],
)
def test_mixed_precision_takes_the_step_that_float32_takes(make_strategy, policy):
    x, y = regression_data()
    moves = []
    for name in ("float32", policy):
        keras.utils.set_random_seed(0)
        keras.config.set_dtype_policy(name)
        try:
            network = small_network()
        finally:
            keras.config.set_dtype_policy("float32")
        rank = {} if make_strategy is Layerwise else {"noise_rank": 1}
        strategy = unshaped(make_strategy, sigma=0.1, **rank)
        before = network.get_weights()
        compiled(network, strategy, optimizer="sgd").train_on_batch(x, y)
        moves.append([a - b for a, b in zip(network.get_weights(), before, strict=True)])
    assert_close(*moves, tolerance=0.2)
