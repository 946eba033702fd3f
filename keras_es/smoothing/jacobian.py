"""Estimates the Jacobian of a smoothed function by mirrored probes, and puts it into backprop.

Pair p moves the input by `+-size * e_p`, where e_p holds signs. With r_p half the difference of the
two outputs, and g the gradient that arrives at the output, the input's gradient is

    mean_p (g . r_p) * e_p / size

The dot product is taken in each block apart. Within a block the e_p are orthogonal, so the result
is exact for a linear function whose blocks have no more entries than there are pairs.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, compat
from keras_es.core.trees import zero_non_finite
from keras_es.sampling import noise, scales
from keras_es.sampling.probing import next_power_of_two, orthogonal_signs
from keras_es.smoothing.blocks import Blocks

WIDTH = 0.5
PAIRS = 8
# A unit comes near a step for some example or other. A weight that the probes do not take across
# one would never move again, so weights are probed this many times as far.
WEIGHT_WIDTH_FACTOR = 4.0

# The probes double in size until they change this share of the blocks, as in a layer of neurons
# that are all far below their threshold.
_LEAST_CHANGED = 0.1
_MOST_DOUBLINGS = 12
_SIGNS_PER_ROW = 1024


class Probing(NamedTuple):
    """How one input of a function is probed for one of its outputs.

    Attributes:
        blocks: How the input falls into blocks.
        width: The size of the probes, over the standard deviation of the input.
        most_pairs: The number of mirrored pairs, unless a block is so small that fewer will do.
        side_by_side: Whether the probes may be vectorised.
    """

    blocks: Blocks
    width: float
    most_pairs: int
    side_by_side: bool = True

    @property
    def pairs(self) -> int:
        return min(next_power_of_two(self.blocks.size), self.most_pairs)

    def describe(self) -> str:
        if self.blocks.size == 1:
            return "one pair of probes moves each unit alone"
        return f"{self.pairs} pairs of probes move blocks of {self.blocks.size:,} numbers"


class Jacobian(NamedTuple):
    """The estimate, as a sum of outer products."""

    directions: Tensor  # (pairs, *input's shape): e_p / (pairs * size)
    responses: Tensor  # (pairs, *output's shape): r_p

    def pull_back(self, upstream: Tensor, blocks: Blocks) -> Tensor:
        """From the gradient at the output to that at the input."""
        weighted = ops.cast(upstream, self.responses.dtype) * self.responses
        return ops.sum(_sum_by_block(weighted, blocks) * self.directions, 0)


def estimate_jacobian(
    function: Callable[[Tensor], Tensor], x: Tensor, output: Tensor, probing: Probing, key: Key
) -> Jacobian:
    """Probes `function` around `x`, where it gives `output`."""
    dtype = keras.backend.result_type(x.dtype, "float32")
    centre = ops.cast(ops.stop_gradient(x), dtype)
    signs = _draw_signs(centre, probing, key)
    finite = zero_non_finite(centre)
    first_size = probing.width * ops.cast(scales.spread(finite), dtype)
    lowest = ops.min(finite)
    highest = ops.max(finite)

    def run(moved: Tensor) -> Tensor:
        return ops.cast(function(ops.cast(moved, x.dtype)), dtype)

    def probe(size: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the next size to try, and the responses at this one."""
        # The function may take only some values, such as positive costs. So the probes keep to
        # the range that its input has, unless they have had to grow.
        margin = size - first_size
        steps = size * ops.concatenate([signs, -signs])
        outputs = _run_all(
            run, ops.clip(centre + steps, lowest - margin, highest + margin), probing
        )
        plus, minus = ops.split(outputs, 2)
        responses = zero_non_finite((plus - minus) / 2)
        return 2 * size, ops.reshape(responses, ops.shape(no_responses))

    def is_too_narrow(next_size: Tensor, responses: Tensor) -> Tensor:
        has_changed = _sum_by_block(ops.abs(responses), probing.blocks) > 0
        changed_share = ops.mean(ops.cast(has_changed, dtype))
        can_grow = next_size < first_size * 2.0**_MOST_DOUBLINGS
        return ops.logical_and(changed_share < _LEAST_CHANGED, can_grow)

    no_responses = ops.zeros((probing.pairs, *ops.shape(output)), dtype)
    next_size, responses = ops.while_loop(is_too_narrow, probe, (first_size, no_responses))
    directions = signs / (probing.pairs * next_size / 2)
    return Jacobian(ops.stop_gradient(directions), ops.stop_gradient(responses))


