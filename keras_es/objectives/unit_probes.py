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
from keras_es.sampling.probing import MOST_PROBES, draw_size_factors, lay_out_probes, probe

_MOST_SIZES = 16
_MOST_NUMBERS = 2**22  # in the probes that are scored side by side


class UnitProbes(Probes):
    """Moves each of an example's units in turn, if they are few, and else all, orthogonally.

    Where the score changes in steps, the probes that few units leave over repeat at other sizes.
    """

    remark = "Each example's gradient is found by probes"
    sigma_rule = SigmaRule()

    def __init__(
        self, objective: Objective, batch: Batch, outputs: Outputs, side_by_side: bool
    ) -> None:
        self._objective = objective
        self._has_steps = self._changes_in_steps(batch, outputs)
        unit_count = sum(_count_units(units) for units in outputs.units)
        self._sizes = 1
        if self._has_steps:
            self._sizes = max(min(MOST_PROBES // unit_count, _MOST_SIZES), 1)
        self.pairs = min(self._sizes * unit_count, MOST_PROBES)
        numbers = 2 * self.pairs * int(batch.size) * unit_count
        is_vectorized = side_by_side and numbers <= _MOST_NUMBERS
        self._map = backend.vectorized_map if is_vectorized else backend.map_rows

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        # All ends' units are laid end to end, as (examples, units), and so are their probes.
        centre = _join(outputs.units)
        examples = ops.shape(centre)[0]
        unit_count = sum(_count_units(units) for units in outputs.units)
        spreads = [measure_spread(units) * ops.ones_like(units) for units in outputs.units]
        steps = sigma * _join(spreads)[:, None]  # (examples, sizes, units)
        if self._has_steps:
            size_key = noise.fold_in(key, FAR_STREAM)
            steps *= draw_size_factors(size_key, examples, self._sizes, steps.dtype)[..., None]
        shape = (examples, self._sizes * unit_count)
        directions, signs = lay_out_probes(noise.fold_in(key, NEAR_STREAM), shape, steps.dtype)
        steps *= ops.reshape(signs, (-1, self._sizes, unit_count))

        def move(direction: Tensor) -> list[Tensor]:
            movement = ops.sum(steps * ops.reshape(direction, (self._sizes, unit_count)), 1)
            return _split(centre + movement, outputs.units)

        def score(direction: Tensor) -> Tensor:
            return self._score(batch, outputs, move(direction))

        clean_scores = self._score(batch, outputs, outputs.units)
        result = probe(functools.partial(self._map, score), directions, clean_scores)
        gradients = ops.mean(ops.reshape(result.gradients, ops.shape(steps)) / steps, 1)
        harm = judge_harm(harm_sums(result.scores, clean_scores))
        with outputs.scope():
            predictions = outputs.predict(move(directions[0]))
        return Probed(
            linearization=Linearization(_split(gradients, outputs.units), outputs.units),
            harm=harm._replace(score_has_jumps=self._has_steps),
            noise=measure_change(predictions, outputs.predictions),
        )

    def _score(self, batch: Batch, outputs: Outputs, units: list[Tensor]) -> Tensor:
        """Each example's score, if the ends had these units."""
        with outputs.scope():
            scores = self._objective.per_example(batch, outputs.predict(units))
        return ops.cast(scores, units[0].dtype)

    def _changes_in_steps(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether a small movement, around random units, leaves most scores as they are."""
        shapes = [tuple(units.shape) for units in outputs.units]
        centres = noise.draw_one(noise.key_of(0), shapes, "gaussian")
        steps = noise.draw_one(noise.key_of(1), shapes, "gaussian")
        nudged = [centre + 2.0**-6 * step for centre, step in zip(centres, steps, strict=True)]
        is_same = self._score(batch, outputs, centres) == self._score(batch, outputs, nudged)
        return float(ops.mean(ops.cast(is_same, "float32"))) > 0.5


def _count_units(units: Tensor) -> int:
    """How many one example has."""
    return math.prod(ops.shape(units)[1:])


def _join(tensors: list[Tensor]) -> Tensor:
    """From (examples, ...) for each end to (examples, all their units)."""
    return ops.concatenate([ops.reshape(x, (-1, _count_units(x))) for x in tensors], 1)


def _split(joined: Tensor, like: list[Tensor]) -> list[Tensor]:
    """The reverse of `_join(like)`."""
    pieces = []
    start = 0
    for units in like:
        end = start + _count_units(units)
        pieces.append(ops.reshape(joined[:, start:end], ops.shape(units)))
        start = end
    return pieces
