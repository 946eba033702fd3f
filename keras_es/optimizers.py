"""Keras optimizers that were made for evolution strategies."""

from typing import Any

import keras
from keras import ops

from keras_es.core import Tensor, checks, compat

__all__ = ["ClipUp"]


@keras.saving.register_keras_serializable("keras_es")
class ClipUp(compat.Optimizer):
    """Steps of a fixed length, with momentum and a speed limit (Toklu et al., arXiv 2008.02387).

    With norms taken over the whole model:

        v = momentum * v + learning_rate * g / |g|
        v = v * min(1, max_speed / |v|)
        w = w - v

    ```python
    model = keras_es.ESModel(network, "pgpe")
    model.compile(keras_es.optimizers.ClipUp(learning_rate=0.05), "mse")
    ```

    Args:
        learning_rate: The length of a step: a number or a schedule. Defaults to `0.05`.
        momentum: The share of the last step that is kept. Defaults to `0.9`.
        max_speed: The greatest length of a step. Defaults to `None`: twice the learning rate, as
            the paper advises.
        **kwargs: The arguments that all Keras optimizers take.
    """

    def __init__(
        self,
        learning_rate: Any = 0.05,
        momentum: float = 0.9,
        max_speed: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.momentum = checks.fraction("momentum", momentum, or_one=False)
        if max_speed is not None:
            max_speed = checks.positive("max_speed", max_speed)
        self.max_speed = max_speed

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _update(
        self, gradients: list[Tensor], weights: list[Tensor], indices: list[int], rate: Tensor
    ) -> None:
        rate = ops.cast(rate, "float32")
        slots = [self.velocities[index] for index in indices]

        steps = _scale_all(gradients, ops.divide_no_nan(rate, _global_norm(gradients)))
        velocities = [self.momentum * old + step for old, step in zip(slots, steps, strict=True)]

        max_speed = 2 * rate if self.max_speed is None else self.max_speed
        speed_ratio = ops.divide_no_nan(max_speed, _global_norm(velocities))
        velocities = _scale_all(velocities, ops.minimum(1.0, speed_ratio))

        for weight, slot, velocity in zip(weights, slots, velocities, strict=True):
            self.assign(slot, velocity)
            self.assign_sub(weight, velocity)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "max_speed": self.max_speed}


def _global_norm(tensors: list[Tensor]) -> Tensor:
    """The float32 norm of all the tensors, taken as one vector."""
    squares = [ops.sum(ops.square(ops.cast(tensor, "float32"))) for tensor in tensors]
    return ops.sqrt(sum(squares))


def _scale_all(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [ops.multiply(tensor, ops.cast(factor, tensor.dtype)) for tensor in tensors]