def add_gradient(
    output: Tensor, x: Tensor, pull_back: Callable[..., Tensor], *saved: Tensor
) -> Tensor:
    """Returns `output`, through which `x` also gets the gradient `pull_back(upstream, *saved)`.

    `pull_back` must take any tensor that it needs from `saved`, or it would fail in a loop on JAX.
    """
    dtype = x.dtype

    @ops.custom_gradient
    def identity(output: Tensor, x: Tensor, *saved: Tensor) -> tuple[Tensor, Callable[..., Tensor]]:
        def gradient(upstream: Tensor) -> tuple[Tensor | None, ...]:
            upstream = ops.convert_to_tensor(upstream)  # that of a lookup is sparse on TensorFlow
            return upstream, ops.cast(pull_back(upstream, *saved), dtype), *[None] * len(saved)

        return output, gradient

    result = identity(output, x, *saved)
    compat.set_keras_mask(result, compat.get_keras_mask(output))
    return result


def add_probed_gradient(
    function: Callable[[Tensor], Tensor], x: Tensor, output: Tensor, probing: Probing, key: Key
) -> Tensor:
    """Probes `function` now, and returns its `output` with the gradient that the probes show."""

    def pull_back(upstream: Tensor, *jacobian: Tensor) -> Tensor:
        return Jacobian(*jacobian).pull_back(upstream, probing.blocks)

    return add_gradient(output, x, pull_back, *estimate_jacobian(function, x, output, probing, key))


def _draw_signs(x: Tensor, probing: Probing, key: Key) -> Tensor:
    """Signs of (pairs, *x.shape): random ones, times a Hadamard row along each block."""
    if probing.blocks.size == 1 and not probing.blocks.leaks:  # signs would change nothing
        return ops.ones((1,) * (1 + ops.ndim(x)), x.dtype)
    shape = ops.shape(x)
    size = math.prod(shape)
    rows = (size + _SIGNS_PER_ROW - 1) // _SIGNS_PER_ROW
    drawn = ops.ravel(noise.draw_row_signs(key, rows, _SIGNS_PER_ROW))
    signs = ops.cast(ops.reshape(drawn[:size], (1, *shape)), x.dtype)
    if probing.pairs == 1:
        return signs
    sides = zip(shape, probing.blocks.output_axes, strict=True)
    block_shape = [side if output_axis is None else 1 for side, output_axis in sides]
    indices = ops.reshape(ops.arange(math.prod(block_shape), dtype="int"), block_shape)
    return signs * orthogonal_signs(probing.pairs, indices, x.dtype)


def _run_all(run: Callable[[Tensor], Tensor], inputs: Tensor, probing: Probing) -> Tensor:
    """Runs each row of (2 * pairs, ...), and stacks the results."""
    if probing.pairs == 1:  # which is quicker to trace
        return ops.stack([run(x) for x in ops.unstack(inputs, 2)])
    if probing.side_by_side:
        return backend.vectorized_map(run, inputs)
    return backend.map_rows(run, inputs)


def _sum_by_block(values: Tensor, blocks: Blocks) -> Tensor:
    """Sums (pairs, *output's shape) within each block, so that it broadcasts to the input."""
    kept = [1 + axis for axis in blocks.output_axes if axis is not None]
    summed = [axis for axis in range(1, ops.ndim(values)) if axis not in kept]
    if summed:
        values = ops.sum(values, summed)
    ascending = sorted(kept)
    if kept != ascending:
        values = ops.transpose(values, [0, *[1 + ascending.index(axis) for axis in kept]])
    for axis, output_axis in enumerate(blocks.output_axes, 1):
        if output_axis is None:
            values = ops.expand_dims(values, axis)
    return values
