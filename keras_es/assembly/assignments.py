"""Layers that assign variables as they run: their state is carried, or they are refused."""

import keras

from keras_es.assembly.request import Request
from keras_es.strategies import RandomWalk
from keras_es.taps.passes import PureNetwork
from keras_es.taps.watcher import Watcher


def carry_state(pure: PureNetwork, watcher: Watcher, request: Request) -> bool:
    """Add to the buffers what Keras does not list, such as a stateful RNN's state.

    Returns whether there was any.
    """
    listed = set(map(id, pure.weights + pure.buffers + pure.network.metrics_variables))
    unlisted = []
    for variable, layer in watcher.assigned.values():
        who = f"The layer {layer.name!r} ({type(layer).__name__})"
        if id(variable) in watcher.positions and isinstance(request.strategy, RandomWalk):
            raise ValueError(
                f"{who} assigns its own trainable weight {variable.name!r}, which a chain of seeds "
                "could not rebuild. Use another strategy than `RandomWalk`, or a constraint."
            )
        if id(variable) in listed:
            continue
        keeps = f"{who} is stateful: it keeps {variable.name!r} from one batch to the next"
        if request.swarm:
            raise ValueError(
                f"{keeps}, and a swarm's walkers cannot share it. Leave `swarm` out, or pass "
                "whole sequences with `stateful=False`."
            )
        if keras.backend.backend() == "jax":
            raise ValueError(
                f"{keeps}, which Keras's loops drop on JAX. Use TensorFlow, or pass whole "
                "sequences with `stateful=False`."
            )
        unlisted.append(variable)
    pure.buffers += unlisted
    return bool(unlisted)
