"""Samples one window from each example: a patch of an image, or a position in a sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor


class Slide(NamedTuple):
    """How a window slides along one axis. By default it is one entry wide."""

    positions: Tensor  # how many the window takes
    stride: int = 1
    offsets: Sequence[int] = (0,)  # of the window's entries, from its start


def one_window_each(x: Tensor, slides: list[Slide]) -> Tensor:
    """From (examples, *sides, channels) to (examples, window * channels), with a slide per side.

    Along each axis the windows are evenly spread, and dealt to the examples in a fixed shuffle.
    """
    if not slides:
        return x
    examples = x.shape[0]
    rng = np.random.default_rng(0)
    # The indices of each example's window, with the axes visited so far flattened into one.
    indices: Tensor = np.arange(examples)[:, None]
    for length, slide in zip(ops.shape(x)[1:-1], slides, strict=True):
        # The example of rank r takes the middle of the r-th of `examples` equal stretches.
        ranks = rng.permutation(examples)[:, None]
        positions = (2 * ranks + 1) * _as_index(slide.positions) // (2 * examples)
        starts = indices * _as_index(length) + positions * slide.stride
        indices = ops.reshape(starts[..., None] + np.array(slide.offsets), (examples, -1))
    entries = ops.reshape(x, (-1, x.shape[-1]))
    return ops.reshape(ops.take(entries, indices, axis=0), (examples, -1))


def _as_index(size: int | Tensor) -> int | Tensor:
    """A size that the trace knows stays a number, so that NumPy finds the indices only once."""
    return size if isinstance(size, int) else ops.cast(size, "int")
