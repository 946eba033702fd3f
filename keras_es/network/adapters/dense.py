"""The adapter for Dense."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_es.core.directions import Direction, LowRank
from keras_es.core.types import Tensor
from keras_es.network.adapters.base import fan_in_norm
from keras_es.network.adapters.matrix import MatrixAdapter
from keras_es.network.adapters.samples import Slide, one_window_each, some_examples


class DenseAdapter(MatrixAdapter):
    layer_types = (keras.layers.Dense,)
    takes_any_rank = takes_low_rank = True

    def input_norm(self, x: Tensor) -> Tensor:
        return fan_in_norm(x, x.shape[-1])

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        kernel, *bias = (direction[index] for index in self.indices)
        return sigma * (kernel.times(x) + bias[0].formed() if bias else kernel.times(x))

    def low_rank_call(self, kernel: Tensor, noise: LowRank, step: Tensor) -> Callable[..., Tensor]:
        def call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            dtype = self.layer.compute_dtype
            x = ops.cast(ops.convert_to_tensor(inputs, sparse=False), dtype)
            scaled = LowRank(ops.cast(noise.left, dtype), ops.cast(step * noise.right, dtype))
            z = ops.matmul(x, ops.cast(kernel, dtype)) + scaled.times(x)
            return self.activate(z if self.bias is None else ops.add(z, self.bias))

        return call

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        slides = [Slide(side) for side in ops.shape(x)[1:-1]]
        return self._with_constant(one_window_each(some_examples(x, count), slides))

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        x, credit = (ops.reshape(rows, (-1, rows.shape[-1])) for rows in (x, credit))
        return [ops.matmul(ops.transpose(x), credit), ops.sum(credit, 0)][: len(self.variables)]
