"""Probes for a score of the whole batch, such as F1."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.objectives.base import Objective
from keras_es.objectives.failures import compare
from keras_es.objectives.linear import Linearization
from keras_es.objectives.probes import (
    FAR_STREAM,
    NEAR_STREAM,
    Outputs,
    Probed,
    Probes,
    draw_uniform_like,
    measure_change,
    measure_spread,
    number_entries,
)
from keras_es.objectives.scorers import FitnessObjective
from keras_es.sampling import noise
from keras_es.sampling.adaptation import TOLERATED_PER_EXAMPLE, SigmaRule, harm_sums, judge_harm
from keras_es.sampling.probing import orthogonal_signs, probe

_MOST_PAIRS = 256
_MOST_HOST_PAIRS = 64  # where the score is in NumPy
_MOST_NUMBERS = 2**22  # in the probes that are scored side by side
# The share of the examples that have a unit moved far. More would change what each is worth.
_FAR_SHARE = 1 / 4
_FAR_WEIGHT = 0.5  # of an improvement far away, against one nearby

# From other predictions to the change in the batch's score, which is NaN where they fail.
_ScoreChange: TypeAlias = Callable[[Tree], Tensor]


class _Move(NamedTuple):
    """A probe takes each of one end's units to `centre + step` or to `centre - step`."""

    centre: Tensor  # (examples, ...)
    step: Tensor  # (examples, ...)


class _ProbeResult(NamedTuple):
    """What all mirrored pairs of probes have shown about one `_Move` for each end."""

    # For each end, in its units' shape: what each unit's step adds to the batch's score, times the
    # batch's size.
    improvements: list[Tensor]
    score_changes: Tensor  # (pairs, 2, 1)


