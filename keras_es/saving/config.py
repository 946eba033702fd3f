"""Writes and reads the JSON in a model's file: its `config` and its `compile_config`."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np
from keras.saving import deserialize_keras_object, serialize_keras_object

from keras_es.backends import backend
from keras_es.core import checks, compat
from keras_es.core.checks import Settings, argument_names
from keras_es.fitness import (
    AtLeast,
    AtMost,
    BlackBox,
    Gym,
    Limit,
    Minimize,
    NumPy,
    OnWorkers,
    Rollout,
)
from keras_es.graph.config import alterations, apply_alterations, network_config
from keras_es.saving.damage import damage_error, reading_entry, require_entries
from keras_es.saving.upgrade import FORMAT_VERSION, upgrade_compile_config, upgrade_config
from keras_es.sources import Choices
from keras_es.step.run import LOST, Run
from keras_es.swarm import Swarm

# The arguments of `ESModel`, by how they are saved.
_PLAIN_ARGUMENTS = ("name", "seed", "memory_budget")
_KERAS_ARGUMENTS = ("strategy", "novelty", "sparsity")  # as Keras serialises an object
_CODE_ARGUMENTS = ("fitness", "swarm")  # by `to_config`, since they may hold the user's code

# The dataclasses that `to_config` saves field by field.
_DATACLASSES = {
    kind.__name__: kind
    for kind in (Minimize, NumPy, BlackBox, Gym, Rollout, Swarm, AtLeast, AtMost)
}

_SAVED_CHOICES = ("per_example", "chunk_size", "jit_compile", "population_size")


def model_config(name: str, run: Run) -> dict[str, Any]:
    """The config of the `ESModel` with this name and this run."""
    strategy = "auto" if run.given_strategy is None else run.given_strategy
    config = {
        "format_version": FORMAT_VERSION,
        "name": name,
        "network": network_config(run.network),
        "alterations": alterations(run.network),
        "strategy": serialize_keras_object(strategy),
        "novelty": serialize_keras_object(run.request.novelty),
        "sparsity": serialize_keras_object(run.request.sparsity),
        "fitness": to_config(run.given["fitness"]),
        "swarm": to_config(run.given["swarm"]),
        "seed": run.progress.given_seed,
        "memory_budget": run.request.memory_budget,
    }
    limits = run.given["subject_to"]
    if limits is LOST:
        config["subject_to"] = [to_config(LOST)]
    elif limits:
        config["subject_to"] = [to_config(limit) for limit in limits]
    return config


def read_model_config(config: dict[str, Any], custom_objects: Any) -> dict[str, Any]:
    """The arguments of the `ESModel` that `config` describes, in any released format."""
    config = upgrade_config(config)
    names = [*_PLAIN_ARGUMENTS, *_KERAS_ARGUMENTS, *_CODE_ARGUMENTS, "network", "alterations"]
    require_entries(config, names, "config")
    arguments = {name: config[name] for name in _PLAIN_ARGUMENTS}
    arguments["network"] = _read_network(config, custom_objects)
    for name in _KERAS_ARGUMENTS:
        arguments[name] = _read_settings(config[name], name, custom_objects)
    for name in _CODE_ARGUMENTS:
        arguments[name] = from_config(config[name], name)
    arguments["subject_to"] = _read_limits(config.get("subject_to", []))
    return arguments


def _read_limits(configs: Any) -> Any:
    """The limits; or `LOST` if any of them is, since their state belongs to all in their order."""
    if not isinstance(configs, list):
        raise damage_error("`subject_to` is not a list")
    limits: list[Limit] = [from_config(config, "subject_to") for config in configs]
    return LOST if any(limit is LOST for limit in limits) else limits


def _read_network(config: dict[str, Any], custom_objects: Any) -> keras.Model:
    require_entries(config["network"], ["class_name", "config"], "network")
    # Keras's other errors name what the user must import.
    with reading_entry("network", errors=(KeyError,)):
        network = deserialize_keras_object(config["network"], custom_objects)
    with reading_entry("alterations", errors=(AttributeError, TypeError, ValueError)):
        apply_alterations(network, config["alterations"])
    return network


def _read_settings(serialized: Any, entry: str, custom_objects: Any) -> Any:
    """A strategy, a `Novelty` or a `Sparsity`. A default must not fill in for a lost argument."""
    with reading_entry(entry, errors=(KeyError,)):
        settings = deserialize_keras_object(serialized, custom_objects)
    if isinstance(settings, Settings) and type(settings).__module__.startswith("keras_es."):
        require_entries(serialized["config"], argument_names(type(settings)), entry)
    return settings


def to_config(thing: Any) -> dict[str, Any]:
    """The config of a fitness, a limit, a swarm, or one of their fields.

    Values, and what Keras can find by name, are saved. Code never is.
    """
    if thing is None or isinstance(thing, str | int | float | np.number | tuple):
        return {"kind": "value", "value": np.asarray(thing).tolist()}
    if _has_address(thing):
        return {"kind": "unsaved"}
    if type(thing) in _DATACLASSES.values():
        names = [field.name for field in dataclasses.fields(thing)]
        fields = {name: to_config(getattr(thing, name)) for name in names}
        return {"kind": type(thing).__name__, "value": fields}
    code = [thing, compat.wrapped_function(thing), getattr(thing, "fn", None)]
    if all(_is_known_to_keras(piece) for piece in code if piece):
        with contextlib.suppress(NotImplementedError, TypeError):  # it has no usable config
            return {"kind": "keras", "value": serialize_keras_object(thing)}
    return {"kind": "unsaved"}


def from_config(config: dict[str, Any], entry: str) -> Any:
    """What `to_config` was given, or `LOST`. `entry` is where the file has `config`."""
    require_entries(config, ["kind"], entry)
    kind = config["kind"]
    if kind not in ("unsaved", "value", "keras", *_DATACLASSES):
        raise damage_error(f"`{entry}` is of the unknown kind {kind!r}")
    if kind == "unsaved":
        return LOST
    require_entries(config, ["value"], entry)
    if kind == "value":
        return config["value"]
    if kind == "keras":
        return _read_keras_object(config["value"])
    return _read_dataclass(_DATACLASSES[kind], config["value"], entry)


def _read_keras_object(serialized: Any) -> Any:
    try:
        thing = deserialize_keras_object(serialized)
    except (TypeError, ValueError):  # it is not registered in this process
        return LOST
    return LOST if _has_address(thing) else thing


def _read_dataclass(kind: type, field_configs: dict[str, Any], entry: str) -> Any:
    require_entries(field_configs, argument_names(kind), entry)
    fields = {}
    for name, field_config in field_configs.items():
        fields[name] = from_config(field_config, f"{entry}.{name}")
    if fields.get("address") is not None or any(value is LOST for value in fields.values()):
        return LOST
    with reading_entry(entry):
        return kind(**fields)


def _has_address(thing: Any) -> bool:
    """Whether it names a cluster. That is never saved: a file must not choose whom we trust."""
    return isinstance(thing, OnWorkers) and thing.address is not None


def _is_known_to_keras(thing: Any) -> bool:
    """Whether the function, or the object's class, is Keras's own or registered with it."""
    named = thing if hasattr(thing, "__name__") else type(thing)
    if named.__name__ == "<lambda>":
        return False
    registered = keras.saving.get_registered_object(keras.saving.get_registered_name(named))
    return registered is named or str(getattr(named, "__module__", "")).startswith("keras.")


class CompileConfig(NamedTuple):
    """What a file says of how its model was compiled."""

    arguments: dict[str, Any]  # for `compile`
    choices: Choices


def compile_entries(choices: Choices, network: keras.Model) -> dict[str, Any]:
    """What a compile config holds beside Keras's own, which does not tell single frozen weights."""
    saved_choices = {name: getattr(choices, name) for name in _SAVED_CHOICES}
    saved_choices["platform"] = _platform()
    trainable = [bool(variable.trainable) for variable in network.weights]
    return {"format_version": FORMAT_VERSION, "choices": saved_choices, "trainable": trainable}


