"""Follows the estimates' running mean while the network is still far from its targets.

Far away, every step's estimate points the same way: along the main directions of the layers'
inputs, which decorrelation damps. An optimizer such as Adam divides by the estimate's size, noise
included, so it travels at its full rate only if that direction is kept and the noise is not.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import keras
from keras import ops

from keras_es.core.decorrelation import LEAST_LEFT
from keras_es.core.types import Tensor, Tree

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
# This share of it is always replaced by its running mean.
AVERAGED_SHARE = 0.75

Layer: TypeAlias = tuple[int, ...]  # the positions of its weights


def first_means(weights: list[Tensor], layers: Collection[Layer]) -> Tree:
    return {
        "means": [[ops.zeros_like(weights[index]) for index in layer] for layer in layers],
        "squares": ops.zeros((2, len(layers))),  # of the plain estimates, and of the damped ones
    }


def averaged(parts: Sequence[Tensor], means: list[Tensor], share: Tensor) -> list[Tensor]:
    """A noisy estimate, with a share of it replaced by its running mean."""
    pairs = zip(parts, means, strict=True)
    return [part + ops.cast(share, part.dtype) * (mean - part) for part, mean in pairs]


def followed(
    plain: Mapping[int, Tensor],
    damped: list[Tensor],
    held: Tree,
    layers: Mapping[Layer, tuple[int, ...]],
    noisy: Collection[Layer],
) -> tuple[list[Tensor], Tree]:
    """What the optimizer gets, between the `damped` and `plain` estimates; and the new means.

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
