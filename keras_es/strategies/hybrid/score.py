"""Settles whether the score has a derivative, and otherwise how it is probed."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree
from keras_es.graph.ends import NoEnds
from keras_es.graph.trials import Trials
from keras_es.objectives import NotPerExample, Objective
from keras_es.smoothing.floats import is_float_tensor, list_floats, replace_floats, to_float32_array
from keras_es.sources.data import DataSource
from keras_es.sources.scoring import Scoring, ScoringPlanner

_TRIALS = 8
_TRIAL_WIDTH = 1 / 16  # narrow enough that few predictions cross a kink
_SCALES = (1.0, 16.0)  # of the predictions that are tried
_MOST_UNEXPLAINED = 0.1  # of the energy of the loss's changes


def plan_probes(source: DataSource) -> Scoring | None:
    """How the score is probed; None for a loss that has a derivative.

    A fitness is always probed, since it may fail or jump where no trial has looked.
    """
    objective = source.problem.objective
    if source.request.scorer is None and _has_derivative(source, objective):
        return None
    side_by_side = not source.compiled.run_eagerly
    planner = ScoringPlanner(
        source.pure, source.batch, source.predictions, source.check, side_by_side
    )
    try:
        return planner.plan_probes(objective, source.request.scorer)
    except (NotPerExample, NoEnds) as reason:
        raise ValueError(
            "`Hybrid` probes the score at the last layer's units, and cannot here, since "
            f"{reason}. Use `strategy='auto'`, which takes any objective."
        ) from None


def _has_derivative(source: DataSource, objective: Objective) -> bool:
    """Whether the score changes with the predictions as its derivative says."""
    trials = Trials(source.pure, source.batch)
    leaves = keras.tree.flatten(source.predictions)

    def score(leaves: list[Tensor]) -> Tensor:
        with trials.scope():
            predictions = keras.tree.pack_sequence_as(source.predictions, leaves)
            return ops.cast(objective.total(source.batch, predictions), "float32")

    (paths,) = backend.trace_paths(lambda leaves: [score(leaves)], leaves)
    if not all(is_float_tensor(leaves[index]) for index in paths.connected):
        return False  # it scores a choice that the network has made
    if not paths.stepped:
        return True
    if not paths.stepped <= paths.differentiable:
        return False

    # A loss with a comparison in it may still be continuous, as Huber's is.
    arrays = [to_float32_array(leaf) for leaf in list_floats(leaves)]
    shapes = [array.shape for array in arrays]

    def score_outputs(outputs: list[Tensor]) -> Tensor:
        return score(replace_floats(leaves, outputs))

    def score_logits(logits: list[Tensor]) -> Tensor:
        return score_outputs([ops.sigmoid(logit) for logit in logits])

    are_probabilities = all(np.all((array >= 0) & (array <= 1)) for array in arrays)
    if are_probabilities:
        return _follows_derivative(score_logits, shapes, 1.0)
    return all(_follows_derivative(score_outputs, shapes, scale) for scale in _SCALES)


def _follows_derivative(
    score: Callable[[list[Tensor]], Tensor], shapes: list[tuple[int, ...]], scale: float
) -> bool:
    """Compares central differences around random inputs of this size with the derivative there."""
    rng = np.random.default_rng(0)

    def score_alone(inputs: list[Tensor]) -> tuple[Tensor, Tree]:
        return score(inputs), ()

    changes = []
    errors = []
    for _ in range(_TRIALS):
        centres = [ops.array(rng.normal(0, scale, shape), "float32") for shape in shapes]
        steps = [
            ops.array(rng.normal(0, scale * _TRIAL_WIDTH, shape), "float32") for shape in shapes
        ]
        above = score(keras.tree.map_structure(ops.add, centres, steps))
        below = score(keras.tree.map_structure(ops.subtract, centres, steps))
        change = float(above - below) / 2
        gradients, _ = backend.gradient(score_alone, centres)
        predicted = 0.0
        for gradient, step in zip(gradients, steps, strict=True):
            predicted += float(ops.sum(gradient * step))
        changes.append(change)
        errors.append(change - predicted)
    return bool(np.nansum(np.square(errors)) <= _MOST_UNEXPLAINED * np.nansum(np.square(changes)))
