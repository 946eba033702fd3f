"""Tiny simulators whose outcomes can be worked out by hand."""

import threading

import gymnasium
import keras
import numpy as np

import keras_es
from keras_es.strategies import OpenES
from tests.helpers import BACKEND


class Drift(gymnasium.Env):
    """A point that the action pushes. The reward is its first coordinate; it ends beyond 104."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(-1, np.float32([2, 1]))

    def __init__(self, log=None):
        self.log = [] if log is None else log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.normal([100, -3], [1, 0.1]).astype("float32")
        self.path = []
        self.log.append((seed, self.path))
        return self.position, {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.path.append((self.position, action))
        self.position = self.position + action
        return (
            self.position,
            float(self.position[0]),
            self.position[0] > 104,
            len(self.path) == 5,
            {},
        )


def recording(observations, actions, log, steps=3):
    """Its episodes show random observations, and each adds its own list of pairs to `log`."""

    class Recording(gymnasium.Env):
        observation_space, action_space = observations, actions

        def reset(self, *, seed=None, options=None):
            observations.seed(seed)
            self.shown, self.pairs = [observations.sample() for _ in range(steps + 1)], []
            log.append(self.pairs)
            return self.shown[0], {}

        def step(self, action):
            assert actions.contains(action)
            self.pairs.append((self.shown[len(self.pairs)], action))
            count, reward = len(self.pairs), float(sum(map(np.sum, keras.tree.flatten(action))))
            return self.shown[count], reward, False, count == steps, {}

    return Recording


class JointError(Exception):
    """Pickle cannot rebuild it: its `args` do not suit its `__init__`, and it holds a lock."""

    def __init__(self, code, text):
        super().__init__(f"{code}: {text}")
        self.code, self.lock = code, threading.Lock()


def linear(inputs=2, outputs=2, **options):
    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(outputs, **options)])


def simulated(fitness, network=None, strategy=None, optimizer="sgd", **features):
    strategy = strategy or OpenES(population_size=6, sigma=0.5, chunk_size=4)
    model = keras_es.ESModel(network or linear(), strategy, fitness=fitness, seed=1, **features)
    model.compile(optimizer, jit_compile=BACKEND == "jax")
    return model


BONUS = 0.0


def bonus():
    """A worker imports it, so it does not travel with a closure."""
    return BONUS
