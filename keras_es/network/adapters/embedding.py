"""The adapter for Embedding. An example meets the noise on the rows of its own tokens only."""

import keras
from keras import ops

from keras_es.core.types import Tensor
from keras_es.network.adapters.base import NodeAdapter


class EmbeddingAdapter(NodeAdapter):
    layer_types = (keras.layers.Embedding,)
    kernel_names = ("embeddings",)
    is_followed_by_candidates = takes_any_rank = True

    def record(self, x: Tensor) -> Tensor:
        """Keras counts a negative token from the end of the table."""
        x = ops.cast(x, "int32")
        return ops.where(x < 0, x + self.layer.input_dim, x)

    def input_norm(self, x: Tensor) -> Tensor:
        return ops.ones((), self.layer.variable_dtype)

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
