"""What a saved `ESModel` holds beside its network and optimizer. docs/saving.md has the format."""

import contextlib
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_es.assembly import Choices
from keras_es.backends import backend
from keras_es.core.overriding import overriding
from keras_es.fitness import Minimize, NumPy
from keras_es.progress import Progress

FORMAT_VERSION = 1
_WRAPPERS = {"Minimize": Minimize, "NumPy": NumPy}
UNSAVED = {"kind": "unsaved"}


class LostFitness(Exception):
    """The file does not hold the fitness, or this process does not know its code."""


def check_version(version: Any) -> None:
    if not isinstance(version, int | np.integer) or version < 1:
        raise ValueError(
            "The file has no keras_es format version: it is damaged, or it holds a plain network. "
            "Load a plain network's weights with `model.network.load_weights`."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this keras_es reads up to version "
            f"{FORMAT_VERSION}. A newer release wrote it: run `pip install --upgrade keras-es`."
        )


def network_config(network: keras.Model) -> dict[str, Any]:
    """Without what any model in it was once compiled with: a lambda there would break loading."""
    with contextlib.ExitStack() as stack:
        for layer in network._flatten_layers():
            if getattr(layer, "compiled", False):
                stack.enter_context(overriding(layer, compiled=False))
        return serialize_keras_object(network)


def fitness_config(fitness: Any) -> dict[str, Any] | None:
    """Names, and what Keras can find again by name, are saved. Code never is."""
    if fitness is None:
        return None
    if isinstance(fitness, str):
        return {"kind": "name", "value": fitness}
    if isinstance(fitness, Minimize | NumPy):
        inner = getattr(fitness, dataclasses.fields(fitness)[0].name)
        return {"kind": type(fitness).__name__, "value": fitness_config(inner)}
    parts = [fitness, getattr(fitness, "_fn", None), getattr(fitness, "fn", None)]
    if all(map(_is_known, filter(None, parts))):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no usable config
            return {"kind": "keras", "value": serialize_keras_object(fitness)}
    return UNSAVED


def fitness_from_config(config: dict[str, Any] | None) -> Any:
    if config is None:
        return None
    kind = config["kind"]
    if kind == "name":
        return config["value"]
    if kind in _WRAPPERS:
        return _WRAPPERS[kind](fitness_from_config(config["value"]))
    if kind == "keras":
        with contextlib.suppress(TypeError, ValueError):  # it is not registered in this process
            return deserialize_keras_object(config["value"])
    raise LostFitness


def _is_known(thing: Any) -> bool:
    named = thing if hasattr(thing, "__name__") else type(thing)
    if named.__name__ == "<lambda>":
        return False
    registered = keras.saving.get_registered_object(keras.saving.get_registered_name(named))
    return registered is named or str(getattr(named, "__module__", "")).startswith("keras.")


def choices_config(choices: Choices) -> dict[str, Any]:
    return {**choices._asdict(), "platform": _platform()}


def choices_from_config(config: dict[str, Any]) -> Choices:
    """What was chosen for speed is kept only on the kind of platform that it was chosen for."""
    if config["platform"] != _platform():
        return Choices(config["strategy"])
    return Choices(*(config[name] for name in Choices._fields))


def _platform() -> str:
    return f"{keras.backend.backend()}/{'accelerator' if backend.on_accelerator() else 'cpu'}"


def save_progress(progress: Progress, store: MutableMapping[str, Any]) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    for name, variable in progress.saved_variables().items():
        store[name] = variable.numpy()


def load_progress(progress: Progress, store: MutableMapping[str, Any]) -> None:
    names = set(store.keys())
    check_version(np.asarray(store["format_version"])[()] if "format_version" in names else None)
    for name, variable in progress.saved_variables().items():
        if name not in names:
            raise ValueError(f"The file is damaged: it lacks keras_es's `{name}`. Use a backup.")
        variable.assign(np.asarray(store[name]))


@contextlib.contextmanager
def restored_on_error(variables: list[keras.Variable]) -> Iterator[None]:
    """Keras loads what it can before it raises, which would leave a mixture of two models."""
    values = [variable.numpy() for variable in variables]
    try:
        yield
    except BaseException:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        raise
