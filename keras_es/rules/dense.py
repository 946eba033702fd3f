"""The rules for Dense, EinsumDense and Embedding."""

import itertools
import math
import string

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.rules.base import LayerRule, Slide, fan_in_norm, one_window_each, some_examples
from keras_es.sampling.candidates import Direction, LowRank


class MatrixRule(LayerRule):
    """For a layer whose variables, stacked, are one matrix that multiplies rows."""

    has_one_matrix = is_followed_by_candidates = True

    @property
    def units(self) -> int:
        """The matrix's columns."""
        return int(self.variables[0].shape[-1])

    def rows(self, x: Tensor) -> Tensor:
        """As (examples, positions, fan-in)."""
        return self._with_constant(self._vectors(x))

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        rows = self.rows(some_examples(x, count))
        return one_window_each(rows, [Slide(ops.shape(rows)[1])])

    def rows_times(self, rows: Tensor, direction: Direction) -> Tensor:
        """Any such rows, times the noise on its variables."""

        def times(part: Tensor, index: int, shape: tuple[int, ...]) -> Tensor:
            if shape == (part.shape[-1], self.units):
                return direction[index].times(part)
            return ops.matmul(part, ops.reshape(direction[index].formed(), (-1, self.units)))

        shapes = (tuple(variable.shape) for variable in self.variables)
        return sum(map(times, self._by_variable(rows), self.indices, shapes))

    def rows_times_sum(self, rows: Tensor, directions: Direction, gains: Tensor) -> Tensor:
        """That, summed over a stack of directions with gains of (directions, examples)."""
        count, gains = gains.shape[0], ops.cast(ops.transpose(gains), rows.dtype)
        parts = [ops.reshape(directions[index].formed(), (count, -1)) for index in self.indices]
        each = ops.matmul(gains, ops.concatenate(parts, 1))
        return ops.matmul(rows, ops.reshape(each, (-1, rows.shape[-1], self.units)))

    def rows_to_weights(self, rows: Tensor, credit: Tensor) -> list[Tensor]:
        """The transpose of that."""
        rows, credit = (
            ops.reshape(rows, (-1, rows.shape[-1])),
            ops.reshape(credit, (-1, self.units)),
        )
        return [
            ops.reshape(ops.matmul(ops.transpose(part), credit), variable.shape)
            for part, variable in zip(self._by_variable(rows), self.variables, strict=True)
        ]

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        return self.rows_to_weights(self.rows(x), credit)

    def can_project(self, x: Tensor) -> bool:
        # On a sequence, an example meets the noise through many rows that are not orthogonal.
        return ops.ndim(x) == 2

    def project(self, x: Tensor, credit: Tensor) -> Tensor:
        squared_norms = ops.sum(ops.square(self.rows(x)), -1, keepdims=True)
        by_row = ops.reshape(credit, (ops.shape(x)[0], -1, self.units))
        return ops.reshape(ops.divide_no_nan(by_row, squared_norms), ops.shape(credit))

    def _vectors(self, x: Tensor) -> Tensor:
        """The rows without a constant input."""
        kernels = self.variables[: len(self.kernel_names)]
        return by_position(x, sum(math.prod(kernel.shape) for kernel in kernels) // self.units)

    def _by_variable(self, rows: Tensor) -> list[Tensor]:
        heights = (math.prod(variable.shape) // self.units for variable in self.variables)
        ends = itertools.accumulate(heights, initial=0)
        return [rows[..., start:end] for start, end in itertools.pairwise(ends)]


def by_position(x: Tensor, width: int) -> Tensor:
    """As (examples, positions, width), with as much of that shape as a trace can know."""
    known = None not in tuple(x.shape[1:])
    shape = (-1, math.prod(x.shape[1:]) // width) if known else (ops.shape(x)[0], -1)
    return ops.reshape(x, (*shape, width))


class DenseRule(MatrixRule):
    layer_types = (keras.layers.Dense,)
    takes_any_rank = True

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, x.shape[-1])

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        kernel, *bias = (direction[index] for index in self.indices)
        return sigma * (kernel.times(x) + bias[0].formed() if bias else kernel.times(x))

    def low_rank_product(
        self, kernel: Tensor, noise: LowRank, step: Tensor, inputs: Tensor
    ) -> Tensor:
        """The pre-activation with `kernel + step * noise`, which is never formed."""
        dtype = self.layer.compute_dtype
        x = ops.cast(ops.convert_to_tensor(inputs, sparse=False), dtype)
        scaled = LowRank(ops.cast(noise.left, dtype), ops.cast(step * noise.right, dtype))
        z = ops.matmul(x, ops.cast(kernel, dtype)) + scaled.times(x)
        return z if self.bias is None else ops.add(z, self.bias)

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        slides = [Slide(side) for side in ops.shape(x)[1:-1]]
        return self._with_constant(one_window_each(some_examples(x, count), slides))

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        x, credit = (ops.reshape(rows, (-1, rows.shape[-1])) for rows in (x, credit))
        return [ops.matmul(ops.transpose(x), credit), ops.sum(credit, 0)][: len(self.variables)]


class EinsumDenseRule(LayerRule):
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


class MatrixEinsumRule(EinsumDenseRule, MatrixRule):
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


class EmbeddingRule(LayerRule):
    """An example meets the noise on the rows of its own tokens only."""

    layer_types = (keras.layers.Embedding,)
    kernel_names = ("embeddings",)
    is_followed_by_candidates = takes_any_rank = True

    def record(self, x: Tensor) -> Tensor:
        """Keras counts a negative token from the end of the table."""
        x = ops.cast(x, "int32")
        return ops.where(x < 0, x + self.layer.input_dim, x)

    def input_norm(self, x: Tensor) -> Tensor:
        return ops.ones((), self.layer.variable_dtype)

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        return sigma * ops.take(direction[self.indices[0]].formed(), x, axis=0)

    def weights_reached(self, units: int) -> int:
        return units

    def can_project(self, x: Tensor) -> bool:
        return True

    def project(self, x: Tensor, credit: Tensor) -> Tensor:
        tokens = ops.reshape(x, (ops.shape(x)[0], -1))
        # A token that an example repeats has one row of noise, which must count once.
        repeats = ops.sum(ops.cast(tokens[:, :, None] == tokens[:, None, :], credit.dtype), -1)
        return credit / ops.reshape(repeats, ops.shape(x))[..., None]

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        rows, width = self.variables[0].shape
        credit = ops.reshape(credit, (-1, width))
        return [ops.segment_sum(credit, ops.reshape(x, (-1,)), num_segments=rows)]
