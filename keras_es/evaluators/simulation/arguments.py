"""Keras's `fit` and `evaluate` need data. For a simulator they get a blank row for each step."""

from typing import Any

import numpy as np

from keras_es.backends import backend
from keras_es.core import checks

_DATA = ("x", "y", "sample_weight", "class_weight", "validation_data")
_EPISODES_AT_ONCE = 256
_MOST_ROWS = 10_000_000


def blank(rows: int = 1) -> np.ndarray:
    return np.zeros((rows, 1), "float32")


def refuse_data(given: dict[str, Any]) -> None:
    names = [name for name in _DATA if given.get(name) is not None]
    if names or given.get("validation_split"):
        raise ValueError(
            "A simulator brings its own data. Call `fit(epochs=, steps_per_epoch=, "
            "validation_steps=)` or `evaluate(steps=)`, where the last two count episodes. "
            f"Received: `{(names or ['validation_split'])[0]}`"
        )


def for_fit(given: dict[str, Any]) -> dict[str, Any]:
    refuse_data(given)
    steps, episodes = given.get("steps_per_epoch"), given.get("validation_steps")
    steps = 1 if steps is None else _rows("steps_per_epoch", steps)
    x = backend.row_by_row(blank(steps))
    ours = {"x": x, "batch_size": 1, "shuffle": False, "steps_per_epoch": None}
    if episodes is not None:
        ours |= {
            "validation_data": (blank(_rows("validation_steps", episodes)),),
            "validation_steps": None,
            "validation_batch_size": _EPISODES_AT_ONCE,
        }
    return given | ours


def for_evaluate(given: dict[str, Any]) -> dict[str, Any]:
    refuse_data(given)
    if given.get("steps") is None:
        raise ValueError(
            "Say how many episodes to play: `evaluate(steps=100)`. Received: steps=None"
        )
    episodes = _rows("steps", given["steps"])
    return given | {"x": blank(episodes), "batch_size": _EPISODES_AT_ONCE, "steps": None}


def _rows(name: str, count: Any) -> int:
    return checks.integer(name, count, minimum=1, maximum=_MOST_ROWS)
