"""Constraints, and layers that keep state, assign their weights or draw random numbers."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es import Swarm
from keras_es.fitness import BlackBox, Gym
from keras_es.strategies import ARS, PGPE, SNES, OpenES, RandomWalk
from tests.helpers import assert_identical, sized
from tests.simulation.toys import Drift, linear, simulated

ACTING = BlackBox(lambda policy, seed: policy(np.ones((1, 2))).sum())


@pytest.mark.parametrize("make_strategy", [OpenES, PGPE, SNES, ARS, RandomWalk])
def test_a_simulator_sees_only_weights_within_their_constraints(make_strategy):
    seen = []
    box = BlackBox(lambda policy, seed: seen.append(policy.weights) or policy.weights[1].sum())
    outside = keras.initializers.Constant(-1)
    network = linear(
        kernel_constraint="unit_norm", bias_constraint="non_neg", bias_initializer=outside
    )
    if make_strategy is RandomWalk:
        model = simulated(box, network, RandomWalk(sigma=0.5), swarm=Swarm(walkers=2))
    else:
        model = simulated(
            box, network, sized(make_strategy, population_size=6, sigma=0.5, chunk_size=4)
        )
    model.evaluate(steps=1, verbose=0)
    assert_identical(model.export_policy().get_weights(), seen[-1])
    model.train_on_batch()
    kernels, biases = map(np.array, zip(*seen, strict=True))
    np.testing.assert_allclose(np.linalg.norm(kernels, axis=1), 1, rtol=1e-5)
    assert biases.min() == 0
    assert np.ptp(kernels, axis=0).max() > 0.01


class Assigning(layers.Layer):
    def __init__(self, in_training):
        super().__init__(name="own")
        self.in_training = in_training
        self.value = self.add_weight((), "ones", trainable=in_training)

    def call(self, x, training=False):
        if bool(training) == self.in_training:
            self.value.assign(self.value / 2)
        return x * self.value


def test_a_black_box_refuses_a_stateful_rnn_by_name():
    network = keras.Sequential([keras.Input((1, 2), 1), layers.GRU(2, stateful=True)])
    with pytest.raises(ValueError, match=r"stateful.*GRU layer"):
        simulated(ACTING, network).fit(verbose=0)


@pytest.mark.parametrize("simulator", [ACTING, Gym(Drift)])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda: [layers.SpectralNormalization(layers.Dense(2))], "assigns.*SpectralNormalization"),
        (lambda: [Assigning(in_training=False)], "stateful.*Assigning layer 'own'"),
        (lambda: [Assigning(in_training=True)], "assigns.*Assigning layer 'own'"),
    ],
)
def test_a_layer_whose_work_would_be_dropped_is_refused_by_name(simulator, body, message):
    network = keras.Sequential([keras.Input((2,)), *body(), layers.Dense(2)])
    before = network.get_weights()
    with pytest.raises(ValueError, match=message):
        simulated(simulator, network).fit(verbose=0)
    assert_identical(before, network.get_weights())


def test_a_random_layer_draws_afresh_at_each_call_and_alike_for_all_candidates():
    class Sample(layers.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator()

        def call(self, x):
            return keras.random.uniform(ops.shape(x), -1, 0, seed=self.seeds) + 0 * x

    log, body = [], [layers.Dense(2), layers.BatchNormalization(), layers.Dropout(0.5), Sample()]
    model = simulated(Gym(lambda: Drift(log)), keras.Sequential([keras.Input((2,)), *body]))
    model.train_on_batch()
    first, *others = (np.array([action for _, action in path]) for _, path in log)
    assert len(np.unique(first)) == first.size
    assert_identical(others, [first] * 6)
