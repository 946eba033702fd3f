"""Saves a network with LoRA over quantised kernels so that its file holds what has been learnt.

Keras would add the factors to each kernel and round the sum to integers again, which loses every
change that is smaller than their spacing. So those layers are written as layers of floats.
"""

import contextlib
import functools
import math
from collections.abc import MutableMapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor


def guard_save(network: keras.Model) -> None:
    """From now on, `network.save` does that."""
    if _rounded_again(network):
        vars(network)["save"] = functools.partial(_save, network)


def _rounded_again(network: keras.Model) -> list[keras.Layer]:
    quantized = filter(compat.is_quantized, compat.layers_of(network))
    return [layer for layer in quantized if getattr(layer, "lora_enabled", False)]


def _save(network: keras.Model, *args: Any, **kwargs: Any) -> Any:
    merged = {layer: _float_weights(layer) for layer in _rounded_again(network)}
    with contextlib.ExitStack() as stack:
        for layer, weights in merged.items():
            write = functools.partial(_write, weights)
            stack.enter_context(compat.unquantized(layer, network))
            stack.enter_context(overriding(layer, lora_rank=None, save_own_variables=write))
        return type(network).save(network, *args, **kwargs)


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
