"""Finds the blocks of a function's input: sets of entries that have outputs of their own.

The examples of a batch are such blocks, and so are the columns of a kernel, or the single units of
an activation. One probe moves all blocks at once and still tells their effects apart. So the number
of probes that a function needs depends on the size of one block, and not on that of the input.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

Draw: TypeAlias = Callable[[], np.ndarray]  # gives another random input at each call

# The outputs of other blocks may get this share of a change's energy. They get a little where all
# blocks share a scale, such as the mean size of a kernel's weights.
_MOST_LEAKAGE = 0.05
_ROUNDS = 4
_SCALES = (1.0, 16.0, 256.0)
_NUDGE = 1 + 2.0**-20  # a random function answers this with its noise alone


class Blocks(NamedTuple):
    """How an input falls into blocks.

    Attributes:
        output_axes: For each of the input's axes, the output's axis that runs along with it; None
            for an axis within a block.
        size: The number of entries in one block.
        leaks: Whether a block changes the outputs of the others a little.
    """

    output_axes: tuple[int | None, ...]
    size: int
    leaks: bool


class _Alignment(NamedTuple):
    output_axis: int | None
    leaks: bool = False


def draw_at_scales(shape: tuple[int, ...], rng: np.random.Generator) -> Iterator[Draw]:
    """Ways to draw an input, to be tried in turn until the function responds."""
    yield lambda: rng.standard_normal(shape, "float32")
    yield lambda: np.abs(rng.standard_normal(shape, "float32"))  # as for a logarithm
    for scale in _SCALES[1:]:
        yield lambda scale=scale: scale * rng.standard_normal(shape, "float32")  # type: ignore[misc]


def choose_draw(function: Callable[[np.ndarray], np.ndarray], draws: Iterable[Draw]) -> Draw:
    """The first way to draw inputs under which the function's output varies; or else the last."""
    for draw in draws:
        for _ in range(_ROUNDS):
            if _squared_change(function(draw()), function(draw())).any():
                return draw
    return draw


def find_blocks(function: Callable[[np.ndarray], np.ndarray], draw: Draw, has_rows: bool) -> Blocks:
    """Tries the function on random inputs. `has_rows`: the input's first axis may be a batch's."""
    x = draw()
    y = function(x)
    output_axes: list[int | None] = []
    leaks = False
    for axis, side in enumerate(x.shape):
        candidates = []
        for output_axis, output_side in enumerate(y.shape):
            if output_side == side and output_axis not in output_axes:
                candidates.append(output_axis)
        if side > 1 and candidates:
            alignment = _find_output_axis(function, draw, axis, candidates)
            output_axes.append(alignment.output_axis)
            leaks = leaks or alignment.leaks
        elif axis == 0 and has_rows and 0 in candidates:  # one example shows nothing
            output_axes.append(0)
        else:
            output_axes.append(None)
    sides = zip(x.shape, output_axes, strict=True)
    size = math.prod(side for side, output_axis in sides if output_axis is None)
    return Blocks(tuple(output_axes), size, leaks)


def _find_output_axis(
    function: Callable[[np.ndarray], np.ndarray], draw: Draw, axis: int, candidates: list[int]
) -> _Alignment:
    """Draws half of the input's slices anew, and looks for an axis where only that half changes."""
    rng = np.random.default_rng(axis)
    inside = np.zeros(len(candidates))
    outside = np.zeros(len(candidates))
    for _ in range(_ROUNDS):
        x = draw()
        y = function(x)
        own_noise = _squared_change(function(x * _NUDGE), y)
        is_moved = rng.permutation(x.shape[axis]) % 2 == 0
        later_axes = tuple(range(1, x.ndim - axis))
        moved = np.where(np.expand_dims(is_moved, later_axes), draw(), x)
        energy = _squared_change(function(moved), y) - own_noise
        for position, output_axis in enumerate(candidates):
            by_slice = np.moveaxis(energy, output_axis, 0)
            inside[position] += by_slice[is_moved].sum()
            outside[position] += by_slice[~is_moved].sum()
    for position, output_axis in enumerate(candidates):
        if inside[position] > 0 and outside[position] <= _MOST_LEAKAGE * inside[position]:
            return _Alignment(output_axis, leaks=bool(outside[position] > 0))
    return _Alignment(None)


def _squared_change(after: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Zero where either value is not finite."""
    with np.errstate(invalid="ignore"):
        change = after.astype("float64") - before
    return np.square(np.nan_to_num(change, posinf=0.0, neginf=0.0))
