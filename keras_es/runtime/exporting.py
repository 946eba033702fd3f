"""Plain Keras models made from what a run remembers: one walker, or a whole policy."""

import keras

from keras_es.core import checks, trees
from keras_es.evaluators.simulation.folding import folded
from keras_es.features.sparsity import Cut
from keras_es.network.config import copy_network
from keras_es.network.passes import PureNetwork
from keras_es.runtime import policies
from keras_es.runtime.run import Run


def walker(run: Run, index: int) -> keras.Model:
    network, request, extras = run.network, run.request, run.extras
    if (rewards := extras.array("swarm.rewards")) is None:
        raise ValueError("There are no walkers yet. Give the model a `swarm`, and `fit` it first.")
    elite = len(rewards) - 1
    if checks.integer("index", index, minimum=0) > elite:
        raise ValueError(
            f"The walkers that move are 0 to {elite - 1}, and {elite} is the elite. "
            f"Received: index={index}"
        )
    pure = PureNetwork(network)
    weights, buffers = (
        extras.arrays(f"swarm.shown.{kind}")
        if index == elite
        else [stack[index] for stack in extras.arrays(f"swarm.walkers.{kind}")]
        for kind in ("weights", "buffers")
    )
    if request.sparsity:
        weights = Cut(request.sparsity, pure.weights)(weights)
    weights = folded(policies.folds(run, None if index == elite else index), weights)
    if request.simulates:
        weights = pure.constrain(trees.to_tensors(weights))
    held = pure.buffers if len(buffers) == len(pure.buffers) else pure.untrained
    values = dict(zip(map(id, pure.weights + held), weights + buffers, strict=True))
    copy = copy_network(network)
    for own, copied in zip(network.weights, copy.weights, strict=True):
        if id(own) in values:
            copied.assign(values[id(own)])
    return copy


def policy(run: Run) -> keras.Model:
    player = policies.player(run)
    moments = policies.moments(run) if run.normalizes_in_front else None
    return player.exported(_as_played(run.network), moments)


def _as_played(network: keras.Model) -> keras.Model:
    """A copy with the weights that a simulator is given: those within their constraints."""
    copy = copy_network(network)
    for own, copied in zip(network.weights, copy.weights, strict=True):
        if own.trainable and own.constraint is not None:
            copied.assign(own.constraint(copied.value))
    return copy
