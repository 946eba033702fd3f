"""A head: a linear map from a block's output, averaged over a coarse grid, to logits."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import finite_part
from keras_es.decorrelation import ROWS, LayerInputs, decorrelated
from keras_es.graph.blocks import Place
from keras_es.graph.tape import Call
from keras_es.rules.base import some_examples

# Adam moves each weight by about its rate, and so a logit by up to that times the number of units.
# A head that moves much further in a step oscillates, and its block forgets all that it has learnt.
_LOGIT_STEP, _MOST_RATE = 2.0, 0.02
_BETA_1, _BETA_2 = 0.9, 0.999
_SQUARE_SHARE = 0.1  # of the mean square that one batch replaces

# A finer grid lets a block learn more. But one far finer than the network's own last pooling
# teaches it what that pooling will discard.
_UNITS, _UNITS_OVER_LAST = (512, 2048), 4


class Grid(NamedTuple):
    """Its cells cover the axes between the examples and the channels, however long those are."""

    cells: tuple[int, ...]  # along each of those axes
    channels: int
    channels_first: bool

    @classmethod
    def over(cls, shape: tuple[int, ...], channels_first: bool, most: int) -> "Grid":
        """The finest with at most `most` units, or one cell; for one example of this shape."""
        shape = shape or (1,)
        channels, sides = (shape[0], shape[1:]) if channels_first else (shape[-1], shape[:-1])
        grids = (
            cls(tuple(min(side, 2**level) for side in sides), channels, channels_first)
            for level in range(most.bit_length(), -1, -1)
        )
        return next(g for g in grids if g.units <= max(most, channels))

    @property
    def units(self) -> int:
        return math.prod(self.cells) * self.channels

    def pooled(self, x: Tensor) -> Tensor:
        """Each cell's mean, as (examples, units). Zeros fill up the last cells."""
        x = ops.cast(self._channels_last(x), keras.config.floatx())
        for axis, (count, size) in enumerate(self._cuts(x), 1):
            shape, margins = tuple(ops.shape(x)), [(0, 0)] * ops.ndim(x)
            margins[axis] = (0, count * size - shape[axis])
            x = ops.reshape(ops.pad(x, margins), (*shape[:axis], count, size, *shape[axis + 1 :]))
            x = ops.mean(x, axis + 1)
        return ops.reshape(x, (-1, self.units))

    def unpooled(self, credit: Tensor, x: Tensor) -> Tensor:
        """From credit on those means to credit on `x`."""
        x = self._channels_last(x)
        shape, cuts = tuple(ops.shape(x)), self._cuts(x)
        credit /= ops.cast(math.prod(size for _, size in cuts), credit.dtype)
        if not cuts:
            return ops.reshape(credit, shape)
        credit = ops.reshape(credit, (-1, *(n for c in self.cells for n in (c, 1)), self.channels))
        credit = ops.broadcast_to(credit, (shape[0], *itertools.chain(*cuts), self.channels))
        credit = ops.reshape(credit, (shape[0], *map(math.prod, cuts), self.channels))
        credit = credit[tuple(map(slice, shape))]
        return ops.moveaxis(credit, -1, 1) if self.channels_first else credit

    def _channels_last(self, x: Tensor) -> Tensor:
        return ops.moveaxis(x, 1, -1) if self.cells and self.channels_first else x

    def _cuts(self, x: Tensor) -> list[tuple[int, Tensor]]:
        """Along each axis, the number of cells and their size."""
        sides = zip(self.cells, ops.shape(x)[1:-1], strict=True)
        return [(count, (side + count - 1) // count) for count, side in sides]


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
