"""Checks the arguments that users pass, and holds them in read-only objects.

In each check, `name` is the argument's name, which the error message quotes.
"""

import dataclasses
import inspect
import math
import numbers
from collections.abc import Collection
from typing import Any, Self

import keras


def integer(name: str, value: object, *, minimum: int, maximum: int | None = None) -> int:
    """Return `value` as an int. Refuse all but an integer from `minimum` to `maximum`."""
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
    """Return `value` as a float. Refuse all but a finite number above 0, or 0 if `or_zero`."""
    if _is_number(value) and math.isfinite(value):
        is_allowed_zero = or_zero and value == 0
        if value > 0 or is_allowed_zero:
            return float(value)
    wanted = "zero or a positive number" if or_zero else "a positive number, greater than 0"
    raise ValueError(f"`{name}` must be {wanted}. Received: {name}={value!r}")


def fraction(name: str, value: Any, *, or_one: bool) -> float:
    """Return `value` as a float. Refuse all but a number in [0, 1), or 1 if `or_one`."""
    if _is_number(value):
        is_allowed_one = or_one and value == 1
        if 0 <= float(value) < 1 or is_allowed_one:
            return float(value)
    interval = "[0, 1]" if or_one else "[0, 1)"
    raise ValueError(f"`{name}` must be a number in {interval}. Received: {name}={value!r}")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def instance(name: str, value: object, kind: type) -> None:
    """Refuse all but None or an instance of `kind`, which is a public class of keras_es."""
    if value is not None and not isinstance(value, kind):
        raise TypeError(
            f"`{name}` must be an instance of `keras_es.{kind.__name__}`, or None. "
            f"Received: {name}={value!r}"
        )


def choice(name: str, value: object, options: Collection[object]) -> None:
    """Refuse a value that is not among `options`."""
    if value not in list(options):
        listed = ", ".join(repr(option) for option in options)
        raise ValueError(f"Unknown `{name}`. Use one of {listed}. Received: {name}={value!r}")


def population(size: object, chunk_size: object) -> None:
    """Refuse a bad `population_size` or `chunk_size`. The chunk size may be None."""
    integer("population_size", size, minimum=2, maximum=2**22)
    if chunk_size is not None:
        integer("chunk_size", chunk_size, minimum=1)


def pairs(population_size: int, other_way: str = "") -> None:
    """Refuse a population that mirrored pairs cannot fill. `other_way` extends the advice."""
    if population_size % 2:
        raise ValueError(
            f"Mirrored sampling needs an even `population_size`. Use {population_size + 1}"
            f"{other_way}. Received: population_size={population_size}"
        )


def rank(value: object, name: str = "noise_rank") -> None:
    """Refuse all but None or a valid rank of a low-rank matrix."""
    if value is not None:
        integer(name, value, minimum=1, maximum=2**16)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The base of objects whose arguments are read-only: a compiled step would miss a change."""

    def get_config(self) -> dict[str, Any]:
        config = {name: getattr(self, name) for name in argument_names(type(self))}
        return keras.saving.serialize_keras_object(config)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**keras.saving.deserialize_keras_object(config))


def argument_names(kind: type) -> list[str]:
    """List the names of a dataclass's arguments, each once.

    In a constructor, `*args` and `**kwargs` stand for the fields that the class inherits.
    """
    names: list[str] = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            names.extend(field.name for field in dataclasses.fields(kind) if field.init)
        else:
            names.append(name)
    return list(dict.fromkeys(names))
