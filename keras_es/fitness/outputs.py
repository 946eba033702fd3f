"""Keeps the losses of a network's outputs apart, so that one's noise does not drown another's."""

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import noise
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness.loss import LossObjective
from keras_es.fitness.objective import Objective
from keras_es.taps.passes import PureNetwork


def per_output(objective: Objective, batch: Batch, predictions: Tree) -> list[Tensor]:
    """Vectors whose sum is `per_example`: one for each output that has a loss of its own."""
    if isinstance(objective, LossObjective):
        scores = objective.per_output(batch, predictions)
    else:
        scores = [objective.per_example(batch, predictions)]
    return [ops.cast(part, keras.config.floatx()) for part in scores]


def reaches(pure: PureNetwork, objective: Objective, batch: Batch) -> list[tuple[int, ...]]:
    """For each weight, the positions in `per_output` that it can change.

    The trace tells, and not a trial: a weight behind a zero kernel changes nothing at first.
    """
    if not isinstance(objective, LossObjective) or objective.outputs == 1:
        return [(0,)] * len(pure.weights)
    weights, buffers = backend.read((pure.weights, pure.buffers))

    def scores(weights: list[Tensor]) -> list[Tensor]:
        with pure.scope(list(weights), buffers, noise.key_of(0)):
            return per_output(objective, batch, pure.run(batch.x, {}))

    sources = backend.trace(scores, weights).dependencies()
    return [
        tuple(output for output, found in enumerate(sources) if index in found)
        for index in range(len(weights))
    ]
