"""A network as a config: for a file, for a worker, or for a copy."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from keras_es import layers
from keras_es.core import compat
from keras_es.core.compat import overriding


def network_config(network: keras.Model) -> dict[str, Any]:
    """The config without what any model was compiled with: a lambda there would break loading."""
    with contextlib.ExitStack() as stack:
        for layer in compat.layers_of(network):
            if getattr(layer, "compiled", False):
                stack.enter_context(overriding(layer, compiled=False))
        return keras.saving.serialize_keras_object(network)


def alterations(network: keras.Model) -> dict[str, Any]:
    """The layers' quantisation and LoRA, which a config lacks for layers within a layer.

    The result is part of the saved format. Each key is a layer's index among those with variables,
    as text. Its value has `"quantize": [mode, config]`, `"lora": [rank, alpha]`, or both.
    """
    by_layer = {}
    for index, layer in enumerate(_layers_with_variables(network)):
        changes = {}
        if compat.is_quantized(layer):
            config = keras.saving.serialize_keras_object(
                getattr(layer, "quantization_config", None)
            )
            changes["quantize"] = [layer.quantization_mode, config]
        if getattr(layer, "lora_enabled", False):
            changes["lora"] = [layer.lora_rank, layer.lora_alpha]
        if changes:
            by_layer[str(index)] = changes
    return by_layer


def apply_alterations(network: keras.Model, wanted: dict[str, Any]) -> None:
    """Gives a network that was built from a config those of the `alterations` that it lacks."""
    for index, layer in enumerate(_layers_with_variables(network)):
        changes = wanted.get(str(index), {})
        if "quantize" in changes:
            if not compat.is_quantized(layer):
                mode, config = changes["quantize"]
                layer.quantize(mode, config=keras.saving.deserialize_keras_object(config))
            compat.detach_policy(layer)
        if "lora" in changes and not layer.lora_enabled:
            rank, alpha = changes["lora"]
            layer.enable_lora(rank, alpha)


def _layers_with_variables(network: keras.Model) -> list[keras.Layer]:
    return [layer for layer in compat.layers_of(network) if compat.own_variables(layer)]


class NetworkConfig(NamedTuple):
    """All that is needed to build a network again, but for the values of its weights."""

    config: dict[str, Any]
    custom_objects: dict[str, Any]  # the user's classes and functions that `config` names
    alterations: dict[str, Any]

    @classmethod
    def of(cls, network: keras.Model) -> "NetworkConfig":
        """Describes the network. The user's code need not be registered, or even have a name."""
        custom_objects = {}
        with contextlib.ExitStack() as stack:
            for code in _find_users_code(network):
                if code.__name__ == "<lambda>":
                    stack.enter_context(_renaming(code, f"lambda_{id(code)}"))
                custom_objects[keras.saving.get_registered_name(code)] = code
                custom_objects[code.__name__] = code
            for layer in layers.within(network):  # its function may be anything that can be called
                name = f"fn_{id(layer)}"
                custom_objects[name] = layer.fn
                stack.enter_context(layers.named(layer, name))
            return cls(network_config(network), custom_objects, alterations(network))

    def build(self) -> keras.Model:
        """A new network, with newly initialised weights."""
        with keras.saving.custom_object_scope(self.custom_objects):
            network = keras.saving.deserialize_keras_object(self.config)
        apply_alterations(network, self.alterations)
        return network


def copy_network(network: keras.Model) -> keras.Model:
    """A network with the same layers and the same values, which shares no variable with this."""
    copy = NetworkConfig.of(network).build()
    copy.set_weights(network.get_weights())
    return copy


def _find_users_code(network: keras.Model) -> list[Any]:
    """The functions and classes, of the layers and their attributes, that are not Keras's own."""
    objects = []
    for layer in compat.layers_of(network):
        objects.append(layer)
        objects.extend(vars(layer).values())
    functions: list[Any] = [value for value in objects if inspect.isfunction(value)]
    classes = [type(value) for value in objects if hasattr(type(value), "get_config")]
    return [code for code in functions + classes if not str(code.__module__).startswith("keras.")]


@contextlib.contextmanager
def _renaming(function: Any, name: str) -> Iterator[None]:
    """Gives a lambda a name for a while, by which a config finds the real function.

    Otherwise Keras writes it as bytecode, which loses its globals.
    """
    original_name = function.__name__
    function.__name__ = name
    try:
        yield
    finally:
        function.__name__ = original_name
