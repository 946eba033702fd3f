"""A shortcut for Dense layers with few inputs, such as a policy's first.

On a CPU, XLA multiplies each candidate's small matrices in a call of its own, which costs more than
the arithmetic. Written as a sum over the inputs, the product fuses with the bias and the activation.
"""

import contextlib
import functools
from collections.abc import Iterator

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, compat
from keras_es.core.compat import overriding

_MOST_INPUTS = 8


def find_narrow_layers(network: keras.Model) -> list[keras.layers.Dense]:
    if backend.on_accelerator():
        return []
    narrow = []
    for layer in compat.layers_of(network):
        is_plain = type(layer) is keras.layers.Dense and layer.dtype_policy.name == "float32"
        if is_plain and layer.built and layer.kernel.shape[0] <= _MOST_INPUTS:
            narrow.append(layer)
    return narrow


@contextlib.contextmanager
def summing_over_inputs(layers: list[keras.layers.Dense]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(overriding(layer, call=functools.partial(_call, layer)))
        yield


def _call(layer: keras.layers.Dense, inputs: Tensor, training: bool | None = None) -> Tensor:
    inputs = ops.cast(inputs, "float32")
    kernel = ops.convert_to_tensor(layer.kernel)
    terms = [inputs[..., index, None] * kernel[index] for index in range(kernel.shape[0])]
    if layer.bias is not None:
        terms.append(layer.bias)
    return layer.activation(functools.reduce(ops.add, terms))
