"""Tells whether a policy puts out probabilities, which turn a binary action on above 0.5."""

import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import Tree, compat
from keras_es.core.compat import Scope

_SIZES = (1.0, -3.0, 30.0, -30.0)  # of weights, over their usual size


def under_random_weights(network: keras.Model, run: Callable[[], Tree]) -> list[np.ndarray]:
    """Each output of `run`, with the rows of several passes. They do not depend on its weights."""
    rng = np.random.default_rng(0)
    noise = {}
    for layer in compat.layers_of(network):
        for v in compat.own_weights(layer):
            if keras.backend.is_float_dtype(v.dtype):
                drawn = rng.standard_normal(v.shape, "float32") / math.sqrt(math.prod(v.shape[:-1]))
                noise[id(v)] = ops.cast(drawn, v.dtype)
    passes = []
    for size in _SIZES:
        with Scope.of({name: size * drawn for name, drawn in noise.items()}):
            passes.append([ops.cast(part, "float32") for part in keras.tree.flatten(run())])
    return [
        np.concatenate(list(map(ops.convert_to_numpy, rows))) for rows in zip(*passes, strict=True)
    ]


def are_probabilities(outputs: np.ndarray) -> bool:
    finite = outputs[np.isfinite(outputs)]
    return bool(finite.any() and finite.min() >= 0 and finite.max() <= 1)
