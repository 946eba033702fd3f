"""Follows the estimates' running mean while the network is still far from its targets.

Far away, every step's estimate points the same way: along the main directions of the layers'
inputs, which decorrelation damps. An optimizer such as Adam divides by the estimate's size, noise
included, so it travels at its full rate only if that direction is kept and the noise is not.
"""

from collections.abc import Mapping, Sequence

import keras
from keras import ops

from keras_es.core.types import Tensor, Tree

_DECAY = 0.95
# The agreement is the squared norm of a layer's running mean, over the mean of its estimates'
# squared norms. Pure noise has 0.03, and a constant has 1. The layer with the most decides.
_UNDAMPED = (0.15, 0.3)  # over this range the plain estimate replaces the decorrelated one
_AVERAGED = (0.55, 0.85)  # and over this one the running mean replaces the plain estimate
# About what decorrelation leaves of the main direction. Adam remembers sizes for a thousand
# steps, so a larger estimate on the way would slow it long after it has arrived.
_SCALE = 0.005


def first_means(weights: list[Tensor], layers: Sequence[tuple[int, ...]]) -> Tree:
    """`layers` gives the positions of each layer's weights."""
    return {
        "means": [[ops.zeros_like(weights[index]) for index in layer] for layer in layers],
        "squares": ops.zeros((len(layers),)),
    }


def followed(
    plain: Mapping[int, Tensor],
    damped: list[Tensor],
    held: Tree,
    layers: Sequence[tuple[int, ...]],
) -> tuple[list[Tensor], Tree]:
    """What the optimizer gets, between the `damped` and `plain` estimates; and the new means."""
    means = [
        [mean + (1 - _DECAY) * (plain[index] - mean) for index, mean in zip(*pair, strict=True)]
        for pair in zip(layers, held["means"], strict=True)
    ]
    latest = ops.stack([_squared_norm([plain[index] for index in layer]) for layer in layers])
    latest = ops.minimum(latest, 1e37)  # one overflow must not stay in the mean for good
    squares = held["squares"] + (1 - _DECAY) * (latest - held["squares"])
    agreement = ops.max(ops.divide_no_nan(ops.stack(list(map(_squared_norm, means))), squares))
    shares = [ops.clip((agreement - a) / (b - a), 0.0, 1.0) for a, b in (_UNDAMPED, _AVERAGED)]
    gradients = list(damped)
    for layer, own in zip(layers, means, strict=True):
        for index, mean in zip(layer, own, strict=True):
            undamped, averaged = (ops.cast(share, mean.dtype) for share in shares)
            far = _SCALE * (plain[index] + averaged * (mean - plain[index]))
            gradients[index] = (1 - undamped) * damped[index] + undamped * far
    return gradients, {"means": means, "squares": squares}


def _squared_norm(parts: list[Tensor]) -> Tensor:
    return sum(ops.sum(ops.square(ops.cast(part, keras.config.floatx()))) for part in parts)
