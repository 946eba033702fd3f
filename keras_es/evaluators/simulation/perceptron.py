"""Runs a plain stack of Dense layers in NumPy.

One call into a backend takes longer than such a policy does, and than many environments' steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import activations, layers
from scipy import special

from keras_es.core import compat

_Function = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[Callable[..., object], _Function | None] = {
    activations.linear: None,
    activations.relu: lambda z: np.maximum(z, 0),
    activations.tanh: np.tanh,
    activations.sigmoid: special.expit,
    activations.softmax: lambda z: special.softmax(z, -1),
}


class _Dense(NamedTuple):
    kernel: int  # its place among the network's weights
    bias: int | None
    activation: _Function | None


class Perceptron(NamedTuple):
    stack: list[_Dense]

    @classmethod
    def of(cls, network: keras.Model) -> "Perceptron | None":
        """None for any other network."""
        if type(network) is not keras.Sequential or not network.built:
            return None
        places = {id(weight): place for place, weight in enumerate(network.weights)}
        stack = []
        for layer in network.layers:
            if layer.dtype_policy.name != "float32" or keras.config.floatx() != "float32":
                return None
            if type(layer) is layers.Flatten and layer.data_format == "channels_last":
                continue
            is_dense = type(layer) is layers.Dense and len(layer.input.shape) == 2
            if not is_dense or layer.activation not in _ACTIVATIONS:
                return None
            if layer.lora_enabled or compat.is_quantized(layer):
                return None
            bias = places.get(id(layer.bias))
            stack.append(_Dense(places[id(layer.kernel)], bias, _ACTIVATIONS[layer.activation]))
        return cls(stack)

    def bound(self, weights: list[np.ndarray]) -> _Function:
        """From (candidates, episodes, ...) to outputs. Any weight may be a stack of candidates."""
        steps = [
            (weights[kernel], None if bias is None else weights[bias][..., None, :], activation)
            for kernel, bias, activation in self.stack
        ]

        @np.errstate(all="ignore")  # outputs that are not finite end their episodes
        def policy(x: np.ndarray) -> np.ndarray:
            x = x.reshape(*x.shape[:2], -1)
            for kernel, bias, activation in steps:
                x = x @ kernel
                if bias is not None:
                    x += bias
                if activation is not None:
                    x = activation(x)
            return x

        return policy
