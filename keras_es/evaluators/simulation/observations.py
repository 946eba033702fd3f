"""The running mean and variance of a simulator's observations."""

from typing import NamedTuple

import numpy as np

# An input that hardly varies is left at its scale, or its rounding errors would be blown up.
_LEAST_VARIANCE = 1e-10
_MOST_WAITING = 2**16


class Sums(NamedTuple):
    """Of observations less the running mean, which keeps the squares small."""

    size: float
    first: np.ndarray
    second: np.ndarray


class Tally:
    """Gathers `Sums`. It adds up many time steps at once, which is far quicker."""

    def __init__(self, mean: np.ndarray) -> None:
        self._mean, self._waiting, self._numbers = mean.astype("float64"), list[np.ndarray](), 0
        self._sums = Sums(0, *np.zeros((2, *mean.shape)))

    def add(self, rows: np.ndarray) -> None:
        self._waiting.append(rows)
        self._numbers += rows.size
        if self._numbers > _MOST_WAITING:
            self.total()

    def total(self) -> Sums:
        if self._waiting:
            seen, (size, first, second) = np.concatenate(self._waiting) - self._mean, self._sums
            self._sums = Sums(size + len(seen), first + seen.sum(0), second + (seen**2).sum(0))
            self._waiting, self._numbers = [], 0
        return self._sums


class Moments(NamedTuple):
    size: np.ndarray
    mean: np.ndarray
    variance: np.ndarray

    @classmethod
    def of_nothing(cls, shape: tuple[int, ...]) -> "Moments":
        return cls(np.zeros((), "float32"), np.zeros(shape, "float32"), np.zeros(shape, "float32"))

    @property
    def deviation(self) -> np.ndarray:
        return np.sqrt(np.where(self.variance > _LEAST_VARIANCE, self.variance, np.float32(1)))

    def normalize(self, observations: np.ndarray) -> np.ndarray:
        return (observations - self.mean) / self.deviation

    def including(self, parts: list[Sums], learns: np.ndarray | bool) -> "Moments":
        """Only the entries for which `learns` holds change."""
        parts = [part for part in parts if part.size and np.isfinite(part.second).all()]
        if not parts:
            return self
        added, first, second = (sum(column) for column in zip(*parts, strict=True))
        size = float(self.size) + added
        shift = first / size
        variance = (float(self.size) * self.variance.astype("float64") + second) / size - shift**2
        mean = np.where(learns, self.mean + shift, self.mean)
        values = (size, mean, np.where(learns, np.maximum(variance, 0), self.variance))
        return Moments(*(np.asarray(value, "float32") for value in values))
