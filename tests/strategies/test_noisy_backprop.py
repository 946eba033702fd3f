import keras
import numpy as np
import pytest

from keras_es import ESModel, Swarm
from keras_es.strategies import NoisyBackprop
from tests.helpers import compiled, regression_data, small_network


def test_each_walker_makes_its_own_number_of_keras_steps_and_then_adds_noise():
    data, plain = regression_data(), small_network()
    network = small_network()
    network.set_weights(plain.get_weights())
    swarm = Swarm(walkers=3, clone_every=None, learning_rate_range=(0.02, 0.02))
    strategy = NoisyBackprop(steps=[1, 3], sigma=0.5)
    model = compiled(network, strategy, swarm=swarm, optimizer=keras.optimizers.Adam(0.01))
    model.train_on_batch(*data)
    plain.compile(keras.optimizers.Adam(0.02), "mse", run_eagerly=True)
    path = [(plain.train_on_batch(*data), plain.get_weights())[1] for _ in range(3)]
    for index, steps in enumerate((1, 3, 1)):
        for got, want in zip(
            model.export_walker(index).get_weights(), path[steps - 1], strict=True
        ):
            np.testing.assert_allclose(np.abs(got - want), 0.5 * 0.02, rtol=1e-2)


def test_it_needs_no_swarm():
    model = compiled(strategy="noisy_backprop", optimizer=keras.optimizers.SGD(0.2))
    assert model.fit(*regression_data(), epochs=15, verbose=0).history["loss"][-1] < 0.5


def test_a_fitness_and_bad_steps_are_refused():
    with pytest.raises(ValueError, match=r"takes no `fitness`.*Swarm\(reward="):
        ESModel(small_network(), NoisyBackprop(), fitness="accuracy")
    for steps in (0, [], [1, 2.5]):
        with pytest.raises(ValueError, match="`steps` must be an integer"):
            NoisyBackprop(steps=steps)
