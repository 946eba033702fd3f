"""Losses for a solver whose objective is linear in the predictions. They need the true numbers.

`plan` is the solver: from the objective's coefficients to the solution that maximises it.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

Plan = Callable[[np.ndarray], np.ndarray]
Loss = Callable[[Any, Any], Any]
SAMPLES = 16  # as many solves as our probes make


def spo_plus(plan: Plan) -> Loss:
    """Elmachtoub and Grigas 2022."""

    def subgradient(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        return 2 * (plan(2 * predicted - true) - plan(true))

    return _loss_with(subgradient)


def fenchel_young(plan: Plan, sigma: float) -> Loss:
    """The perturbed loss of Berthet et al. 2020."""

    def gradient(true: np.ndarray, predicted: np.ndarray) -> np.ndarray:
        moved = predicted + sigma * np.random.normal(size=(SAMPLES, *true.shape)).astype("float32")
        plans = plan(np.concatenate(moved)).reshape(moved.shape)
        return plans.mean(0) - plan(true)

    return _loss_with(gradient)


def _loss_with(gradient: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Loss:
    import tensorflow as tf

    def loss(true: Any, predicted: Any) -> Any:
        slopes = tf.numpy_function(gradient, [true, ops.stop_gradient(predicted)], "float32")
        products = tf.ensure_shape(slopes, predicted.shape) * predicted
        return ops.sum(products, list(range(1, len(predicted.shape))))

    return loss
