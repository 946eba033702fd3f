"""What a script may have set in the calling process, for a worker to take over."""

import contextlib
import functools
import os
import pickle
import socket
import sys
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

_KERAS_SETTINGS = ("floatx", "epsilon", "image_data_format", "dtype_policy")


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
