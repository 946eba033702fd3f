"""Jobs whose score has no derivative. Backprop trains on the loss that users would take for it."""

from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.metrics import f1_score

from benchmarks.common.data import load_prices, split
from benchmarks.common.job import Job, accuracy, cross_entropy
from benchmarks.experiments.breadth.architectures import digits
from keras_es.fitness import NumPy


def perceptron(inputs: int, *body: keras.Layer) -> keras.Model:
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(16, "tanh"), *body])


def pinball(quantile: float) -> Any:
    """The loss whose minimum is this quantile of the labels."""

    def loss(y: Any, predicted: Any) -> Any:
        error = y - predicted
        return ops.mean(ops.maximum(quantile * error, (quantile - 1) * error), -1)

    return loss


def _orders(mark: float) -> Job:
    """Order all you can. An order beyond an unknown capacity ships nothing, and scores `mark`."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 3))
    capacity = 3 + np.tanh(x @ [[1], [-1], [0.5]]) + 0.2 * rng.normal(size=(2000, 1))
    return Job(
        data=split(x, capacity),
        network=lambda: perceptron(3, layers.Dense(1)),
        fitness=NumPy(lambda capacity, order: np.where(order <= capacity, order, mark)[:, 0]),
        loss=pinball(0.05),
        score=lambda capacity, order: np.where(order <= capacity, order, 0),
        steps=300,
        rate=0.02,
    )


def infeasible() -> Job:
    """A plan that is not feasible scores NaN."""
    return _orders(np.nan)


def huge_penalty() -> Job:
    """A plan that is not feasible scores minus a million."""
    return _orders(-1e6)


def unlike_units() -> Job:
    """Two outputs, one in thousands and one in ones, under a clipped error in NumPy."""
    units = np.array([1000.0, 1.0], "float32")
    x = np.random.default_rng(0).normal(size=(1000, 2))

    def error(y: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return np.minimum(np.abs(predicted - y) / units, 3).mean(1)

    return Job(
        data=split(x, np.tanh(x) * units),
        network=lambda: perceptron(2, layers.Dense(2), layers.Rescaling(units.tolist())),
        fitness=NumPy(lambda y, predicted: -error(y, predicted)),
        loss=lambda y, predicted: ops.mean(ops.abs(predicted - y) / units, 1),
        score=error,
        steps=200,
        rate=0.02,
    )


def newsvendor() -> Job:
    """The score draws a demand of its own at each call. Backprop sees one draw for each row."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 4))

    def draw(mean: np.ndarray) -> np.ndarray:
        return mean + 2 * np.random.normal(size=mean.shape)

    def cost(demand: np.ndarray, order: np.ndarray) -> np.ndarray:
        return np.maximum(4 * (demand - order), order - demand).sum(1)

    def expected_cost(mean: np.ndarray, order: np.ndarray) -> list[np.ndarray]:
        draws = np.random.default_rng(1).normal(size=(50, *mean.shape))
        return [cost(mean + 2 * one, order) for one in draws]

    return Job(
        data=split(x, 10 + 2 * x @ rng.normal(size=(4, 3))),
        network=lambda: keras.Sequential([keras.Input((4,)), layers.Dense(3)]),
        fitness=NumPy(lambda mean, order: -cost(draw(mean), order)),
        rival_labels=draw,
        loss=pinball(0.8),
        score=expected_cost,
        steps=300,
        rate=0.2,
    )


def ranker() -> Job:
    """The reciprocal rank of the item that was chosen among ten, in %."""
    rng = np.random.default_rng(0)
    items = rng.normal(size=(4000, 10, 6))
    utility = np.tanh(items @ rng.normal(size=(6, 4))) @ rng.normal(size=4)
    chosen = np.argmax(utility + 0.3 * rng.gumbel(size=utility.shape), 1)

    def network() -> keras.Model:
        body = [layers.Dense(24, "relu"), layers.Dense(1), layers.Flatten()]
        return keras.Sequential([keras.Input((10, 6)), *body])

    def reciprocal_rank(chosen: Any, scores: Any) -> Any:
        own = ops.take_along_axis(scores, ops.reshape(chosen, (-1, 1)), 1)
        return 100 / ops.sum(ops.cast(scores >= own, "float32"), 1)

    return Job(
        data=split(items, chosen),
        network=network,
        fitness=reciprocal_rank,
        loss=cross_entropy(),
        score=reciprocal_rank,
        steps=300,
        rate=0.02,
    )


def rare_class() -> Job:
    """The F1 of the digit 8 against all others, under noise, in %."""
    x, y = digits()
    x = np.repeat(x, 4, 0)
    x += 0.3 * np.random.default_rng(0).normal(size=x.shape)
    return Job(
        data=split(x, np.repeat(y, 4)[:, None] == 8),
        network=lambda: perceptron(64, layers.Dense(1, "sigmoid")),
        fitness=keras.metrics.F1Score(threshold=0.5),
        loss=keras.losses.BinaryCrossentropy(),
        score=lambda y, predicted: 100 * f1_score(y, predicted > 0.5),
        steps=300,
        rate=0.01,
        batch_size=128,
    )


def right_class() -> Job:
    """Accuracy itself, in %. A class that the network never predicts gives it no signal."""
    return Job(
        data=split(*digits()),
        network=lambda: keras.Sequential(
            [keras.Input((64,)), layers.Dense(32, "relu"), layers.Dense(10)]
        ),
        fitness="accuracy",
        loss=cross_entropy(),
        score=accuracy,
        steps=400,
        rate=0.01,
    )


