"""The noise E for one variable, held whole or as two thin factors.

`times` and `squared_norm` take one direction, `weighted_sum` a stack of them, and `formed` either.
"""

from typing import NamedTuple, TypeAlias

from keras import ops

from keras_es.core.types import Tensor


class Full(NamedTuple):
    """One number for each weight."""

    noise: Tensor

    def formed(self) -> Tensor:
        return self.noise

    def times(self, x: Tensor) -> Tensor:
        """x E."""
        return ops.matmul(x, self.noise)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2."""
        return ops.sum(ops.square(weight + step * self.noise))

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        row = ops.cast(coefficients, self.noise.dtype)[None]
        total = ops.matmul(row, ops.reshape(self.noise, (row.shape[1], -1)))
        return ops.reshape(total, self.noise.shape[1:])


class LowRank(NamedTuple):
    """E = left^T right, of shapes (rank, inputs) and (rank, units), scaled to unit variance."""

    left: Tensor
    right: Tensor

    def formed(self) -> Tensor:
        return ops.matmul(ops.swapaxes(self.left, -1, -2), self.right)

    def times(self, x: Tensor) -> Tensor:
        """x E, without forming E."""
        return ops.matmul(ops.matmul(x, ops.transpose(self.left)), self.right)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2, without forming E."""
        cross = ops.sum(ops.matmul(self.left, weight) * self.right)
        left_gram, right_gram = (ops.matmul(factor, ops.transpose(factor)) for factor in self)
        own = ops.sum(left_gram * right_gram)
        return ops.sum(ops.square(weight)) + 2 * step * cross + step * step * own

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        left = self.left * ops.cast(coefficients, self.left.dtype)[:, None, None]
        rows = (ops.reshape(factor, (-1, factor.shape[-1])) for factor in (left, self.right))
        return LowRank(*rows).formed()


# One direction in the space of the whole model: an entry for each trainable variable.
Direction: TypeAlias = list[Full | LowRank]
