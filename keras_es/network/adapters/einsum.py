"""The adapter for EinsumDense, which attention is made of."""

import math
import string

import keras
from keras import ops

from keras_es.core.types import Tensor
from keras_es.network.adapters.base import NodeAdapter, fan_in_norm
from keras_es.network.adapters.matrix import MatrixAdapter


class EinsumDenseAdapter(NodeAdapter):
    layer_types: tuple[type, ...] = (keras.layers.EinsumDense,)

    def input_norm(self, x: Tensor) -> Tensor:
        _, kernel, outputs = self.layer.equation.replace("->", ",").split(",")
        sides = zip(kernel, self.variables[0].shape, strict=True)
        return fan_in_norm(x, math.prod(side for letter, side in sides if letter not in outputs))

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        equation = self.layer.equation
        named = len(equation.partition(",")[0].replace("...", ""))
        spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
        equation = equation.replace("...", spare[: ops.ndim(x) - named])
        inputs, kernel, outputs = equation.replace("->", ",").split(",")
        parts = [ops.einsum(f"{inputs},{outputs}->{kernel}", x, credit)]
        for bias in self.variables[1:]:
            shape = (1,) * (ops.ndim(credit) - len(bias.shape)) + tuple(bias.shape)
            shared = tuple(axis for axis, side in enumerate(shape) if side == 1)
            parts.append(ops.reshape(ops.sum(credit, shared), bias.shape))
        return parts


class MatrixEinsumAdapter(EinsumDenseAdapter, MatrixAdapter):
    """For an equation that is a Dense layer's but for reshaping, as all of attention's are."""

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        if not super().is_stock(layer):
            return False
        inputs, kernel, outputs = layer.equation.replace("->", ",").split(",")
        summed = "".join(letter for letter in kernel if letter in inputs)
        kept, units = inputs.removesuffix(summed), kernel.removeprefix(summed)
        is_product = (inputs, kernel, outputs) == (kept + summed, summed + units, kept + units)
        return bool(kept and is_product and set(layer.bias_axes or units) == set(units))

    @property
    def units(self) -> int:
        inputs, kernel, _ = self.layer.equation.replace("->", ",").split(",")
        sides = zip(kernel, self.variables[0].shape, strict=True)
        return math.prod(side for letter, side in sides if letter not in inputs)
