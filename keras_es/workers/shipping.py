"""Packs the user's code, and the globals that it reads, for another process."""

import contextlib
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from keras_es.core.closures import Global, Snapshot
from keras_es.workers.caller import Caller
from keras_es.workers.messages import Setup

_MOST_SETTING_BYTES = 2**20  # a larger array is taken for data, which a worker loads itself

# Each global as it was when a fitness first read it; or None, once it has been sent.
_FIRST_SEEN: dict[Global, Snapshot | None] = {}


class Shipment(NamedTuple):
    """All that a worker needs of the user's code. Two are equal if nothing has changed."""

    caller: Caller
    setup: bytes  # a pickled `Setup`
    # A worker imports the user's modules afresh. These values are to replace those it finds.
    globals: dict[Global, bytes]

    def assign_globals(self) -> None:
        """Set the caller's values in those of the user's modules that this process has imported."""
        for target, pickled in self.globals.items():
            owner = sys.modules.get(target.module)
            if owner is None:
                continue
            if target.owner:
                for class_name in target.owner.split("."):
                    owner = getattr(owner, class_name)
            setattr(owner, target.name, pickle.loads(pickled))


class Shipper:
    """Holds the shipment that workers should have. `latest` is replaced only when it changes."""

    def __init__(self, make_setup: Callable[[], Setup], cloudpickle: ModuleType) -> None:
        """`cloudpickle` is the module with which the engine sends the user's code."""
        self._make_setup = make_setup
        self._cloudpickle = cloudpickle
        self.latest = self._pack()

    def refresh(self) -> None:
        """Pack the user's code again, in case a callback has changed it."""
        shipment = self._pack()
        if shipment != self.latest:
            self.latest = shipment

    def _pack(self) -> Shipment:
        setup = self._make_setup()
        try:
            pickled_setup = self._cloudpickle.dumps(setup)
        except Exception as error:
            raise pickle.PicklingError(
                f"The fitness or the network cannot be sent to a worker: {error}. Create that "
                "object inside the function, or use `workers=1` and no `timeout`."
            ) from error
        pickled_globals = {}
        for target, value in _select_globals(setup.list_user_code()).items():
            with contextlib.suppress(Exception):  # each process has its own lock or open file
                pickled_globals[target] = self._cloudpickle.dumps(value)
        return Shipment(Caller.capture(self._cloudpickle), pickled_setup, pickled_globals)


class Delivery:
    """Remembers which shipment one worker has."""

    def __init__(self, shipper: Shipper) -> None:
        self._shipper = shipper
        self._sent: Shipment | None = None

    def take_new_shipment(self) -> Shipment | None:
        """The latest shipment, or None if this worker has been sent it before."""
        if self._shipper.latest is self._sent:
            return None
        self._sent = self._shipper.latest
        return self._sent


def _select_globals(user_code: list[object]) -> dict[Global, object]:
    """The globals to send, among those that the code reads in importable modules and classes.

    Numbers are always sent, and anything else once it has changed. Until then it is left to the
    worker's import: a random generator or a temporary folder may be meant for one process alone.
    """
    reachable = Snapshot(user_code)
    selected = {}
    for target, value in reachable.globals.items():
        if target.module == "__main__" or "<locals>" in target.owner:
            continue  # it is pickled with the function that reads it
        current = Snapshot([value], reachable.names)
        current.note_variables()
        first_seen = _FIRST_SEEN.setdefault(target, current)
        if first_seen is None or _is_numeric(value) or current.changed_places(first_seen):
            _FIRST_SEEN[target] = None
            selected[target] = value
    return selected


def _is_numeric(value: object) -> bool:
    """Whether the value is a number or a small array, or a plain container of nothing else."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(_is_numeric(item) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf" and value.nbytes <= _MOST_SETTING_BYTES
    return type(value) in (bool, int, float)
