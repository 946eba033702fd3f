"""The rules for Dense and EinsumDense, and for any layer that is one matrix product."""

import math
import string
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.rules.base import LayerRule, fan_in_norm, sample_examples, split_columns
from keras_es.rules.windows import Slide, one_window_each
from keras_es.sampling.candidates import Direction, LowRank


class MatrixRule(LayerRule):
    """For a layer that computes `z = rows M`, where M is its variables stacked: (fan-in, units).

    A trainable bias is M's last row, and meets a constant input of 1. An example gives the layer
    one row of inputs at each position: just one for a vector, and one for each token of a sequence.
    """

    has_one_matrix = True
    has_candidate_response = True

    @property
    def units(self) -> int:
        """The number of M's columns."""
        return int(self.variables[0].shape[-1])

    def rows(self, x: Tensor) -> Tensor:
        """The inputs that M multiplies, as (examples, positions, fan-in)."""
        kernel_heights = self._heights[: len(self.kernel_names)]
        return self._append_bias_input(by_position(x, sum(kernel_heights)))

    def sample_input_rows(self, x: Tensor, count: int) -> Tensor:
        rows = self.rows(sample_examples(x, count))
        return one_window_each(rows, [Slide(positions=ops.shape(rows)[1])])

    def rows_times(self, rows: Tensor, direction: Direction) -> Tensor:
        """`rows E`, for the direction's noise E on M: from (..., fan-in) to (..., units)."""
        products = []
        inputs_by_variable = split_columns(rows, self._heights)
        for inputs, variable, index in zip(
            inputs_by_variable, self.variables, self.indices, strict=True
        ):
            noise = direction[index]
            if tuple(variable.shape) == (inputs.shape[-1], self.units):
                products.append(noise.times(inputs))  # noise of low rank is never formed
            else:
                products.append(ops.matmul(inputs, ops.reshape(noise.to_dense(), (-1, self.units))))
        return sum(products)

    def rows_times_sum(self, rows: Tensor, directions: Direction, coefficients: Tensor) -> Tensor:
        """`rows_i sum_p coefficients_pi E_p` for each example i, with the noise summed first.

        Args:
            rows: (examples, positions, fan-in).
            directions: The noise of several pairs, stacked on a first axis.
            coefficients: (pairs, examples).

        Returns:
            (examples, positions, units).
        """
        pairs = coefficients.shape[0]
        by_example = ops.cast(ops.transpose(coefficients), rows.dtype)
        noises = [ops.reshape(directions[index].to_dense(), (pairs, -1)) for index in self.indices]
        summed_noise = ops.matmul(by_example, ops.concatenate(noises, 1))
        return ops.matmul(rows, ops.reshape(summed_noise, (-1, rows.shape[-1], self.units)))

    def weight_gradients_from_rows(self, rows: Tensor, gradient: Tensor) -> list[Tensor]:
        """`rows^T gradient`, cut and shaped into `variables`: the transpose of `rows_times`.

        `rows` is (examples, positions, fan-in), and `gradient` has `units` numbers for each row.
        """
        rows = ops.reshape(rows, (-1, rows.shape[-1]))
        gradient = ops.reshape(gradient, (-1, self.units))
        inputs_by_variable = split_columns(rows, self._heights)
        gradients = []
        for inputs, variable in zip(inputs_by_variable, self.variables, strict=True):
            product = ops.matmul(ops.transpose(inputs), gradient)
            gradients.append(ops.reshape(product, variable.shape))
        return gradients

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        return self.weight_gradients_from_rows(self.rows(x), gradient)

    def can_project(self, x: Tensor) -> bool:
        # On a sequence, an example meets the noise through many rows that are not orthogonal.
        return ops.ndim(x) == 2

    def divide_by_squared_norm(self, x: Tensor, weighted_responses: Tensor) -> Tensor:
        squared_norms = ops.sum(ops.square(self.rows(x)), -1, keepdims=True)
        by_row = ops.reshape(weighted_responses, (ops.shape(x)[0], -1, self.units))
        return ops.reshape(ops.divide_no_nan(by_row, squared_norms), ops.shape(weighted_responses))

    @property
    def _heights(self) -> list[int]:
        """How many of M's rows each of `variables` makes."""
        return [math.prod(variable.shape) // self.units for variable in self.variables]


def by_position(x: Tensor, width: int) -> Tensor:
    """Reshapes to (examples, positions, width), with as much of that as a trace can know."""
    if None in tuple(x.shape[1:]):
        return ops.reshape(x, (ops.shape(x)[0], -1, width))
    return ops.reshape(x, (-1, math.prod(x.shape[1:]) // width, width))


class DenseRule(MatrixRule):
    """`z = x W + b`, with `x` of (examples, ..., inputs) and `z` of (examples, ..., units)."""

    layer_types = (keras.layers.Dense,)
    takes_any_rank = True

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, x.shape[-1])

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """`sigma (x E_W + E_b)`."""
        movement = direction[self.indices[0]].times(x)
        if self._has_trainable_bias:
            movement += direction[self.indices[1]].to_dense()
        return sigma * movement

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """`x^T gradient` for the kernel, and the sum of `gradient` for the bias."""
        x = ops.reshape(x, (-1, x.shape[-1]))
        gradient = ops.reshape(gradient, (-1, gradient.shape[-1]))
        gradients = [ops.matmul(ops.transpose(x), gradient)]
        if self._has_trainable_bias:
            gradients.append(ops.sum(gradient, 0))
        return gradients

    def low_rank_product(
        self, kernel: Tensor, noise: LowRank, step: Tensor, inputs: Tensor
    ) -> Tensor:
        """`z` for the kernel `kernel + step * noise`, which is never formed. `step` is a scalar."""
        dtype = self.layer.compute_dtype
        x = ops.cast(ops.convert_to_tensor(inputs, sparse=False), dtype)
        scaled_noise = LowRank(ops.cast(noise.left, dtype), ops.cast(step * noise.right, dtype))
        z = ops.matmul(x, ops.cast(kernel, dtype)) + scaled_noise.times(x)
        if self.bias is None:
            return z
        return ops.add(z, self.bias)

    def sample_input_rows(self, x: Tensor, count: int) -> Tensor:
        slides = [Slide(positions=side) for side in ops.shape(x)[1:-1]]
        return self._append_bias_input(one_window_each(sample_examples(x, count), slides))


class Subscripts(NamedTuple):
    """The three terms of an EinsumDense equation, "inputs,kernel->outputs"."""

    inputs: str
    kernel: str
    outputs: str


def parse_equation(equation: str) -> Subscripts:
    return Subscripts(*equation.replace("->", ",").split(","))


class EinsumDenseRule(LayerRule):
    """`z = einsum(equation, x, W) + b`, for any equation."""

    layer_types: tuple[type, ...] = (keras.layers.EinsumDense,)

    def input_norm(self, x: Tensor) -> Tensor:
        outputs = parse_equation(self.layer.equation).outputs
        return fan_in_norm(x, self._kernel_size_without(outputs))

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """For the kernel, the equation with the kernel and the outputs exchanged."""
        inputs, kernel, outputs = parse_equation(_spell_out(self.layer.equation, ops.ndim(x)))
        gradients = [ops.einsum(f"{inputs},{outputs}->{kernel}", x, gradient)]
        if self._has_trainable_bias:
            bias_shape = tuple(self.variables[1].shape)
            padded_shape = (1,) * (ops.ndim(gradient) - len(bias_shape)) + bias_shape
            broadcast_axes = tuple(axis for axis, side in enumerate(padded_shape) if side == 1)
            gradients.append(ops.reshape(ops.sum(gradient, broadcast_axes), bias_shape))
        return gradients

    def _kernel_size_without(self, letters: str) -> int:
        """The product of the kernel's sides, but for the axes that have these letters."""
        kernel = parse_equation(self.layer.equation).kernel
        axes = zip(kernel, self.variables[0].shape, strict=True)
        return math.prod(side for letter, side in axes if letter not in letters)


def _spell_out(equation: str, input_rank: int) -> str:
    """Replaces an equation's "..." by unused letters, so that its axes can be summed over."""
    named_axes = len(parse_equation(equation).inputs.replace("...", ""))
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    return equation.replace("...", unused[: input_rank - named_axes])


class MatrixEinsumRule(EinsumDenseRule, MatrixRule):
    """For an equation that is a Dense layer's but for reshaping, as all of attention's are."""

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        if not super().is_stock(layer):
            return False
        subscripts = parse_equation(layer.equation)
        summed = "".join(letter for letter in subscripts.kernel if letter in subscripts.inputs)
        kept = subscripts.inputs.removesuffix(summed)
        units = subscripts.kernel.removeprefix(summed)
        is_matrix_product = subscripts == Subscripts(kept + summed, summed + units, kept + units)
        bias_is_one_row = not layer.bias_axes or set(layer.bias_axes) == set(units)
        return bool(kept) and is_matrix_product and bias_is_one_row

    @property
    def units(self) -> int:
        return self._kernel_size_without(parse_equation(self.layer.equation).inputs)