class BatchProbes(Probes):
    """For a score of the whole batch: a probe moves all examples, with orthogonal signs.

    A score that changes in steps has no gradient at an example that is far on the wrong side of
    one, and would give that example up. So further probes move a few units far, and count the
    improvements that they find.
    """

    remark = "The score is of the whole batch, so each example's share in it is found by probes"
    # A batch without the rare class is flat under any noise, and the far probes reach far enough.
    sigma_rule = SigmaRule(widens_when_flat=False)

    def __init__(
        self, objective: Objective, batch: Batch, outputs: Outputs, side_by_side: bool
    ) -> None:
        """Tries the score on this batch, and chooses how many probes there are and how they run."""
        self._objective = objective
        # The trial needs only two pairs, one after the other.
        self.pairs = 2
        self._map = backend.map_rows
        self._has_steps = self._changes_in_steps(batch, outputs)

        unit_count = _count_numbers(outputs.units)
        next_power_of_two = 1 << (unit_count - 1).bit_length()
        most_pairs = _MOST_HOST_PAIRS if objective.calls_host else _MOST_PAIRS
        self.pairs = min(next_power_of_two, most_pairs)
        numbers_per_probe = max(unit_count, _count_numbers(outputs.predictions))
        if side_by_side and 2 * self.pairs * numbers_per_probe <= _MOST_NUMBERS:
            self._map = backend.vectorized_map

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        score_change = self._make_score_change(batch, outputs.predictions)
        sizes = [sigma * measure_spread(units) for units in outputs.units]
        moves = _draw_near_moves(outputs.units, sizes, key)
        near = self._probe(score_change, outputs, moves)
        gradients = []
        for improvement, move, size in zip(near.improvements, moves, sizes, strict=True):
            gradients.append(improvement * ops.sign(move.step) / size)
        if self._has_steps:
            for end, far in enumerate(self._estimate_far_gradients(score_change, outputs, key)):
                gradients[end] = ops.add(gradients[end], far)

        # The examples' differences add up at random, and their harms add up in full.
        tolerated = TOLERATED_PER_EXAMPLE * ops.sqrt(ops.cast(batch.size, near.score_changes.dtype))
        harm = judge_harm(harm_sums(near.score_changes, 0.0), tolerated)
        with outputs.scope():
            predictions = outputs.predict([move.centre + move.step for move in moves])
        return Probed(
            linearization=Linearization(gradients, outputs.units),
            harm=harm._replace(score_has_jumps=self._has_steps),
            noise=measure_change(predictions, outputs.predictions),
        )

    def _make_score_change(self, batch: Batch, clean_predictions: Tree) -> _ScoreChange:
        """Makes the function that compares other predictions with the clean ones."""
        objective = self._objective
        if not isinstance(objective, FitnessObjective):
            clean_score = zero_non_finite(
                objective.total_without_penalties(batch, clean_predictions)
            )
            return lambda other: objective.total_without_penalties(batch, other) - clean_score

        fitness = FitnessObjective(objective.scorer)  # without the penalties
        clean_outcomes = fitness.outcomes(batch, clean_predictions)

        def score_change(other: Tree) -> Tensor:
            outcomes = fitness.outcomes(batch, other)
            both = keras.tree.map_structure(lambda *pair: ops.stack(pair), clean_outcomes, outcomes)
            gaps = compare(both).gaps
            return gaps[1] - zero_non_finite(gaps[0])

        return score_change

    def _estimate_far_gradients(
        self, score_change: _ScoreChange, outputs: Outputs, key: Key
    ) -> list[Tensor]:
        """For each end, in its units' shape: what far moves add to the gradient.

        A few units either stay, or move up or down by more than twice their own size. Only a move
        that improves the score counts.
        """
        moves = []
        factors = []
        draws = draw_uniform_like(outputs.units, key, FAR_STREAM)
        for units, uniform in zip(outputs.units, draws, strict=True):
            width = units.shape[-1] if ops.ndim(units) > 1 else 1
            moved_share = _FAR_SHARE / width
            goes_up = ops.cast(uniform < moved_share / 2, units.dtype)
            goes_down = ops.cast(uniform > 1 - moved_share / 2, units.dtype)
            signs = goes_up - goes_down
            spread = measure_spread(units)
            step = signs * (ops.abs(zero_non_finite(units)) + spread / 2)
            moves.append(_Move(centre=units + step, step=step))
            factors.append(_FAR_WEIGHT * signs / (moved_share * spread))

        far = self._probe(score_change, outputs, moves)
        gradients = []
        for factor, improvement in zip(factors, far.improvements, strict=True):
            gradients.append(factor * ops.relu(improvement))
        return gradients

    def _probe(
        self, score_change: _ScoreChange, outputs: Outputs, moves: list[_Move]
    ) -> _ProbeResult:
        """Scores each mirrored pair. A pair takes the signs of its steps from a Hadamard row."""
        columns_by_end = self._assign_columns(moves)

        def score_probe(signs: Tensor) -> Tensor:
            units = []
            for move, columns in zip(moves, columns_by_end, strict=True):
                units.append(move.centre + move.step * ops.take(signs, columns))
            with outputs.scope():
                return score_change(outputs.predict(units))

        dtype = moves[0].step.dtype
        signs = orthogonal_signs(self.pairs, np.arange(self.pairs), dtype)  # (pairs, columns)
        by_column, score_changes = probe(functools.partial(self._map, score_probe), signs, 0.0)
        examples = ops.cast(ops.shape(moves[0].step)[0], dtype)
        improvements = [ops.take(by_column[0], columns) * examples for columns in columns_by_end]
        return _ProbeResult(improvements, score_changes)

    def _assign_columns(self, moves: list[_Move]) -> list[Tensor]:
        """For each end, in its units' shape: the column from which each unit takes its signs.

        There are as many columns as pairs, and the units of all ends take them in turn.
        """
        columns_by_end = []
        units_before = 0
        for move in moves:
            columns_by_end.append((number_entries(move.step) + units_before) % self.pairs)
            units_before = units_before + ops.cast(ops.size(move.step), "int")
        return columns_by_end

    def _changes_in_steps(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether a tiny movement leaves the score as it is.

        A new network's outputs may all be tied, so this is tried around a probe.
        """
        spreads = [measure_spread(units) for units in outputs.units]
        tiny_moves = []
        for move in _draw_near_moves(outputs.units, spreads, noise.key_of(0)):
            tiny_step = 1e-3 * ops.flip(move.step, 0)
            tiny_moves.append(_Move(centre=move.centre + move.step, step=tiny_step))
        with outputs.scope():
            score_change = self._make_score_change(batch, outputs.predictions)
        result = self._probe(score_change, outputs, tiny_moves)
        changes = ops.convert_to_numpy(result.score_changes)
        return bool(np.any(changes[:, 0] == changes[:, 1]))


def _draw_near_moves(units_by_end: list[Tensor], sizes: list[Tensor], key: Key) -> list[_Move]:
    """Moves around the clean units, by logistic noise whose mean absolute values are `sizes`."""
    draws = draw_uniform_like(units_by_end, key, NEAR_STREAM)
    moves = []
    for units, size, uniform in zip(units_by_end, sizes, draws, strict=True):
        logistic = ops.log(uniform) - ops.log1p(-uniform)  # its mean absolute value is ln 4
        moves.append(_Move(centre=units, step=size * logistic / math.log(4)))
    return moves


def _count_numbers(tree: Tree) -> int:
    return sum(math.prod(leaf.shape) for leaf in keras.tree.flatten(tree))
