"""The checks that refuse a damaged file, and name the cause."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np


def damage_error(cause: str) -> ValueError:
    return ValueError(f"The file is damaged: {cause}. Use a backup.")


def require_entries(config: Any, names: Iterable[str], entry: str) -> None:
    """Refuse a `config` that lacks one of the `names`. `entry` is where the file has it."""
    for name in names:
        if not isinstance(config, dict) or name not in config:
            raise damage_error(f"its `{entry}` lacks the entry `{name}`")


@contextlib.contextmanager
def reading_entry(
    entry: str, errors: tuple[type[Exception], ...] = (TypeError, ValueError)
) -> Iterator[None]:
    """Within this block, any of the `errors` is reported as damage to the file's `entry`."""
    try:
        yield
    except errors as error:
        cause = f"reading its `{entry}` gave {type(error).__name__}: {error}"
        raise damage_error(cause) from error


def check_finite(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    """Refuse the `values` that a file gives for the `variables`, if one has turned to NaN."""
    for variable, value in zip(variables, values, strict=True):
        if not is_finite(variable, value):
            raise damage_error(f"it gives NaN or infinity for `{variable.path}`")


def is_finite(variable: keras.Variable, value: np.ndarray) -> bool:
    """Whether `value` is finite. A frozen variable, such as a mask, may be infinite."""
    if not keras.backend.is_float_dtype(variable.dtype):
        return True
    if np.isnan(value).any():
        return False
    return not (variable.trainable and np.isinf(value).any())
