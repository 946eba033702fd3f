"""Finds each example's slopes under a NumPy fitness from a few solves, whatever the population.

A solver's plan changes in steps, so its score has a slope only as far as the noise on the outputs
reaches. That noise has a size of its own, which is wide at first, and then moves towards that at
which half of the probes change their example's score. The rule needs no scale of scores or outputs.
"""

import math

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Harm, Key, Tensor, Tree, trees
from keras_es.objectives import Local, Objective
from keras_es.objectives.scorers import HostScorer
from keras_es.objectives.shares import (
    IDENTITY,
    LinearObjective,
    SharedObjective,
    Shares,
    link_of,
    logits_of,
    uniform_like,
)
from keras_es.sampling import scales
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sampling.shaping import demote_non_finite

_STREAM = 2**22
_WIDE = 2.0  # over the outputs' root mean square
# Below this share of the wide size, only the harm counts. Nearly any noise changes a plan of many
# parts, and narrowing further for that cost a knapsack of 48 items 0.4 points of regret.
_NARROW = 0.1
_LEAST, _MOST = 2.0**-16, 2.0**12  # over the wide size
_CHANGED, _RATE = 0.5, 0.1
# Of the harm over the differences. A trained classifier's few changes are nearly all for the worse,
# so its noise does not grow. Beyond the second, both sides of a pair are harmed alike.
_HARMFUL, _FAR = 0.5, 2.0
_DECAY, _GROWTH = 0.9, 1.5
_LEAST_SHARE = 0.01  # of an output that is never negative, which a probe leaves of it


class SolvedObjective(SharedObjective):
    def __init__(self, inner: Objective, scorer: HostScorer, outputs: list[np.ndarray]) -> None:
        """`outputs` has many values of each. Probes stay within the range that those show."""
        super().__init__(inner, list(map(link_of, outputs)), int(scorer.settings.probes))
        self._scorer = scorer
        self._ranges = [(np.nanmin(values), np.nanmax(np.abs(values))) for values in outputs]
        self.remark = f"Each example's slopes are found by {self._probes} probes of its outputs."

    def first_state(self) -> Tree:
        return {"sizes": ops.zeros((len(self._links),)), "harm": ops.zeros(())}

    def around(
        self, batch: Batch, predictions: Tree, key: Key, narrowing: Tensor, state: Tree
    ) -> Local:
        logits, pairs = logits_of(self._links, predictions), self._probes // 2
        wide = ops.stack(
            [
                _wide(z) if link is IDENTITY else ops.ones(())
                for link, z in zip(self._links, logits, strict=True)
            ]
        )
        sizes = ops.where(state["sizes"] > 0, state["sizes"], wide)
        drawn = uniform_like([ops.stack([z] * pairs, 1) for z in logits], key, _STREAM)
        steps = [
            ops.moveaxis(2 * u - 1, 1, 0) * (math.sqrt(3) * sizes[at]) for at, u in enumerate(drawn)
        ]
        moved = map(self._moved, range(len(steps)), keras.tree.flatten(predictions), logits, steps)
        values, logged, weights = self._scorer.probed(
            batch, predictions, keras.tree.pack_sequence_as(predictions, list(moved))
        )
        failed = ops.all(ops.isnan(values), 0)
        values = demote_non_finite(self._scorer.sign * values) * weights
        own, scores = values[0], ops.stack([values[1 : pairs + 1], values[pairs + 1 :]], 1)
        gains = (scores[:, 0] - scores[:, 1]) / 2
        slopes = [
            ops.mean(
                ops.expand_dims(gains, tuple(range(2, ops.ndim(step)))) * (step / sizes[at]), 0
            )
            / sizes[at]
            for at, step in enumerate(steps)
        ]
        counted = ops.cast(ops.logical_and(weights != 0, ops.logical_not(failed)), own.dtype)
        changed = ops.divide_no_nan(ops.mean(ops.cast(scores != own, own.dtype)), ops.mean(counted))
        harm = judge_harm(harm_sums(scores, own)).excess
        return Local(
            LinearObjective(self._links),
            Batch(batch.x, Shares(slopes, logits, self._scorer.sign * logged * weights)),
            Harm(ops.where(harm > _FAR, harm, 0.0), changed < 1),
            trees.select(
                ops.any(counted > 0), _adapted(sizes, state["harm"], wide, changed, harm), state
            ),
        )

    def _moved(self, place: int, output: Tensor, logits: Tensor, steps: Tensor) -> Tensor:
        """One output under each step, and then against each."""
        moved = self._links[place].from_logits(logits + ops.concatenate([steps, -steps]))
        lowest, largest = self._ranges[place]
        if lowest >= 0 and self._links[place] is IDENTITY:
            moved = ops.maximum(moved, _LEAST_SHARE * logits)
        return ops.cast(ops.clip(moved, -1.0, 1.0) if largest <= 1 else moved, output.dtype)


def _wide(outputs: Tensor) -> Tensor:
    size = scales.root_mean_square(outputs)
    return ops.where(size > 0, _WIDE * size, 1.0)


def _adapted(sizes: Tensor, mean: Tensor, wide: Tensor, changed: Tensor, harm: Tensor) -> Tree:
    """`mean` is the running mean of the harm. A size falls only while the noise does some.

    Only a score that is flat takes a size beyond the wide one. If it stays flat, that starts again.
    """
    mean = _DECAY * mean + (1 - _DECAY) * ops.clip(harm, -1.0, 1.0)
    up = ops.relu(_CHANGED - changed) * ops.clip(1 - mean / _HARMFUL, -1.0, 1.0)
    down = ops.relu(changed - _CHANGED) * ops.clip(mean / (1 - _DECAY), 0.0, 1.0)
    by_harm = _CHANGED * ops.clip(1 - 2 * mean / _HARMFUL, -1.0, 1.0)
    change = _RATE * ops.where(sizes < _NARROW * wide, by_harm, up - down)
    new = ops.minimum(sizes * ops.exp(change), ops.maximum(sizes, wide))
    new = ops.where(harm > _FAR, sizes * ops.maximum(1 / harm, 0.25), new)
    grown = ops.where(sizes < _MOST * ops.maximum(wide, 1.0), _GROWTH * sizes, wide)
    return {"sizes": ops.maximum(ops.where(changed > 0, new, grown), _LEAST * wide), "harm": mean}
