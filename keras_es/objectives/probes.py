"""Finds a score's slope along each unit of the network's ends, by mirrored probes of those units.

That serves a score which is of the whole batch, such as F1, or too slow to compute for every
candidate, such as a solver's. Candidates are then scored by the slopes, to first order.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Harm, Key, Tensor, Tree
from keras_es.core.trees import finite_part
from keras_es.objectives import Objective
from keras_es.objectives.failures import Outcomes, compare
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.scorers import FitnessObjective
from keras_es.sampling import noise
from keras_es.sampling.adaptation import OF_EXAMPLES, SigmaRule, harm_sums, judge_harm
from keras_es.sampling.failures import demote, find_successes, highest
from keras_es.sampling.shaping import orthogonal_signs, probe

_NEAR_STREAM, _FAR_STREAM = 2**20, 2**21
_MOST_PAIRS, _MOST_HOST_PAIRS = 256, 64  # for a score of the whole batch
_MOST_NUMBERS = 2**22  # in the probes that are scored side by side
_SELDOM = 1 / 3  # of the probes change a score. Wider noise favours plans that play safe.
_TOLERATED_HARM = 0.35  # with all that a loss is allowed, a battery earns 3% less
_OWN_SHARE = 1 / 8
_FAR_SHARE = 1 / 4  # of the examples have a unit moved far. More would change what each is worth.
_FAR_WEIGHT = 0.5  # of a gain far away, against one nearby


# From other predictions to the change in the batch's score, which is NaN where they fail.
_ChangeOf: TypeAlias = Callable[[Tree], Tensor]


class Outputs(NamedTuple):
    """Of the network without noise, on one batch."""

    predictions: Tree
    units: list[Tensor]  # of each end, as (examples, ...)
    predict: Callable[[list[Tensor]], Tree]  # runs what follows the ends, from other units
    scope: Callable[[], keras.StatelessScope]  # for one such run, and its score


class Slopes(NamedTuple):
    """The labels of a `LinearObjective`. Each tensor has the shape of an end's units."""

    slopes: list[Tensor]  # of the batch's score, times the batch's size
    units: list[Tensor]  # without noise


class Probed(NamedTuple):
    """What the probes of one step have shown."""

    slopes: Slopes
    harm: Harm
    noise: Tensor  # the root mean square of the change in the predictions


class LinearObjective(Objective):
    """The change in the smoothed score, to first order. Its predictions are the ends' units."""

    sign = 1.0

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return ops.mean(self.per_example(batch, predictions))

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.total(batch, predictions)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        return [_change(batch.y, predictions, 1)]

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return _change(batch.y, predictions, 2)


def _change(known: Slopes, units: list[Tensor], axes: int) -> Tensor:
    """Slope times movement, summed over all but the first `axes`."""
    total = 0.0
    for slope, new, old in zip(known.slopes, units, known.units, strict=True):
        change = slope * (new - old)
        total += ops.sum(change, tuple(range(axes, ops.ndim(change))))
    return total


class Probes(abc.ABC):
    """A way to lay the probes out. Each moves the units by about sigma times their `spread`."""

    remark: str  # for the summary
    sigma_rule: SigmaRule
    pairs: int

    @abc.abstractmethod
    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed: ...


def spread(units: Tensor) -> Tensor:
    """For each unit along the last axis: the standard deviation of all units, up to 1.

    A unit that varies far more gets a share of its own, so that an output in thousands may stand
    beside one in ones. With all of it, the outputs would grow for ever to escape their noise.
    """
    units = finite_part(units)
    shared = ops.minimum(ops.std(units), 1.0)
    own = ops.std(units, tuple(range(max(ops.ndim(units) - 1, 1))))
    return ops.maximum(_OWN_SHARE * own, ops.where(shared > 0, shared, 1.0))


