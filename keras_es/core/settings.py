"""The base of the public objects that only hold settings."""

import dataclasses
from typing import Any, Self

import keras


class Default(float):
    """The default of an argument, which can be told from the same number given by the user."""


@dataclasses.dataclass(frozen=True)
class Settings:
    """Arguments are read-only: a compiled step would not notice a change."""

    def get_config(self) -> dict[str, Any]:
        config = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))
