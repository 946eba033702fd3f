"""Packs the user's code, and the settings that it runs under, for another process."""

import contextlib
import functools
import os
import pickle
import socket
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, NoReturn, Protocol

import keras
import numpy as np

from keras_es.core.closures import Global, Snapshot

_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")
_MOST_SETTING_BYTES = 2**20  # a larger array is taken for data, which a worker loads itself


class Caller(NamedTuple):
    """It loads without the user's modules, since it says where they are."""

    host: str
    directory: str
    path: list[str]
    keras_settings: dict[str, Any]
    numpy_errors: Any
    environments: dict[str, bytes]  # Gymnasium's registry, each entry pickled by itself

    @classmethod
    def here(cls, cloudpickle: ModuleType) -> "Caller":
        registry = sys.modules["gymnasium"].registry if "gymnasium" in sys.modules else {}
        return cls(
            socket.gethostname(),
            os.getcwd(),
            [os.path.abspath(entry) for entry in sys.path],
            {name: getattr(keras.config, name)() for name in _KERAS_SETTINGS},
            np.geterr(),
            {name: _pickled(spec, cloudpickle) for name, spec in registry.items()},
        )

    def imitate(self) -> None:
        # Another machine has files of its own.
        if socket.gethostname() == self.host and os.path.isdir(self.directory):
            os.chdir(self.directory)
            sys.path[:] = dict.fromkeys([*self.path, *sys.path])
        for name, value in self.keras_settings.items():
            getattr(keras.config, f"set_{name}")(value)
        np.seterr(**self.numpy_errors)
        for name, pickled in self.environments.items():
            with contextlib.suppress(Exception):  # a machine need not have what it does not use
                spec, classes = pickle.loads(pickled)
                sys.modules["gymnasium"].registry[name] = spec
                vars(sys.modules["__main__"]).update(classes)


def _pickled(spec: Any, cloudpickle: ModuleType) -> bytes:
    """An entry, with the classes that it names in the script, which a worker does not run.

    One that cannot be sent says so only when it is made, since few of them are.
    """
    points = [str(part.entry_point) for part in (spec, *spec.additional_wrappers)]
    names = [point.partition(":")[2] for point in points if point.startswith("__main__:")]
    try:
        return cloudpickle.dumps((spec, {n: getattr(sys.modules["__main__"], n) for n in names}))
    except Exception as error:
        refusal = functools.partial(_refuse, spec.id, str(error))
        return pickle.dumps((type(spec)(spec.id, refusal), {}))


def _refuse(name: str, reason: str, **options: Any) -> NoReturn:
    raise ValueError(
        f"The registration of {name!r} cannot be sent to a worker: {reason}. Create that object "
        "in the environment's `__init__`, or use `workers=1`."
    )


class Packable(Protocol):
    def code(self) -> list[object]:
        """The user's functions and classes in it."""


class Shipment(NamedTuple):
    """All that a worker needs of the user's code. Two are equal if nothing has changed."""

    caller: Caller
    setup: bytes
    # A worker imports the user's modules afresh. These values are to replace those it finds.
    globals: dict[Global, bytes]

    def assign_globals(self) -> None:
        for place, pickled in self.globals.items():
            if (module := sys.modules.get(place.module)) is not None:
                path = filter(None, place.owner.split("."))
                setattr(functools.reduce(getattr, path, module), place.name, pickle.loads(pickled))


class Shipper:
    """Holds the shipment that workers should have. `latest` is replaced only when it changes."""

    def __init__(self, describe: Callable[[], Packable], cloudpickle: ModuleType) -> None:
        """`cloudpickle` is the module with which the engine sends the user's code."""
        self._describe = describe
        self._cloudpickle = cloudpickle
        self.latest = self._pack()

    def refresh(self) -> None:
        if (shipment := self._pack()) != self.latest:
            self.latest = shipment

    def _pack(self) -> Shipment:
        setup = self._describe()
        try:
            pickled = self._cloudpickle.dumps(setup)
        except Exception as error:
            raise pickle.PicklingError(
                f"The fitness or the network cannot be sent to a worker: {error}. Create that "
                "object inside the function, or use `workers=1` and no `timeout`."
            ) from error
        sent = {}
        for place, value in _globals_to_send(Snapshot(setup.code())).items():
            with contextlib.suppress(Exception):  # each process has its own lock or open file
                sent[place] = self._cloudpickle.dumps(value)
        return Shipment(Caller.here(self._cloudpickle), pickled, sent)


# Each global as it was when a fitness first read it; or None, once it has been sent.
_FIRST_SEEN: dict[Global, Snapshot | None] = {}


def _globals_to_send(reached: Snapshot) -> dict[Global, object]:
    """Those of importable modules and classes. The others are pickled with their functions.

    Numbers are always sent, and anything else once it has changed. Until then it is left to the
    worker's import: a random generator or a temporary folder may be meant for one process alone.
    """
    sent = {}
    for place, value in reached.globals.items():
        if place.module == "__main__" or "<locals>" in place.owner:
            continue
        now = Snapshot([value], reached.names)
        now.note_variables()
        first = _FIRST_SEEN.setdefault(place, now)
        if first is None or _is_numbers(value) or now.changed_places(first):
            _FIRST_SEEN[place] = None
            sent[place] = value
    return sent


def _is_numbers(value: object) -> bool:
    """Whether it is a number or a small array, or a plain container of nothing else."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numbers, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.nbytes <= _MOST_SETTING_BYTES
    return type(value) in (bool, int, float)
