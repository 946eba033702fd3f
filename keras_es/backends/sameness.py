"""Tells a real difference between two results from the noise of a random or inexact function."""

import itertools
from collections.abc import Callable

import numpy as np

# How often each experiment is repeated. If two experiments are alike, chance sets 8 draws of each
# apart once in 6,435 times.
_DRAWS = 8
# A difference with a p-value between 0 and this counts only if new draws show it again.
_DOUBTFUL_P_VALUE = 0.01
# A solver that starts from its last solution ends within its tolerance, at a point that depends on
# the row before. So for an inexact function, this share of the results' spread is no difference.
_IGNORED_SHARE_OF_SPREAD = 0.01
_ALL_ROWS = slice(None)

# Runs a function, and returns its results as (rows, ...).
Experiment = Callable[[], np.ndarray]


def give_same_results(
    first: Experiment, second: Experiment, rounding: float, rows: np.ndarray | slice = _ALL_ROWS
) -> bool:
    """Whether two experiments give the same `rows`, but for the noise that each has on its own.

    Each runs once if the results agree to the relative error `rounding`. Otherwise both are
    repeated, and a permutation test decides, which assumes nothing about the noise.
    """
    first_result = first()
    second_result = second()
    if _are_close(first_result[rows], second_result[rows], rounding):
        return True

    draws = _repeat_both(first, second)
    first_draws = np.array([first_result, second_result])[:, None]
    all_draws = np.concatenate([first_draws, draws], axis=1)
    are_deterministic = np.array_equal(all_draws[:, 1:], all_draws[:, :-1], equal_nan=True)
    if are_deterministic:  # there is no noise that could explain the difference
        return False

    p_value = _compute_p_value(draws[:, :, rows])
    if 0 < p_value < _DOUBTFUL_P_VALUE:
        new_draws = _repeat_both(first, second)
        return _compute_p_value(new_draws[:, :, rows]) >= _DOUBTFUL_P_VALUE
    return p_value > 0


def _repeat_both(first: Experiment, second: Experiment) -> np.ndarray:
    """Repeat each experiment, and return the results as (2, draws, rows, ...)."""
    first_draws = [first() for _ in range(_DRAWS)]
    second_draws = [second() for _ in range(_DRAWS)]
    return np.array([first_draws, second_draws])


def _are_close(first: np.ndarray, second: np.ndarray, rounding: float) -> bool:
    """Whether two results agree to `rounding` times the first one's largest finite entry."""
    finite = first[np.isfinite(first)]
    tolerance = rounding * np.abs(finite).max(initial=0)
    if finite.size:
        # A large offset that all entries share must not hide their differences.
        ignored_spread = _IGNORED_SHARE_OF_SPREAD * np.ptp(finite)
        if ignored_spread > 0:
            tolerance = min(tolerance, ignored_spread)
    return np.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


def _replace_failures(values: np.ndarray) -> np.ndarray:
    """Replace all entries that are not finite with one value, which lies below the others."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros_like(values)
    gap = np.ptp(finite)
    if gap == 0:
        gap = 1.0
    return np.where(np.isfinite(values), values, finite.min() - gap)


def _compute_p_value(groups: np.ndarray) -> float:
    """Run a permutation test on two groups of draws, of shape (2, draws, rows, ...).

    Return the share of all other ways to halve the draws whose means differ as much as the groups'.
    """
    draws = _replace_failures(groups.astype("float64")).reshape(2 * _DRAWS, -1)
    difference = draws[:_DRAWS].mean(0) - draws[_DRAWS:].mean(0)
    if np.sqrt(np.mean(np.square(difference))) <= _IGNORED_SHARE_OF_SPREAD * draws.std():
        return 1.0
    centred = draws - draws.mean(0)
    gram = centred @ centred.T  # shape (2 * draws, 2 * draws)
    signs = _list_halvings()
    # For each halving, the squared distance between the sums of its two halves.
    distances = np.sum((signs @ gram) * signs, axis=1)
    observed = distances[0]
    return float(np.mean(distances[1:] >= (1 - 1e-9) * observed))  # a tie may be off by rounding


def _list_halvings() -> np.ndarray:
    """List every way to halve both groups' draws, as signs of shape (halvings, 2 * draws).

    A draw has +1 in the first half and -1 in the second. Draw 0 is always in the first half, and
    the first halving is the one into the two groups.
    """
    companions_of_draw_0 = np.array(list(itertools.combinations(range(1, 2 * _DRAWS), _DRAWS - 1)))
    signs = -np.ones((len(companions_of_draw_0), 2 * _DRAWS))
    signs[:, 0] = 1
    np.put_along_axis(signs, companions_of_draw_0, 1, axis=1)
    return signs
