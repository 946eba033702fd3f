"""Private: what a saved `ESModel` holds beside its network. docs/saving.md has the format."""

import contextlib
import dataclasses
import zipfile
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_es.backends import backend
from keras_es.core import checks, compat
from keras_es.core.checks import Settings, argument_names
from keras_es.core.compat import ask_to_proceed_with_overwrite, file_utils
from keras_es.fitness import BlackBox, Gym, Minimize, NumPy, OnWorkers
from keras_es.graph.network import alter
from keras_es.saving.files import replacing
from keras_es.saving.upgrade import reopen_defaults, upgrade
from keras_es.sources import Choices
from keras_es.step.run import LOST, Run
from keras_es.step.variables import Extras
from keras_es.swarm import Swarm

FORMAT_VERSION = 3


_HOLDERS = {kind.__name__: kind for kind in (Minimize, NumPy, BlackBox, Gym, Swarm)}

_EXTRAS = "extras."  # before the name of each, among a model's own variables
_SAVED_CHOICES = ("per_example", "chunk_size", "jit_compile", "population_size")


_PLAIN = ("name", "seed", "memory_budget")
_SETTINGS = ("strategy", "novelty", "sparsity")
_CODE = ("fitness", "swarm")

_BAD_FILE = (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)


def check_version(version: Any) -> int:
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
    return int(version)


def to_config(thing: Any) -> dict[str, Any]:
    """A fitness or a swarm. Values, and what Keras can find by name, are saved; code never is."""
    if thing is None or isinstance(thing, str | int | float | np.number | tuple):
        return {"kind": "value", "value": np.asarray(thing).tolist()}
    if _has_address(thing):
        return {"kind": "unsaved"}
    if type(thing) in _HOLDERS.values():
        fields = {f.name: to_config(getattr(thing, f.name)) for f in dataclasses.fields(thing)}
        return {"kind": type(thing).__name__, "value": fields}
    parts = [thing, compat.wrapped_function(thing), getattr(thing, "fn", None)]
    if all(map(_is_known, filter(None, parts))):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no usable config
            return {"kind": "keras", "value": serialize_keras_object(thing)}
    return {"kind": "unsaved"}


def from_config(config: dict[str, Any], entry: str) -> Any:
    """What `to_config` was given, or `LOST`. `entry` is where the file has `config`."""
    require(config, ["kind"], entry)
    kind = config["kind"]
    if kind not in ("unsaved", "value", "keras", *_HOLDERS):
        raise damaged(f"`{entry}` is of the unknown kind {kind!r}")
    if kind == "unsaved":
        return LOST
    require(config, ["value"], entry)
    value = config["value"]
    if kind == "value":
        return value
    if kind == "keras":
        try:
            thing = deserialize_keras_object(value)
        except (TypeError, ValueError):  # it is not registered in this process
            return LOST
        return LOST if _has_address(thing) else thing
    require(value, argument_names(_HOLDERS[kind]), entry)
    fields = {name: from_config(part, f"{entry}.{name}") for name, part in value.items()}
    if fields.get("address") is not None or any(part is LOST for part in fields.values()):
        return LOST
    with naming(entry):
        return _HOLDERS[kind](**fields)


