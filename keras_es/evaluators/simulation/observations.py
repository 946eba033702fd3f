"""The running mean and variance of a simulator's observations. A stray value does not count."""

import math
from typing import NamedTuple

import numpy as np

# An input that hardly varies is left at its scale, or its rounding errors would be blown up.
_LEAST_VARIANCE = 1e-10
_MOST_WAITING = 2**16
# Among enough observations, the usual range leaves out this share at each end. A value that lies
# many such ranges outside it is a stray one.
_ENOUGH, _ENDS, _STRAY = 8, 0.02, 20.0
# All candidates meet the same seeds, and so may meet the same stray value. So one step's
# observations count as no further from the mean than this many deviations. The first step has
# no such measure, so it is dropped if it was this many times wider again than the second.
_FURTHEST = 10.0


class Sums(NamedTuple):
    size: float
    mean: np.ndarray
    squares: np.ndarray  # of the differences from that mean

    def joined(self, other: "Sums") -> "Sums":
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / max(size, 1)
        squares = self.squares + other.squares + gap**2 * (self.size * share)
        return Sums(size, self.mean + share * gap, squares)


class Tally:
    """Gathers `Sums`. It adds up many time steps at once, which is far quicker."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._waiting, self._numbers = list[np.ndarray](), 0
        self._sums = Sums(0, *np.zeros((2, *shape)))

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self._numbers += rows.size
        if self._numbers > _MOST_WAITING:
            self.total()

    @np.errstate(all="ignore")  # `Moments` leaves out what is not finite
    def total(self) -> Sums:
        if self._waiting:
            seen = _without_strays(np.concatenate(self._waiting, dtype="float64"))
            self._sums = self._sums.joined(Sums(len(seen), seen.mean(0), len(seen) * seen.var(0)))
            self._waiting, self._numbers = [], 0
        return self._sums


def _without_strays(seen: np.ndarray) -> np.ndarray:
    if len(seen) < _ENOUGH:
        return seen
    ends = [math.ceil(_ENDS * len(seen)), -1 - math.ceil(_ENDS * len(seen))]
    low, high = np.sort(seen, 0)[ends]
    usual = np.fmin(np.fmax(seen, low), high)
    return np.where(np.abs(seen - usual) <= _STRAY * (high - low), seen, usual)


class Moments(NamedTuple):
    size: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...], dtype: str) -> "Moments":
        return cls(np.zeros((), "float32"), np.zeros(shape, dtype), np.zeros(shape, dtype))

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > _LEAST_VARIANCE, self.variance, np.float32(1)))

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        return (observations - self.mean) / self.deviation

    @np.errstate(all="ignore")
    def including(self, added: Sums, known: np.ndarray) -> "Moments":
        """`known` has the variance of each entry whose scale is fixed, and NaN for the others."""
        size, mean, variance = (np.asarray(part, "float64") for part in self)
        spread = added.squares / added.size
        was_stray = (size < 2 * added.size) & (spread > _LEAST_VARIANCE)
        was_stray &= variance > _FURTHEST**4 * spread
        mean, variance = np.where(was_stray, [added.mean, spread], [mean, variance])
        gap = added.mean - mean
        distance = np.sqrt((spread + gap**2) / variance)
        kept = np.where(variance > _LEAST_VARIANCE, np.minimum(_FURTHEST / distance, 1), 1)
        added = Sums(added.size, mean + kept * gap, kept**2 * added.squares)
        total = Sums(float(size), mean, size * variance).joined(added)
        new = np.array([total.mean, total.squares / total.size]).astype(self.mean.dtype)
        old = mean, variance if size else np.nan_to_num(known)
        new = np.where(np.isnan(known) & np.isfinite(new).all(0), new, old).astype(new.dtype)
        return Moments(np.asarray(total.size, "float32"), *map(np.asarray, new))
