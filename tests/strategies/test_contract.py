"""What must hold for every strategy."""

import dataclasses

import keras
import numpy as np
import pytest
from keras import ops

from keras_es.schedules import StepDecay
from tests.helpers import (
    assert_close,
    assert_identical,
    autodiff,
    class_data,
    compiled,
    cosine,
    every_strategy,
    mean_estimate,
    numbers,
    regression_data,
    small_network,
    unshaped,
)

pytestmark = every_strategy


@pytest.mark.parametrize(("head", "rank"), [(None, None), ("softmax", None), ("softmax", 1)])
def test_the_mean_estimate_is_the_gradient(make_strategy, head, rank):
    x, y = class_data()
    model = compiled(
        small_network(head=head),
        unshaped(make_strategy, population_size=256, sigma=0.01, noise_rank=rank),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=head is None),
    )
    for got, want in zip(mean_estimate(model, x, y, steps=200), autodiff(model, x, y), strict=True):
        assert cosine(got, want) > 0.95
        assert np.linalg.norm(got) == pytest.approx(np.linalg.norm(want), rel=0.15)


def test_the_chunk_size_changes_the_estimate_by_rounding_only(make_strategy):
    network, data = small_network(), regression_data()
    estimates = []
    for size in (2, 6, 1000):
        model = compiled(network, make_strategy(population_size=14, chunk_size=size))
        estimates.append(numbers(model.estimate_gradient(*data, step=3)))
    for estimate in estimates[1:]:
        assert_close(estimate, estimates[0])


def test_one_seed_gives_the_same_weights_and_another_gives_others(make_strategy):
    def train(seed):
        keras.utils.set_random_seed(0)
        model = compiled(strategy=make_strategy(), seed=seed)
        model.fit(*regression_data(), batch_size=8, epochs=2, verbose=0)
        return model.network.get_weights()

    first = train(5)
    assert_identical(first, train(5))
    assert all((a != b).any() for a, b in zip(first, train(6), strict=True))


@pytest.mark.parametrize("population_size", [16, 512])
def test_the_defaults_converge(make_strategy, population_size):
    x, y = class_data(256)
    model = compiled(
        small_network(head="softmax"),
        make_strategy(population_size=population_size),
        optimizer=keras.optimizers.Adam(0.01),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    assert model.fit(x, y, epochs=50, verbose=0).history["accuracy"][-1] > 0.93


def test_a_constant_score_gives_a_zero_estimate(make_strategy):
    model = compiled(strategy=make_strategy(), loss=lambda y, p: 0 * p[:, 0] + 0.3)
    assert not any(part.any() for part in numbers(model.estimate_gradient(*regression_data())))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_candidate_that_is_not_finite_counts_as_the_worst(make_strategy, bad):
    # The loss falls toward a cliff at 0, so only the cliff can push the weight down.
    network = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    network.set_weights([np.zeros((1, 1))])
    model = compiled(
        network, make_strategy(), loss=lambda y, p: ops.where(p > 0, bad, -p)[:, 0], optimizer="sgd"
    )
    model.train_on_batch(np.ones((4, 1)), np.ones((4, 1)))
    assert -np.inf < network.get_weights()[0].item() < 0


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_batch_with_nothing_finite_changes_nothing_and_is_reported(make_strategy, jit_compile):
    network = keras.Sequential([small_network(), keras.layers.BatchNormalization()])
    optimizer = keras.optimizers.AdamW(use_ema=True)
    model = compiled(network, make_strategy(), optimizer=optimizer, jit_compile=jit_compile)
    x, y = regression_data()
    model.train_on_batch(x, y)
    before = numbers(network.variables + optimizer.variables)
    with pytest.warns(RuntimeWarning, match="Skipped 1 step.*finite"):
        model.train_on_batch(x * np.nan, y)
    assert_identical(before, numbers(network.variables + optimizer.variables))
    model.train_on_batch(x, y)
    assert optimizer.iterations.numpy() == 2


def test_an_update_that_overflows_is_skipped(make_strategy):
    model = compiled(strategy=unshaped(make_strategy), optimizer=keras.optimizers.SGD(3e38))
    x, y = regression_data()
    before = model.network.get_weights()
    with pytest.warns(RuntimeWarning, match="Skipped 2 step.*learning rate"):
        model.fit(x, 100 * y, batch_size=8, verbose=0)
    assert_identical(before, model.network.get_weights())


def test_frozen_layers_stay_bit_identical_across_compiles(make_strategy):
    network, data = small_network(), regression_data()
    model = compiled(network, make_strategy())
    for frozen, thawed in (network.layers, network.layers[::-1]):
        frozen.trainable, thawed.trainable = False, True
        model.compile(keras.optimizers.AdamW(weight_decay=0.1), "mse")
        still, moving = frozen.get_weights(), thawed.get_weights()
        model.fit(*data, verbose=0)
        assert_identical(still, frozen.get_weights())
        assert (moving[0] != thawed.get_weights()[0]).any()


def test_the_config_restores_the_strategy(make_strategy):
    strategy = make_strategy(population_size=np.int64(6), sigma=StepDecay(0.2, 0.5), noise_rank=2)
    again = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(strategy))
    assert again.sigma.get_config() == strategy.sigma.get_config()
    assert dataclasses.replace(again, sigma=strategy.sigma) == strategy


def test_arguments_cannot_change_under_a_compiled_step(make_strategy):
    with pytest.raises(AttributeError):
        make_strategy().sigma = 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("population_size", 7),
        ("population_size", 0),
        ("population_size", 8.5),
        ("sigma", 0),
        ("sigma", -0.1),
        ("sigma", float("nan")),
        ("sigma", "0.1"),
        ("sigma", keras.optimizers.schedules.ExponentialDecay(0.0, 10, 0.5)),
        ("noise_rank", 0),
        ("chunk_size", 0),
        ("distribution", "uniform"),
    ],
)
def test_a_bad_argument_is_named(make_strategy, name, value):
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
        make_strategy(**{name: value})
