"""Finds out whether a network's outputs are probabilities, whichever layers make them so."""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.core.shortcuts import agrees
from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import Scope

_TINY = 1e-7  # float32 cannot tell a probability that is nearer to 1 from it
_SIZES = (1.0, -3.0, 30.0, -30.0)  # of weights, over their usual size


class Link(NamedTuple):
    """The way from an output to logits, and back."""

    to_logits: Callable[[Tensor], Tensor]
    from_logits: Callable[[Tensor], Tensor]


def _log(p: Tensor) -> Tensor:
    return ops.log(ops.maximum(p, _TINY**4))


IDENTITY = Link(lambda z: z, lambda z: z)
SIGMOID = Link(lambda p: _log(p) - ops.log(ops.maximum(1 - p, _TINY)), ops.sigmoid)
SOFTMAX = Link(_log, ops.softmax)


def under_random_weights(network: keras.Model, run: Callable[[], Tree]) -> list[np.ndarray]:
    """Each output of `run`, with the rows of several passes. They do not depend on its weights."""
    rng, noise, passes = np.random.default_rng(0), {}, []
    for layer in compat.layers_of(network):
        for v in compat.own_weights(layer):
            if keras.backend.is_float_dtype(v.dtype):
                drawn = rng.standard_normal(v.shape, "float32") / math.sqrt(math.prod(v.shape[:-1]))
                noise[id(v)] = ops.cast(drawn, v.dtype)
    for size in _SIZES:
        with Scope.of({name: size * drawn for name, drawn in noise.items()}):
            passes.append([ops.cast(part, "float32") for part in keras.tree.flatten(run())])
    return [
        np.concatenate(list(map(ops.convert_to_numpy, rows))) for rows in zip(*passes, strict=True)
    ]


def link_of(values: np.ndarray) -> Link:
    """Outputs are taken for probabilities only if the way through logits gives all of them back."""
    values = np.where(np.isfinite(values), values, 0)
    plain = ops.array(values[values.reshape(len(values), -1).any(1)])
    competes = values.ndim > 1 and values.shape[-1] > 1
    for link in (SOFTMAX, SIGMOID)[not competes :] if len(plain) else ():
        if agrees(lambda link=link: link.from_logits(link.to_logits(plain)), plain, 0.01):  # type: ignore[misc]
            return link
    return IDENTITY
