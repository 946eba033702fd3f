"""The running mean and variance of the observations, guarded against outliers."""

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.simulation.normalization.arrays import cast, namespace_of, widen

# An input that hardly varies is left at its scale, or its rounding errors would be blown up.
LEAST_VARIANCE = 1e-10
_MOST_WAITING_NUMBERS = 2**16

# Among enough observations, the usual range leaves out a share at each end. A value that lies many
# such ranges outside it is an outlier.
_ENOUGH_OBSERVATIONS = 8
_TAIL_SHARE = 0.02
_OUTLIER_RANGES = 20.0

# All candidates meet the same seeds, and so may meet the same outlier. So one step's observations
# count as no further from the mean than this many deviations. The first step has no such measure,
# so it is dropped if it was this many times wider again than the second.
_MOST_DEVIATIONS = 10.0


class Sums(NamedTuple):
    """A summary of some observations. Each array has the shape of one."""

    size: Tensor  # their number
    mean: Tensor
    squares: Tensor  # the sum of the squared differences from that mean

    def joined(self, other: "Sums") -> "Sums":
        """The summary of both sets of observations together."""
        size = self.size + other.size
        gap = other.mean - self.mean
        other_share = other.size / namespace_of(size).maximum(size, 1)
        squares = self.squares + other.squares + gap**2 * (self.size * other_share)
        return Sums(size, self.mean + other_share * gap, squares)

    def pooled(self, axis: int) -> "Sums":
        """Joins a stack of summaries along an axis. Their tensors end in one axis of entries."""
        sizes = ops.cast(self.size, self.mean.dtype)[..., None]
        mean = ops.sum(sizes * self.mean, axis, keepdims=True) / ops.sum(sizes, axis, keepdims=True)
        squares = ops.sum(self.squares + sizes * ops.square(self.mean - mean), axis)
        return Sums(ops.sum(self.size, axis), ops.squeeze(mean, axis), squares)

    def without_outliers(self) -> "Sums":
        """A stack of summaries, as (rows, entries), with outlying means and deviations clipped."""
        sizes = self.size[:, None]
        deviations = _clip_outliers(ops.sqrt(self.squares / sizes))
        return Sums(self.size, _clip_outliers(self.mean), sizes * ops.square(deviations))


class Tally:
    """Gathers the `Sums` of observations. It adds many time steps at once, which is far quicker."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._waiting: list[np.ndarray] = []
        self._waiting_numbers = 0
        self._sums = Sums(size=0, mean=np.zeros(shape), squares=np.zeros(shape))

    def add(self, rows: np.ndarray) -> None:
        """Count observations, given as (rows, *shape)."""
        self._waiting.append(rows)
        self._waiting_numbers += rows.size
        if self._waiting_numbers > _MOST_WAITING_NUMBERS:
            self._sum_waiting()

    def total(self) -> Sums:
        if self._waiting:
            self._sum_waiting()
        return self._sums

    @np.errstate(all="ignore")  # `Moments` leaves out what is not finite
    def _sum_waiting(self) -> None:
        rows = _clip_outliers(np.concatenate(self._waiting, dtype="float64"))
        added = Sums(size=len(rows), mean=rows.mean(0), squares=len(rows) * rows.var(0))
        self._sums = self._sums.joined(added)
        self._waiting = []
        self._waiting_numbers = 0


def _clip_outliers(rows: Tensor) -> Tensor:
    """Move each outlier in (rows, *shape) to the nearer end of its entry's usual range."""
    if rows.shape[0] < _ENOUGH_OBSERVATIONS or not math.prod(rows.shape):
        return rows
    xp = namespace_of(rows)
    tail = math.ceil(_TAIL_SHARE * rows.shape[0])
    ordered = xp.sort(rows, 0)
    low = ordered[tail]
    high = ordered[-1 - tail]
    clipped = xp.where(rows > low, rows, low)  # so that a NaN is replaced too
    clipped = xp.where(clipped > high, high, clipped)
    is_plausible = xp.abs(rows - clipped) <= _OUTLIER_RANGES * (high - low)
    return xp.where(is_plausible, rows, clipped)


class Moments(NamedTuple):
    """The statistics of all observations so far. The fields' names are part of the file format."""

    size: Tensor  # their number, a scalar
    mean: Tensor  # in the shape of one observation, like the variance
    variance: Tensor

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...], dtype: str) -> "Moments":
        return cls(np.zeros((), "float32"), np.zeros(shape, dtype), np.zeros(shape, dtype))

    @property
    def deviation(self) -> Tensor:
        """The standard deviation, and 1 for an entry that hardly varies."""
        xp = namespace_of(self.variance)
        return xp.sqrt(xp.where(self.variance > LEAST_VARIANCE, self.variance, 1))

    @np.errstate(all="ignore")
    def include(self, added: Sums, known_variances: np.ndarray) -> "Moments":
        """The moments with one step's observations added. What is not finite is left out.

        `known_variances` has the variance of each entry whose scale is fixed, and NaN for the rest.
        """
        xp = namespace_of(self.mean)
        dtype = self.mean.dtype
        size, mean, variance = (widen(field, like=self.mean) for field in self)
        added = Sums(*(widen(field, like=self.mean) for field in added))
        added_variance = added.squares / added.size

        # Where the first step met an outlier, the second takes its place.
        is_second_step = size < 2 * added.size
        was_outlier = is_second_step & (added_variance > LEAST_VARIANCE)
        was_outlier &= variance > _MOST_DEVIATIONS**4 * added_variance
        mean = xp.where(was_outlier, added.mean, mean)
        variance = xp.where(was_outlier, added_variance, variance)

        # Shrink the step's observations towards the mean, if they lie too far from it.
        gap = added.mean - mean
        deviations = xp.sqrt((added_variance + gap**2) / variance)
        shrink = xp.minimum(_MOST_DEVIATIONS / deviations, 1)
        shrink = xp.where(variance > LEAST_VARIANCE, shrink, 1)
        added = Sums(added.size, mean + shrink * gap, shrink**2 * added.squares)

        total = Sums(size, mean, size * variance).joined(added)
        new_mean = cast(total.mean, dtype)
        new_variance = cast(total.squares / total.size, dtype)
        is_updated = xp.isfinite(new_mean) & xp.isfinite(new_variance) & np.isnan(known_variances)
        variance = xp.where(size > 0, variance, widen(np.nan_to_num(known_variances), like=mean))
        return Moments(
            size=cast(total.size, "float32"),
            mean=cast(xp.where(is_updated, new_mean, mean), dtype),
            variance=cast(xp.where(is_updated, new_variance, variance), dtype),
        )
