"""Tells whether a policy puts out probabilities, which turn a binary action on above 0.5."""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope

_WEIGHT_SCALES = (1.0, -3.0, 30.0, -30.0)  # as multiples of a weight's usual size


def sample_outputs(network: keras.Model, call_network: Callable[[], Tree]) -> np.ndarray:
    """What the network can put out, whatever its present weights, as (rows, units).

    It is called under random weights of several scales. The passes' rows stand one below the
    other, and the outputs of a pass side by side.
    """
    random_weights = _draw_weights(network)
    passes = []
    for scale in _WEIGHT_SCALES:
        scaled = {variable_id: scale * weight for variable_id, weight in random_weights.items()}
        with Scope.of(scaled):
            outputs = [ops.cast(x, "float32") for x in keras.tree.flatten(call_network())]
        arrays = [ops.convert_to_numpy(output) for output in outputs]
        passes.append(np.hstack([array.reshape(len(array), -1) for array in arrays]))
    return np.vstack(passes)


def are_probabilities(outputs: np.ndarray) -> bool:
    """Whether all finite outputs lie in [0, 1], and some are not zero."""
    finite = outputs[np.isfinite(outputs)]
    return bool(finite.any() and finite.min() >= 0 and finite.max() <= 1)


def _draw_weights(network: keras.Model) -> dict[int, Tensor]:
    """A value of the usual size, 1 / sqrt(fan-in), for each float weight, by the weight's `id`."""
    rng = np.random.default_rng(0)
    weights = {}
    for layer in compat.layers_of(network):
        for variable in compat.own_weights(layer):
            if keras.backend.is_float_dtype(variable.dtype):
                fan_in = math.prod(variable.shape[:-1])
                value = rng.standard_normal(variable.shape, "float32") / math.sqrt(fan_in)
                weights[id(variable)] = ops.cast(value, variable.dtype)
    return weights
