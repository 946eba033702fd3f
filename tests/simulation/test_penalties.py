"""`add_loss` and activity regularisers count against a simulator's score."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es.fitness import BlackBox, Gym
from keras_es.strategies import OpenES
from tests.helpers import assert_close, numbers
from tests.simulation.toys import Drift, linear, simulated

STRATEGY = OpenES(population_size=4, sigma=0.1, shaping=None)


class Effort(layers.Layer):
    def __init__(self, only_in_training=False):
        super().__init__()
        self.only_in_training = only_in_training

    def call(self, x, training=False):
        if training or not self.only_in_training:
            self.add_loss(ops.mean(ops.square(x)))
        return x


def estimate(fitness, *body):
    model = simulated(fitness, keras.Sequential([keras.Input((2,)), *body]), STRATEGY)
    return numbers(model.estimate_gradient(step=0))


def test_a_black_box_pays_the_mean_of_its_calls():
    dense = layers.Dense(2)
    batches = np.random.default_rng(0).normal(size=(2, 3, 2))

    def score(policy, seed):
        return sum(policy(x).sum() for x in batches)

    def by_hand(policy, seed):
        return score(policy, seed) - np.mean([policy(x) ** 2 for x in batches])

    assert_close(estimate(BlackBox(score), dense, Effort()), estimate(BlackBox(by_hand), dense))
    with pytest.raises(ValueError, match="`add_loss` only in training"):
        estimate(BlackBox(score), dense, Effort(only_in_training=True))


def test_a_gym_pays_the_mean_of_each_episodes_own_steps():
    def by_hand(policy, seed):
        scores = []
        for episode_seed in dict.fromkeys(seed for seed, _ in log):
            environment = Drift()
            observation, _ = environment.reset(seed=episode_seed)
            rewards, penalties, is_over = [], [], False
            while not is_over:
                output = policy(observation[None])[0]
                action = output.clip(-1, environment.action_space.high)
                observation, reward, ended, cut, _ = environment.step(action)
                rewards.append(reward)
                penalties.append(0.5 * np.sum(output**2))
                is_over = ended or cut
            scores.append(sum(rewards) - np.mean(penalties))
        return np.mean(scores)

    log = []
    plain = linear(kernel_initializer=keras.initializers.Constant(0.01)).layers[0]
    regularizer = keras.regularizers.L2(0.5)
    dense = linear(activity_regularizer=regularizer).layers[0]
    dense.set_weights(plain.get_weights())
    found = estimate(Gym(lambda: Drift(log), episodes=3, normalize=False), dense)
    assert len({len(path) for _, path in log}) > 1
    assert_close(found, estimate(BlackBox(by_hand), plain))
