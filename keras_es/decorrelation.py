"""Damps an estimate along the few directions in which a layer's inputs vary most.

Those directions hold most of the estimate's noise, and they set how fast the others may learn.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree

ROWS = 32  # of a layer's inputs: they show its main directions
_DAMPING = 0.01  # a direction that holds this share of the inputs' energy is halved
LEAST_LEFT = _DAMPING / (1 + _DAMPING)  # of a direction that holds all of it


class LayerInputs(NamedTuple):
    """A sample of what one layer's units read."""

    indices: tuple[int, ...]  # where its kernels, then its bias, stand among the weights
    rows: Tensor  # (ROWS, fan-in), with a constant input for a bias
    # Another estimate for the layer, which is of use only when it is decorrelated.
    stand_in: Sequence[Tensor] = ()
    fitted: bool = False  # whether that one is by least squares, and so has little noise
    averaged: float = 0.0  # the share of it that its running mean replaces


def decorrelated(gradients: list[Tensor], layers: Sequence[LayerInputs]) -> list[Tensor]:
    """Each layer's G becomes `(I + S^T S / damping)^-1 G`, for its rows S scaled to norm 1.

    By Woodbury's identity, only a matrix of ROWS x ROWS is inverted. What is left of the main
    directions is a small difference, so the products must not round as a GPU's does by default.
    """
    if not layers:
        return gradients
    matmul = backend.exact_matmul
    gradients, samples = list(gradients), list(map(_sample, layers))
    grams = [matmul(s, ops.transpose(s)) for s in samples]
    inverses = ops.unstack(damped_inverse(ops.stack(grams), ops.eye(ROWS), _DAMPING))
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


def _sample(layer: LayerInputs) -> Tensor:
    rows = ops.cast(ops.where(ops.isfinite(layer.rows), layer.rows, 0.0), keras.config.floatx())
    return ops.divide_no_nan(rows, ops.sqrt(ops.sum(ops.square(rows))))


def damped_inverse(grams: Tensor, identity: Tensor, damping: float) -> Tensor:
    """`(gram + damping I)^-1` for a trace of 1, as `(I + E)(I + E^2)(I + E^4)...`.

    A solver could raise, and XLA takes seconds to compile one.
    """
    error = (identity - grams) / (1 + damping)
    inverse = identity + error
    for _ in range(math.ceil(math.log2(2.5 / damping))):
        error = backend.exact_matmul(error, error)
        inverse += backend.exact_matmul(inverse, error)
    return inverse / (1 + damping)


_DECAY = 0.95
# The agreement is the squared norm of a layer's running mean, over the mean of its estimates'
# squared norms. Pure noise has 0.03, and a constant has 1. Of the layers that feed the same
# outputs, the one with the most decides.
_UNDAMPED = (0.15, 0.3)  # over this range the plain estimate replaces the decorrelated one
_AVERAGED = (0.2, 0.35)  # and over this one the running mean replaces the plain estimate
# Adam remembers sizes for a thousand steps, so the plain estimate takes half the size of the
# decorrelated one. A much smaller size would stall it now, and a larger one after it has arrived.
_SCALE = 0.5
# An estimate from many positions is so noisy that it would slow Adam severalfold at any distance.
# This share of it is always replaced by its running mean. Without that, an LSTM on digits has 57%
# after 600 steps, and not 69%.
AVERAGED_SHARE = 0.75

Layer: TypeAlias = tuple[int, ...]  # the positions of its weights


def first_means(weights: list[Tensor], layers: Collection[Layer]) -> Tree:
    return {
        "means": [[ops.zeros_like(weights[index]) for index in layer] for layer in layers],
        "squares": ops.zeros((2, len(layers))),  # of the plain estimates, and of the damped ones
    }


def for_optimizer(
    gradients: list[Tensor],
    inputs: Sequence[LayerInputs],
    layers: Mapping[Layer, tuple[int, ...]],
    held: Tree,
    narrowing: Tensor,
) -> tuple[list[Tensor], Tree]:
    """The estimate as the optimizer gets it, and the running means that replace those `held`.

    Less of a noisy estimate is replaced by its running mean as sigma is narrowed.
    """
    plain, steadier = dict(enumerate(gradients)), []
    means = dict(zip(layers, held["means"], strict=True))
    for layer in inputs:
        plain.update(zip(layer.indices, layer.stand_in, strict=False))
        if layer.averaged:
            share, pairs = (
                narrowing * layer.averaged,
                zip(layer.stand_in, means[layer.indices], strict=True),
            )
            layer = layer._replace(
                stand_in=[g + ops.cast(share, g.dtype) * (mean - g) for g, mean in pairs]
            )
        steadier.append(layer)
    noisy = [layer.indices for layer in inputs if not layer.fitted]
    return _followed(plain, decorrelated(gradients, steadier), held, layers, noisy)


def _followed(
    plain: Mapping[int, Tensor],
    damped: list[Tensor],
    held: Tree,
    layers: Mapping[Layer, tuple[int, ...]],
    noisy: Collection[Layer],
) -> tuple[list[Tensor], Tree]:
    """Follows the estimates' running mean while the network is still far from its targets.

    Far away, every step's estimate points the same way: along the main directions of the layers'
    inputs, which are damped. Adam divides by the estimate's size, noise included, so it travels at
    its full rate only if that direction is kept and the noise is not. On targets near 5,000, the
    error after 640 steps is 539 with this, and 991 without.

    `layers` gives the outputs that each one feeds. Only the `noisy` ones are averaged: in the
    others, that would amplify the differences between batches.
    """
    means = [
        [mean + (1 - _DECAY) * (plain[index] - mean) for index, mean in zip(*pair, strict=True)]
        for pair in zip(layers, held["means"], strict=True)
    ]
    latest = [
        ops.stack([_squared_norm([estimate[index] for index in layer]) for layer in layers])
        for estimate in (plain, damped)
    ]
    # One overflow must not stay in the mean for good.
    squares = _DECAY * held["squares"] + (1 - _DECAY) * ops.minimum(ops.stack(latest), 1e37)
    agreements = ops.divide_no_nan(ops.stack(list(map(_squared_norm, means))), squares[0])
    alike = ops.array([[a == b for a in layers.values()] for b in layers.values()], "bool")
    most = ops.max(ops.where(alike, agreements[None], 0.0), 1)
    undamped, replaced = (
        ops.clip((most - a) / (b - a), 0.0, 1.0) for a, b in (_UNDAMPED, _AVERAGED)
    )
    # Damping only shrinks the estimate from one example, so that one keeps its size.
    left = ops.sqrt(ops.divide_no_nan(squares[1], squares[0]))
    far = undamped * ops.maximum(_SCALE * left, LEAST_LEFT)
    replaced *= ops.array([layer in noisy for layer in layers], replaced.dtype)
    shares = ops.stack([1 - undamped, far * (1 - replaced), far * replaced], 1)
    gradients = list(damped)
    for layer, own, share in zip(layers, means, ops.unstack(shares), strict=True):
        for index, mean in zip(layer, own, strict=True):
            a, b, c = ops.unstack(ops.cast(share, mean.dtype))
            gradients[index] = a * damped[index] + b * plain[index] + c * mean
    return gradients, {"means": means, "squares": squares}


def _squared_norm(parts: list[Tensor]) -> Tensor:
    squares = (ops.square(ops.cast(part, keras.config.floatx())) for part in parts)
    return sum(ops.sum(ops.sum(square, 0)) for square in squares)  # XLA is slow to sum all at once
