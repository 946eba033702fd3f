"""Made-up derivatives, with which backprop passes a hard part.

A surrogate gets the hard part's input and a width, and returns a value whose derivative is used.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import Layer, ops

Function = Callable[[Any], Any]


def straight_through(hard: Any, soft: Any) -> Any:
    """The values of `hard`, with the derivative of `soft`."""
    return soft + ops.stop_gradient(hard - soft)


def add_codebook_losses(layer: Layer, z: Any, nearest: Any, commitment: float) -> None:
    """The two terms of van den Oord et al. 2017, for a layer that quantises `z` to `nearest`."""
    layer.add_loss(ops.mean(ops.square(nearest - ops.stop_gradient(z))))
    layer.add_loss(commitment * ops.mean(ops.square(z - ops.stop_gradient(nearest))))


def identity(x: Any, width: float) -> Any:
    return x


def clipped(x: Any, width: float) -> Any:
    """The straight-through estimator of Hubara et al. 2016."""
    return ops.clip(x / width, -1.0, 1.0)


def arctan(x: Any, width: float) -> Any:
    """The surrogate of Fang et al. 2021."""
    return ops.arctan(np.pi * x / width) / np.pi


def softmax(x: Any, width: float) -> Any:
    return ops.softmax(x / width)


SURROGATES = {function.__name__: function for function in (identity, clipped, arctan, softmax)}


def with_surrogate(function: Function, surrogate: str, width: float) -> Function:
    return lambda x: straight_through(function(x), SURROGATES[surrogate](x, width))
