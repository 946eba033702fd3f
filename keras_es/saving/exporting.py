"""Plain Keras models made from what a run remembers: one walker, or a whole policy."""

import keras
import numpy as np

from keras_es.core import checks, trees
from keras_es.graph.config import copy_network
from keras_es.graph.network import PureNetwork
from keras_es.saving.statistics import find_folds, find_idle_inputs, find_player
from keras_es.saving.upgrade import prepend_statistics
from keras_es.simulation.normalization import fold_weights
from keras_es.sparsity import Cut
from keras_es.step.run import Run


def export_walker(run: Run, index: int) -> keras.Model:
    """A copy of the network with one walker's weights. The last index is the elite's."""
    walker = _check_walker(run, index)
    pure = PureNetwork(run.network)
    weights = _read_walker(run, walker, "weights")
    buffers = _read_walker(run, walker, "buffers")
    if run.request.sparsity:
        cut = Cut(run.request.sparsity, pure.weights)
        weights = cut(weights, find_idle_inputs(run, walker))
    weights = fold_weights(find_folds(run, walker), weights)
    if run.request.simulates:
        weights = pure.constrain(trees.to_tensors(weights))

    buffer_variables = pure.buffers if len(buffers) == len(pure.buffers) else pure.untrained
    values = {}
    for variable, value in zip(pure.weights + buffer_variables, weights + buffers, strict=True):
        values[id(variable)] = value
    copy = copy_network(run.network)
    for original, copied in zip(run.network.weights, copy.weights, strict=True):
        if id(original) in values:
            copied.assign(values[id(original)])
    return copy


def _check_walker(run: Run, index: int) -> int | None:
    """Returns the index of a walker that moves, or None for the elite."""
    rewards = run.extras.array("swarm.rewards")
    if rewards is None:
        raise ValueError("There are no walkers yet. Give the model a `swarm`, and `fit` it first.")
    elite = len(rewards) - 1
    if checks.integer("index", index, minimum=0) > elite:
        raise ValueError(
            f"The walkers that move are 0 to {elite - 1}, and {elite} is the elite. "
            f"Received: index={index}"
        )
    return None if index == elite else index


def _read_walker(run: Run, walker: int | None, kind: str) -> list[np.ndarray]:
    """A walker's "weights" or its "buffers". None stands for the elite."""
    if walker is None:
        return run.extras.arrays(f"swarm.shown.{kind}")
    return [stack[walker] for stack in run.extras.arrays(f"swarm.walkers.{kind}")]


def export_policy(run: Run) -> keras.Model:
    """A model from raw observations to their actions, around a copy of the network."""
    player = find_player(run)
    network = _copy_within_constraints(run.network)
    network = prepend_statistics(run, network, player)
    return player.export(network)


def _copy_within_constraints(network: keras.Model) -> keras.Model:
    """A copy with the weights that a simulator is given: those within their constraints."""
    copy = copy_network(network)
    for original, copied in zip(network.weights, copy.weights, strict=True):
        if original.trainable and original.constraint is not None:
            copied.assign(original.constraint(copied.value))
    return copy
