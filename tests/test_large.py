"""A large network's candidates run singly."""

import keras
import numpy as np
import pytest
from keras import layers

from keras_es.sampling import noise
from keras_es.sources import planning
from keras_es.strategies import OpenES
from tests.families import masked_rnn, tied_and_subclassed
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    fit_steps,
    numbers,
    prepare,
    regression_data,
    small_network,
    strategy_of,
)

SGD = keras.optimizers.SGD


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(planning, "_LARGE", 0)


@pytest.mark.parametrize("distribution", noise.DISTRIBUTIONS)
def test_a_part_of_the_noise_is_drawn_alone_with_the_same_bits(distribution):
    key, shapes = noise.key_of(3), [(5, 7), (), (70,)]
    parts = [noise.draw_part(key, shapes, index, distribution) for index in range(3)]
    assert_identical(numbers(parts), numbers(noise.draw_one(key, shapes, distribution)))


@pytest.mark.parametrize(
    ("make", "options", "momentum"),
    [
        (masked_rnn, {}, 0.0),
        (tied_and_subclassed, {"mirrored": False, "distribution": "gaussian"}, 0.5),
    ],
)
def test_its_steps_are_those_of_a_small_network(make, options, momentum, monkeypatch):
    def change():
        keras.utils.set_random_seed(0)
        network, x = make()
        network(x)
        before, rate = network.get_weights(), keras.optimizers.schedules.CosineDecay(0.1, 4)
        strategy = OpenES(population_size=4, chunk_size=2 if not options else 1, **options)
        model = compiled(network, strategy, optimizer=SGD(rate, momentum))
        fit_steps(model, 3, x, np.ones((len(x), 2), "float32"))
        assert model.optimizer.iterations.numpy() == 3
        regenerates = strategy_of(model).layout.regenerates
        return list(map(np.subtract, network.get_weights(), before)), regenerates

    wanted, regenerates = change()
    assert not regenerates
    monkeypatch.setattr(planning, "_LARGE", 0)
    got, regenerates = change()
    assert regenerates
    assert_close(got, wanted)


def test_its_estimate_is_that_of_a_small_network(monkeypatch):
    network, strategy = small_network(), OpenES(population_size=4, chunk_size=2)
    wanted = compiled(network, strategy).estimate_gradient(*regression_data(), step=0)
    monkeypatch.setattr(planning, "_LARGE", 0)
    assert_close(compiled(network, strategy).estimate_gradient(*regression_data(), step=0), wanted)


def test_half_precision_weights_come_back_bit_for_bit_and_survive_a_bad_batch(large):
    network, (x, y) = small_network(dtype="bfloat16"), regression_data()
    before, strategy = network.get_weights(), OpenES(population_size=4, chunk_size=2)
    model = compiled(network, strategy, optimizer=SGD(0.0), jit_compile=True)
    fit_steps(model, 3, x, y)
    assert_identical(network.get_weights(), before)
    model.optimizer.learning_rate = 0.1
    fit_steps(model, 1, x, y * np.nan)
    assert_identical(network.get_weights(), before)
    assert model.optimizer.iterations.numpy() == 3
    fit_steps(model, 1, x, y)
    assert (network.get_weights()[0] != before[0]).any()


def test_it_is_analysed_on_a_few_examples(large):
    sizes = []

    def note(x):
        sizes.append(x.shape[0])
        return x

    network = keras.Sequential([small_network(), layers.Lambda(note, output_shape=(3,))])
    model = compiled(network, optimizer=keras.optimizers.Adam(0.05))
    data = regression_data()
    network(data[0])
    sizes.clear()
    prepare(model, *data)
    assert set(sizes) == {3}
    fit_steps(model, 100, *data)
    assert model.evaluate(*data, verbose=0) < 0.1 * data[1].var()


def test_one_that_takes_a_single_size_of_batch_is_analysed_on_that(large):
    fixed = layers.Lambda(lambda x: keras.ops.reshape(x, (16, 3)), output_shape=(3,))
    model = compiled(keras.Sequential([small_network(), fixed]), OpenES(population_size=2))
    assert np.isfinite(model.train_on_batch(*regression_data()))


def test_a_sigma_that_rounding_would_undo_is_refused_with_one_that_works():
    def first_step(sigma):
        kernel = keras.initializers.Constant(0.3)
        dense = layers.Dense(3, use_bias=False, kernel_initializer=kernel, dtype="bfloat16")
        strategy = OpenES(population_size=4, sigma=sigma)
        model = compiled(keras.Sequential([dense]), strategy, optimizer="sgd", run_eagerly=True)
        return model.train_on_batch(*regression_data(), return_dict=True)

    # Between 1/4 and 1/2, the numbers of bfloat16 are 2**-9 apart.
    with pytest.raises(ValueError, match=r"bfloat16.*smallest that works is 0\.000986"):
        first_step(0.0009)
    assert first_step(0.000986)["population_std"] > 0
