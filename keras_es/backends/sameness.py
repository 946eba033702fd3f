"""Tells a real difference between two results from the noise of a random or inexact function."""

import itertools
from collections.abc import Callable

import numpy as np

# If two experiments are alike, chance sets 8 draws of each apart once in 6,435 times.
_DRAWS = 8
_DOUBTFUL = 0.01  # a difference with less chance than this counts if new draws show it again
# A solver that starts from its last solution ends within its tolerance, at a place that depends on
# the row before. So for an inexact function, this share of the results' spread is no difference.
_TOLERANCE = 0.01
_ALL = slice(None)

Experiment = Callable[[], np.ndarray]


def give_same_results(
    first: Experiment, second: Experiment, rounding: float, rows: np.ndarray | slice = _ALL
) -> bool:
    """Whether two experiments give the same `rows`, but for the noise that each has on its own.

    Each runs once if the results agree to the relative error `rounding`. Otherwise both are
    repeated, and a permutation test decides, which assumes nothing about the noise.
    """
    earliest = [first(), second()]
    if _are_close(earliest[0][rows], earliest[1][rows], rounding):
        return True
    groups = _draw_groups(first, second)
    draws = np.concatenate([np.array(earliest)[:, None], groups], 1)
    is_exact = np.array_equal(draws[:, 1:], draws[:, :-1], equal_nan=True)
    if is_exact:
        return False
    chance = _chance_of_difference(groups[:, :, rows])
    if 0 < chance < _DOUBTFUL:
        return _chance_of_difference(_draw_groups(first, second)[:, :, rows]) >= _DOUBTFUL
    return chance > 0


def _draw_groups(first: Experiment, second: Experiment) -> np.ndarray:
    """Repeated results of each experiment, as (2, draws, rows, ...)."""
    return np.array([[experiment() for _ in range(_DRAWS)] for experiment in (first, second)])


def _are_close(first: np.ndarray, second: np.ndarray, rounding: float) -> bool:
    finite = first[np.isfinite(first)]
    tolerance = rounding * np.abs(finite).max(initial=0)
    if finite.size:  # an offset must not hide the differences
        tolerance = min(tolerance, _TOLERANCE * np.ptp(finite) or tolerance)
    return np.allclose(first, second, 0, tolerance, equal_nan=True)


def _replace_failures(values: np.ndarray) -> np.ndarray:
    """Gives all that is not finite one value of its own, below the rest."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros_like(values)
    return np.where(np.isfinite(values), values, finite.min() - (np.ptp(finite) or 1.0))


def _chance_of_difference(groups: np.ndarray) -> float:
    """The share of all other ways to halve the draws whose means differ as much as the groups'."""
    draws = _replace_failures(groups.astype("float64")).reshape(2 * _DRAWS, -1)
    difference = draws[:_DRAWS].mean(0) - draws[_DRAWS:].mean(0)
    if np.sqrt(np.mean(np.square(difference))) <= _TOLERANCE * draws.std():
        return 1.0
    centred = draws - draws.mean(0)
    products = centred @ centred.T
    # Draw 0 is always in the first half, and the first combination is the given one.
    companions = np.array(list(itertools.combinations(range(1, 2 * _DRAWS), _DRAWS - 1)))
    signs = -np.ones((len(companions), 2 * _DRAWS))
    signs[:, 0] = 1
    np.put_along_axis(signs, companions, 1, axis=1)
    distances = np.sum(signs @ products * signs, axis=1)
    return float(np.mean(distances[1:] >= (1 - 1e-9) * distances[0]))
