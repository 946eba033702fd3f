"""Brings an error from a worker to the caller with its class, its attributes and its causes.

tblib does not suffice. It fails on an error that holds a lock or is a frozen dataclass, and it
loses the code of a `SystemExit`.
"""

import contextlib
import functools
import io
import itertools
import pickle
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple


class WorkerTraceback(Exception):
    """The last cause of an error from a worker. Its text is the traceback that it had there."""


class Failure(NamedTuple):
    """What a worker returns in place of raising. loky and Ray each alter what is raised."""

    pickled: bytes  # a list of the error and its causes; empty if that could not be pickled
    traceback: str

    @classmethod
    def of(cls, error: BaseException, cloudpickle: ModuleType) -> "Failure":
        """`cloudpickle` is the one that sent the user's classes here, and so knows them again."""
        reduce_error = functools.partial(_reduce_error, cloudpickle=cloudpickle)
        pickled = b""
        with contextlib.suppress(Exception):  # `rebuild_error` then reports the text alone
            pickled = _pickle(_list_with_causes(error), cloudpickle, reduce_error)
        return cls(pickled, "".join(traceback.format_exception(error)))

    def rebuild_error(self) -> BaseException:
        """The worker's error, with its causes and then a `WorkerTraceback` chained to it."""
        try:
            chain = pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(
                "The simulator raised an error that cannot be sent between processes. With "
                f"`workers=1` and no `timeout`, it runs in this one. It raised:\n{self.traceback}"
            )
        chain.append(WorkerTraceback(f"\n{self.traceback}"))
        for error, cause in itertools.pairwise(chain):
            set_attributes(error, {"__cause__": cause})
        return chain[0]


def set_attributes(error: BaseException, attributes: dict[str, Any]) -> None:
    """Set attributes of an error, even if it is a frozen dataclass."""
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)


def _list_with_causes(error: BaseException) -> list[BaseException]:
    """The error, its cause, the cause of that, and so on. A cycle is followed once."""
    chain = [error]
    cause = error.__cause__
    while cause is not None and not any(cause is earlier for earlier in chain):
        chain.append(cause)
        cause = cause.__cause__
    return chain


def _pickle(
    value: Any, cloudpickle: ModuleType, reduce_error: Callable[[BaseException], Any]
) -> bytes:
    """Pickle a value, with `reduce_error` in place of the `__reduce__` of each error in it."""

    class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, BaseException):
                return reduce_error(thing)
            return super().reducer_override(thing)

    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def _reduce_error(error: BaseException, cloudpickle: ModuleType) -> Any:
    """Tell pickle how to rebuild an error without calling its `__init__`.

    By default pickle calls the class with the error's `args`, which few `__init__` methods expect.
    """
    error_class = type(error)
    if _defines_pickling(error_class):
        return NotImplemented  # so pickle uses the class's own method

    _, args, *optional_state = tuple(error.__reduce__())
    attributes = dict(*optional_state)
    default_state = object.__getstate__(error)
    if isinstance(default_state, tuple):  # the class has `__slots__`
        _, slot_values = default_state
        attributes.update(slot_values)

    sent_args = [_make_picklable(arg, cloudpickle) for arg in args]
    state = {name: _make_picklable(value, cloudpickle) for name, value in attributes.items()}
    # Pickle calls `_create_error(error_class, *sent_args)`, and `set_attributes(error, state)`.
    return _create_error, (error_class, *sent_args), state, None, None, set_attributes


def _make_picklable(value: Any, cloudpickle: ModuleType) -> Any:
    """The value itself, or its `repr` if it cannot be pickled, as a lock or an open file cannot."""
    try:
        # A placeholder stands for each error within the value: `_reduce_error` can send those.
        _pickle(value, cloudpickle, reduce_error=lambda _: (object, ()))
    except Exception:
        return repr(value)
    return value


def _defines_pickling(error_class: type) -> bool:
    """Whether the class overrides how its built-in base is pickled."""
    base = _find_builtin_base(error_class)
    methods = ("__reduce__", "__reduce_ex__")
    return any(getattr(error_class, name) is not getattr(base, name) for name in methods)


def _create_error(error_class: type, *args: Any) -> BaseException:
    """An instance that only the built-in base has initialised."""
    base = _find_builtin_base(error_class)
    error = base.__new__(error_class, *args)
    base.__init__(error, *args)
    return error


def _find_builtin_base(error_class: type) -> Any:
    return next(base for base in error_class.__mro__ if base.__module__ == "builtins")
