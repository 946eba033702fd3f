"""Plain Keras models made from what a run remembers: one walker, or a whole policy."""

import keras
import numpy as np

from keras_es.assembly.request import Request
from keras_es.core import checks, trees
from keras_es.core.blueprint import copy_network
from keras_es.fitness.function import SimulatorScorer
from keras_es.fitness.simulators import Gym
from keras_es.memory import Memory
from keras_es.simulation.observations import Moments
from keras_es.simulation.spaces import Spaces
from keras_es.sparsity import Cut
from keras_es.taps.passes import PureNetwork


def walker(network: keras.Model, request: Request, memory: Memory, index: int) -> keras.Model:
    if (rewards := memory.array("swarm.rewards")) is None:
        raise ValueError("There are no walkers yet. Give the model a `swarm`, and `fit` it first.")
    elite = len(rewards) - 1
    if checks.integer("index", index, minimum=0) > elite:
        raise ValueError(
            f"The walkers that move are 0 to {elite - 1}, and {elite} is the elite. "
            f"Received: index={index}"
        )
    pure = PureNetwork(network)
    weights, buffers = (
        memory.arrays(f"swarm.shown.{kind}")
        if index == elite
        else [stack[index] for stack in memory.arrays(f"swarm.walkers.{kind}")]
        for kind in ("weights", "buffers")
    )
    if request.sparsity:
        weights = Cut(request.sparsity, pure.weights)(weights)
    if request.simulates:
        weights = pure.constrain(trees.to_tensors(weights))
    values = dict(zip(map(id, pure.weights + pure.buffers), weights + buffers, strict=True))
    copy = copy_network(network)
    copy.set_weights([values[id(variable)] for variable in network.weights])
    return copy


def policy(network: keras.Model, request: Request, memory: Memory) -> keras.Model:
    if not isinstance(request.scorer, SimulatorScorer):
        raise ValueError(
            "`export_policy` is for a model whose `fitness` is a `Gym` or a `BlackBox`. If the "
            "model's file could not hold it, set `model.fitness`; on data, use `model.network`."
        )
    if not isinstance(gym := request.scorer.simulator, Gym):
        return _as_played(network)
    spaces = Spaces(gym)
    spaces.check(network)
    x = observation = keras.Input(spaces.observation.shape, name="observation")
    if gym.normalize and memory.array("observations.mean") is not None:
        moments = Moments(*(np.asarray(memory.array(f"observations.{f}")) for f in Moments._fields))
        x = keras.layers.Normalization(
            axis=tuple(range(1, len(x.shape))) or None,
            mean=moments.mean,
            variance=moments.deviation**2,
            dtype=keras.config.floatx(),  # as in training, whatever the global dtype policy
        )(x)
    actions = spaces.symbolic_actions(_as_played(network)(x))
    return keras.Model(observation, actions, name="policy")


def _as_played(network: keras.Model) -> keras.Model:
    """A copy with the weights that a simulator is given: those within their constraints."""
    copy = copy_network(network)
    for own, copied in zip(network.weights, copy.weights, strict=True):
        if own.trainable and own.constraint is not None:
            copied.assign(own.constraint(copied.value))
    return copy
