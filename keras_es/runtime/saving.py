"""What a saved `ESModel` holds beside its network and optimizer. docs/saving.md has the format."""

import contextlib
import dataclasses
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_es.assembly.request import Choices
from keras_es.assembly.strategy import BaseStrategy
from keras_es.backends import backend
from keras_es.core import checks, compat
from keras_es.core.compat import ask_to_proceed_with_overwrite, file_utils
from keras_es.core.settings import Settings, argument_names
from keras_es.features.swarm.settings import Swarm
from keras_es.network.config import alter
from keras_es.network.passes import PureNetwork
from keras_es.objectives.simulators import BlackBox, Gym, Simulator
from keras_es.objectives.wrappers import Minimize, NumPy
from keras_es.runtime.extras import Extras
from keras_es.runtime.files import replacing
from keras_es.runtime.progress import Progress

FORMAT_VERSION = 2
# Stands for a fitness or a swarm with code that the file could not hold, or this process lacks.
LOST = object()

_HOLDERS = {kind.__name__: kind for kind in (Minimize, NumPy, BlackBox, Gym, Swarm)}
_RULES = 2  # by which layers are credited. A file without this entry has the first.
_EXTRAS_PREFIX = "memory."
_SAVED_CHOICES = ("strategy", "chunk_size", "jit_compile")
_AUTOMATIC = {None: None, "open_es": False, "per_example_es": True}  # see `Choices.per_example`
# The parts of a variable's name that a file spells otherwise: (after what, here, there).
_SPELLINGS = (
    (r"^(swarm\.(?:walkers|past\.0)\.)", "extras.", "memory."),
    (r"^(|swarm\.(?:walkers|past\.0)\.(?:extras|memory)\.)", "strategy.scales.", "spreads."),
)
_PLAIN = ("name", "seed", "memory_budget")
_SETTINGS = ("strategy", "novelty", "sparsity")
_CODE = ("fitness", "swarm")
_BAD_FILE = (OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)


class AfterLoading(compat.Saveable):
    """A part of a model that holds nothing. Keras visits it last, which calls `function`."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        self._function()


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
    if kind == "Swarm" and isinstance(value, dict):  # in the first release, walkers only copied
        value = {"cloning": to_config("copy")} | value
    require(value, argument_names(_HOLDERS[kind]), entry)
    fields = {name: from_config(part, f"{entry}.{name}") for name, part in value.items()}
    if fields.get("address") is not None or any(part is LOST for part in fields.values()):
        return LOST
    with naming(entry):
        return _HOLDERS[kind](**fields)


def model_arguments(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """Those of the `ESModel` that `config` describes."""
    check_version(config.get("format_version"))
    require(config, [*_PLAIN, *_SETTINGS, *_CODE, "network"], "config")
    require(config["network"], ["class_name", "config"], "network")
    arguments = {name: config[name] for name in _PLAIN}
    with naming("network", errors=(KeyError,)):  # Keras's others name what the user must import
        arguments["network"] = deserialize_keras_object(config["network"], custom_objects)
    with naming("alterations", errors=(AttributeError, TypeError, ValueError)):
        alter(arguments["network"], config.get("alterations", {}))
    for name in _SETTINGS:
        with naming(name, errors=(KeyError,)):
            arguments[name] = part = deserialize_keras_object(config[name], custom_objects)
        if isinstance(part, Settings) and type(part).__module__.startswith("keras_es."):
            require(config[name]["config"], argument_names(type(part)), name)
    if config.get("default_sigma") and isinstance(strategy := arguments["strategy"], BaseStrategy):
        arguments["strategy"] = strategy._with_default_sigma()
    if config.get("default_population") and isinstance(arguments["strategy"], BaseStrategy):
        arguments["strategy"] = arguments["strategy"]._with_default_population()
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
    return isinstance(thing, Simulator) and thing.address is not None


def _is_known(thing: Any) -> bool:
    named = thing if hasattr(thing, "__name__") else type(thing)
    if named.__name__ == "<lambda>":
        return False
    registered = keras.saving.get_registered_object(keras.saving.get_registered_name(named))
    return registered is named or str(getattr(named, "__module__", "")).startswith("keras.")


def choices_config(choices: Choices) -> dict[str, Any]:
    name = next(name for name, found in _AUTOMATIC.items() if found is choices.per_example)
    saved = dict(zip(_SAVED_CHOICES, (name, choices.chunk_size, choices.jit_compile), strict=True))
    return {**saved, "population_size": choices.population_size, "platform": _platform()}


def choices_from_config(config: dict[str, Any]) -> Choices:
    """What was chosen for speed is kept only on the kind of platform that it was chosen for."""
    require(config, [*_SAVED_CHOICES, "platform"], "choices")
    with naming("choices"):
        checks.choice("strategy", config["strategy"], _AUTOMATIC)
        if config["chunk_size"] is not None:
            checks.integer("chunk_size", config["chunk_size"], minimum=1)
        if (size := config.get("population_size")) is not None:
            checks.pairs(checks.integer("population_size", size, minimum=2))
        checks.choice("jit_compile", config["jit_compile"], (True, False, None))
    choices = Choices(_AUTOMATIC[config["strategy"]], config["chunk_size"], config["jit_compile"])
    choices = choices._replace(population_size=size)
    return choices if config["platform"] == _platform() else choices.on_any_platform()


def set_trainable(network: keras.Model, flags: list[bool] | None) -> None:
    """Keras saves which layers are frozen, but not which single variables."""
    if flags is not None and len(flags) == len(network.weights):
        for variable, flag in zip(network.weights, flags, strict=True):
            variable.trainable = flag


def _platform() -> str:
    return f"{keras.backend.backend()}/{'accelerator' if backend.on_accelerator() else 'cpu'}"


def write(save: Callable[[Any], None], path: Any, overwrite: bool) -> None:
    """Call one of Keras's functions for saving, so that it cannot spoil the file at `path`."""
    if overwrite or not file_utils.exists(path) or ask_to_proceed_with_overwrite(str(path)):
        with replacing(path) as temporary:
            save(temporary)


