"""Settles for which layers the optimizer gets a decorrelated estimate, and why not for others."""

import keras

from keras_es.assembly.request import Request
from keras_es.assembly.source import Scoring, Source
from keras_es.core import compat


def settle(
    optimizer: keras.Optimizer, request: Request, source: Source, scoring: Scoring
) -> dict[tuple[int, ...], str | None]:
    """For each layer that could be, by its weights' positions: why it is not, or None.

    SGD's rate is in the gradient's own units. And where a penalty, a constraint or a cut acts
    against the data, decorrelating would move the point at which they balance.
    """

    plain = [one for one in compat.updaters(optimizer) if isinstance(one, keras.optimizers.SGD)]
    under_sgd = {id(weight) for part in plain for weight in compat.updated_weights(part)}

    def obstacle(weights: list[keras.Variable]) -> str | None:
        reasons = {
            "`decorrelate` is False": not scoring.decorrelate,
            "its optimizer is SGD": not under_sgd.isdisjoint(map(id, weights)),
            "the model has `Sparsity`": request.sparsity,
            "the loss has `add_loss` terms or a custom regulariser": source.has_joint_penalty,
            "it has a regulariser": any(weight.regularizer for weight in weights),
            "it has a constraint": any(weight.constraint for weight in weights),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    return {
        layer: obstacle([source.pure.weights[index] for index in layer])
        for layer in scoring.on_units
    }
