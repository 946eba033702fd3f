"""A shortcut that runs a plain stack of Dense layers in NumPy.

One call into a backend takes longer than such a policy does, and than many environments' steps.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import activations, layers
from scipy import special

from keras_es.core import compat

_ArrayFunction = Callable[[np.ndarray], np.ndarray]
_ACTIVATIONS: dict[Callable[..., object], _ArrayFunction | None] = {
    activations.linear: None,
    activations.relu: lambda z: np.maximum(z, 0),
    activations.tanh: np.tanh,
    activations.sigmoid: special.expit,
    activations.softmax: lambda z: special.softmax(z, -1),
}


class _Dense(NamedTuple):
    kernel_index: int  # among the network's weights
    bias_index: int | None
    activation: _ArrayFunction | None


class Perceptron(NamedTuple):
    """A `Sequential` of Dense and Flatten layers in float32."""

    dense_layers: list[_Dense]

    @classmethod
    def of(cls, network: keras.Model) -> "Perceptron | None":
        """The network as a perceptron, or None if it is anything else."""
        if type(network) is not keras.Sequential or not network.built:
            return None
        indices = {id(weight): index for index, weight in enumerate(network.weights)}
        dense_layers = []
        for layer in network.layers:
            if layer.dtype_policy.name != "float32" or keras.config.floatx() != "float32":
                return None
            if layer.activity_regularizer is not None:
                return None
            if type(layer) is layers.Flatten and layer.data_format == "channels_last":
                continue
            if not _is_plain_dense(layer):
                return None
            dense = _Dense(
                kernel_index=indices[id(layer.kernel)],
                bias_index=indices.get(id(layer.bias)),
                activation=_ACTIVATIONS[layer.activation],
            )
            dense_layers.append(dense)
        return cls(dense_layers)

    def bind(self, weights: list[np.ndarray]) -> _ArrayFunction:
        """A function from inputs of (candidates, episodes, ...) to (candidates, episodes, units).

        Any weight may have a first axis for the candidates.
        """
        bound_layers = []
        for layer in self.dense_layers:
            bias = None
            if layer.bias_index is not None:
                bias = weights[layer.bias_index][..., None, :]  # with an axis for the episodes
            bound_layers.append((weights[layer.kernel_index], bias, layer.activation))

        @np.errstate(all="ignore")  # outputs that are not finite end their episodes
        def policy(x: np.ndarray) -> np.ndarray:
            x = x.reshape(*x.shape[:2], -1)
            for kernel, bias, activation in bound_layers:
                x = x @ kernel
                if bias is not None:
                    x += bias
                if activation is not None:
                    x = activation(x)
            return x

        return policy


def _is_plain_dense(layer: keras.Layer) -> bool:
    """Whether it is Keras's own Dense, on vectors, with one kernel and a known activation."""
    if type(layer) is not layers.Dense or len(layer.input.shape) != 2:
        return False
    if layer.activation not in _ACTIVATIONS:
        return False
    return not (layer.lora_enabled or compat.is_quantized(layer))
