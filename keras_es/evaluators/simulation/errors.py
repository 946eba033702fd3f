"""Brings a simulator's error to the user as itself: out of a worker, and past Keras's loops."""

import contextlib
import io
import itertools
import pickle
import traceback
from types import ModuleType
from typing import Any, NamedTuple


class WorkerTraceback(Exception):
    """The last cause of an error from a worker. Its text is the traceback that it had there."""


class Failure(NamedTuple):
    """What a worker returns in place of raising. loky and Ray each alter what is raised."""

    pickled: bytes  # the error, and its causes
    traceback: str

    @classmethod
    def of(cls, error: BaseException, cloudpickle: ModuleType) -> "Failure":
        """`cloudpickle` is the one that sent the user's classes here, and so knows them again."""

        class Trial(cloudpickle.CloudPickler):  # type: ignore[name-defined]
            def reducer_override(self, thing: Any) -> Any:
                is_error = isinstance(thing, BaseException)  # `Pickler` can send any
                return (object, ()) if is_error else super().reducer_override(thing)

        def portable(value: Any) -> Any:
            try:
                Trial(io.BytesIO()).dump(value)
            except Exception:  # such as a lock or an open file
                return repr(value)
            return value

        class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
            def reducer_override(self, thing: Any) -> Any:
                # Pickle would call the class with `args`, which few `__init__` methods expect.
                if not (isinstance(thing, BaseException) and _inherits_pickling(type(thing))):
                    return super().reducer_override(thing)
                _, args, *state = tuple(thing.__reduce__())
                slots = object.__getstate__(thing)
                named = dict(*state) | (slots[1] if isinstance(slots, tuple) else {})
                named = {name: portable(value) for name, value in named.items()}
                return _made, (type(thing), *map(portable, args)), named, None, None, _filled

        chain, file = [error], io.BytesIO()
        while (cause := chain[-1].__cause__) is not None and id(cause) not in map(id, chain):
            chain.append(cause)
        with contextlib.suppress(Exception):  # `error` then finds nothing to load
            Pickler(file).dump(chain)
        return cls(file.getvalue(), "".join(traceback.format_exception(error)))

    def error(self) -> BaseException:
        try:
            chain = pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(
                "The simulator raised an error that cannot be sent between processes. With "
                f"`workers=1` and no `timeout`, it runs in this one. It raised:\n{self.traceback}"
            )
        for error, cause in itertools.pairwise([*chain, WorkerTraceback(f"\n{self.traceback}")]):
            _filled(error, {"__cause__": cause})
        return chain[0]


class Passing(Exception):
    """Holds an error while it passes through `fit` or `evaluate`.

    They would strip it of its cause, and take some kinds for the end of their data.
    """


class Unwrapping(contextlib.AbstractContextManager[None]):
    """Raises the error that a `Passing` holds. A generator could not raise a `StopIteration`."""

    def __exit__(self, kind: object, passing: BaseException | None, trace: object) -> None:
        if isinstance(passing, Passing):
            error, context = passing.args[0], passing.args[0].__context__
            try:
                raise error
            finally:
                _filled(error, {"__context__": context})


def _builtin(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _inherits_pickling(kind: type) -> bool:
    names = ("__reduce__", "__reduce_ex__")
    return all(getattr(kind, name) is getattr(_builtin(kind), name) for name in names)


def _made(kind: type, *args: Any) -> BaseException:
    error = _builtin(kind).__new__(kind, *args)
    _builtin(kind).__init__(error, *args)
    return error


def _filled(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)  # also if it is a frozen dataclass
