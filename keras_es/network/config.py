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


def alterations(network: keras.Model) -> dict[str, Any]:
    """The layers' quantisation and LoRA. A config lacks those of layers within a layer."""
    found: dict[str, Any] = {}
    for place, layer in enumerate(_with_variables(network)):
        own = {}
        if compat.is_quantized(layer):
            config = getattr(layer, "quantization_config", None)
            own["quantize"] = [layer.quantization_mode, keras.saving.serialize_keras_object(config)]
        if getattr(layer, "lora_enabled", False):
            own["lora"] = [layer.lora_rank, layer.lora_alpha]
        found |= {str(place): own} if own else {}
    return found


def alter(network: keras.Model, wanted: dict[str, Any]) -> None:
    """Gives a network that was built from a config those of the `alterations` that it lacks."""
    for place, layer in enumerate(_with_variables(network)):
        own = wanted.get(str(place), {})
        if "quantize" in own and not compat.is_quantized(layer):
            mode, config = own["quantize"]
            layer.quantize(mode, config=keras.saving.deserialize_keras_object(config))
        if "quantize" in own:
            compat.detach_policy(layer)
        if "lora" in own and not layer.lora_enabled:
            layer.enable_lora(*own["lora"])


def _with_variables(network: keras.Model) -> list[keras.Layer]:
    return list(filter(compat.own_variables, compat.layers_of(network)))


class NetworkConfig(NamedTuple):
    """A config, with the user's classes and functions that it names."""

    config: dict[str, Any]
    custom_objects: dict[str, Any]
    alterations: dict[str, Any]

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
            known = {name(c): c for c in own for name in names}
            return cls(network_config(network), known, alterations(network))

    def build(self) -> keras.Model:
        with keras.saving.custom_object_scope(self.custom_objects):
            network = keras.saving.deserialize_keras_object(self.config)
        alter(network, self.alterations)
        return network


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
