"""Problems in which a network predicts some numbers, and an exact solver decides from them."""

import itertools
import math
from pathlib import Path

import keras
import numpy as np
import paths

from benchmarks.common.data import Split, Splits, load_prices, load_small_digits, split

EPOCHS = 20


class Problem:
    """Its `value` is to be maximised. Where that is linear in the numbers, `plan` is the solver."""

    data: Splits
    batch_size = 32

    @property
    def steps(self) -> int:
        return EPOCHS * math.ceil(len(self.data.train.x) / self.batch_size)

    def network(self, hidden_units: int) -> keras.Model:
        """If each number has features of its own, all numbers share the weights."""
        x, y = self.data.train
        body = [keras.layers.Dense(hidden_units, "relu")] if hidden_units else []
        body += [keras.layers.Dense(1 if x.ndim == 3 else y.shape[1]), keras.layers.Flatten()]
        return keras.Sequential([keras.Input(x.shape[1:]), *body])

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def value(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        products = self.plan(predicted) * true
        return products.reshape(len(true), -1).sum(1)

    def regret(self, true: np.ndarray, predicted: np.ndarray) -> float:
        """In % of the value of the best decisions."""
        best = self.value(true, true).sum()
        return float(100 * (best - self.value(true, predicted).sum()) / abs(best))


def _features(rng: np.random.Generator, outputs: int) -> tuple[np.ndarray, np.ndarray]:
    """Five for each example, and the mixtures of them that Elmachtoub and Grigas 2022 use."""
    x = rng.normal(size=(2200, 5))
    return x, 3 + x @ rng.integers(2, size=(5, outputs)) / np.sqrt(5)


class Grid(Problem):
    """The cheapest way across a grid of 5 x 5, going right and down, with 40 unknown costs."""

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        x, mixed = _features(rng, 40)
        costs = (1 + mixed**6) / 3.5**6 * rng.uniform(0.5, 1.5, mixed.shape)
        self.data = split(x, costs, (1000, 200))

        downs = np.array([way for way in itertools.product((0, 1), repeat=8) if sum(way) == 4])
        rows = downs.cumsum(1) - downs
        columns = np.arange(8) - rows
        edges = np.where(downs, 20 + 5 * rows + columns, 4 * rows + columns)
        self._plans = -np.eye(40, dtype="float32")[edges].sum(1)

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        return self._plans[np.argmax(numbers @ self._plans.T, axis=1)]


class Electricity(Problem):
    """A knapsack of a day's 48 half hours, with real prices (Mandi et al. 2024)."""

    def __init__(self, seed: int, energy: Path, capacity: int) -> None:
        x, prices = load_prices(energy)
        days = np.random.default_rng(seed).permutation(len(x))
        self.data = split(x[days], prices[days] / prices.mean(), (550, 100))

        with np.load(energy) as file:
            sizes = file["weights"]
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

    CAPACITY = FINE = 5

    def __init__(self, seed: int) -> None:
        rng = np.random.default_rng(seed)
        x, mixed = _features(rng, 10)
        weights = (1 + mixed**2) / 10 * rng.lognormal(0, 0.3, mixed.shape)
        self.data = split(x, weights, (1000, 200))

        subsets = np.array(list(np.ndindex(*[2] * 10)), "float32")
        worth = subsets @ rng.uniform(0.5, 1.5, 10).astype("float32")
        order = np.argsort(-worth)
        self._subsets = subsets[order]
        self._worth = worth[order]

    def value(self, true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        chosen = np.argmax(predicted @ self._subsets.T <= self.CAPACITY, axis=1)
        excess = np.sum(self._subsets[chosen] * true, axis=1) - self.CAPACITY
        return self._worth[chosen] - self.FINE * np.maximum(excess, 0)


class Picture(Problem):
    """The path across a picture of examples/paths.py, with MNIST's digits at half their size."""

    SIDE = 14
    batch_size = paths.BATCH_SIZE
    steps = 600

    def __init__(self, seed: int, mnist: Path) -> None:
        rng = np.random.default_rng(seed)
        counts = (self.steps * self.batch_size, 1000, 1000)
        splits = []
        for (x, y), count in zip(load_small_digits(mnist, self.SIDE), counts, strict=True):
            digits = x.reshape(-1, self.SIDE, self.SIDE)
            splits.append(Split(*paths.make_pictures(digits, y, count, rng)))
        self.data = Splits(*splits)

    def network(self, hidden_units: int) -> keras.Model:
        return paths.make_network(self.SIDE)

    def plan(self, numbers: np.ndarray) -> np.ndarray:
        return -paths.solve(numbers)
