"""PGPE with ClipUp, SNES and ARS, against their papers' formulas in plain NumPy."""

import keras
import numpy as np
import pytest
from scipy import stats

from keras_es.optimizers import ClipUp
from keras_es.strategies import ARS, PGPE, SNES
from tests import reference
from tests.helpers import compiled, flat, regression_data

X, Y = regression_data()


class Paper:
    """A model beside what a paper's update needs, with all weights in one vector."""

    def __init__(self, strategy, optimizer):
        self.model = compiled(strategy=strategy, optimizer=optimizer)
        self.like = self.model.network.get_weights()
        self.theta = flat(self.like)

    def noise(self, step, count):
        rows = (reference.direction(1, step, k, self.like, "gaussian") for k in range(count))
        return np.array([flat(row) for row in rows])

    def scores(self, points):
        ends = np.cumsum([w.size for w in self.like])[:-1]
        shaped = (
            [p.reshape(w.shape) for p, w in zip(np.split(point, ends), self.like, strict=True)]
            for point in points
        )
        return np.array([-reference.squared_errors(weights, X, Y).mean() for weights in shaped])

    def assert_step(self, move, sigma):
        logs = self.model.train_on_batch(X, Y, return_dict=True)
        assert logs["sigma"] == pytest.approx(np.mean(sigma), rel=1e-4)
        after = flat(self.model.network.get_weights())
        np.testing.assert_allclose(after - self.theta, move, atol=2e-3 * np.abs(move).max())
        self.theta = after


def test_pgpe_with_clip_up():
    strategy = PGPE(population_size=10, initial_sigma=0.1, sigma_learning_rate=2.0, chunk_size=4)
    run = Paper(strategy, ClipUp(0.1, max_speed=0.12))
    sigma, velocity, limited = np.full_like(run.theta, 0.1), 0, []
    for step in range(3):
        deltas = sigma * run.noise(step, 5)
        scores = run.scores(np.r_[run.theta + deltas, run.theta - deltas])
        plus, minus = ((stats.rankdata(scores) - 1) / 9 - 0.5).reshape(2, 5, 1)
        gradient = np.mean(deltas * (plus - minus) / 2, 0)
        velocity = 0.9 * velocity + 0.1 * gradient / np.linalg.norm(gradient)
        limited.append(np.linalg.norm(velocity) > 0.12)
        velocity *= min(1, 0.12 / np.linalg.norm(velocity))
        run.assert_step(velocity, sigma)
        baseline = np.mean([plus, minus])
        change = 2.0 * np.mean(((plus + minus) / 2 - baseline) * (deltas**2 - sigma**2) / sigma, 0)
        sigma = sigma + np.clip(change, -0.2 * sigma, 0.2 * sigma)
    assert limited[0] < any(limited)


def test_snes():
    run = Paper(SNES(population_size=7, initial_sigma=0.1, chunk_size=4), keras.optimizers.SGD(1.0))
    sigma, size = np.full_like(run.theta, 0.1), len(run.theta)
    for step in range(3):
        noise = run.noise(step, 7)
        ranks = stats.rankdata(-run.scores(run.theta + sigma * noise))
        utilities = np.maximum(0, np.log(7 / 2 + 1) - np.log(ranks))
        utilities = utilities / utilities.sum() - 1 / 7
        run.assert_step(sigma * (utilities @ noise), sigma)
        rate = (3 + np.log(size)) / (5 * np.sqrt(size))
        sigma = sigma * np.exp(rate / 2 * (utilities @ (noise**2 - 1)))


def test_ars():
    run = Paper(ARS(population_size=12, sigma=0.1, top_pairs=2), keras.optimizers.SGD(0.03))
    for step in range(2):
        noise = run.noise(step, 6)
        plus, minus = (run.scores(run.theta + sign * 0.1 * noise) for sign in (1, -1))
        top = np.argsort(-np.maximum(plus, minus))[:2]
        spread = np.std([plus[top], minus[top]])
        run.assert_step(0.03 / (2 * spread) * (plus - minus)[top] @ noise[top], 0.1)


def test_clip_up_trains_under_backprop_too_and_keeps_its_config():
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    network.compile(ClipUp.from_config(ClipUp(0.25, momentum=0.5).get_config()), "mse")
    before = flat(network.get_weights())
    network.train_on_batch(X, Y)
    assert np.linalg.norm(flat(network.get_weights()) - before) == pytest.approx(0.25, rel=1e-4)
    assert network.optimizer.momentum == 0.5
