"""The running mean and variance of the observations, guarded against outliers."""

import math
from typing import NamedTuple

import numpy as np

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

    size: float  # their number
    mean: np.ndarray
    squares: np.ndarray  # the sum of the squared differences from that mean

    def joined(self, other: "Sums") -> "Sums":
        """The summary of both sets of observations together."""
        size = self.size + other.size
        gap = other.mean - self.mean
        other_share = other.size / max(size, 1)
        squares = self.squares + other.squares + gap**2 * (self.size * other_share)
        return Sums(size, self.mean + other_share * gap, squares)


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


def _clip_outliers(rows: np.ndarray) -> np.ndarray:
    """Move each outlier in (rows, *shape) to the nearer end of its entry's usual range."""
    if len(rows) < _ENOUGH_OBSERVATIONS:
        return rows
    tail = math.ceil(_TAIL_SHARE * len(rows))
    ordered = np.sort(rows, 0)
    low = ordered[tail]
    high = ordered[-1 - tail]
    clipped = np.fmin(np.fmax(rows, low), high)
    is_plausible = np.abs(rows - clipped) <= _OUTLIER_RANGES * (high - low)
    return np.where(is_plausible, rows, clipped)


class Moments(NamedTuple):
    """The statistics of all observations so far. The fields' names are part of the file format."""

    size: np.ndarray  # their number, a scalar
    mean: np.ndarray  # in the shape of one observation, like the variance
    variance: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...], dtype: str) -> "Moments":
        return cls(np.zeros((), "float32"), np.zeros(shape, dtype), np.zeros(shape, dtype))

    @property
    def deviation(self) -> np.ndarray:
        """The standard deviation, and 1 for an entry that hardly varies."""
        return np.sqrt(np.where(self.variance > LEAST_VARIANCE, self.variance, np.float32(1)))

    @np.errstate(all="ignore")
    def include(self, added: Sums, known_variances: np.ndarray) -> "Moments":
        """The moments with one step's observations added. What is not finite is left out.

        `known_variances` has the variance of each entry whose scale is fixed, and NaN for the rest.
        """
        dtype = self.mean.dtype
        size = float(self.size)
        mean = np.asarray(self.mean, "float64")
        variance = np.asarray(self.variance, "float64")
        added_variance = added.squares / added.size

        # Where the first step met an outlier, the second takes its place.
        is_second_step = size < 2 * added.size
        was_outlier = is_second_step & (added_variance > LEAST_VARIANCE)
        was_outlier &= variance > _MOST_DEVIATIONS**4 * added_variance
        mean = np.where(was_outlier, added.mean, mean)
        variance = np.where(was_outlier, added_variance, variance)

        # Shrink the step's observations towards the mean, if they lie too far from it.
        gap = added.mean - mean
        deviations = np.sqrt((added_variance + gap**2) / variance)
        shrink = np.minimum(_MOST_DEVIATIONS / deviations, 1)
        shrink = np.where(variance > LEAST_VARIANCE, shrink, 1)
        added = Sums(added.size, mean + shrink * gap, shrink**2 * added.squares)

        total = Sums(size, mean, size * variance).joined(added)
        new_mean = np.asarray(total.mean).astype(dtype)
        new_variance = np.asarray(total.squares / total.size).astype(dtype)
        is_updated = np.isnan(known_variances) & np.isfinite(new_mean) & np.isfinite(new_variance)
        if not size:
            variance = np.nan_to_num(known_variances)
        return Moments(
            size=np.asarray(total.size, "float32"),
            mean=np.where(is_updated, new_mean, mean).astype(dtype),
            variance=np.where(is_updated, new_variance, variance).astype(dtype),
        )
