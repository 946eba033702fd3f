"""Problems in which a network predicts some numbers, and an exact solver decides from them.

Each has `splits` for training, validation and testing, and a `value` that is to be maximised. Where
the value is linear in the unknown numbers, `plan` gives its coefficients.
"""

import itertools
from pathlib import Path

import numpy as np

Split = tuple[np.ndarray, np.ndarray]


class Problem:
    splits: list[Split]
    is_linear = True

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def value(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.sum(self.plan(predicted) * true, axis=1)

    def regret(self, true: np.ndarray, predicted: np.ndarray) -> float:
        """In % of the value of the best decisions."""
        best = self.value(true, true).sum()
        return float(100 * (best - self.value(true, predicted).sum()) / abs(best))

    def _split(self, x: np.ndarray, y: np.ndarray, train: int, validation: int) -> None:
        parts = (np.split(v.astype("float32"), [train, train + validation]) for v in (x, y))
        self.splits = list(zip(*parts, strict=True))


def _features(rng: np.random.Generator, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Five for each example, and the mixtures of them that Elmachtoub and Grigas 2022 use."""
    x = rng.normal(size=(2200, 5))
    return x, 3 + x @ rng.integers(2, size=(5, outputs)) / np.sqrt(5)


class Paths(Problem):
    """The cheapest way across a grid of 5 x 5, going right and down, with 40 unknown costs."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        x, mixed = _features(rng, 40)
        self._split(x, (1 + mixed**6) / 3.5**6 * rng.uniform(0.5, 1.5, mixed.shape), 1000, 200)
        downs = np.array([way for way in itertools.product((0, 1), repeat=8) if sum(way) == 4])
        rows = downs.cumsum(1) - downs
        columns = np.arange(8) - rows
        edges = np.where(downs, 20 + 5 * rows + columns, 4 * rows + columns)
        self._plans = -np.eye(40, dtype="float32")[edges].sum(1)

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        return self._plans[np.argmax(numbers @ self._plans.T, axis=1)]


class Electricity(Problem):
    """A knapsack of a day's 48 half hours, with real prices (Mandi et al. 2024)."""

    def __init__(self, seed: int, path: Path, capacity: int) -> None:
        with np.load(path) as file:
            x, sizes = np.vstack([file["X_1gtrain"], file["X_1gtest"]])[:, 1:], file["weights"]
            prices = np.hstack([file["y_train"], file["y_test"]]).reshape(-1, len(sizes))
        x = ((x - x.mean(0)) / x.std(0)).reshape(*prices.shape, -1)
        days = np.random.default_rng(seed).permutation(len(x))
        self._split(x[days], prices[days] / prices.mean(), 550, 100)
        kinds = np.unique(sizes)
        self._items = [np.flatnonzero(sizes == kind) for kind in kinds]
        counts = np.array(list(np.ndindex(*(len(items) + 1 for items in self._items[:-1]))))
        room = (capacity - counts @ kinds[:-1]) // kinds[-1]
        self._counts = np.c_[counts, np.minimum(room, len(self._items[-1]))][room >= 0].astype(int)

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        """Of each size the dearest items are taken, so it is enough to search for how many."""
        orders = [items[np.argsort(-numbers[:, items], axis=1)] for items in self._items]
        prices = [np.take_along_axis(numbers, order, 1) for order in orders]
        gains = (np.pad(np.maximum(own, 0).cumsum(1), [(0, 0), (1, 0)]) for own in prices)
        totals = np.sum([own[:, n] for own, n in zip(gains, self._counts.T, strict=True)], 0)
        taken = np.zeros_like(numbers)
        for order, own, n in zip(orders, prices, self._counts[totals.argmax(1)].T, strict=True):
            np.put_along_axis(taken, order, (np.arange(own.shape[1]) < n[:, None]) & (own > 0), 1)
        return taken


class Weights(Problem):
    """A knapsack of ten items with unknown weights. Each unit over its capacity is fined."""

    is_linear = False
    CAPACITY = FINE = 5

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        x, mixed = _features(rng, 10)
        self._split(x, (1 + mixed**2) / 10 * rng.lognormal(0, 0.3, mixed.shape), 1000, 200)
        subsets = np.array(list(np.ndindex(*[2] * 10)), "float32")
        worth = subsets @ rng.uniform(0.5, 1.5, 10).astype("float32")
        order = np.argsort(-worth)
        self._subsets, self._worth = subsets[order], worth[order]

    def value(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        chosen = np.argmax(predicted @ self._subsets.T <= self.CAPACITY, axis=1)
        excess = np.sum(self._subsets[chosen] * true, axis=1) - self.CAPACITY
        return self._worth[chosen] - self.FINE * np.maximum(excess, 0)
