"""A head: a linear map from a block's output, averaged over a coarse grid, to logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import finite_part
from keras_es.decorrelation import ROWS, LayerInputs, decorrelated
from keras_es.graph.blocks import Place
from keras_es.graph.tape import Call
from keras_es.rules.base import some_examples
from keras_es.rules.pooling import Grid

# Adam moves each weight by about its rate, and so a logit by up to that times the number of units.
# A head that moves much further in a step oscillates, and its block forgets all that it has learnt.
_LOGIT_STEP, _MOST_RATE = 2.0, 0.02
_BETA_1, _BETA_2 = 0.9, 0.999
_SQUARE_SHARE = 0.1  # of the mean square that one batch replaces

# A finer grid lets a block learn more. But one far finer than the network's own last pooling
# teaches it what that pooling will discard.
_UNITS, _UNITS_OVER_LAST = (512, 2048), 4


def grids_at(places: Sequence[Place], calls: Sequence[Call]) -> dict[Place, Grid]:
    def grid(place: Place, most: int) -> Grid:
        earlier = (call.operation for call in calls[place.call :: -1])
        formats = (one.data_format for one in earlier if hasattr(one, "data_format"))
        shape = tuple(place.within(calls).shape[1:])
        return Grid.over(shape, next(formats, None) == "channels_first", most)

    most = int(np.clip(_UNITS_OVER_LAST * grid(places[-1], _UNITS[1]).units, *_UNITS))
    return {place: grid(place, most) for place in places}


class Head(NamedTuple):
    """The names of the fields are part of the file format."""

    kernel: Tensor  # (units + 1, logits): its last row is the bias
    momentum: Tensor  # Adam's
    velocity: Tensor
    square: Tensor  # the mean square of its units, over the latest batches

    @classmethod
    def first(cls, units: int, logits: int) -> "Head":
        kernel = ops.zeros((units + 1, logits))
        return cls(kernel, kernel, kernel, ops.ones(()))

    def observing(self, pooled: Tensor, steps: Tensor) -> "Head":
        """With this batch in its mean square. `steps` counts it too."""
        share = ops.maximum(1 / steps, _SQUARE_SHARE)
        change = finite_part(ops.mean(ops.square(pooled)) - self.square)
        return self._replace(square=self.square + share * change)

    def rows(self, pooled: Tensor) -> Tensor:
        """What the kernel multiplies: the units at a size of 1, and a constant."""
        return ops.pad(pooled * self._scale, [(0, 0), (0, 1)], constant_values=1.0)

    def to_pooled(self, credit: Tensor, pooled: Tensor, growth: Tensor) -> Tensor:
        """The head is linear, so probes of its logits show all that probes of its units would.

        It undoes any scaling of the whole batch, so the slope along that scaling is replaced by
        `growth`. A head that is too confident would otherwise ask its block to shrink for ever.
        """
        credit = ops.matmul(credit, ops.transpose(self.kernel[:-1])) * self._scale
        along = ops.divide_no_nan(ops.sum(credit * pooled) - growth, ops.sum(ops.square(pooled)))
        return credit - along * pooled

    @property
    def _scale(self) -> Tensor:
        return ops.where(self.square > 0, ops.rsqrt(self.square), 1.0)


def improved(
    heads: Sequence[Head],
    rows: Sequence[Tensor],
    credits: Sequence[Tensor],
    steps: Tensor,
    rates: Sequence[Tensor],
) -> list[Head]:
    """After a step of Adam down the decorrelated slopes, at `rates` times their own."""
    slopes = [ops.matmul(ops.transpose(x), c) for x, c in zip(rows, credits, strict=True)]
    samples = [LayerInputs((i,), some_examples(x, ROWS)) for i, x in enumerate(rows)]
    correction = ops.sqrt(1 - _BETA_2**steps) / (1 - _BETA_1**steps)

    def moved(head: Head, slope: Tensor, rate: Tensor) -> Head:
        momentum = _BETA_1 * head.momentum + (1 - _BETA_1) * slope
        velocity = _BETA_2 * head.velocity + (1 - _BETA_2) * ops.square(slope)
        own = min(_LOGIT_STEP / slope.shape[0], _MOST_RATE)
        step = finite_part(momentum * ops.rsqrt(velocity)) * (correction * rate * own)
        return head._replace(kernel=head.kernel - step, momentum=momentum, velocity=velocity)

    return list(map(moved, heads, decorrelated(slopes, samples), rates))