class ExampleProbes(Probes):
    """For a NumPy score of each example: all probes of all examples go to it in one call."""

    # Narrow noise never tries the plans that a new network happens to shun. The probes allow any
    # network only the harm that suits a trained one.
    sigma_rule = SigmaRule(widest=6.0, spares_trained=False)

    def __init__(self, scorer: HostScorer, side_by_side: bool) -> None:
        self._scorer = scorer
        self.pairs = int(scorer.settings.probes) // 2
        self._map = backend.vectorized_map if side_by_side else backend.map_rows
        self.remark = f"Each example's slopes are found by {2 * self.pairs} probes"

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        """An example's slope is `mean_p(d_p * e_p) / size`, with `d_p` half a pair's difference."""
        pairs = self.pairs
        sizes = [sigma * spread(z) for z in outputs.units]
        directions = self._draw(outputs.units, key)
        moved = [
            z + size * ops.concatenate([direction, -direction])
            for z, size, direction in zip(outputs.units, sizes, directions, strict=True)
        ]

        def predict(units: list[Tensor]) -> Tree:
            with outputs.scope():
                return outputs.predict(units)

        predictions = self._map(predict, moved)
        solved = self._scorer.solve_probes(batch, outputs.predictions, predictions)
        values = _differences(solved)
        scores = ops.stack([values[1 : pairs + 1], values[pairs + 1 :]], 1)
        gains = (scores[:, 0] - scores[:, 1]) / 2
        slopes = [
            ops.einsum("pe,pe...->e...", gains, direction) / (pairs * size)
            for direction, size in zip(directions, sizes, strict=True)
        ]
        is_seldom = _seldom_change(scores, solved)
        # Rare changes are mostly for the worse at any sigma, so narrower noise would spare nothing.
        tolerated = ops.where(is_seldom, OF_EXAMPLES, _TOLERATED_HARM)
        harm = judge_harm(harm_sums(scores, 0.0), tolerated)._replace(in_steps=is_seldom)
        return Probed(Slopes(slopes, outputs.units), harm, _distance(predictions, outputs))

    def _draw(self, units: list[Tensor], key: Key) -> list[Tensor]:
        """Uniform noise with a variance of 1, as (pairs, *z.shape) for each end's units z."""
        stacks = [ops.stack([z] * self.pairs, 1) for z in units]
        drawn = _uniform_like(stacks, key, _NEAR_STREAM)
        return [math.sqrt(3) * ops.moveaxis(2 * u - 1, 1, 0) for u in drawn]


def _seldom_change(changes: Tensor, solved: Outcomes) -> Tensor:
    """Whether most probes leave the score as it is, among the examples that could have a score."""
    counted = ops.logical_and(solved.weights != 0, ops.any(ops.isfinite(solved.values), 0))
    changed = ops.mean(ops.cast(changes != 0, changes.dtype))
    return changed < _SELDOM * ops.mean(ops.cast(counted, changes.dtype))


def _differences(solved: Outcomes) -> Tensor:
    """The weighted values, less each example's first. That keeps their digits beside an offset."""
    succeeded = find_successes(solved.values)
    below_best = (solved.values - highest(solved.values, succeeded)) + solved.remainders
    values = demote(below_best, succeeded)
    return (values - values[0]) * solved.weights


class _Moves(NamedTuple):
    """Of one end. A probe takes each unit to `centre + step` or to `centre - step`."""

    centre: Tensor
    step: Tensor


