"""Credit that is averaged over steps, for the layers that one step's candidates cannot resolve.

A candidate tells an example one score, but it also shows how each layer's output moved, and how
the last layers' units moved. A running regression of the second on the first is that layer's map.
An example's slopes along the last units, times the map, are its credit at the layer's output.
"""

from collections.abc import Mapping
from typing import cast

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor
from keras_es.core.trees import finite_part
from keras_es.decorrelation import ROWS, damped_inverse
from keras_es.graph.network import merged
from keras_es.graph.records import LayerRecord
from keras_es.rules.normalization import NormalizationRule
from keras_es.sampling import scales
from keras_es.sampling.candidates import Candidates, Direction
from keras_es.sources.passes import BatchPass
from keras_es.strategies.map_plan import MapPlan, by_position, inputs_of, is_watched

_RATE = 0.28  # of the change that would fit one group of rows. More groups allow more.
_DAMPING = 0.01  # a direction that holds this share of a group's movement is fitted by half
_PROBE = 0.1  # of an activation, over the standard deviation of its input
_SAMPLE = 8  # examples show that


class Maps:
    """The maps during one step.

    Attributes:
        ends: The records of the last layers.
        watched: Those whose pre-activations `movements` needs from the candidates.
    """

    def __init__(self, plan: MapPlan, clean: BatchPass) -> None:
        of = {record.info.layer: record for record in clean.records}
        self._plan, self._clean, self._maps = plan, clean, clean.state.extras["maps"]
        self._blocks = [[of[layer] for layer in block] for block in plan.blocks]
        self.ends = [of[layer] for layer in plan.ends]
        self.watched = [last for *_, last in self._blocks if is_watched(last)] + self.ends
        self._responses, self._unseen = self._probed_activations()

    def movements(
        self,
        candidates: Candidates,
        direction: Direction,
        sides: Mapping[LayerRecord, list[Tensor]],
    ) -> list[Tensor]:
        """Across one pair: of each block's output and then of the ends, as (examples, units)."""
        moved = []
        for *_, record in self._blocks:
            if record in self.watched:
                plus, minus = sides[record]
            else:
                step = record.response(direction, candidates.sigmas[record.indices[0]])
                step = ops.cast(step, record.z.dtype)
                plus, minus = record.z + step, record.z - step
            change = record.activate(plus) - record.activate(minus)
            if record in self._unseen:
                change *= ops.cast(self._responses[record], change.dtype)
            moved.append(self._pooled(record, change))
        ends = [self._pooled(end, sides[end][0] - sides[end][1]) for end in self.ends]
        return [*moved, ops.concatenate(ends, -1)]

    def learnt(self, changes: list[Tensor], pairs: int) -> list[Tensor]:
        """The maps after this step. A mean of such changes cannot make them diverge."""
        examples = ops.shape(self.ends[0].z)[0]
        groups = ops.cast(pairs * ((examples + ROWS - 1) // ROWS), keras.config.floatx())
        rate = ops.minimum(_RATE * ops.sqrt(groups), 1.0) / groups
        return [old + rate * finite_part(c) for old, c in zip(self._maps, changes, strict=True)]

    def estimate(self, maps: list[Tensor], slopes: list[Tensor]) -> dict[LayerRecord, list[Tensor]]:
        """The maps' part of each layer's estimate, from the loss's `slopes` along the ends."""
        means, found = list(map(self._pooled, self.ends, slopes)), {}
        cells = (ops.size(s) // ops.size(mean) for s, mean in zip(slopes, means, strict=True))
        sums = [mean * ops.cast(size, mean.dtype) for mean, size in zip(means, cells, strict=True)]
        for (*before, last), own in zip(self._blocks, maps, strict=True):
            credit = ops.matmul(ops.concatenate(sums, -1), ops.transpose(own))
            grid = self._plan.grids[last.info.layer]
            with self._clean.scope():
                credit = self._to_units(last, grid.unpooled(credit, by_position(last, last.pooled)))
                found[last] = self._part(last, credit)
                for record in before:
                    norm = cast(NormalizationRule, last.rule)
                    credit = norm.to_inputs(last.x, ops.cast(credit, last.x.dtype))
                    found[record] = self._part(record, self._to_units(record, credit))
        return found

    def _probed_activations(self) -> tuple[dict[LayerRecord, Tensor], list[LayerRecord]]:
        """Each unit's response to a pair of probes; and the layers for which that took a pass."""
        clean, mapped = self._clean, self._plan.mapped
        sizes = {
            r: ops.cast(
                _PROBE * mapped[r.info.layer].width * scales.spread(r.pooled[:_SAMPLE]), r.z.dtype
            )
            for block in self._blocks
            for r in block
        }
        readers = {r: reader for r in sizes if (reader := mapped[r.info.layer].reader)}

        def outputs(sign: float) -> dict[LayerRecord, Tensor]:
            known = (r for r in sizes if r.activate(r.z) is not r.z)
            found = {r: r.activate(r.pooled + sign * sizes[r]) for r in known}
            if readers:  # no layer computes its product again
                moved = {r: r.z + sign * sizes[r] if r in readers else r.z for r in clean.records}
                calls = merged(record.rerun(z=z) for record, z in moved.items())
                seen = inputs_of(clean.problem.pure, clean.batch.x, readers.values(), calls)
                found |= {r: ops.reshape(seen[one], ops.shape(r.z)) for r, one in readers.items()}
            return found

        sides = []
        for sign in (1.0, -1.0):
            with clean.scope():
                sides.append(outputs(sign))
        changes = {r: ops.cast(up - sides[1][r], r.z.dtype) for r, up in sides[0].items()}
        return {r: finite_part(c * (0.5 / sizes[r])) for r, c in changes.items()}, list(readers)

    def _to_units(self, record: LayerRecord, credit: Tensor) -> Tensor:
        """Back through a layer's activation and its pooling."""
        credit = ops.reshape(credit, ops.shape(record.pooled))
        if record in self._responses:
            credit *= ops.cast(self._responses[record], credit.dtype)
        return record.unpooled(credit)

    def _part(self, record: LayerRecord, credit: Tensor) -> list[Tensor]:
        rest = 1 - self._plan.mapped[record.info.layer].share
        return [rest * part for part in record.to_weights(credit)]

    def _pooled(self, record: LayerRecord, values: Tensor) -> Tensor:
        return self._plan.grids[record.info.layer].pooled(by_position(record, values))


def map_changes(maps: list[Tensor], movements: list[Tensor], sound: Tensor) -> list[Tensor]:
    """Of each map, summed over some pairs. `sound`, of (pairs, examples), says what counts.

    Each group of a pair's rows gives the least change that would fit it, which is the block
    method of Kaczmarz. It needs no state but the map, and no setting depends on the rows' size.
    """
    for movement in movements:
        sound = ops.logical_and(sound, ops.isfinite(ops.sum(ops.square(movement), -1)))
    margins = [(0, 0), (0, -ops.shape(sound)[1] % ROWS), (0, 0)]
    padded = (ops.pad(ops.where(sound[..., None], m, 0.0), margins) for m in movements)
    *groups, outputs = (ops.reshape(m, (-1, ROWS, m.shape[-1])) for m in padded)
    grams = ops.stack([backend.exact_matmul(g, ops.swapaxes(g, 1, 2)) for g in groups])
    traces = ops.sum(grams * ops.eye(ROWS), (2, 3), keepdims=True)
    inverses = damped_inverse(ops.divide_no_nan(grams, traces), ops.eye(ROWS), _DAMPING)
    errors = outputs - ops.stack(list(map(ops.matmul, groups, maps)))
    errors = finite_part(ops.divide_no_nan(backend.exact_matmul(inverses, errors), traces))
    pairs = zip(groups, ops.unstack(errors), strict=True)
    return [ops.matmul(ops.transpose(_rows(rows)), _rows(error)) for rows, error in pairs]


def _rows(groups: Tensor) -> Tensor:
    return ops.reshape(groups, (-1, groups.shape[-1]))
