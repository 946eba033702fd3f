"""Picks a few of the vectors that a kernel multiplies, each from another example and place."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core.types import Tensor


class Slide(NamedTuple):
    """How a window moves along one axis."""

    places: Tensor
    stride: int = 1
    offsets: Sequence[int] = (0,)


def some_examples(x: Tensor, count: int) -> Tensor:
    rows = ops.arange(count, dtype="int") * ops.cast(ops.shape(x)[0], "int") // count
    return ops.take(x, rows, axis=0)


def one_window_each(x: Tensor, slides: list[Slide]) -> Tensor:
    """From (examples, *sides, channels) to (examples, window * channels)."""
    count, rng = x.shape[0], np.random.default_rng(0)
    cells = ops.arange(count, dtype="int")[:, None]
    for length, slide in zip(ops.shape(x)[1:-1], slides, strict=True):
        shares = ops.array(rng.permutation(count)[:, None], "int")
        starts = (2 * shares + 1) * ops.cast(slide.places, "int") // (2 * count) * slide.stride
        cells = (cells * ops.cast(length, "int") + starts)[..., None]
        cells = ops.reshape(cells + ops.array(slide.offsets, "int"), (count, -1))
    return ops.reshape(ops.take(ops.reshape(x, (-1, x.shape[-1])), cells, axis=0), (count, -1))
