"""Settles for which layers the optimizer gets a decorrelated estimate, and why not for others."""

import keras

from keras_es.assembly.request import Request
from keras_es.assembly.sources import Source
from keras_es.strategies.base import Strategy


def settle(
    optimizer: keras.Optimizer, request: Request, strategy: Strategy, source: Source
) -> dict[tuple[int, ...], str | None]:
    """For each layer that could be, by its weights' positions: why it is not, or None.

    SGD's rate is in the gradient's own units. And where a penalty, a constraint or a cut pulls
    against the data, decorrelating would move the point at which they balance.
    """

    def obstacle(weights: list[keras.Variable]) -> str | None:
        reasons = {
            "`decorrelate` is False": not getattr(strategy, "decorrelate", False),
            "its optimizer is SGD": any(_is_under_sgd(optimizer, weight) for weight in weights),
            "the model has `Sparsity`": request.sparsity,
            "the loss has `add_loss` terms or a custom regulariser": source.has_joint_penalty,
            "it has a regulariser": any(weight.regularizer for weight in weights),
            "it has a constraint": any(weight.constraint for weight in weights),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    return {
        layer: obstacle([source.pure.weights[index] for index in layer])
        for layer in source.on_units
    }


def _is_under_sgd(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _is_under_sgd(optimizer.inner_optimizer, weight)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        return _is_under_sgd(optimizer._optimizer_map(weight), weight)
    return isinstance(optimizer, keras.optimizers.SGD)
