"""Scores with no model behind them, for the strategies that need one for each candidate."""

from types import SimpleNamespace

import keras
import numpy as np
from keras import ops

from keras_es.core import State
from keras_es.sampling import noise
from keras_es.sampling.candidates import Layout, Scores
from tests.helpers import numbers

SHAPES = [(2, 3), (3,)]  # of the weights, which are all zero


class NumPyPass:
    """Scores candidates with a function from their weights, one row for each, to their scores."""

    def __init__(self, score, state):
        self.score, self.state = score, state

    def scores(self, population):
        chunks = [numbers(population.stacked(index)) for index in range(population.chunks)]
        rows = np.vstack([np.hstack([w.reshape(len(w), -1) for w in chunk]) for chunk in chunks])
        scores = np.float32(self.score(rows[: population.spec.size]))
        return Scores(ops.array(scores), ops.array(scores), lambda: (ops.array(scores), np.nan))


def built(strategy, weights, chunk_size=None):
    """The strategy, built for these weights, and its first state."""
    layout = Layout(chunk_size or strategy.population_size, frozenset())
    pure = SimpleNamespace(weights=list(map(keras.Variable, weights)), network=keras.Layer())
    request = SimpleNamespace(plays_in_python=False)
    source = SimpleNamespace(pure=pure, request=request, plan=lambda *_: (layout, []))
    estimator = strategy._build(source)
    return estimator, estimator.init(State(weights, [], [], {}), lambda _, first: first, True)


def estimate(strategy, score, seed=0, chunk_size=None):
    """The strategy's `Estimate` for its first step, made eagerly."""
    estimator, state = built(strategy, [ops.zeros(shape) for shape in SHAPES], chunk_size)
    return estimator.estimate(NumPyPass(score, state), noise.key_of(seed), strategy._sigma_at(0))
