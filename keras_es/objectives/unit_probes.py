"""Probes for a quick score of each example, such as accuracy."""

import functools
import math

from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, Tensor
from keras_es.objectives.base import Objective
from keras_es.objectives.linear import Linearization
from keras_es.objectives.probes import (
    FAR_STREAM,
    NEAR_STREAM,
    Outputs,
    Probed,
    Probes,
    measure_change,
    measure_spread,
)
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule, harm_sums, judge_harm
from keras_es.sampling.probing import orthogonal_signs, probe

_MOST_PROBES = 64
_MOST_NUMBERS = 2**22  # in the probes that are scored side by side
_MEDIAN_SIZE_FACTOR = 2.5


class UnitProbes(Probes):
    """Moves each of an example's units in turn, if they are few, and else all, orthogonally."""

    remark = "Each example's gradient is found by probes"
    sigma_rule = SigmaRule()

    def __init__(
        self,
        objective: Objective,
        batch: Batch,
        outputs: Outputs,
        by_token: bool,
        side_by_side: bool,
    ) -> None:
        """`by_token`: each position of the units has a score that depends on it alone."""
        self._objective = objective
        self._row_axes = 2 if by_token else 1
        self._has_steps = False
        self.pairs = min(sum(self._count_units(outputs.units)), _MOST_PROBES)
        numbers = 2 * self.pairs * sum(math.prod(units.shape) for units in outputs.units)
        is_vectorized = side_by_side and numbers <= _MOST_NUMBERS
        self._map = backend.vectorized_map if is_vectorized else backend.map_rows
        self._has_steps = self._changes_in_steps(batch, outputs)

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        counts = self._count_units(outputs.units)
        row_shape = ops.shape(outputs.units[0])[: self._row_axes]
        rows = math.prod(row_shape)
        dtype = outputs.units[0].dtype
        factors = ops.ones((rows, 1), dtype)
        if self._has_steps:
            factors = draw_size_factors(noise.fold_in(key, FAR_STREAM), rows, dtype)[:, None]
        directions, signs = lay_out_probes(noise.fold_in(key, NEAR_STREAM), rows, sum(counts), dtype)

        def split(values: Tensor) -> list[Tensor]:
            """From (rows, all ends' units) to a tensor in the shape of each end's units."""
            pieces = []
            start = 0
            for count, units in zip(counts, outputs.units, strict=True):
                pieces.append(ops.reshape(values[:, start : start + count], ops.shape(units)))
                start += count
            return pieces

        sizes = [sigma * measure_spread(units) for units in outputs.units]

        def move(direction: Tensor) -> list[Tensor]:
            steps = split(factors * signs * direction)
            return [u + size * step for u, size, step in zip(outputs.units, sizes, steps, strict=True)]

        def score(direction: Tensor) -> Tensor:
            return self._score(batch, outputs, move(direction))

        clean_scores = self._score(batch, outputs, outputs.units)
        result = probe(functools.partial(self._map, score), directions, clean_scores)
        pieces = split(result.gradients * signs / factors)
        gradients = [piece / size for piece, size in zip(pieces, sizes, strict=True)]
        harm = judge_harm(harm_sums(result.scores, clean_scores))
        with outputs.scope():
            predictions = outputs.predict(move(directions[0]))
        return Probed(
            linearization=Linearization(gradients, outputs.units),
            harm=harm._replace(score_has_jumps=self._has_steps),
            noise=measure_change(predictions, outputs.predictions),
        )

    def _count_units(self, units_by_end: list[Tensor]) -> list[int]:
        """For each end, how many units one row has."""
        return [math.prod(ops.shape(units)[self._row_axes :]) for units in units_by_end]

    def _score(self, batch: Batch, outputs: Outputs, units: list[Tensor]) -> Tensor:
        """A score for each row, if the ends had these units."""
        with outputs.scope():
            predictions = outputs.predict(units)
            if self._row_axes == 2:
                scores = self._objective.per_token(batch, predictions)
            else:
                scores = self._objective.per_example(batch, predictions)
        return ops.ravel(ops.cast(scores, units[0].dtype))

    def _changes_in_steps(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether a small movement, around random units, leaves most rows' scores as they are."""
        shapes = [tuple(units.shape) for units in outputs.units]
        first = noise.draw_one(noise.key_of(0), shapes, "gaussian")
        second = noise.draw_one(noise.key_of(1), shapes, "gaussian")
        nudged = [units + 2.0**-6 * step for units, step in zip(first, second, strict=True)]
        is_same = self._score(batch, outputs, first) == self._score(batch, outputs, nudged)
        return float(ops.mean(ops.cast(is_same, "float32"))) > 0.5


def draw_size_factors(key: Key, rows: Tensor, dtype: str) -> Tensor:
    uniform = noise.uniform_each(noise.fold_in(key, ops.arange(rows, dtype="int")))
    return _MEDIAN_SIZE_FACTOR * ops.sqrt(ops.cast(uniform / (1 - uniform), dtype))


def lay_out_probes(key: Key, rows: Tensor, units: Tensor, dtype: str) -> tuple[Tensor, Tensor]:
    if isinstance(units, int) and units <= _MOST_PROBES:
        return ops.eye(units, dtype=dtype), ops.ones((1,), dtype)
    directions = orthogonal_signs(_MOST_PROBES, ops.arange(units, dtype="int"), dtype)
    signs = noise.draw_row_signs(key, rows, units)
    return directions, ops.cast(signs, dtype)
