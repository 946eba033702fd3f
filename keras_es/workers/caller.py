"""The settings of the calling process that a worker takes over."""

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
    """The process that has started the workers.

    A `Caller` unpickles without the user's modules, since it says where they are.
    """

    host: str
    directory: str
    path: list[str]
    keras_settings: dict[str, Any]
    numpy_errors: Any
    gymnasium_registry: dict[str, bytes]  # each entry is pickled by itself

    @classmethod
    def capture(cls, cloudpickle: ModuleType) -> "Caller":
        """The settings of this process."""
        return cls(
            host=socket.gethostname(),
            directory=os.getcwd(),
            path=[os.path.abspath(entry) for entry in sys.path],
            keras_settings={name: getattr(keras.config, name)() for name in _KERAS_SETTINGS},
            numpy_errors=np.geterr(),
            gymnasium_registry=_pickle_registry(cloudpickle),
        )

    def imitate(self) -> None:
        """Give this process the caller's settings."""
        # Another machine has files of its own.
        if socket.gethostname() == self.host and os.path.isdir(self.directory):
            os.chdir(self.directory)
            sys.path[:] = dict.fromkeys([*self.path, *sys.path])  # without repeats
        for name, value in self.keras_settings.items():
            getattr(keras.config, f"set_{name}")(value)
        np.seterr(**self.numpy_errors)
        for name, pickled in self.gymnasium_registry.items():
            with contextlib.suppress(Exception):  # a machine need not have what it does not use
                spec, script_classes = pickle.loads(pickled)
                sys.modules["gymnasium"].registry[name] = spec
                vars(sys.modules["__main__"]).update(script_classes)


def _pickle_registry(cloudpickle: ModuleType) -> dict[str, bytes]:
    """Gymnasium's registry, or nothing if this process has not imported Gymnasium."""
    if "gymnasium" not in sys.modules:
        return {}
    registry = sys.modules["gymnasium"].registry
    return {name: _pickle_registration(spec, cloudpickle) for name, spec in registry.items()}


def _pickle_registration(spec: Any, cloudpickle: ModuleType) -> bytes:
    """An `EnvSpec`, with the classes that it names in the script, which a worker does not run.

    An entry that cannot be sent raises only when its environment is made, since few of them are.
    """
    class_names = []
    for environment_or_wrapper in (spec, *spec.additional_wrappers):
        entry_point = str(environment_or_wrapper.entry_point)
        if entry_point.startswith("__main__:"):
            class_names.append(entry_point.removeprefix("__main__:"))
    try:
        script_classes = {name: getattr(sys.modules["__main__"], name) for name in class_names}
        return cloudpickle.dumps((spec, script_classes))
    except Exception as error:
        refusal = functools.partial(_refuse_registration, spec.id, str(error))
        refusing_spec = type(spec)(spec.id, refusal)
        return pickle.dumps((refusing_spec, {}))


def _refuse_registration(name: str, reason: str, **options: Any) -> NoReturn:
    raise ValueError(
        f"The registration of {name!r} cannot be sent to a worker: {reason}. Create that object "
        "in the environment's `__init__`, or use `workers=1`."
    )
