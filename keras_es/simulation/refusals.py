"""Refuses layers that a simulator cannot run: it calls the network in inference, without state."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import keras
import numpy as np
from keras import ops

from keras_es.core import Tree, compat
from keras_es.core.compat import Scope
from keras_es.simulation.observations import RowInputs
from keras_es.simulation.recurrence import Recurrence


class Effects(NamedTuple):
    """What a pass of the network does besides giving outputs."""

    assigned_ids: list[int]  # of the variables that it assigns
    loss_count: int  # of its `add_loss` terms, with those of activity regularisers


def check_layer_types(network: keras.Model, has_episodes: bool) -> None:
    """Refuse those of Keras's own layers that are known to keep state or assign their weights.

    This needs no input. A simulator with episodes carries the state of an RNN.
    """
    for layer in compat.layers_of(network):
        is_carried = has_episodes and isinstance(layer, keras.layers.RNN)
        if getattr(layer, "stateful", False) and not is_carried:
            _refuse_stateful(layer)
        if isinstance(layer, keras.layers.SpectralNormalization) and layer.trainable_weights:
            _refuse_assigning(layer)


def check_effects(network: keras.Model, call_network: Callable[[bool], Tree]) -> Effects:
    """Refuse layers that keep state, or that act only in training, which a simulator never does.

    `call_network` runs a pass, and is told whether it is training. Returns the effects of a pass in
    inference. Once the layers have passed, the variables that it assigns are its seeds.
    """
    inference = _record_effects(call_network, training=False)
    training = inference
    with contextlib.suppress(Exception):  # a policy need not have a training mode that works
        training = _record_effects(call_network, training=True)
    if training.loss_count > inference.loss_count:
        raise ValueError(
            "A simulator runs the network in inference mode, so it would drop the terms that this "
            "network passes to `add_loss` only in training. Add them whatever `training` is, or "
            f"remove them. Received: network={network.name!r}"
        )
    for layer in compat.layers_of(network):
        for variable in compat.own_variables(layer):
            if id(variable) in inference.assigned_ids:
                _refuse_stateful(layer)
            if id(variable) in training.assigned_ids and variable.trainable:
                _refuse_assigning(layer)
    return inference


def try_network(network: keras.Model, inputs: RowInputs, rows: np.ndarray) -> Tree:
    """Build the network, and return its outputs for these rows. One that fails is refused."""
    try:
        inputs.check_names()
        if not network.built:
            network(inputs.of_rows(ops.zeros((1, *inputs.shape), inputs.dtype)))
        with Scope():
            return call_at_start(network, inputs, rows)
    except Exception as error:
        raise ValueError(
            f"The network does not take this environment's observations, of shape "
            f"{inputs.shape} from {inputs.origin}. {inputs.advice}. The cause: {error}"
        ) from error


def call_at_start(network: keras.Model, inputs: RowInputs, rows: np.ndarray) -> Tree:
    """The outputs at the start of an episode, for rows of shape (batch, *row shape)."""
    recurrence = Recurrence(network)
    x = inputs.of_rows(ops.cast(rows, inputs.dtype))
    return recurrence.call(x, recurrence.first_states(len(rows))).outputs


def _record_effects(call_network: Callable[[bool], Tree], training: bool) -> Effects:
    with Scope() as scope:
        call_network(training)
    return Effects(list(scope.state_mapping), len(scope.losses))


def _refuse_stateful(layer: keras.Layer) -> NoReturn:
    raise ValueError(
        "This simulator cannot run this stateful layer: no call of the policy would see what the "
        "last one left. A `Gym` or a `Rollout` carries the state of an RNN with `stateful=True`. "
        "For any other state, make it an input and an output of the network, and keep it in a "
        f"`BlackBox` function. Received: {_describe(layer)}"
    )


def _refuse_assigning(layer: keras.Layer) -> NoReturn:
    raise ValueError(
        "A simulator runs the network in inference mode, so a layer that assigns its own weights "
        "in training would never do so. Give the weights a constraint instead, such as "
        f"`kernel_constraint='max_norm'`. Received: {_describe(layer)}"
    )


def _describe(layer: keras.Layer) -> str:
    return f"{type(layer).__name__} layer {layer.name!r}"
