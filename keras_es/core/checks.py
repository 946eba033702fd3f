"""Checks the arguments that users pass, and holds them in read-only objects."""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Collection
from typing import Any, Self

import keras


def integer(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(
            f"`{name}` must be an integer of at least {minimum}. Received: {name}={value!r}"
        )
    if maximum is not None and int(value) > maximum:
        raise ValueError(
            f"`{name}` can be at most {maximum:,}, which is far above real use. Pass a smaller "
            f"number. Received: {name}={value!r}"
        )
    return int(value)


def positive(name: str, value: Any, *, or_zero: bool = False) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 or (or_zero and value == 0))):
        kind = "zero or a positive number" if or_zero else "a positive number, greater than 0"
        raise ValueError(f"`{name}` must be {kind}. Received: {name}={value!r}")
    return float(value)


def fraction(name: str, value: Any, *, or_one: bool) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and (0 <= float(value) < 1 or (or_one and value == 1))):
        interval = "[0, 1]" if or_one else "[0, 1)"
        raise ValueError(f"`{name}` must be a number in {interval}. Received: {name}={value!r}")
    return float(value)


def instance(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"`{name}` must be an instance of `keras_es.{kind.__name__}`, or None. "
            f"Received: {name}={value!r}"
        )


def choice(name: str, value: object, options: Collection[object]) -> None:
    if value not in list(options):
        listed = ", ".join(repr(option) for option in options)
        raise ValueError(f"Unknown `{name}`. Use one of {listed}. Received: {name}={value!r}")


def population(size: object, chunk_size: object) -> None:
    integer("population_size", size, minimum=2, maximum=2**22)
    if chunk_size is not None:
        integer("chunk_size", chunk_size, minimum=1)


def pairs(population_size: int, other_way: str = "") -> None:
    if population_size % 2:
        raise ValueError(
            f"Mirrored sampling needs an even `population_size`. Use {population_size + 1}"
            f"{other_way}. Received: population_size={population_size}"
        )


def rank(value: object, name: str = "noise_rank") -> None:
    if value is not None:
        integer(name, value, minimum=1, maximum=2**16)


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