def model_arguments(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """Those of the `ESModel` that `config` describes."""
    version = check_version(config.get("format_version"))
    if version == 1:
        config = upgrade("config", config)
    if version <= 2:
        config = reopen_defaults(config)
    require(config, [*_PLAIN, *_SETTINGS, *_CODE, "network", "alterations"], "config")
    require(config["network"], ["class_name", "config"], "network")
    arguments = {name: config[name] for name in _PLAIN}
    with naming("network", errors=(KeyError,)):  # Keras's others name what the user must import
        arguments["network"] = deserialize_keras_object(config["network"], custom_objects)
    with naming("alterations", errors=(AttributeError, TypeError, ValueError)):
        alter(arguments["network"], config["alterations"])
    for name in _SETTINGS:
        with naming(name, errors=(KeyError,)):
            arguments[name] = part = deserialize_keras_object(config[name], custom_objects)
        if isinstance(part, Settings) and type(part).__module__.startswith("keras_es."):
            require(config[name]["config"], argument_names(type(part)), name)
    return arguments | {name: from_config(config[name], name) for name in _CODE}


def damaged(cause: str) -> ValueError:
    return ValueError(f"The file is damaged: {cause}. Use a backup.")


def require(config: Any, names: Iterable[str], entry: str) -> None:
    for name in names:
        if not isinstance(config, dict) or name not in config:
            raise damaged(f"its `{entry}` lacks the entry `{name}`")


@contextlib.contextmanager
def naming(
    entry: str, errors: tuple[type[Exception], ...] = (TypeError, ValueError)
) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise damaged(f"reading its `{entry}` gave {type(error).__name__}: {error}") from error


def _has_address(thing: Any) -> bool:
    """A file must not choose whom we trust."""
    return isinstance(thing, OnWorkers) and thing.address is not None


def _is_known(thing: Any) -> bool:
    named = thing if hasattr(thing, "__name__") else type(thing)
    if named.__name__ == "<lambda>":
        return False
    registered = keras.saving.get_registered_object(keras.saving.get_registered_name(named))
    return registered is named or str(getattr(named, "__module__", "")).startswith("keras.")


def compile_entries(choices: Choices, network: keras.Model) -> dict[str, Any]:
    """What a compile config holds beside Keras's own, which does not tell single frozen weights."""
    saved = {name: getattr(choices, name) for name in _SAVED_CHOICES} | {"platform": _platform()}
    trainable = [bool(variable.trainable) for variable in network.weights]
    return {"format_version": FORMAT_VERSION, "choices": saved, "trainable": trainable}


def compile_arguments(
    config: dict[str, Any], network: keras.Model
) -> tuple[dict[str, Any], Choices]:
    """Those of `compile`, and the choices. It also freezes the weights that were frozen.

    What was chosen for speed is kept only on the kind of platform that it was chosen for.
    """
    require(config, ["optimizer", "loss", "choices"], "compile_config")
    require(config["choices"], ["platform"], "choices")
    config = dict(config) if "format_version" in config else upgrade("compile_config", config)
    require(config, ["trainable"], "compile_config")
    saved, flags, _ = (
        config.pop(name, None) for name in ("choices", "trainable", "format_version")
    )
    require(saved, _SAVED_CHOICES, "choices")
    choices = Choices(**{name: saved[name] for name in _SAVED_CHOICES})
    with naming("choices"):
        for name in ("per_example", "jit_compile"):
            checks.choice(name, saved[name], (True, False, None))
        if choices.chunk_size is not None:
            checks.integer("chunk_size", choices.chunk_size, minimum=1)
        if choices.population_size is not None:
            checks.pairs(checks.integer("population_size", choices.population_size, minimum=2))
    if flags is not None and len(flags) == len(network.weights):
        for variable, flag in zip(network.weights, flags, strict=True):
            variable.trainable = flag
    is_at_home = saved["platform"] == _platform()
    return deserialize_keras_object(config), choices if is_at_home else choices.on_any_platform()


def _platform() -> str:
    return f"{keras.backend.backend()}/{'accelerator' if backend.on_accelerator() else 'cpu'}"


def write(save: Callable[[Any], None], path: Any, overwrite: bool) -> None:
    """Call one of Keras's functions for saving, so that it cannot spoil the file at `path`."""
    if overwrite or not file_utils.exists(path) or ask_to_proceed_with_overwrite(str(path)):
        with replacing(path) as temporary:
            save(temporary)


def save_state(run: Run, store: MutableMapping[str, Any]) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    store["extras_size"] = np.array(len(run.extras.variables))
    extras = {_EXTRAS + name: variable for name, variable in run.extras.variables.items()}
    for name, variable in (run.progress.saved_variables() | extras).items():
        store[name] = variable.numpy()


def load_state(run: Run, store: MutableMapping[str, Any]) -> None:
    # Keras passes over a wrong checksum, and then reads the weights straight from the archive.
    if (archive := getattr(store, "archive", None)) and (member := archive.testzip()):
        raise damaged(f"the checksum of its {member} is wrong")
    arrays = {name: np.asarray(store[name]) for name in list(store.keys())}
    if check_version(arrays["format_version"][()] if "format_version" in arrays else None) == 1:
        arrays = upgrade("vars", arrays, run.network)
    counters = run.progress.saved_variables()
    for name in {"extras_size", *counters} - arrays.keys():
        raise damaged(f"it lacks keras_es's `{name}`")
    extras = {
        name.removeprefix(_EXTRAS): v for name, v in arrays.items() if name.startswith(_EXTRAS)
    }
    if len(extras) != arrays["extras_size"]:
        raise damaged("it lacks some of keras_es's state")
    for name, variable in counters.items():
        value, is_count = arrays[name], variable.dtype == "uint32"
        with naming(name):
            if not (np.isfinite(value) & (value >= 0 if is_count else value > 0)).all():
                raise ValueError(f"it cannot be {value}")
            variable.assign(value)
    run.extras.load(extras)
    run.forget_sigma_changes()


@contextlib.contextmanager
def restored_on_error(variables: list[keras.Variable], extras: Extras, path: Any) -> Iterator[None]:
    """Keras loads what it can before it raises, which would leave a mixture of two models."""
    values = [variable.numpy() for variable in variables]
    remembered = extras.values()
    try:
        yield
    except BaseException as error:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
        extras.load(remembered)
        if isinstance(error, _BAD_FILE) and not isinstance(error, FileNotFoundError):
            error.add_note(
                f"{path} was not loaded, and the model is unchanged. If the file is damaged, use a "
                "backup. If it is of another network, build the one that it was saved from."
            )
        raise
