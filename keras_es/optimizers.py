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
        self.max_speed = None if max_speed is None else checks.positive("max_speed", max_speed)

    def build(self, variables: list[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _update(
        self, gradients: list[Tensor], weights: list[Tensor], places: list[int], rate: Tensor
    ) -> None:
        held, rate = [self.velocities[place] for place in places], ops.cast(rate, "float32")
        pushes = _scaled(gradients, ops.divide_no_nan(rate, _norm(gradients)))
        velocities = [self.momentum * v + push for v, push in zip(held, pushes, strict=True)]
        limit = ops.divide_no_nan(self.max_speed or 2 * rate, _norm(velocities))
        velocities = _scaled(velocities, ops.minimum(1.0, limit))
        for variable, slot, velocity in zip(weights, held, velocities, strict=True):
            self.assign(slot, velocity)
            self.assign_sub(variable, velocity)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "momentum": self.momentum, "max_speed": self.max_speed}


def _norm(tensors: list[Tensor]) -> Tensor:
    return ops.sqrt(sum(ops.sum(ops.square(ops.cast(part, "float32"))) for part in tensors))


def _scaled(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    return [ops.multiply(part, ops.cast(factor, part.dtype)) for part in tensors]