def _name_in_file(name: str) -> str:
    for before, here, there in _SPELLINGS:
        name = re.sub(before + re.escape(here), rf"\g<1>{there}", name)
    return _EXTRAS_PREFIX + name


def _name_here(name: str) -> str:
    name = name.removeprefix(_EXTRAS_PREFIX)
    for before, here, there in _SPELLINGS:
        name = re.sub(before + re.escape(there), rf"\g<1>{here}", name)
    return name


def save_state(
    progress: Progress, extras: Extras, choices: Choices, store: MutableMapping[str, Any]
) -> None:
    store["format_version"] = np.array(FORMAT_VERSION)
    if not choices.first_rules:
        store["rules"] = np.array(_RULES)
    store["memory_size"] = np.array(len(extras.variables))
    remembered = {_name_in_file(name): v for name, v in extras.variables.items()}
    for name, variable in (progress.saved_variables() | remembered).items():
        store[name] = variable.numpy()


def load_state(progress: Progress, extras: Extras, store: MutableMapping[str, Any]) -> bool:
    """Returns whether the run was made under the rules of the first release."""
    # Keras passes over a wrong checksum, and then reads the weights straight from the archive.
    if (archive := getattr(store, "archive", None)) and (member := archive.testzip()):
        raise damaged(f"the checksum of its {member} is wrong")
    names = set(store.keys())
    check_version(np.asarray(store["format_version"])[()] if "format_version" in names else None)
    for name in ("memory_size", *progress.saved_variables()):
        if name not in names:
            raise damaged(f"it lacks keras_es's `{name}`")
    remembered = [name for name in names if name.startswith(_EXTRAS_PREFIX)]
    if len(remembered) != np.asarray(store["memory_size"]):
        raise damaged("it lacks some of keras_es's state")
    for name, variable in progress.saved_variables().items():
        value = np.asarray(store[name])
        is_count = variable.dtype == "uint32"
        with naming(name):
            if not (np.isfinite(value) & (value >= 0 if is_count else value > 0)).all():
                raise ValueError(f"it cannot be {value}")
            variable.assign(value)
    extras.load({_name_here(n): np.asarray(store[n]) for n in remembered})
    return "rules" not in names


def drop_frozen_copies(extras: Extras, pure: PureNetwork) -> None:
    """In a swarm of the first release, each walker has a copy of the frozen weights."""
    frozen = set(map(id, pure.frozen))
    for owner in ("walkers", "past.0", "shown"):
        extras.narrow(f"swarm.{owner}.buffers", [id(v) not in frozen for v in pure.untrained])


@contextlib.contextmanager
def restored_on_error(variables: list[keras.Variable], extras: Extras, path: Any) -> Iterator[None]:
    """Keras loads what it can before it raises, which would leave a mixture of two models."""
    values = [variable.numpy() for variable in variables]
    remembered = {name: variable.numpy() for name, variable in extras.variables.items()}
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
