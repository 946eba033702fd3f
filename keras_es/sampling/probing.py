"""Mirrored differences of scores, and the one way to probe units for each example's gradient."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from keras import ops
from scipy.linalg import hadamard

from keras_es.core import Key, Tensor
from keras_es.sampling import noise
from keras_es.sampling.failures import demote, find_successes

MOST_PROBES = 64  # of one example's units
# The median factor on a probe's size where the score jumps. Trained on accuracy for 500 steps, a
# network with 32 hidden units gets 93% of digits right with such factors, and 66 to 88% without.
_MEDIAN_SIZE_FACTOR = 2.5


def mirrored_differences(
    scores: Tensor, clean: Tensor, seeks_change: Tensor | None = None
) -> Tensor:
    """Half the difference within each mirrored pair, from (pairs, 2, ...) to (pairs, ...).

    The last axis has the examples. `clean` has their scores without noise, by which failures are
    valued. If `seeks_change` holds, a side that alone changes a score counts as the better one.
    """
    plus, minus, baseline = ops.unstack(append_clean_scores(scores, clean), 3, 1)
    differences = (plus - minus) / 2
    if seeks_change is None:
        return differences
    only_one_side_lowers = ops.maximum(plus, minus) == baseline
    is_reversed = ops.logical_and(only_one_side_lowers, seeks_change)
    return ops.where(is_reversed, -differences, differences)


def append_clean_scores(scores: Tensor, clean: Tensor) -> Tensor:
    """Appends the scores without noise to each pair's, from (pairs, 2, ...) to (pairs, 3, ...).

    The result is finite. What a failure counts for depends on one pair alone, so that chunks do not
    change it.
    """
    clean = ops.zeros_like(scores[:, :1]) + ops.cast(clean, scores.dtype)
    scores = ops.concatenate([scores, clean], 1)
    sides_and_examples = (1, ops.ndim(scores) - 1)
    succeeded = find_successes(scores, sides_and_examples)
    return demote(scores, succeeded, sides_and_examples)


def orthogonal_signs(count: int, indices: Tensor, dtype: str) -> Tensor:
    """The signs of `count` probes at the units with these indices, as (count, *indices.shape).

    Probe p takes them from row p of a Hadamard matrix. So the units add no noise to each other's
    gradients, as long as there are no more of them than probes.
    """
    order = next_power_of_two(count)
    rows = ops.array(hadamard(order)[:count], dtype)
    return ops.take(rows, indices % order, axis=1)


def next_power_of_two(count: int) -> int:
    """The least power of two that is at least `count`. So many probes are exactly orthogonal."""
    return 1 << (count - 1).bit_length()


class UnitProbeLayout(NamedTuple):
    directions: Tensor  # (probes, units of an example)
    signs: Tensor  # by which each example, and each position, multiplies them


def lay_out_probes(key: Key, shape: Sequence[Tensor], dtype: str) -> UnitProbeLayout:
    """For units of (examples, ...): a probe for each, if they are few, and else orthogonal ones."""
    width = shape[-1]
    if len(shape) == 2 and width <= MOST_PROBES:
        return UnitProbeLayout(ops.eye(width, dtype=dtype), ops.ones((1, width), dtype))
    units = ops.arange(math.prod(shape[1:]), dtype="int")
    directions = orthogonal_signs(MOST_PROBES, units, dtype)
    # Units that share a pattern of signs disturb each other. Random signs average that out.
    signs = noise.draw_row_signs(key, math.prod(shape[:-1]), width)
    return UnitProbeLayout(directions, ops.reshape(ops.cast(signs, dtype), shape))


def draw_size_factors(key: Key, examples: Tensor, count: int, dtype: str) -> Tensor:
    """Factors on each example's probes, as (examples, count), for a score that jumps.

    Such a score, like accuracy, tells nothing of an example that is further from a jump than the
    probes reach, and a whole class could be given up. So the factors have a long tail. An example's
    factors come from `count` equally likely ranges, one from each.
    """
    offsets = noise.uniform_each(noise.fold_in(key, ops.arange(examples, dtype="int")))[:, None]
    ranges = ops.arange(count, dtype="float32")
    odds = (ranges + offsets) / ((count - 1 - ranges) + (1 - offsets))  # never a division by 0
    return _MEDIAN_SIZE_FACTOR * ops.sqrt(ops.cast(odds, dtype))


class ProbeResult(NamedTuple):
    """What mirrored probes of some units have shown."""

    gradients: Tensor  # of each example's score, as (examples, units)
    scores: Tensor  # (probes, 2, examples)


def probe(
    score: Callable[[Tensor], Tensor],
    directions: Tensor,
    clean: Tensor,
    seeks_change: Tensor | None = None,
) -> ProbeResult:
    """Finds each example's gradient, by moving along each direction and against it.

    Args:
        score: Maps movements of (2 * probes, units) to scores of (2 * probes, examples).
        directions: Orthogonal directions, as (probes, units).
        clean: The scores without any movement, as (examples,) or as one number.
        seeks_change: As in `mirrored_differences`.
    """
    count = directions.shape[0]
    movements = ops.reshape(ops.stack([directions, -directions], 1), (2 * count, -1))
    scores = ops.reshape(score(movements), (count, 2, -1))
    differences = mirrored_differences(scores, clean, seeks_change)
    return ProbeResult(gradients_along(differences, directions), scores)


def gradients_along(differences: Tensor, directions: Tensor) -> Tensor:
    """Each example's gradient, as (examples, units), from the results of orthogonal probes.

    `differences` has half the difference of each probe's two scores, as (probes, examples).
    `directions` is of (probes, units).
    """
    squared_lengths = ops.sum(ops.square(directions), 0)
    return ops.matmul(ops.transpose(differences), directions / squared_lengths)
