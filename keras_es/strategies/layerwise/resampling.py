"""Importance sampling: probes go to the half of a batch that has most to teach.

In equal time, this is worth a point on `mlp` and on `cnn`.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Key, Tensor, trees
from keras_es.core.compat import get_keras_mask, set_keras_mask
from keras_es.core.trees import zero_non_finite
from keras_es.sampling import noise
from keras_es.sampling.probing import mirrored_differences
from keras_es.sources.passes import BatchPass, ExampleScores

_UNIFORM_SHARE = 0.1  # of the draws ignore importance, so that no example's weight exceeds 10
_MIN_DRAWS = 32


class WeightedExamples(NamedTuple):
    """Some of a batch's examples. The mean of their weighted scores estimates the batch's mean."""

    examples: ExampleScores
    weights: Tensor  # (examples,), or one number for all


class DrawnRows(NamedTuple):
    """The result of `resample`, as two vectors of (draws,)."""

    rows: Tensor
    weights: Tensor  # they make the mean over the rows an estimate of the mean over the batch


def choose_examples(examples: ExampleScores, last_scores: Tensor, key: Key) -> WeightedExamples:
    """Draws examples by how much probes of the last layer have changed their scores.

    `last_scores` has the scores of those probes, as (probes, 2, examples).
    """
    importance = ops.norm(mirrored_differences(last_scores, examples.clean_scores), axis=0)
    drawn = resample(importance, key)
    chosen = _run_on_rows(examples, drawn.rows)
    return WeightedExamples(chosen, drawn.weights * _scale_correction(examples, chosen, drawn.rows))


def resample(importance: Tensor, key: Key) -> DrawnRows:
    """Draws half as many rows as the vector `importance` has, but at least 32 or all.

    This is systematic resampling: a row with chance p is drawn `draws * p` times, rounded up or
    down, and weighs `1 / (size * p)`.
    """
    dtype = keras.config.floatx()
    size = ops.shape(importance)[0]
    draws = _count_draws(size)

    importance = ops.divide_no_nan(importance, ops.mean(importance))
    importance = ops.where(ops.isfinite(importance), importance, 0)
    relative_chance = _UNIFORM_SHARE + (1 - _UNIFORM_SHARE) * importance
    relative_chance /= ops.mean(relative_chance)  # size * p
    edges = ops.cumsum(relative_chance) / ops.cast(size, dtype)

    # Draw j falls at (j + offset) / draws, and its row is the number of edges up to there. They are
    # counted, since under XLA `searchsorted` compares every draw with every edge.
    offset = ops.cast(noise.uniform(key, (1,)), dtype)
    next_draw = ops.cast(ops.ceil(edges[:-1] * ops.cast(draws, dtype) - offset), "int")
    next_draw = ops.minimum(next_draw, draws)  # for each edge, the first draw beyond it
    edges_since_last_draw = ops.segment_sum(ops.ones_like(next_draw), next_draw, draws + 1)
    rows = ops.cumsum(edges_since_last_draw[:-1])
    return DrawnRows(rows, 1 / ops.take(relative_chance, rows))


def _count_draws(size: int | Tensor) -> int | Tensor:
    half = (size + 1) // 2
    if isinstance(size, int):
        return max(min(size, _MIN_DRAWS), half)
    return ops.maximum(ops.minimum(size, _MIN_DRAWS), half)


def _run_on_rows(examples: ExampleScores, rows: Tensor) -> ExampleScores:
    """Runs and scores a clean pass on these rows of the batch alone."""
    clean = examples.clean_pass
    layers = [record.info for record in clean.records]
    problem = clean.problem._replace(objective=examples.objective, probes=None)
    batch = trees.take(examples.batch, rows)
    return ExampleScores(BatchPass(problem, clean.state, batch, clean.key, layers), 1.0)


def _scale_correction(examples: ExampleScores, chosen: ExampleScores, rows: Tensor) -> Tensor:
    """The factor that gives the chosen examples' scores the size that they have in the whole batch.

    A mean under a mask or under weights divides by a sum that differs between the two batches.
    """
    clean = examples.clean_pass
    predictions = trees.take(clean.scored, rows)
    if not examples.probed:
        set_keras_mask(predictions, trees.take(get_keras_mask(clean.scored), rows))
    with clean.scope():
        scores_in_whole = ops.take(examples.clean_scores, rows)
        scores_in_chosen = ops.sum(chosen.score_parts(predictions), 0)
    size_in_whole = ops.sum(ops.abs(zero_non_finite(scores_in_whole)))
    size_in_chosen = ops.sum(ops.abs(zero_non_finite(scores_in_chosen)))
    return ops.where(size_in_chosen > 0, ops.divide_no_nan(size_in_whole, size_in_chosen), 1.0)
