"""The mathematics of the strategies that need one score for a candidate, with no model."""

import keras
import numpy as np
import pytest

from keras_es.strategies import ARS, CMAES, PGPE, SNES, SepCMA
from tests.helpers import (
    ESTIMATING,
    assert_close,
    assert_identical,
    assert_unbiased,
    cosine,
    flat,
    numbers,
    unshaped,
)
from tests.strategies.fakes import estimate

pytestmark = pytest.mark.parametrize("make_strategy", [ESTIMATING[0], *ESTIMATING[4:]])

GRADIENT = [np.array([[1.0, -2.0, 0.5], [-1.0, 1.5, 2.0]]), np.array([1.0, -1.5, 0.7])]


def bowl(rows):
    """The score of a quadratic loss, whose gradient at zero is `GRADIENT`."""
    return -np.sum((rows + flat(GRADIENT)) ** 2, 1) / 2


def outcome(*args, **options):
    """The estimate, then whatever the strategy remembers."""
    result = estimate(*args, **options)
    return numbers(keras.tree.flatten([result.gradients, dict(result.extras)]))


def test_the_mean_estimate_is_the_gradient(make_strategy):
    strategy = unshaped(make_strategy, population_size=2048, sigma=0.01)
    factor = 0.01**2 if make_strategy is PGPE else 1
    if make_strategy in (SNES, ARS, SepCMA, CMAES):  # they rescale, so only the direction counts
        first = flat(outcome(strategy, bowl, seed=10_000)[:2])
        assert cosine(first, flat(GRADIENT)) > 0.95
        factor = np.linalg.norm(first) / np.linalg.norm(flat(GRADIENT))
    wanted = [factor * part for part in GRADIENT]
    assert_unbiased(lambda seed: outcome(strategy, bowl, seed)[:2], wanted)


def test_the_chunk_size_changes_the_step_by_rounding_only(make_strategy):
    strategy = make_strategy(population_size=14)
    assert_close(outcome(strategy, bowl, chunk_size=6), outcome(strategy, bowl), 1e-5)


def test_one_key_gives_the_same_step_and_another_gives_another(make_strategy):
    first, again, other = (outcome(make_strategy(population_size=14), bowl, s) for s in (5, 5, 6))
    assert_identical(first, again)
    assert (first[0] != other[0]).any()


def test_a_constant_score_gives_a_zero_estimate(make_strategy):
    result = estimate(make_strategy(population_size=14), lambda rows: np.full(len(rows), 0.3))
    assert result.has_finite_score
    assert not flat(numbers(result.gradients)).any()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_candidate_that_is_not_finite_counts_as_the_worst(make_strategy, bad):
    # The score rises toward a cliff at 0, so only the cliff can push the first weight down.
    strategy = make_strategy(population_size=14)
    parts = outcome(strategy, lambda rows: np.where(rows[:, 0] > 0, bad, rows[:, 0]))
    assert np.isfinite(flat(parts)).all()
    assert parts[0][0, 0] > 0
    assert not estimate(strategy, lambda rows: np.full(len(rows), bad)).has_finite_score
