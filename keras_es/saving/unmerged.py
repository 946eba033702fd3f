"""Saves the variables that layers leave out of a file, such as the factors of LoRA.

Keras saves a layer with LoRA as one merged kernel, from which training could not resume exactly.
"""

from collections.abc import MutableMapping
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_es.core import compat, trees
from keras_es.saving.damage import check_finite, damage_error, is_finite

# The entries that are no variables. Loading checks the file against them.
_CHECKED_ENTRIES = {"size", "layers", "finite"}


class _CustomSaver(NamedTuple):
    """A layer that overrides `save_own_variables`."""

    layer: keras.Layer
    variables: dict[str, keras.Variable]  # by their names in a file: "LAYER.VARIABLE", two indices


class Unmerged(compat.Saveable):
    """The variables that layers do not save as they are. Keras visits it after the network."""

    def __init__(self, network: keras.Model) -> None:
        self._get_network = lambda: network  # Keras would visit a plain attribute

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        network = self._get_network()
        unsaved = {}
        for layer, variables in _find_custom_savers(network):
            saved_ids = {id(value) for value in _save_to_dict(layer).values()}
            for name, variable in variables.items():
                if id(variable) not in saved_ids:
                    unsaved[name] = variable
        store["size"] = np.array(len(unsaved))
        store["layers"] = np.array(_count_layers_with_weights(network))
        all_finite = all(is_finite(weight, weight.numpy()) for weight in network.weights)
        store["finite"] = np.array(all_finite)
        for name, variable in unsaved.items():
            store[name] = variable

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        network = self._get_network()
        names = set(store.keys())
        if not names:  # a file need not have this part
            return
        _check_whole(store, names, network)
        for layer, variables in _find_custom_savers(network):
            values = {name: store[name] for name in variables if name in names}
            if values:
                _restore_if_fitting(layer, variables, values)
        if store["finite"]:  # what was saved with a NaN must still open
            check_finite(network.weights, network.get_weights())


def _check_whole(store: MutableMapping[str, Any], names: set[str], network: keras.Model) -> None:
    if not names.issuperset(_CHECKED_ENTRIES) or len(names - _CHECKED_ENTRIES) != store["size"]:
        raise damage_error("it lacks some layers' variables")
    layer_count = _count_layers_with_weights(network)
    if store["layers"] != layer_count:  # Keras would ignore the layers left over
        raise ValueError(
            f"The file is for another architecture: it has {store['layers']} layers with "
            f"weights, and this network has {layer_count}. Build the network that "
            "it was saved from, or pass `skip_mismatch=True` to load the layers that fit."
        )


def _count_layers_with_weights(network: keras.Model) -> int:
    return sum(bool(compat.own_weights(layer)) for layer in compat.layers_of(network))


def _find_custom_savers(network: keras.Model) -> list[_CustomSaver]:
    layers = [layer for layer in compat.layers_of(network) if compat.own_variables(layer)]
    savers = []
    for layer_index, layer in enumerate(layers):
        if type(layer).save_own_variables is keras.Layer.save_own_variables:
            continue
        variables = {}
        for index, variable in enumerate(compat.own_variables(layer)):
            variables[f"{layer_index}.{index}"] = variable
        savers.append(_CustomSaver(layer, variables))
    return savers


def _restore_if_fitting(
    layer: keras.Layer, variables: dict[str, keras.Variable], values: dict[str, np.ndarray]
) -> None:
    """Assign `values` only if the layer would save them as what it has just loaded.

    It would not under another LoRA rank or scale, and then the merged kernel is the right one.
    """
    if any(tuple(variables[name].shape) != value.shape for name, value in values.items()):
        return
    merged = _copy_values(variables)

    # Let the layer merge `values` in its own way, by saving them and loading the result.
    _assign(variables, values)
    layer.load_own_variables(_copy_values(_save_to_dict(layer)))

    if trees.differ(_copy_values(variables), merged):
        _assign(variables, merged)
    else:
        _assign(variables, merged | values)


def _save_to_dict(layer: keras.Layer) -> dict[str, Any]:
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return store


def _copy_values(named: dict[str, Any]) -> dict[str, np.ndarray]:
    """NumPy copies of variables, tensors or arrays."""
    copies = {}
    for name, value in named.items():
        copies[name] = np.array(value.numpy() if hasattr(value, "numpy") else value)
    return copies


def _assign(variables: dict[str, keras.Variable], values: dict[str, np.ndarray]) -> None:
    for name, value in values.items():
        variables[name].assign(value)
