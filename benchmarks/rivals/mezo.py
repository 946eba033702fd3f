"""MeZO (Malladi et al. 2023, arXiv 2305.17333), as a rival. It runs on TensorFlow."""

from typing import Any

import keras
import tensorflow as tf


class MeZO(keras.Model):
    """With a Gaussian z, the optimizer gets `z * (L(w + eps z) - L(w - eps z)) / (2 eps)`."""

    def __init__(self, network: keras.Model, epsilon: float) -> None:
        super().__init__()
        self.network, self.epsilon = network, epsilon

    def call(self, x: Any) -> Any:
        return self.network(x, training=False)

    def train_step(self, data: Any) -> dict[str, Any]:
        x, y, weights = _without_padding(*keras.utils.unpack_x_y_sample_weight(data))
        variables = self.network.trainable_variables
        noise = [tf.random.normal(variable.shape) for variable in variables]

        def move(size: float) -> None:
            for variable, z in zip(variables, noise, strict=True):
                variable.assign_add(size * z)

        move(self.epsilon)
        plus = self.compute_loss(x, y, self(x), weights)
        move(-2 * self.epsilon)
        minus = self.compute_loss(x, y, self(x), weights)
        move(self.epsilon)
        slope = (plus - minus) / (2 * self.epsilon)
        self.optimizer.apply([slope * z for z in noise], variables)
        return {"loss": (plus + minus) / 2}


def _without_padding(*batch: Any) -> Any:
    """It saves time, and changes no score."""
    length = tf.reduce_max(tf.reduce_sum(tf.cast(batch[0]["padding_mask"], "int32"), 1))
    return keras.tree.map_structure(
        lambda part: part if part is None or len(part.shape) < 2 else part[:, :length], batch
    )
