"""Keeps the losses of a network's outputs apart, so that one's noise does not drown another's."""

from keras_es.backends import backend
from keras_es.core import noise
from keras_es.core.types import Batch, Tensor
from keras_es.network.passes import PureNetwork
from keras_es.objectives.objective import Objective


def reaches(pure: PureNetwork, objective: Objective, batch: Batch) -> list[tuple[int, ...]]:
    """For each weight, the positions in the objective's `per_output` that it can change.

    The trace tells, and not a trial: a weight behind a zero kernel changes nothing at first.
    """
    if objective.outputs == 1:
        return [(0,)] * len(pure.weights)
    weights, buffers = backend.read((pure.weights, pure.buffers))

    def scores(weights: list[Tensor]) -> list[Tensor]:
        with pure.scope(list(weights), buffers, noise.key_of(0)):
            return objective.per_output(batch, pure.run(batch.x, {}))

    sources = backend.trace(scores, weights).dependencies()
    return [
        tuple(output for output, found in enumerate(sources) if index in found)
        for index in range(len(weights))
    ]
