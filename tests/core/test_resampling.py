import numpy as np
import pytest
from keras import ops

from keras_es.core import noise
from keras_es.core.resampling import resample
from tests.helpers import numbers

VALUES = np.random.default_rng(0).exponential(size=200).astype("float32") ** 2


@pytest.mark.parametrize("importance", [VALUES, VALUES[::-1], 0 * VALUES, np.nan * VALUES])
def test_the_weighted_mean_is_that_of_the_whole_batch(importance):
    draws = [numbers(resample(ops.array(importance), noise.key_of(seed))) for seed in range(200)]
    means = [np.mean(VALUES[rows] * weights) for rows, weights in draws]
    assert abs(np.mean(means) - VALUES.mean()) < 4 * np.std(means) / np.sqrt(len(means)) + 1e-4


def test_the_important_examples_are_drawn():
    rows, _ = numbers(resample(ops.array(VALUES), noise.key_of(0)))
    assert len(rows) < len(VALUES)
    assert set(np.argsort(VALUES)[-5:]) <= set(rows)