def edit_distances(wanted: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """From the sounds, padded with 0, to the likeliest labels less their blanks and repeats."""
    labels = logits.argmax(-1)
    is_said = (labels > 0) & (np.diff(labels, axis=1, prepend=0) != 0)
    costs = np.tile(np.arange(wanted.shape[1] + 1), (len(wanted), 1))
    for label, counts in zip(labels.T, is_said.T, strict=True):
        new = costs + 1
        new[:, 1:] = np.minimum(new[:, 1:], costs[:, :-1] + (wanted != label[:, None]))
        for place in range(wanted.shape[1]):
            new[:, place + 1] = np.minimum(new[:, place + 1], new[:, place] + 1)
        costs = np.where(counts[:, None], new, costs)
    return costs[np.arange(len(wanted)), np.count_nonzero(wanted, 1)]


def spelling() -> Job:
    """From six letters to their sounds, by the edit distance. Some letters are silent."""
    rng = np.random.default_rng(0)
    words = rng.integers(10, size=(4000, 6))
    following = np.pad(words[:, 1:], [(0, 0), (0, 1)])
    sounds = rng.integers(8, size=(10, 2))[words, (following > 6).astype(int)]
    sounds[np.diff(sounds, axis=1, prepend=0) == 0] = 0
    sounds = np.take_along_axis(sounds, np.argsort(sounds == 0, 1, kind="stable"), 1)

    def network() -> keras.Model:
        body = [layers.Conv1D(32, 3, padding="same", activation="relu"), layers.Dense(8)]
        return keras.Sequential([keras.Input((6, 10)), *body])

    return Job(
        data=split(np.eye(10)[words], sounds),
        network=network,
        fitness=NumPy(lambda sounds, logits: -edit_distances(sounds, logits)),
        loss=keras.losses.CTC(),
        score=edit_distances,
        steps=300,
        rate=0.02,
    )


def battery_profit(prices: np.ndarray, forecast: np.ndarray) -> np.ndarray:
    """What the best plan for the forecast earns. The battery has five levels, and loses 8%."""
    days = np.arange(len(prices))
    worth = np.zeros((len(prices), 5))  # of each level, from this half hour on
    plans = []
    for price in forecast.T[::-1, :, None]:
        options = np.full((3, *worth.shape), -np.inf)  # wait, charge, discharge
        options[0] = worth
        options[1, :, :-1] = worth[:, 1:] - price / 0.92
        options[2, :, 1:] = worth[:, :-1] + 0.92 * price - 0.15
        plans.append(options.argmax(0))
        worth = options.max(0)
    level = np.zeros(len(prices), int)
    profit = np.zeros(len(prices))
    for plan, price in zip(plans[::-1], prices.T, strict=True):
        move = plan[days, level]
        level += np.array([0, 1, -1])[move]
        profit += np.choose(move, [0, -price / 0.92, 0.92 * price - 0.15])
    return profit


def battery(energy: Path) -> Job:
    """A battery trades on a linear forecast of real prices. All start from least squares."""
    x, prices = load_prices(energy)
    days = np.random.default_rng(0).permutation(len(x))
    data = split(x[days], prices[days] / 100)
    rows = data.train.x.reshape(-1, 8)
    fitted = np.linalg.lstsq(np.c_[rows, np.ones(len(rows))], data.train.y.ravel())[0]

    def network() -> keras.Model:
        linear = keras.Sequential([keras.Input((48, 8)), layers.Dense(1), layers.Flatten()])
        linear.set_weights([fitted[:8, None], fitted[8:]])
        return linear

    return Job(
        data=data,
        network=network,
        fitness=NumPy(battery_profit),
        loss="mse",
        score=battery_profit,
        steps=180,
        rate=0.02,
    )


def sharpe_ratio(returns: Any, positions: Any) -> Any:
    """Over consecutive days, for a year, after the costs of trading."""
    trades = ops.abs(positions[1:] - positions[:-1])
    daily = ops.mean(positions[1:] * returns[1:] - 5e-4 * trades, 1)
    return ops.mean(daily) / ops.sqrt(ops.var(daily) + 1e-12) * 252**0.5


def sharpe(sp500: Path) -> Job:
    """Long, flat or short in each of 20 stocks. It is scored on the training days."""
    returns = pd.read_csv(sp500, index_col=0).pct_change()
    returns = returns.sub(returns.mean(axis=1), axis=0)
    volatility = returns.rolling(60).std()
    spans = (1, 2, 5, 10, 20, 60)
    trends = [(returns.rolling(days).sum() / volatility / days**0.5).shift(1) for days in spans]
    x = np.stack(trends, -1)[62:2920].clip(-3, 3)
    data = split(x, (0.02 * returns / volatility.shift(1)).to_numpy()[62:2920])

    def network() -> keras.Model:
        body = [layers.Dense(8, "tanh"), layers.Dense(1), layers.Flatten()]
        return keras.Sequential([keras.Input((20, 6)), *body])

    def score(returns: Any, signals: Any) -> Any:
        return sharpe_ratio(returns, ops.clip(ops.round(signals), -1, 1))

    return Job(
        data=data._replace(validation=data.train, test=data.train),
        network=network,
        fitness=score,
        loss=lambda returns, signals: -sharpe_ratio(returns, ops.tanh(signals)),
        score=score,
        steps=200,
        rate=0.03,
        batch_size=250,
        shuffle=False,
    )
