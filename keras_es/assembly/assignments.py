"""Layers that assign variables as they run: their state is kept, or they are refused."""

import keras

from keras_es.assembly.request import Request
from keras_es.network.passes import PureNetwork
from keras_es.network.tracer import Tracer


def of_own_weights(tracer: Tracer) -> list[str]:
    return [
        f"{_named(layer)} assigns its own trainable weight {variable.name!r}"
        for variable, layer in tracer.assigned.values()
        if id(variable) in tracer.positions
    ]


def add_unlisted_state(pure: PureNetwork, tracer: Tracer, request: Request) -> bool:
    """Add to the buffers what Keras does not list, such as a stateful RNN's state.

    Returns whether there was any. Frozen weights become buffers too, if a layer assigns one.
    """
    if not tracer.assigned.keys().isdisjoint(map(id, pure.frozen)):
        pure.buffers = list(pure.untrained)  # all, so that their number tells which they are
    listed = set(map(id, pure.weights + pure.buffers + pure.network.metrics_variables))
    unlisted = []
    for variable, layer in tracer.assigned.values():
        if id(variable) in listed:
            continue
        keeps = (
            f"{_named(layer)} is stateful: it keeps {variable.name!r} from one batch to the next"
        )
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


def _named(layer: keras.Layer) -> str:
    return f"The layer {layer.name!r} ({type(layer).__name__})"
