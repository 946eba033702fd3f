"""A network's architecture, in a form that can be saved, copied or sent to another process."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_es.core import compat
from keras_es.core.overriding import overriding


def network_config(network: keras.Model) -> dict[str, Any]:
    """Without what any model in it was once compiled with: a lambda there would break loading."""
    with contextlib.ExitStack() as stack:
        for layer in compat.layers_of(network):
            if getattr(layer, "compiled", False):
                stack.enter_context(overriding(layer, compiled=False))
        return keras.saving.serialize_keras_object(network)


class NetworkConfig(NamedTuple):
    """A config, with the user's classes and functions that it names."""

    config: dict[str, Any]
    custom_objects: dict[str, Any]

    @classmethod
    def of(cls, network: keras.Model) -> "NetworkConfig":
        parts = [p for layer in compat.layers_of(network) for p in (layer, *vars(layer).values())]
        code: list[Any] = [p for p in parts if inspect.isfunction(p)]
        code += [type(p) for p in parts if hasattr(type(p), "get_config")]
        own = [c for c in code if not str(c.__module__).startswith("keras.")]
        with contextlib.ExitStack() as stack:
            for function in own:
                if function.__name__ == "<lambda>":
                    stack.enter_context(_named(function, f"lambda_{id(function)}"))
            names = (keras.saving.get_registered_name, lambda thing: thing.__name__)
            return cls(network_config(network), {name(c): c for c in own for name in names})

    def build(self) -> keras.Model:
        with keras.saving.custom_object_scope(self.custom_objects):
            return keras.saving.deserialize_keras_object(self.config)


def copy_network(network: keras.Model) -> keras.Model:
    copy = NetworkConfig.of(network).build()
    copy.set_weights(network.get_weights())
    return copy


@contextlib.contextmanager
def _named(function: Any, name: str) -> Iterator[None]:
    """Keras writes a lambda as bytecode, which loses its globals. A name finds the real one."""
    before, function.__name__ = function.__name__, name
    try:
        yield
    finally:
        function.__name__ = before
