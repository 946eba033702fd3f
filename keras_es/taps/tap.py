"""What all tapped layers share: a pre-activation that is linear in the layer's own weights."""

import abc
from typing import ClassVar

import keras
from keras import ops

from keras_es.core.directions import Direction
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor
from keras_es.taps.passes import Scope


class Tap(abc.ABC):
    """Reads and nudges one layer. A subclass serves one family of layers."""

    layer_types: ClassVar[tuple[type, ...]]
    kernel_name: ClassVar[str] = "kernel"

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        """`positions` gives each trainable variable's place among the weights, by its `id`."""
        self.layer = layer
        self.bias = getattr(layer, "bias", None)
        self.variables = [getattr(layer, self.kernel_name)]
        if id(self.bias) in positions:
            self.variables.append(self.bias)
        self.indices = tuple(positions[id(variable)] for variable in self.variables)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        """Whether the layer computes just what Keras's own class does, on a trainable kernel."""
        methods = ("call", "convolution_op", cls.kernel_name)
        stock = any(
            isinstance(layer, base)
            and all(getattr(type(layer), m, None) is getattr(base, m, None) for m in methods)
            for base in cls.layer_types
        )
        if not stock or not layer.built or "call" in vars(layer) or layer.quantization_mode:
            return False
        return not layer.lora_enabled and id(getattr(layer, cls.kernel_name)) in positions

    def pre_activation(self, x: Tensor) -> Tensor:
        with overriding(self.layer, activation=None):
            return type(self.layer).call(self.layer, x)

    def activate(self, z: Tensor) -> Tensor:
        activation = getattr(self.layer, "activation", None)
        return z if activation is None else activation(z)

    def record(self, x: Tensor) -> Tensor:
        """The layer's input in the form that the other methods take."""
        return ops.cast(ops.convert_to_tensor(x, sparse=False), self.layer.variable_dtype)

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """How far the pre-activation moves when the weights move by `sigma * direction`."""
        values = {} if self.bias is None else {id(self.bias): ops.zeros(self.bias.shape, x.dtype)}
        for variable, index in zip(self.variables, self.indices, strict=True):
            values[id(variable)] = sigma * direction[index].formed()
        with Scope(lambda variable: values.get(id(variable))):
            return ops.cast(self.pre_activation(x), sigma.dtype)

    @abc.abstractmethod
    def input_norm(self, x: Tensor) -> Tensor:
        """How far noise of sigma 1 on each weight moves a unit."""

    def can_project(self, x: Tensor) -> bool:
        """Whether `project` is exact for an input of this shape."""
        return False

    def project(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        """Carry each example's credit from the units back to the weights that it can feel."""
        raise NotImplementedError


def finite_part(x: Tensor) -> Tensor:
    """`x`, with zero for NaN and infinity, so that one bad example does not spoil the rest."""
    return ops.where(ops.isfinite(x), x, 0.0)


def fan_in_norm(x: Tensor, fan_in: int) -> Tensor:
    """The root mean square norm of `fan_in` entries of `x`, and of a constant input of 1."""
    return ops.sqrt(fan_in * ops.mean(ops.square(finite_part(x))) + 1.0)
