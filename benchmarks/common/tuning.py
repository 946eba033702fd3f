"""The one protocol for choosing settings. Test data has no part in the choice."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras

from benchmarks.common.case import Result, Seeds

HIGHER, LOWER = 1, -1  # is better
Settings = dict[str, Any]
Run = dict[str, float]  # its scores as `validation` and `test`, and any further figures


def grid(**choices: Sequence[Any]) -> list[Settings]:
    """Every combination of the choices."""
    combinations = itertools.product(*choices.values())
    return [dict(zip(choices, values, strict=True)) for values in combinations]


def repeat(trial: Callable[..., Run], seeds: Seeds, **settings: Any) -> Result:
    """Runs `trial(seed, **settings)` for each seed, with Keras and NumPy seeded."""
    runs = []
    for seed in seeds:
        keras.backend.clear_session()
        keras.utils.set_random_seed(seed)
        runs.append(trial(seed, **settings))
    return {"runs": runs}


def tune(
    trial: Callable[..., Run], candidates: list[Settings], seeds: Seeds, sign: int = HIGHER
) -> Result:
    """Tries all settings with the first seed, and repeats the best on validation data."""
    tried = []
    for settings in candidates:
        (run,) = repeat(trial, seeds[:1], **settings)["runs"]
        tried.append({"settings": settings, "run": run})
    best = max(tried, key=lambda one: sign * one["run"]["validation"])
    others = repeat(trial, seeds[1:], **best["settings"])["runs"]
    return {
        "settings": best["settings"],
        "runs": [best["run"], *others],
        "tried": [[one["settings"], one["run"]["validation"]] for one in tried],
    }
