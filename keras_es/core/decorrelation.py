"""Damps an estimate along the few directions in which a layer's inputs vary most.

Those directions hold most of the estimate's noise, and they set how fast the others may learn.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core.types import Tensor

ROWS = 32  # of a layer's inputs: they show its main directions
_DAMPING = 0.01  # a direction that holds this share of the inputs' energy is halved
LEAST_LEFT = _DAMPING / (1 + _DAMPING)  # of a direction that holds all of it
_SQUARINGS = 8

Matmul: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Inputs(NamedTuple):
    """A sample of what one layer's units read."""

    indices: tuple[int, ...]  # where its kernel, then its bias, stand among the weights
    rows: Tensor  # (ROWS, fan-in)
    # Another estimate for the layer, which is of use only when it is decorrelated.
    stand_in: Sequence[Tensor] = ()
    fitted: bool = False  # whether that one is by least squares, and so has little noise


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
    inverses = ops.unstack(_damped_inverse(ops.stack(grams), matmul))
    for layer, sample, inverse in zip(layers, samples, inverses, strict=True):
        own = layer.stand_in or [gradients[index] for index in layer.indices]
        parts = [ops.cast(ops.reshape(g, (-1, g.shape[-1])), sample.dtype) for g in own]
        sides = ops.split(sample, [parts[0].shape[0]], 1)[: len(parts)]
        seen = sum(map(matmul, sides, parts))
        excess = matmul(inverse, seen)
        for index, gradient, side in zip(layer.indices, own, sides, strict=True):
            removed = ops.cast(matmul(ops.transpose(side), excess), gradient.dtype)
            gradients[index] = gradient - ops.reshape(removed, gradient.shape)
    return gradients


def _sample(layer: Inputs) -> Tensor:
    rows = ops.cast(ops.where(ops.isfinite(layer.rows), layer.rows, 0.0), keras.config.floatx())
    if len(layer.indices) == 2:
        rows = ops.concatenate([rows, ops.ones_like(rows[:, :1])], 1)
    return ops.divide_no_nan(rows, ops.sqrt(ops.sum(ops.square(rows))))


def _damped_inverse(grams: Tensor, matmul: Matmul) -> Tensor:
    """`(gram + damping I)^-1`, as `(I + E)(I + E^2)(I + E^4)...`. A solver could raise."""
    identity = ops.eye(ROWS)
    error = (identity - grams) / (1 + _DAMPING)
    inverse = identity + error
    for _ in range(_SQUARINGS):
        error = matmul(error, error)
        inverse += matmul(inverse, error)
    return inverse / (1 + _DAMPING)
