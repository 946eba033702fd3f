import numpy as np
import pytest
from keras import ops

from keras_es.backends import backend
from keras_es.sampling import noise
from keras_es.strategies.layerwise.resampling import resample
from tests.helpers import numbers

VALUES = np.random.default_rng(0).exponential(size=200).astype("float32") ** 2
COMPILED = backend.compile_pure(resample)


@pytest.mark.parametrize("importance", [VALUES, VALUES[::-1], 0 * VALUES, np.nan * VALUES])
def test_the_weighted_mean_is_that_of_the_whole_batch(importance):
    draws = [numbers(COMPILED(ops.array(importance), noise.key_of(seed))) for seed in range(200)]
    means = [np.mean(VALUES[rows] * weights) for rows, weights in draws]
    assert abs(np.mean(means) - VALUES.mean()) < 4 * np.std(means) / np.sqrt(len(means)) + 1e-4


def test_the_important_examples_are_drawn():
    rows, _ = numbers(resample(ops.array(VALUES), noise.key_of(0)))
    assert len(rows) < len(VALUES)
    assert set(np.argsort(VALUES)[-5:]) <= set(rows)


@pytest.mark.parametrize("size", [1, 7, 200])
def test_the_rows_are_those_of_a_search_among_the_edges(size):
    key, count = noise.key_of(3), max(min(size, 32), size // 2)
    chances = (0.1 + 0.9 * VALUES[:size] / VALUES[:size].mean()) / size
    marks = (np.arange(count) + numbers([noise.uniform(key, (1,))])[0]) / count
    rows, weights = numbers(resample(ops.array(VALUES[:size]), key))
    np.testing.assert_array_equal(rows, np.searchsorted(np.cumsum(chances), marks))
    np.testing.assert_allclose(weights, 1 / (size * chances[rows]), rtol=1e-5)


def test_a_huge_batch_is_resampled_under_xla():
    size, key = 2**19, noise.key_of(0)  # a table of draws and edges would take 137 GB
    importance = ops.ones((size,))
    rows, _ = numbers(backend.fused(lambda: COMPILED(importance, key)))
    assert np.abs(rows - np.arange(0, size, 2)).max() <= 2
