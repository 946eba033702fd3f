"""Schedules for `sigma`. Each is a Keras `LearningRateSchedule`, so it suits an optimizer too."""

from typing import Any

import keras
from keras import ops

from keras_es.core import Tensor, checks

__all__ = ["FlooredExponentialDecay", "StepDecay"]


@keras.saving.register_keras_serializable("keras_es")
class FlooredExponentialDecay(keras.optimizers.schedules.LearningRateSchedule):
    """`max(initial_value * decay_rate ** step, floor)`.

    ```python
    sigma = keras_es.schedules.FlooredExponentialDecay(0.1, decay_rate=0.999, floor=0.01)
    model = keras_es.ESModel(network, keras_es.strategies.OpenES(sigma=sigma))
    ```

    Args:
        initial_value: The value at step 0.
        decay_rate: The factor applied at every step, such as `0.999`.
        floor: The value at which the decay stops.
    """

    def __init__(self, initial_value: float, decay_rate: float, floor: float) -> None:
        self.initial_value = checks.positive("initial_value", initial_value)
        self.decay_rate = checks.positive("decay_rate", decay_rate)
        self.floor = checks.positive("floor", floor)
        if floor > initial_value:
            raise ValueError(
                "`floor` is above `initial_value`, so nothing would decay. Lower `floor`. "
                f"Received: initial_value={initial_value}, floor={floor}"
            )

    def __call__(self, step: Tensor) -> Tensor:
        decay = ops.power(self.decay_rate, ops.cast(step, "float32"))
        return ops.maximum(self.initial_value * decay, self.floor)

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_value": self.initial_value,
            "decay_rate": self.decay_rate,
            "floor": self.floor,
        }


@keras.saving.register_keras_serializable("keras_es")
class StepDecay(keras.optimizers.schedules.LearningRateSchedule):
    """`initial_value * decay_rate ** ((step + 1) // decay_steps)`, as in arXiv 2405.01615.

    ```python
    rate = keras_es.schedules.StepDecay(0.01, decay_rate=0.99, decay_steps=50)
    model.compile(keras.optimizers.Adam(rate), "mse")
    ```

    Args:
        initial_value: The value before the first drop.
        decay_rate: The factor applied at every drop.
        decay_steps: The number of steps between drops. Defaults to `50`.
    """

    def __init__(self, initial_value: float, decay_rate: float, decay_steps: int = 50) -> None:
        self.initial_value = checks.positive("initial_value", initial_value)
        self.decay_rate = checks.positive("decay_rate", decay_rate)
        self.decay_steps = checks.integer("decay_steps", decay_steps, minimum=1)

    def __call__(self, step: Tensor) -> Tensor:
        # Keras's `ExponentialDecay(staircase=True)` divides in floats. For some `decay_steps`, such
        # as 41, rounding then makes it drop one step late.
        drops = (ops.cast(step, "int32") + 1) // self.decay_steps
        return self.initial_value * ops.power(self.decay_rate, ops.cast(drops, "float32"))

    def get_config(self) -> dict[str, Any]:
        return {
            "initial_value": self.initial_value,
            "decay_rate": self.decay_rate,
            "decay_steps": self.decay_steps,
        }
