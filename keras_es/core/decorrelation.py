"""Damps an estimate along the few directions in which a layer's inputs vary most.

Those directions hold most of the estimate's noise, and they set how fast the others may learn.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core.types import Tensor

ROWS = 32  # of a layer's inputs: they show its main directions
_DAMPING = 0.01  # a direction that holds this share of the inputs' energy is halved
LEAST_LEFT = _DAMPING / (1 + _DAMPING)  # of a direction that holds all of it

Matmul: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Inputs(NamedTuple):
    """A sample of what one layer's units read."""

    indices: tuple[int, ...]  # where its kernels, then its bias, stand among the weights
    rows: Tensor  # (ROWS, fan-in), with a constant input for a bias
    # Another estimate for the layer, which is of use only when it is decorrelated.
    stand_in: Sequence[Tensor] = ()
    fitted: bool = False  # whether that one is by least squares, and so has little noise
    averaged: float = 0.0  # the share of it that its running mean replaces


def decorrelated(
    gradients: list[Tensor], layers: Sequence[Inputs], matmul: Matmul = ops.matmul
) -> list[Tensor]:
    """Each layer's G becomes `(I + S^T S / damping)^-1 G`, for its rows S scaled to norm 1.

    By Woodbury's identity, only a matrix of ROWS x ROWS is inverted. What is left of the main
    directions is a small difference, so `matmul` must not round as a GPU's does by default.
    """
    if not layers:
        return gradients
    gradients, samples = list(gradients), list(map(_sample, layers))
    grams = [matmul(s, ops.transpose(s)) for s in samples]
    inverses = ops.unstack(damped_inverse(ops.stack(grams), ops.eye(ROWS), _DAMPING, matmul))
    for layer, sample, inverse in zip(layers, samples, inverses, strict=True):
        own = layer.stand_in or [gradients[index] for index in layer.indices]
        units = sum(math.prod(g.shape) for g in own) // sample.shape[1]
        parts = [ops.cast(ops.reshape(g, (-1, units)), sample.dtype) for g in own]
        ends = itertools.accumulate((part.shape[0] for part in parts), initial=0)
        sides = [sample[:, start:end] for start, end in itertools.pairwise(ends)]
        seen = sum(map(matmul, sides, parts))
        excess = matmul(inverse, seen)
        for index, gradient, side in zip(layer.indices, own, sides, strict=True):
            removed = ops.cast(matmul(ops.transpose(side), excess), gradient.dtype)
            gradients[index] = gradient - ops.reshape(removed, gradient.shape)
    return gradients


def _sample(layer: Inputs) -> Tensor:
    rows = ops.cast(ops.where(ops.isfinite(layer.rows), layer.rows, 0.0), keras.config.floatx())
    return ops.divide_no_nan(rows, ops.sqrt(ops.sum(ops.square(rows))))


def damped_inverse(grams: Tensor, identity: Tensor, damping: float, matmul: Matmul) -> Tensor:
    """`(gram + damping I)^-1` for a trace of 1, as `(I + E)(I + E^2)(I + E^4)...`.

    A solver could raise, and XLA takes seconds to compile one.
    """
    error = (identity - grams) / (1 + damping)
    inverse = identity + error
    for _ in range(math.ceil(math.log2(2.5 / damping))):
        error = matmul(error, error)
        inverse += matmul(inverse, error)
    return inverse / (1 + damping)
