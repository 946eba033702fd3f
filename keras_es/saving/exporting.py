"""Plain Keras models made from what a run remembers: one walker, or a whole policy."""

from collections.abc import Callable

import keras
import numpy as np

from keras_es.core import Tensor, Tree, checks, trees
from keras_es.graph.network import PureNetwork, copy_network
from keras_es.simulation.messages import Player
from keras_es.simulation.normalization import Fold, Moments, first_layers, folded
from keras_es.simulation.players import GymPlayer, Runner
from keras_es.simulation.policy import Compiling
from keras_es.simulation.spaces import as_one_input, has_one_input
from keras_es.sparsity import Cut
from keras_es.step.run import Run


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
    moving = None if index == elite else index
    if request.sparsity:
        weights = Cut(request.sparsity, pure.weights)(weights, _idle_inputs(run, moving))
    weights = folded(policy_folds(run, moving), weights)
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
    player = player_of(run)
    moments = policy_moments(run) if run.normalizes_in_front else None
    return player.exported(_as_played(run.network), moments)


def _as_played(network: keras.Model) -> keras.Model:
    """A copy with the weights that a simulator is given: those within their constraints."""
    copy = copy_network(network)
    for own, copied in zip(network.weights, copy.weights, strict=True):
        if own.trainable and own.constraint is not None:
            copied.assign(own.constraint(copied.value))
    return copy


def player_of(run: Run) -> Player:
    """The run's own, if it has one: a second environment may be one too many."""
    if run.request.scorer is None or run.request.scorer.simulator is None:
        raise ValueError(
            "`export_policy` is for a model whose `fitness` is a `Gym` or a `BlackBox`. If the "
            "model's file could not hold it, set `model.fitness`; on data, use `model.network`."
        )
    if run.step:
        return run.step.source.simulations[0].player
    return Runner(run.network, run.request.scorer.simulator, Compiling(True, False)).player


def policy_moments(run: Run, walker: int | None = None) -> Moments:
    """The elite's, or those of a walker that moves."""
    owner = "" if walker is None else "swarm.walkers.extras."
    held = (np.asarray(run.extras.array(f"{owner}observations.{f}")) for f in Moments._fields)
    return Moments(*(part if walker is None else part[walker] for part in held))


def policy_folds(run: Run, walker: int | None = None) -> list[Fold]:
    """What turns the weights that the run searches among into the network's."""
    if "normalized.is_trained" not in run.extras.variables:
        return []
    own = policy_moments(run, walker)
    layers = first_layers(run.network, inputs_of(run, own.mean.shape), own.mean.shape)
    return [layer.fold(own) for layer in layers]


def _idle_inputs(run: Run, walker: int | None) -> dict[int, np.ndarray]:
    """As `Normalization.idle_inputs`. Without the `Gym`, none is known."""
    if "normalized.is_trained" not in run.extras.variables or not run.request.simulates:
        return {}
    if not isinstance(player := player_of(run), GymPlayer):
        return {}
    moments = policy_moments(run, walker)
    known = player.inputs.known_variances
    layers = first_layers(run.network, player.inputs.of_rows, player.inputs.shape)
    return {layer.kernel: layer.idle_channels(moments, known) for layer in layers}


def inputs_of(run: Run, shape: tuple[int, ...]) -> Callable[[Tensor], Tree]:
    """Only a network with several inputs needs the environment to tell their order."""
    if has_one_input(run.network):
        return as_one_input(run.network, shape)
    if run.request.simulates and isinstance(own := player_of(run), GymPlayer):
        return own.inputs.of_rows
    raise ValueError("This needs the `Gym` that the model was trained in. Set `model.fitness`.")
