"""A shortcut for Dense layers with few inputs or few units, such as a policy's first and last.

On a CPU, XLA multiplies each candidate's small matrices in a call of its own, which costs more than
the arithmetic. A sum over the inputs fuses with the bias and the activation instead, and a product
with one column becomes a plain loop.
"""

import contextlib
import functools
from collections.abc import Iterator

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, compat
from keras_es.core.compat import overriding

_FEW_INPUTS = 8
_FEW_UNITS = 2


def find_narrow_layers(network: keras.Model) -> list[keras.layers.Dense]:
    if backend.on_accelerator():
        return []
    narrow = []
    for layer in compat.layers_of(network):
        is_plain = type(layer) is keras.layers.Dense and layer.dtype_policy.name == "float32"
        if is_plain and layer.built:
            inputs, units = layer.kernel.shape
            if inputs <= _FEW_INPUTS or units <= _FEW_UNITS:
                narrow.append(layer)
    return narrow


@contextlib.contextmanager
def unrolling_products(layers: list[keras.layers.Dense]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(overriding(layer, call=functools.partial(_call, layer)))
        yield


def _call(layer: keras.layers.Dense, inputs: Tensor, training: bool | None = None) -> Tensor:
    product = _multiply(ops.cast(inputs, "float32"), ops.convert_to_tensor(layer.kernel))
    if layer.bias is not None:
        product = ops.add(product, layer.bias)
    return layer.activation(product)


def _multiply(x: Tensor, kernel: Tensor) -> Tensor:
    inputs, units = kernel.shape
    if inputs <= _FEW_INPUTS:
        return functools.reduce(ops.add, [x[..., i, None] * kernel[i] for i in range(inputs)])
    return ops.concatenate([ops.matmul(x, kernel[:, i, None]) for i in range(units)], -1)
