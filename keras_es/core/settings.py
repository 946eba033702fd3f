"""The base of the public objects that only hold settings."""

import dataclasses
import inspect
from typing import Any, Self

import keras


class Default(float):
    """The default of an argument, which can be told from the same number given by the user."""


class DefaultCount(int):
    """The same for an integer."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arguments are read-only: a compiled step would not notice a change."""

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in argument_names(type(self))}
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def argument_names(kind: type) -> list[str]:
    """Those of its constructor, where `**kwargs` stands for the fields that it inherits."""
    names: list[str] = []
    for name, parameter in inspect.signature(kind).parameters.items():
        is_rest = parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
        names += [f.name for f in dataclasses.fields(kind) if f.init] if is_rest else [name]
    return list(dict.fromkeys(names))