def read_compile_config(config: dict[str, Any], network: keras.Model) -> CompileConfig:
    """Read a compile config of any released format, and freeze the weights that were frozen."""
    require_entries(config, ["optimizer", "loss", "choices"], "compile_config")
    require_entries(config["choices"], ["platform"], "choices")
    config = upgrade_compile_config(config)
    require_entries(config, ["trainable"], "compile_config")
    choices = _read_choices(config["choices"])

    trainable = config["trainable"]
    if trainable is not None and len(trainable) == len(network.weights):
        for variable, is_trainable in zip(network.weights, trainable, strict=True):
            variable.trainable = is_trainable

    our_entries = ("format_version", "choices", "trainable")
    keras_config = {name: value for name, value in config.items() if name not in our_entries}
    return CompileConfig(deserialize_keras_object(keras_config), choices)


def _read_choices(saved: dict[str, Any]) -> Choices:
    """What was chosen for speed is kept only on the kind of platform that it was chosen for."""
    require_entries(saved, _SAVED_CHOICES, "choices")
    choices = Choices(**{name: saved[name] for name in _SAVED_CHOICES})
    with reading_entry("choices"):
        checks.choice("per_example", choices.per_example, (True, False, None))
        checks.choice("jit_compile", choices.jit_compile, (True, False, None))
        if choices.chunk_size is not None:
            checks.integer("chunk_size", choices.chunk_size, minimum=1)
        if choices.population_size is not None:
            checks.pairs(checks.integer("population_size", choices.population_size, minimum=2))
    if saved["platform"] != _platform():
        return choices.without_speed_choices()
    return choices


def _platform() -> str:
    device = "accelerator" if backend.on_accelerator() else "cpu"
    return f"{keras.backend.backend()}/{device}"
