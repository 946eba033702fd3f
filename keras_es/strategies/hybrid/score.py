"""Settles whether the score has a derivative, and otherwise how it is probed."""

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend, derivatives
from keras_es.core import Tensor, Tree
from keras_es.graph.ends import EndFinder, NoEnds
from keras_es.graph.trials import Trials
from keras_es.objectives import NotPerExample
from keras_es.objectives.probes import Outputs
from keras_es.objectives.unit_probes import UnitProbes
from keras_es.smoothing.floats import is_float_tensor, list_floats, replace_floats, to_float32_array
from keras_es.sources.data import DataSource
from keras_es.sources.scoring import Scoring, _make_probed_scoring

_TRIALS = 8  # at each scale
_TRIAL_WIDTH = 1 / 16
_MOST_UNEXPLAINED = 0.1  # of the energy of the loss's changes


def plan_probes(source: DataSource) -> Scoring | None:
    """How the score is probed; None for a loss that has a derivative.

    A fitness is always probed, since it may fail or jump where no trial has looked.
    """
    if source.request.scorer is None and _has_derivative(source):
        return None
    try:
        scoring = source.plan_scoring(source.problem.objective, source.request.scorer)
        return scoring if scoring.probes else _plan_for_quick_score(source)
    except (NotPerExample, NoEnds) as reason:
        raise ValueError(
            f"`Hybrid` probes the score at the last layer's units, and cannot here, since {reason}. "
            "Use `strategy='auto'`, which takes any objective."
        ) from None


def _plan_for_quick_score(source: DataSource) -> Scoring:
    pure = source.pure
    batch = source.batch
    finder = EndFinder(pure, batch)
    ends = finder.find()
    if not finder.keeps_rows_apart(ends):
        raise NoEnds("the network mixes examples after its last trainable layer")

    def predict(units: list[Tensor]) -> Tree:
        with ends.replacing(units):
            return pure.run(batch.x, {})

    units = finder.units_of(ends)
    outputs = Outputs(source.predictions, units, predict, Trials(pure, batch).scope)
    objective = source.problem.objective
    probes = UnitProbes(objective, batch, outputs, not source.compiled.run_eagerly)
    return _make_probed_scoring(probes, ends, units)


def _has_derivative(source: DataSource) -> bool:
    """Whether the loss changes with the predictions as its derivative says."""
    objective = source.problem.objective
    trials = Trials(source.pure, source.batch)
    leaves = keras.tree.flatten(source.predictions)

    def score(leaves: list[Tensor]) -> Tensor:
        with trials.scope():
            predictions = keras.tree.pack_sequence_as(source.predictions, leaves)
            return ops.cast(objective.total(source.batch, predictions), "float32")

    (paths,) = derivatives.trace_paths(lambda leaves: [score(leaves)], leaves)
    if not all(is_float_tensor(leaves[index]) for index in paths.connected):
        return False  # it scores a choice that the network has made
    if not paths.stepped:
        return True
    if not paths.stepped <= paths.differentiable:
        return False

    # A loss with a comparison in it may still be continuous, as Huber's is.
    arrays = [to_float32_array(leaf) for leaf in list_floats(leaves)]
    are_probabilities = all(np.all((array >= 0) & (array <= 1)) for array in arrays)

    def score_at(points: list[Tensor]) -> tuple[Tensor, Tree]:
        if are_probabilities:
            points = [ops.sigmoid(point) for point in points]
        return score(replace_floats(leaves, points)), ()

    rng = np.random.default_rng(0)
    for scale in (1,) if are_probabilities else (1, 16):
        changes = []
        errors = []
        for _ in range(_TRIALS):
            centres = [scale * rng.standard_normal(array.shape, "float32") for array in arrays]
            steps = [scale * _TRIAL_WIDTH * rng.standard_normal(a.shape, "float32") for a in arrays]
            above, _ = score_at([ops.array(c + s) for c, s in zip(centres, steps, strict=True)])
            below, _ = score_at([ops.array(c - s) for c, s in zip(centres, steps, strict=True)])
            gradients, _ = backend.gradient(score_at, [ops.array(centre) for centre in centres])
            predicted = sum(np.sum(to_float32_array(g) * s) for g, s in zip(gradients, steps, strict=True))
            changes.append(float(above - below) / 2)
            errors.append(changes[-1] - predicted)
        if np.nansum(np.square(errors)) > _MOST_UNEXPLAINED * np.nansum(np.square(changes)):
            return False
    return True
