"""The running mean and variance of a simulator's observations."""

from typing import NamedTuple

import numpy as np

# An input that hardly varies is left at its scale, or its rounding errors would be blown up.
_LEAST_VARIANCE = 1e-10


class Sums(NamedTuple):
    """Of observations less the running mean, which keeps the squares small."""

    size: float
    first: np.ndarray
    second: np.ndarray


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

    def including(self, parts: list[Sums]) -> "Moments":
        parts = [part for part in parts if part.size and np.isfinite(part.second).all()]
        if not parts:
            return self
        added, first, second = (sum(column) for column in zip(*parts, strict=True))
        size = float(self.size) + added
        shift = first / size
        variance = (float(self.size) * self.variance.astype("float64") + second) / size - shift**2
        values = (size, self.mean + shift, np.maximum(variance, 0))
        return Moments(*(np.asarray(value, "float32") for value in values))
