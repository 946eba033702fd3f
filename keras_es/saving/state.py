"""Writes and reads a model's own variables: the run's seed, its counters and its extras."""

import contextlib
import zipfile
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
import numpy as np

from keras_es.saving.damage import damage_error, reading_entry
from keras_es.saving.upgrade import FORMAT_VERSION, upgrade_variables
from keras_es.step.run import Run
from keras_es.step.variables import Extras

_EXTRAS_PREFIX = "extras."
_BAD_FILE_ERRORS = (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)


def save_state(run: Run, store: MutableMapping[str, Any]) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    store["extras_size"] = np.array(len(run.extras.variables))
    for name, variable in run.progress.saved_variables().items():
        store[name] = variable.numpy()
    for name, variable in run.extras.variables.items():
        store[_EXTRAS_PREFIX + name] = variable.numpy()


def load_state(run: Run, store: MutableMapping[str, Any]) -> None:
    """Give the run the variables in `store`, which may be of any released format."""
    _check_archive(store)
    arrays = {name: np.asarray(store[name]) for name in list(store.keys())}
    arrays = upgrade_variables(arrays, run.network)
    progress_variables = run.progress.saved_variables()
    for name in ("extras_size", *progress_variables):
        if name not in arrays:
            raise damage_error(f"it lacks keras_es's `{name}`")

    extras = {}
    for name, value in arrays.items():
        if name.startswith(_EXTRAS_PREFIX):
            extras[name.removeprefix(_EXTRAS_PREFIX)] = value
    if len(extras) != arrays["extras_size"]:
        raise damage_error("it lacks some of keras_es's state")

    for name, variable in progress_variables.items():
        with reading_entry(name):
            _assign_progress(variable, arrays[name])
    run.extras.load(extras)
    run.forget_sigma_changes()


def _check_archive(store: MutableMapping[str, Any]) -> None:
    """Keras passes over a wrong checksum, and then reads the weights straight from the archive."""
    archive = getattr(store, "archive", None)
    if not archive:
        return
    bad_member = archive.testzip()
    if bad_member:
        raise damage_error(f"the checksum of its {bad_member} is wrong")


def _assign_progress(variable: keras.Variable, value: np.ndarray) -> None:
    """Assign a count, which may be zero, or the scale of sigma, which must be positive."""
    is_count = variable.dtype == "uint32"
    is_in_range = value >= 0 if is_count else value > 0
    if not (np.isfinite(value) & is_in_range).all():
        raise ValueError(f"it cannot be {value}")
    variable.assign(value)


@contextlib.contextmanager
def restored_on_error(variables: list[keras.Variable], extras: Extras, path: Any) -> Iterator[None]:
    """If the block fails to load `path`, put the `variables` and the `extras` back as they were.

    Keras loads what it can before it raises, which would leave a mixture of two models.
    """
    earlier_values = [variable.numpy() for variable in variables]
    earlier_extras = extras.values()
    try:
        yield
    except BaseException as error:
        for variable, value in zip(variables, earlier_values, strict=True):
            variable.assign(value)
        extras.load(earlier_extras)
        if isinstance(error, _BAD_FILE_ERRORS) and not isinstance(error, FileNotFoundError):
            error.add_note(
                f"{path} was not loaded, and the model is unchanged. If the file is damaged, use a "
                "backup. If it is of another network, build the one that it was saved from."
            )
        raise
