"""Keeps what LoRA has learnt over integer kernels, when Keras saves the network alone.

Keras would add the factors to each kernel and round the sum to integers again, which loses every
change that is smaller than their spacing.
"""

import contextlib
import functools
import math
import warnings
import weakref
from collections.abc import Callable, MutableMapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, compat
from keras_es.core.compat import overriding
from keras_es.saving.unmerged import Unmerged

_GUARDED_LAYERS = weakref.WeakSet[keras.Layer]()


def guard_save(network: keras.Model) -> None:
    """From here on, Keras writes the network's layers with LoRA over integers as float layers."""
    for layer in compat.layers_of(network):
        if compat.is_quantized(layer) and getattr(layer, "lora_enabled", False):
            _wrap_saving_once()
            _GUARDED_LAYERS.add(layer)


@functools.cache
def _wrap_saving_once() -> None:
    """Wrap Keras's functions: `keras.saving.save_model` calls no method that we could override."""
    compat.wrap_saving(_save_as_floats, _warn_and_save_weights)


def _find_rounded_layers(model: object) -> list[keras.Layer]:
    """The model's guarded layers. An `ESModel` has none to round, since it saves their factors."""
    if not isinstance(model, keras.Layer):
        return []
    if any(isinstance(attribute, Unmerged) for attribute in vars(model).values()):
        return []
    return [layer for layer in compat.layers_of(model) if layer in _GUARDED_LAYERS]


def _save_as_floats(save: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    float_weights = {layer: _read_float_weights(layer) for layer in _find_rounded_layers(model)}
    with contextlib.ExitStack() as stack:
        for layer, weights in float_weights.items():
            write = functools.partial(_write_weights, weights)
            stack.enter_context(compat.unquantized(layer, model))
            stack.enter_context(overriding(layer, lora_rank=None, save_own_variables=write))
        return save(model, *args, **kwargs)


def _warn_and_save_weights(
    save: Callable[..., Any], model: keras.Model, *args: Any, **kwargs: Any
) -> Any:
    """A file of weights must fit the quantised layers again, so it cannot hold floats."""
    rounded = _find_rounded_layers(model)
    if rounded:
        warnings.warn(
            f"`save_weights` rounds the LoRA factors of layers such as {rounded[0].name!r} into "
            "their integer kernels, which may lose all that they have learnt. To keep it, call "
            "`network.save`, or the `ESModel`'s own `save` or `save_weights`.",
            stacklevel=2,
        )
    return save(model, *args, **kwargs)


def _write_weights(weights: list[np.ndarray], store: MutableMapping[str, Any]) -> None:
    for index, weight in enumerate(weights):
        store[str(index)] = weight


def _read_float_weights(layer: keras.Layer) -> list[np.ndarray]:
    """The weights of a float layer that acts as this one does.

    They are read off the layer's outputs, so it does not matter how it packs its integers.
    """
    if isinstance(layer, keras.layers.Embedding):
        weights = [layer(ops.arange(layer.input_dim))]
        if not getattr(layer, "tie_weights", True):
            weights.append(layer(ops.eye(layer.output_dim), reverse=True))
    else:
        weights = [_read_kernel(layer)]
        if layer.bias is not None:
            weights.append(layer.bias)
    return [ops.convert_to_numpy(ops.cast(weight, layer.variable_dtype)) for weight in weights]


def _read_kernel(layer: keras.Layer) -> Tensor:
    """The kernel of a Dense or an EinsumDense layer, with its LoRA factors added.

    The layer is run on a batch in which each example is 1 at one of the input entries that the
    kernel sums over, and 0 at the others.
    """
    equation = getattr(layer, "equation", "ab,bc->ac").replace("...", "Z")
    input_axes, kernel_axes, output_axes = equation.replace("->", ",").split(",")
    kernel_shape = (*layer.lora_kernel_a.shape[:-1], layer.lora_kernel_b.shape[-1])
    sizes = dict(zip(kernel_axes, kernel_shape, strict=True))

    example_axes = input_axes[1:]
    summed_shape = [1 if axis in output_axes else sizes[axis] for axis in example_axes]
    example_shape = [sizes.get(axis, 1) for axis in example_axes]
    inputs = np.eye(math.prod(summed_shape), dtype="float32").reshape(-1, *summed_shape)
    inputs = np.broadcast_to(inputs, (len(inputs), *example_shape))

    with overriding(layer, activation=None, bias=None):
        outputs = layer.quantized_call(ops.cast(inputs, layer.compute_dtype))
    to_kernel = f"{input_axes},{output_axes}->{kernel_axes}"
    return ops.einsum(to_kernel, ops.array(inputs), ops.cast(outputs, "float32"))
