"""Saves layers with LoRA so that nothing is lost. Keras would save one merged kernel."""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, compat, trees
from keras_es.core.compat import Saveable, overriding

_FACTS = {"size", "layers", "finite"}


class Unmerged(Saveable):
    """The variables that layers do not save as they are. Keras visits it after the network."""

    def __init__(self, network: keras.Model) -> None:
        self._network = lambda: network  # Keras would visit a plain attribute

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        held: dict[str, keras.Variable] = {}
        for layer, variables in self._saving_layers():
            written = set(map(id, _written(layer).values()))
            held |= {name: v for name, v in variables.items() if id(v) not in written}
        store["size"], store["layers"] = np.array(len(held)), np.array(self._trained_layers())
        weights = self._network().weights
        store["finite"] = np.array(all(_is_finite(v, v.numpy()) for v in weights))
        for name, variable in held.items():
            store[name] = variable

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        names = set(store.keys())
        if names:  # a file need not have this part
            self._check_whole(store, names)
        for layer, variables in self._saving_layers():
            if values := {name: store[name] for name in variables if name in names}:
                _restore(layer, variables, values)
        if names and store["finite"]:  # what was saved with a NaN must still open
            check_finite(self._network().weights, self._network().get_weights())

    def _check_whole(self, store: MutableMapping[str, Any], names: set[str]) -> None:
        if not names >= _FACTS or len(names - _FACTS) != store["size"]:
            raise ValueError("The file is damaged: it lacks some layers' variables. Use a backup.")
        if store["layers"] != self._trained_layers():  # Keras would ignore the layers left over
            raise ValueError(
                f"The file is for another architecture: it has {store['layers']} layers with "
                f"weights, and this network has {self._trained_layers()}. Build the network that "
                "it was saved from, or pass `skip_mismatch=True` to load the layers that fit."
            )

    def _trained_layers(self) -> int:
        return sum(bool(compat.own_weights(layer)) for layer in compat.layers_of(self._network()))

    def _saving_layers(self) -> Iterator[tuple[keras.Layer, dict[str, keras.Variable]]]:
        """Those that save in a way of their own, with their variables by their names in a file."""
        for place, layer in enumerate(
            filter(compat.own_variables, compat.layers_of(self._network()))
        ):
            if type(layer).save_own_variables is not keras.Layer.save_own_variables:
                yield (
                    layer,
                    {f"{place}.{index}": v for index, v in enumerate(compat.own_variables(layer))},
                )


