import gymnasium
import keras
import numpy as np
import pytest
from keras import layers

from keras_es import Sparsity, Swarm
from keras_es.fitness import Gym
from keras_es.strategies import OpenES
from tests.helpers import (
    assert_close,
    assert_identical,
    compiled,
    numbers,
    regression_data,
    small_network,
)
from tests.simulation.toys import linear, recording, simulated

X, Y = regression_data(8)
TINY = OpenES(population_size=4, sigma=0.5, distribution="gaussian")


def kernels(weights):
    return np.concatenate([weight.ravel() for weight in weights if weight.ndim == 2])


def cut(weights, count):
    threshold = np.sort(np.abs(kernels(weights)))[count - 1]
    return [w * (np.abs(w) > threshold) if w.ndim == 2 else w for w in weights]


def test_steps_equal_a_numpy_loop_whenever_the_network_is_shown():
    optimizer = keras.optimizers.SGD(0.3)
    model = compiled(strategy=TINY, sparsity=Sparsity(0.6, every=3), optimizer=optimizer)
    plain, dense = compiled(strategy=TINY), model.network.get_weights()
    for step in range(7):
        if step == 5:
            model.network.set_weights(dense := small_network().get_weights())
        plain.network.set_weights(dense)
        estimate = numbers(plain.estimate_gradient(X, Y, step=step))
        dense = [w - 0.3 * g for w, g in zip(dense, estimate, strict=True)]
        dense = cut(dense, 21) if step % 3 == 2 else dense
        model.train_on_batch(X, Y)
        assert_close(model.network.get_weights(), cut(dense, 21), tolerance=1e-4)


def test_validation_callbacks_and_walkers_see_exactly_the_fraction_even_among_ties():
    frozen = layers.Dense(4, trainable=False)
    network = keras.Sequential(
        [keras.Input((4,)), frozen, layers.Dense(3, kernel_initializer="ones")]
    )
    before, seen = frozen.get_weights(), []
    options = {"optimizer": keras.optimizers.SGD(0.0), "run_eagerly": True}
    model = compiled(network, TINY, sparsity=Sparsity(0.25), swarm=Swarm(walkers=2), **options)
    watch = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(network.get_weights())
    )
    history = model.fit(X, Y, validation_data=(X, Y), callbacks=[watch], verbose=0).history
    for weights in (seen[0], network.get_weights(), model.export_walker(0).get_weights()):
        assert np.sum(weights[2] == 0) == 3
        assert_identical(weights[:2], before)
    assert history["val_loss"] == pytest.approx([np.mean((network.predict_on_batch(X) - Y) ** 2)])


@pytest.mark.parametrize("fraction", [-0.1, 1, 50, float("nan"), "0.5"])
def test_a_fraction_outside_its_range_is_refused(fraction):
    with pytest.raises(ValueError, match=r"`fraction` must be a number in \[0, 1\)"):
        Sparsity(fraction)


def test_what_could_not_end_sparse_is_refused():
    averaged = compiled(sparsity=Sparsity(0.5), optimizer=keras.optimizers.Adam(use_ema=True))
    with pytest.raises(ValueError, match="`Sparsity` cannot go with `use_ema=True`"):
        averaged.fit(X, Y, verbose=0)
    with pytest.raises(ValueError, match="`Sparsity` cuts kernels"):
        compiled(keras.Sequential([layers.PReLU()]), sparsity=Sparsity(0.5)).fit(X, X, verbose=0)


def test_a_gym_loses_the_weight_of_a_constant_observation_first():
    space = gymnasium.spaces.Box(np.float32([-1, 5, -1]), np.float32([1, 5, 1]))
    gym = Gym(recording(space, gymnasium.spaces.Box(-9, 9, (1,)), []))
    network = linear(3, 1)
    network.set_weights([np.float32([[0.1], [1.0], [0.5]]), np.zeros(1)])
    options = {"sparsity": Sparsity(0.66, every=1), "swarm": Swarm(walkers=2)}
    model = simulated(gym, network, optimizer=keras.optimizers.SGD(0.0), **options)
    model.fit(verbose=0)
    for kept in (network, model.export_walker(0)):
        assert np.flatnonzero(kept.get_weights()[0]).tolist() == [2]
