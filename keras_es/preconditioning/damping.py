"""Damps a layer's gradient along the few directions in which its inputs vary most.

Those directions hold most of an estimate's noise, and they limit how fast the others may learn.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor

ROWS = 32  # so many of a layer's input rows are enough to show its main directions
_DAMPING = 0.01  # a direction that holds this share of the inputs' energy is halved
LEAST_KEPT = _DAMPING / (1 + _DAMPING)  # what is kept of a direction that holds all the energy


class LayerInputs(NamedTuple):
    """What a strategy tells the preconditioner about one layer.

    Attributes:
        indices: Where the layer's kernels, and then its bias, stand among the weights.
        rows: A sample of its inputs, as (ROWS, fan-in), with a column of ones for a bias.
        smoothed: An estimate for those weights with less noise and some bias. If there is one, it
            is preconditioned in place of the strategy's unbiased estimate.
        is_precise: Whether the layer's estimate has next to no noise, and so needs no averaging.
        averaged_share: The share of `smoothed` that its running mean always replaces.
    """

    indices: tuple[int, ...]
    rows: Tensor
    smoothed: Sequence[Tensor] = ()
    is_precise: bool = False
    averaged_share: float = 0.0


def damp_main_directions(gradients: list[Tensor], layers: Sequence[LayerInputs]) -> list[Tensor]:
    """Each layer's gradient G becomes `(I + S^T S / damping)^-1 G`, for its rows S of norm 1.

    By Woodbury's identity that is `G - S^T (S S^T + damping I)^-1 S G`, so only a matrix of
    (ROWS, ROWS) is inverted. `gradients` has a tensor for each weight, and so has the result.
    """
    if not layers:
        return gradients
    samples = [_normalize(layer.rows) for layer in layers]
    grams = [backend.exact_matmul(sample, ops.transpose(sample)) for sample in samples]
    inverses = ops.unstack(damped_inverse(ops.stack(grams), ops.eye(ROWS), _DAMPING))
    damped = list(gradients)
    for layer, sample, inverse in zip(layers, samples, inverses, strict=True):
        layer_gradients = [gradients[index] for index in layer.indices]
        results = _damp_layer(layer_gradients, sample, inverse)
        for index, result in zip(layer.indices, results, strict=True):
            damped[index] = result
    return damped


def _damp_layer(gradients: list[Tensor], sample: Tensor, inverse: Tensor) -> list[Tensor]:
    """`G - S^T inverse S G`, where G is the `gradients` stacked to (fan-in, units).

    G is never formed: each variable meets its own columns of S. What is kept of the main
    directions is a small difference, so the products must not round as a GPU's do by default.
    """
    fan_in = sample.shape[1]
    units = sum(math.prod(gradient.shape) for gradient in gradients) // fan_in
    columns_by_variable = []
    products = []
    start = 0
    for gradient in gradients:
        matrix = ops.cast(ops.reshape(gradient, (-1, units)), sample.dtype)
        end = start + matrix.shape[0]
        columns = sample[:, start:end]
        columns_by_variable.append(columns)
        products.append(backend.exact_matmul(columns, matrix))
        start = end
    coefficients = backend.exact_matmul(inverse, sum(products))  # (ROWS, units)

    damped = []
    for gradient, columns in zip(gradients, columns_by_variable, strict=True):
        removed = backend.exact_matmul(ops.transpose(columns), coefficients)
        removed = ops.reshape(ops.cast(removed, gradient.dtype), gradient.shape)
        damped.append(gradient - removed)
    return damped


def _normalize(rows: Tensor) -> Tensor:
    """The rows, with zeros for what is not finite, scaled to a total norm of 1."""
    rows = ops.where(ops.isfinite(rows), rows, 0.0)
    rows = ops.cast(rows, keras.config.floatx())
    return ops.divide_no_nan(rows, ops.sqrt(ops.sum(ops.square(rows))))


def damped_inverse(grams: Tensor, identity: Tensor, damping: float) -> Tensor:
    """`(gram + damping I)^-1` for a stack of Gram matrices, each with a trace of at most 1.

    It is the Neumann series `(I + E)(I + E^2)(I + E^4)...`. A library's solver could raise, and
    XLA takes seconds to compile one.
    """
    error = (identity - grams) / (1 + damping)
    inverse = identity + error
    squarings = math.ceil(math.log2(2.5 / damping))
    for _ in range(squarings):
        error = backend.exact_matmul(error, error)
        inverse += backend.exact_matmul(inverse, error)
    return inverse / (1 + damping)
