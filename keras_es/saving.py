"""What a saved `ESModel` holds beside its network and optimizer. docs/saving.md has the format."""

import contextlib
import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_es.assembly.request import Choices
from keras_es.backends import backend
from keras_es.fitness import BlackBox, Gym, Minimize, NumPy
from keras_es.fitness.simulators import Simulator
from keras_es.memory import Memory
from keras_es.progress import Progress
from keras_es.swarm.settings import Swarm

FORMAT_VERSION = 1
# Stands for a fitness or a swarm with code that the file could not hold, or this process lacks.
LOST = object()

_HOLDERS = {kind.__name__: kind for kind in (Minimize, NumPy, BlackBox, Gym, Swarm)}
_MEMORY_PREFIX = "memory."
_SAVED_CHOICES = ("strategy", "chunk_size", "jit_compile")


def check_version(version: Any) -> None:
    if not isinstance(version, int | np.integer) or version < 1:
        raise ValueError(
            "The file has no keras_es format version: it is damaged, or it holds a plain network. "
            "Load a plain network's weights with `model.network.load_weights`."
        )
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this keras_es reads up to version "
            f"{FORMAT_VERSION}. A newer release wrote it: upgrade keras_es."
        )


def to_config(thing: Any) -> dict[str, Any]:
    """A fitness or a swarm. Values, and what Keras can find by name, are saved; code never is."""
    if thing is None or isinstance(thing, str | int | float | np.number | tuple):
        return {"kind": "value", "value": np.asarray(thing).tolist()}
    if isinstance(thing, Simulator) and thing.address:  # a file must not choose whom we trust
        return {"kind": "unsaved"}
    if type(thing) in _HOLDERS.values():
        fields = {f.name: to_config(getattr(thing, f.name)) for f in dataclasses.fields(thing)}
        return {"kind": type(thing).__name__, "value": fields}
    parts = [thing, getattr(thing, "_fn", None), getattr(thing, "fn", None)]
    if all(map(_is_known, filter(None, parts))):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no usable config
            return {"kind": "keras", "value": serialize_keras_object(thing)}
    return {"kind": "unsaved"}


def from_config(config: dict[str, Any]) -> Any:
    """What `to_config` was given, or `LOST`."""
    kind = config["kind"]
    if kind == "value":
        return config["value"]
    if kind in _HOLDERS:
        fields = {name: from_config(value) for name, value in config["value"].items()}
        is_lost = fields.get("address") is not None or any(v is LOST for v in fields.values())
        return LOST if is_lost else _HOLDERS[kind](**fields)
    if kind == "keras":
        with contextlib.suppress(TypeError, ValueError):  # it is not registered in this process
            return deserialize_keras_object(config["value"])
    return LOST


def _is_known(thing: Any) -> bool:
    named = thing if hasattr(thing, "__name__") else type(thing)
    if named.__name__ == "<lambda>":
        return False
    registered = keras.saving.get_registered_object(keras.saving.get_registered_name(named))
    return registered is named or str(getattr(named, "__module__", "")).startswith("keras.")


def choices_config(choices: Choices) -> dict[str, Any]:
    return {**{name: getattr(choices, name) for name in _SAVED_CHOICES}, "platform": _platform()}


def choices_from_config(config: dict[str, Any]) -> Choices:
    """What was chosen for speed is kept only on the kind of platform that it was chosen for."""
    if config["platform"] != _platform():
        return Choices(config["strategy"])
    return Choices(*(config[name] for name in _SAVED_CHOICES))


def _platform() -> str:
    return f"{keras.backend.backend()}/{'accelerator' if backend.on_accelerator() else 'cpu'}"


def save_state(progress: Progress, memory: Memory, store: MutableMapping[str, Any]) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    store["memory_size"] = np.array(len(memory.variables))
    remembered = {_MEMORY_PREFIX + name: variable for name, variable in memory.variables.items()}
    for name, variable in (progress.saved_variables() | remembered).items():
        store[name] = variable.numpy()


def load_state(progress: Progress, memory: Memory, store: MutableMapping[str, Any]) -> None:
    names = set(store.keys())
    check_version(np.asarray(store["format_version"])[()] if "format_version" in names else None)
    for name in ("memory_size", *progress.saved_variables()):
        if name not in names:
            raise ValueError(f"The file is damaged: it lacks keras_es's `{name}`. Use a backup.")
    remembered = [name for name in names if name.startswith(_MEMORY_PREFIX)]
    if len(remembered) != np.asarray(store["memory_size"]):
        raise ValueError("The file is damaged: it lacks some of keras_es's state. Use a backup.")
    for name, variable in progress.saved_variables().items():
        variable.assign(np.asarray(store[name]))
    memory.load({n.removeprefix(_MEMORY_PREFIX): np.asarray(store[n]) for n in remembered})


@contextlib.contextmanager
def restored_on_error(variables: list[keras.Variable], memory: Memory) -> Iterator[None]:
    """Keras loads what it can before it raises, which would leave a mixture of two models."""
    values = [variable.numpy() for variable in variables]
    remembered = {name: variable.numpy() for name, variable in memory.variables.items()}
    try:
        yield
    except BaseException:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        memory.load(remembered)
        raise
