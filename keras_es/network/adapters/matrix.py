"""What the layers share whose variables, stacked, are one matrix that multiplies rows."""

import itertools
import math

from keras import ops

from keras_es.core.directions import Direction
from keras_es.core.types import Tensor
from keras_es.network.adapters.base import NodeAdapter
from keras_es.network.adapters.samples import Slide, one_window_each, some_examples


class MatrixAdapter(NodeAdapter):
    has_one_matrix = has_rows = is_followed_by_candidates = True

    @property
    def units(self) -> int:
        """The matrix's columns."""
        return int(self.variables[0].shape[-1])

    def rows(self, x: Tensor) -> Tensor:
        return self._with_constant(self._vectors(x))

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        rows = self.rows(some_examples(x, count))
        return one_window_each(rows, [Slide(ops.shape(rows)[1])])

    def rows_times(self, rows: Tensor, direction: Direction) -> Tensor:
        def times(part: Tensor, index: int, shape: tuple[int, ...]) -> Tensor:
            if shape == (part.shape[-1], self.units):
                return direction[index].times(part)
            return ops.matmul(part, ops.reshape(direction[index].formed(), (-1, self.units)))

        shapes = (tuple(variable.shape) for variable in self.variables)
        return sum(map(times, self._by_variable(rows), self.indices, shapes))

    def rows_to_weights(self, rows: Tensor, credit: Tensor) -> list[Tensor]:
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
        return self.has_rows and ops.ndim(x) == 2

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
