"""Refuses the layers whose work a simulator would drop. It runs a network as a pure function."""

import contextlib
from collections.abc import Callable

import keras

from keras_es.core import compat
from keras_es.core.types import Tree
from keras_es.network.passes import Scope


def check_kinds(network: keras.Model, has_episodes: bool) -> None:
    """Refuse Keras's own such layers, which are known without any input."""
    for layer in compat.layers_of(network):
        is_carried = has_episodes and isinstance(layer, keras.layers.RNN)
        if getattr(layer, "stateful", False) and not is_carried:
            raise _keeps_state(layer)
        if isinstance(layer, keras.layers.SpectralNormalization) and layer.trainable_weights:
            raise _assigns_weights(layer)


def check_assignments(network: keras.Model, run: Callable[[bool], Tree]) -> list[int]:
    """Refuse any other, by a `run` of the network, which is told whether it is training.

    Returns the ids of the variables besides weights that a pass assigns: the seeds that it uses.
    """
    acting, training = _assigned(run, training=False), []
    with contextlib.suppress(Exception):  # a policy need not have a training mode that works
        training = _assigned(run, training=True)
    for layer in compat.layers_of(network):
        for variable in compat.own_variables(layer):
            if id(variable) in acting:
                raise _keeps_state(layer)
            if id(variable) in training and variable.trainable:
                raise _assigns_weights(layer)
    return acting


def _assigned(run: Callable[[bool], Tree], training: bool) -> list[int]:
    with Scope() as scope:
        run(training)
    return list(scope.state_mapping)


def _keeps_state(layer: keras.Layer) -> ValueError:
    return ValueError(
        "This simulator cannot run this stateful layer: no call of the policy would see what the "
        "last one left. A `Gym` carries the state of an RNN with `stateful=True`. For any other "
        "state, make it an input and an output of the network, and keep it in a `BlackBox` "
        f"function. Received: {_named(layer)}"
    )


def _assigns_weights(layer: keras.Layer) -> ValueError:
    return ValueError(
        "A simulator runs the network in inference mode, so a layer that assigns its own weights "
        "in training would never do so. Give the weights a constraint instead, such as "
        f"`kernel_constraint='max_norm'`. Received: {_named(layer)}"
    )


def _named(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} layer {layer.name!r}"
