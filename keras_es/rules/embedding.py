"""The rule for Embedding."""

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.rules.base import LayerRule
from keras_es.sampling.candidates import Direction


class EmbeddingRule(LayerRule):
    """`z = table[x]`, with tokens `x` of (examples, ...) and `z` of (examples, ..., width).

    An example meets the noise on the rows of its own tokens only.
    """

    layer_types = (keras.layers.Embedding,)
    kernel_names = ("embeddings",)
    has_candidate_response = True
    takes_any_rank = True

    def record(self, x: Tensor) -> Tensor:
        """The tokens as rows of the table. Keras counts a negative token from the table's end."""
        x = ops.cast(x, "int32")
        return ops.where(x < 0, x + self.layer.input_dim, x)

    def input_norm(self, x: Tensor) -> Tensor:
        return ops.ones((), self.layer.variable_dtype)

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """`sigma E[x]`."""
        return sigma * ops.take(direction[self.indices[0]].to_dense(), x, axis=0)

    def weights_reached(self, units: int) -> int:
        return units

    def can_project(self, x: Tensor) -> bool:
        return True

    def divide_by_squared_norm(self, x: Tensor, weighted_responses: Tensor) -> Tensor:
        """Divides by how often the example has each token, whose one row of noise counts once."""
        tokens = ops.reshape(x, (ops.shape(x)[0], -1))
        is_same_token = tokens[:, :, None] == tokens[:, None, :]
        repeats = ops.sum(ops.cast(is_same_token, weighted_responses.dtype), -1)
        return weighted_responses / ops.reshape(repeats, ops.shape(x))[..., None]

    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """Each row of the table gets the sum of `gradient` over the positions of its token."""
        vocabulary, width = self.variables[0].shape
        gradient = ops.reshape(gradient, (-1, width))
        return [ops.segment_sum(gradient, ops.reshape(x, (-1,)), num_segments=vocabulary)]