def check_finite(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if not _is_finite(variable, value):
            raise ValueError(
                f"The file is damaged: it gives NaN or infinity for `{variable.path}`. "
                "Use a backup."
            )


def _is_finite(variable: keras.Variable, value: np.ndarray) -> bool:
    """A frozen variable, such as a mask, may be infinite."""
    if not keras.backend.is_float_dtype(variable.dtype):
        return True
    return not (np.isnan(value).any() or (variable.trainable and np.isinf(value).any()))


def _restore(
    layer: keras.Layer, variables: dict[str, keras.Variable], values: dict[str, np.ndarray]
) -> None:
    """Assign `values` only if the layer would save them as what it has just loaded.

    It would not under another LoRA rank or scale, and then the merged kernel is the right one.
    """
    if any(tuple(variables[name].shape) != value.shape for name, value in values.items()):
        return
    loaded = _read(variables)
    _assign(variables, values)
    layer.load_own_variables({name: _array(value) for name, value in _written(layer).items()})
    fits = not trees.differ(_read(variables), loaded)
    _assign(variables, loaded | values if fits else loaded)


def _written(layer: keras.Layer) -> dict[str, Any]:
    store: dict[str, Any] = {}
    layer.save_own_variables(store)
    return store


def _array(value: Any) -> np.ndarray:
    return np.array(value.numpy() if hasattr(value, "numpy") else value)


def _read(variables: dict[str, keras.Variable]) -> dict[str, np.ndarray]:
    return {name: _array(variable) for name, variable in variables.items()}


def _assign(variables: dict[str, keras.Variable], values: dict[str, np.ndarray]) -> None:
    for name, value in values.items():
        variables[name].assign(value)


_GUARDED = weakref.WeakSet[keras.Layer]()


def guard_save(network: keras.Model) -> None:
    """From now on, Keras writes the network's layers with LoRA over integers as layers of floats.

    It would add the factors to each kernel and round the sum to integers again, which loses
    every change that is smaller than their spacing.
    """
    for layer in filter(compat.is_quantized, compat.layers_of(network)):
        if getattr(layer, "lora_enabled", False):
            _wrap_saving()
            _GUARDED.add(layer)


@functools.cache
def _wrap_saving() -> None:
    """Once in a process. `keras.saving.save_model` calls no method that a model could override."""
    compat.wrap_saving(_save_as_floats, _warn_and_save_weights)


def _rounded_layers(model: object) -> list[keras.Layer]:
    """The guarded layers in it. An `ESModel` has none to round, since it saves their factors."""
    if not isinstance(model, keras.Layer):
        return []
    if any(isinstance(part, Unmerged) for part in vars(model).values()):
        return []
    return [layer for layer in compat.layers_of(model) if layer in _GUARDED]


def _save_as_floats(save: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    merged = {layer: _float_weights(layer) for layer in _rounded_layers(model)}
    with contextlib.ExitStack() as stack:
        for layer, weights in merged.items():
            write = functools.partial(_write, weights)
            stack.enter_context(compat.unquantized(layer, model))
            stack.enter_context(overriding(layer, lora_rank=None, save_own_variables=write))
        return save(model, *args, **kwargs)


def _warn_and_save_weights(
    save: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    """A file of weights must fit the quantised layers again, so it cannot hold floats."""
    if rounded := _rounded_layers(model):
        warnings.warn(
            f"`save_weights` rounds the LoRA factors of layers such as {rounded[0].name!r} into "
            "their integer kernels, which may lose all that they have learnt. To keep it, call "
            "`network.save`, or the `ESModel`'s own `save` or `save_weights`.",
            stacklevel=2,
        )
    return save(model, *args, **kwargs)


def _write(weights: list[np.ndarray], store: MutableMapping[str, Any]) -> None:
    for place, weight in enumerate(weights):
        store[str(place)] = weight


def _float_weights(layer: keras.Layer) -> list[np.ndarray]:
    """They are read off the layer's outputs, so it does not matter how it packs its integers."""
    if isinstance(layer, keras.layers.Embedding):
        weights = [layer(ops.arange(layer.input_dim))]
        if not getattr(layer, "tie_weights", True):
            weights.append(layer(ops.eye(layer.output_dim), reverse=True))
    else:
        weights = [_kernel(layer), *([] if layer.bias is None else [layer.bias])]
    return [ops.convert_to_numpy(ops.cast(weight, layer.variable_dtype)) for weight in weights]


def _kernel(layer: keras.Layer) -> Tensor:
    """From a batch in which each example is 1 at one of the entries that the kernel sums over."""
    equation = getattr(layer, "equation", "ab,bc->ac").replace("...", "Z")
    inputs, kernel, outputs = equation.replace("->", ",").split(",")
    shape = (*layer.lora_kernel_a.shape[:-1], layer.lora_kernel_b.shape[-1])
    sides = dict(zip(kernel, shape, strict=True))
    summed = [sides[letter] if letter not in outputs else 1 for letter in inputs[1:]]
    x = np.eye(math.prod(summed), dtype="float32").reshape(-1, *summed)
    x = np.broadcast_to(x, (len(x), *(sides.get(letter, 1) for letter in inputs[1:])))
    with overriding(layer, activation=None, bias=None):
        z = layer.quantized_call(ops.cast(x, layer.compute_dtype))
    return ops.einsum(f"{inputs},{outputs}->{kernel}", ops.array(x), ops.cast(z, "float32"))
