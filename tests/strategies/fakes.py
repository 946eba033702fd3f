"""An evaluator with no model behind it, for the strategies that need one score for a candidate."""

import numpy as np
from keras import ops

from keras_es.core import noise
from keras_es.core.candidates import Layout
from keras_es.core.protocols import Scores
from keras_es.core.types import State
from tests.helpers import numbers

SHAPES = [(2, 3), (3,)]  # of the weights, which are all zero


class NumPyEvaluator:
    """Scores candidates with a function from their weights, one row for each, to their scores."""

    def __init__(self, score, chunk_size):
        self.score, self.layout = score, Layout(chunk_size, frozenset())

    def scores(self, population):
        chunks = [numbers(population.stacked(index)) for index in range(population.chunks)]
        rows = np.vstack([np.hstack([w.reshape(len(w), -1) for w in chunk]) for chunk in chunks])
        scores = np.float32(self.score(rows[: population.spec.size]))
        return Scores(ops.array(scores), ops.array(scores), lambda: (ops.array(scores), np.nan))


def estimate(strategy, score, seed=0, chunk_size=None):
    """The strategy's `Estimate` for its first step, made eagerly."""
    weights = [ops.zeros(shape) for shape in SHAPES]
    state = State(weights, [], [], {"strategy": strategy._first_state(weights)})
    evaluator = NumPyEvaluator(score, chunk_size or strategy.population_size)
    return strategy._estimate(state, evaluator, noise.key_of(seed), strategy._sigma_at(0), None)
