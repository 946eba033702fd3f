"""Finds, by a trace, how the score depends on each trainable weight."""

from typing import NamedTuple

import keras

from keras_es.backends import backend
from keras_es.backends.paths import Paths, join_paths
from keras_es.core import Batch, Tensor, Tree
from keras_es.objectives import NotPerExample
from keras_es.sampling import noise
from keras_es.smoothing.function import NoiseStreams
from keras_es.smoothing.jacobian import Probing
from keras_es.sources.passes import Problem
from keras_es.strategies.hybrid.own_code import HardParts


class Reach(NamedTuple):
    paths: Paths  # from the weights, by their indices
    smoothed: list[tuple[str, Probing]]  # the `smoothed` functions that the pass has called


def trace_reach(problem: Problem, batch: Batch, hard_parts: HardParts) -> Reach:
    """Follows the weights to what a step differentiates. Their regularisers do not count."""
    pure = problem.pure
    weights, buffers = backend.read((pure.weights, pure.buffers))
    key = noise.key_of(0)
    streams = NoiseStreams(key)

    def list_targets(weights: list[Tensor]) -> list[Tensor]:
        scope = pure.scope(list(weights), buffers, pure.random_state(key))
        with scope, hard_parts.smoothing(streams), problem.ends.noting() as units:
            predictions = pure.run(batch.x, {})
            if problem.probes:
                return [*units, *scope.losses]
            return [_score(problem, batch, predictions), *scope.losses]

    paths = join_paths(backend.trace_paths(list_targets, weights))
    return Reach(paths, streams.served)


def _score(problem: Problem, batch: Batch, predictions: Tree) -> Tensor:
    try:
        return problem.objective.total_without_penalties(batch, predictions)
    except NotPerExample:  # the penalties cannot be told apart
        return problem.objective.total(batch, predictions)


def refuse_unreached_weights(weights: list[keras.Variable], paths: Paths) -> None:
    unreached = []
    for index, weight in enumerate(weights):
        if index not in paths.differentiable:
            unreached.append(weight.path)
    if unreached:
        raise ValueError(
            "Neither a derivative nor noise leads from the score to some trainable weights, so "
            "`Hybrid` would leave them untrained. They are unused, or behind a `stop_gradient`, "
            "or feed only an output without a loss. Set `trainable = False` on their layers, or "
            f"use `strategy='auto'`. Received: {', '.join(unreached)}"
        )