class BatchProbes(Probes):
    """For a score of the whole batch: a probe moves all examples, with orthogonal signs.

    A score that changes in steps has no slope at an example that is far on the wrong side of one,
    and would give that example up. So further probes move a few units far, and count their gains.
    """

    remark = "The score is of the whole batch, so each example's share in it is found by probes"
    # A batch without the rare class is flat under any noise, and the far probes reach far enough.
    sigma_rule = SigmaRule(widens_when_flat=False)

    def __init__(
        self, objective: Objective, batch: Batch, outputs: Outputs, side_by_side: bool
    ) -> None:
        """It tries the score on this batch."""
        self._objective = objective
        self.pairs = 2
        self._map = backend.map_rows
        self._has_steps = self._changes_in_steps(batch, outputs)
        units = sum(math.prod(z.shape) for z in outputs.units)
        most = _MOST_HOST_PAIRS if objective.calls_host else _MOST_PAIRS
        self.pairs = min(1 << (units - 1).bit_length(), most)
        predicted = sum(math.prod(p.shape) for p in keras.tree.flatten(outputs.predictions))
        if side_by_side and 2 * self.pairs * max(units, predicted) <= _MOST_NUMBERS:
            self._map = backend.vectorized_map

    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        change_of = self._comparer(batch, outputs.predictions)
        sizes = [sigma * spread(z) for z in outputs.units]
        near = _near(outputs.units, sizes, key)
        gains, scores = self._gains(change_of, outputs, near)
        slopes = [
            gain * ops.sign(moves.step) / size
            for gain, moves, size in zip(gains, near, sizes, strict=True)
        ]
        if self._has_steps:
            far = self._far_slopes(change_of, outputs, key)
            slopes = list(map(ops.add, slopes, far))
        # The examples' differences add up at random, and their harms add up in full.
        tolerated = OF_EXAMPLES * ops.sqrt(ops.cast(batch.size, scores.dtype))
        harm = judge_harm(harm_sums(scores, 0.0), tolerated)._replace(in_steps=self._has_steps)
        with outputs.scope():
            probed = outputs.predict([moves.centre + moves.step for moves in near])
        return Probed(Slopes(slopes, outputs.units), harm, _distance(probed, outputs))

    def _comparer(self, batch: Batch, predictions: Tree) -> _ChangeOf:
        objective = self._objective
        if not isinstance(objective, FitnessObjective):
            own_score = finite_part(objective.of_outputs(batch, predictions))
            return lambda other: objective.of_outputs(batch, other) - own_score
        objective = FitnessObjective(objective.scorer)  # without the penalties
        own = objective.outcomes(batch, predictions)

        def change_of(other: Tree) -> Tensor:
            both = keras.tree.map_structure(_stack, own, objective.outcomes(batch, other))
            gaps = compare(both).gaps
            return gaps[1] - finite_part(gaps[0])

        return change_of

    def _far_slopes(self, change_of: _ChangeOf, outputs: Outputs, key: Key) -> list[Tensor]:
        """A few units either stay, or move up or down by more than twice their own size."""
        far, weights = [], []
        for z, u in zip(outputs.units, _uniform_like(outputs.units, key, _FAR_STREAM), strict=True):
            share = _FAR_SHARE / (z.shape[-1] if ops.ndim(z) > 1 else 1)
            signs = ops.cast(u < share / 2, z.dtype) - ops.cast(u > 1 - share / 2, z.dtype)
            size = spread(z)
            step = signs * (ops.abs(finite_part(z)) + size / 2)
            far.append(_Moves(z + step, step))
            weights.append(_FAR_WEIGHT * signs / (share * size))
        gains = self._gains(change_of, outputs, far)[0]
        return [weight * ops.relu(gain) for weight, gain in zip(weights, gains, strict=True)]

    def _gains(
        self, change_of: _ChangeOf, outputs: Outputs, moves: list[_Moves]
    ) -> tuple[list[Tensor], Tensor]:
        """What the batch gains by each unit's step, and its score's changes as (pairs, 2, 1)."""
        # Each unit takes its signs from one of as many columns as there are pairs, in turn.
        starts = itertools.accumulate((ops.cast(ops.size(m.step), "int") for m in moves), initial=0)
        columns = [
            (_places(one.step) + start) % self.pairs
            for one, start in zip(moves, starts, strict=False)
        ]

        def score(signs: Tensor) -> Tensor:
            units = [
                one.centre + one.step * ops.take(signs, column)
                for one, column in zip(moves, columns, strict=True)
            ]
            with outputs.scope():
                return change_of(outputs.predict(units))

        dtype = moves[0].step.dtype
        signs = orthogonal_signs(self.pairs, np.arange(self.pairs), dtype)
        gains, scores = probe(functools.partial(self._map, score), signs, 0.0)
        examples = ops.cast(ops.shape(moves[0].step)[0], dtype)
        return [ops.take(gains[0], column) * examples for column in columns], scores

    def _changes_in_steps(self, batch: Batch, outputs: Outputs) -> bool:
        """Whether a tiny movement leaves the score as it is.

        A new network's outputs may all be tied, so this is tried at a probe.
        """
        near = _near(outputs.units, list(map(spread, outputs.units)), noise.key_of(0))
        tiny = [_Moves(z + step, 1e-3 * ops.flip(step, 0)) for z, step in near]
        with outputs.scope():
            change_of = self._comparer(batch, outputs.predictions)
        scores = ops.convert_to_numpy(self._gains(change_of, outputs, tiny)[1])
        return bool(np.any(scores[:, 0] == scores[:, 1]))


def _near(units: list[Tensor], sizes: list[Tensor], key: Key) -> list[_Moves]:
    """Logistic noise, whose mean absolute values are the `sizes`."""
    drawn = _uniform_like(units, key, _NEAR_STREAM)
    return [
        _Moves(z, size * (ops.log(u) - ops.log1p(-u)) / math.log(4))
        for z, size, u in zip(units, sizes, drawn, strict=True)
    ]


def _distance(probed: Tree, outputs: Outputs) -> Tensor:
    """The root mean square of the difference between the predictions and those of probes."""
    dtype = keras.config.floatx()
    pairs = zip(keras.tree.flatten(probed), keras.tree.flatten(outputs.predictions), strict=True)
    changes = [ops.ravel(ops.cast(new, dtype) - ops.cast(old, dtype)) for new, old in pairs]
    return ops.sqrt(ops.mean(ops.square(finite_part(ops.concatenate(changes)))))


def _stack(*parts: Tensor) -> Tensor:
    return ops.stack(parts)


def _places(z: Tensor) -> Tensor:
    return ops.reshape(ops.arange(ops.size(z), dtype="int"), ops.shape(z))


def _uniform_like(tensors: list[Tensor], key: Key, stream: int) -> list[Tensor]:
    """Noise on (0, 1), in the shape of each. A trace need not know the number of rows."""
    drawn = []
    for index, z in enumerate(tensors):
        keys = noise.fold_in(noise.fold_in(key, stream + index), ops.ravel(_places(z)))
        drawn.append(ops.cast(ops.reshape(noise.uniform_each(keys), ops.shape(z)), z.dtype))
    return drawn
