"""Adapts sigma where the user has given none, by the harm that the noise does to the scores.

Small noise helps one candidate of a pair about as much as it harms the other, and that difference
is what a strategy learns from. Large noise harms both. So the ratio of the two tells whether sigma
is too large, whatever the sign, the offset or the scale of the scores.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Harm, Report, StepInfo, Tensor, Tree, trees
from keras_es.sampling.shaping import beside_clean

# The harm that is tolerated, over the difference. On a squared error, an example's ratio is 1 when
# the noise is about as large as its error. In a batch's mean the differences partly cancel and the
# harm does not, so more is tolerated there.
OF_EXAMPLES, OF_BATCHES = 1.0, 4.0
_MOST_EXCESS = 1e6  # the excess where all candidates are harmed alike
_ROUNDING = 1e-6  # of a score: candidates and the clean pass add up in different orders


def harm_sums(scores: Tensor, clean: Tensor) -> Tensor:
    """From scores of (pairs, 2, examples) to (pairs, 3): what `judge_harm` needs of each pair."""
    scores = beside_clean(ops.cast(scores, keras.config.floatx()), clean)
    plus, minus, own = ops.unstack(scores, 3, 1)
    harm = ((own - plus) + (own - minus)) / 2
    is_real = ops.logical_and(ops.isfinite(clean), ops.abs(harm) > _ROUNDING * ops.abs(own))
    sides = ops.abs(ops.sign(own - plus)) + ops.abs(ops.sign(own - minus))
    votes = ops.where(sides == 2, -1.0, sides)
    return ops.sum(
        ops.stack([ops.where(is_real, harm, 0.0), ops.abs(plus - minus) / 2, votes], 1), 2
    )


def judge_harm(rows: Tensor, tolerated: Tensor = OF_EXAMPLES) -> Harm:
    """From rows of `harm_sums`."""
    harm, difference, votes = ops.unstack(ops.sum(rows, 0), 3)
    excess = ops.clip(harm / (tolerated * difference), -_MOST_EXCESS, _MOST_EXCESS)
    return Harm(ops.where(ops.isnan(excess), 0.0, excess), votes > 0)


def population_harm(scores: Tensor, clean: Tensor, mirrored: bool) -> Harm:
    """From a vector with one score for each candidate."""
    # Without mirrors, each candidate is paired with its neighbour.
    pairs = scores if mirrored else ops.stack([scores, ops.roll(scores, 1, 0)], 1)
    return Harm(judge_harm(harm_sums(ops.reshape(pairs, (-1, 2, 1)), clean), OF_BATCHES).excess)


_GROWTH, _DECLINE, _STEEPEST = 2.0, 0.95, 1 / 4  # in one step
_LEAST, _MOST = 2.0**-16, 2.0**12
_FAR = 2.5  # from this multiple of the tolerated harm on, a step would teach more noise than truth
_PATIENCE = 3.0  # such steps in a row: one small batch may look like that by chance
# A network that learns under wide noise gains from it: a point on MNIST with sign activations. One
# that was trained without would lose, and is allowed only a share of the usual harm. It is known by
# the mean harm of its first steps, since noise helps an untrained network as often as it harms it.
_CAUTIOUS, _FIRST_STEPS, _TRAINED = 0.4, 16.0, 0.25


class SigmaRule(NamedTuple):
    """Where one kind of score needs other limits than the usual."""

    widest: float = 1.0  # the first factor; and the least to rest at while the score seldom changes
    widens_when_flat: bool = True
    spares_trained: bool = True  # whether a network that is trained already is allowed less harm
    # Whether it goes back to its default once the noise seldom crosses a step. Weights that act in
    # steps would freeze there, where often only two changes together could gain.
    restarts: bool = False


def sigma_factor(extras: dict[str, Tree]) -> Tensor:
    """What the strategy's sigma has been multiplied by."""
    return extras["adaptation"]["factor"] if "adaptation" in extras else 1.0


def first_adaptation(rule: SigmaRule) -> Tree:
    """The entry `adaptation` of a state's extras."""
    # A callback that sets sigma sets "active" to 0. "harm" is the mean of the first "steps".
    first = {"factor": rule.widest, "active": 1.0, "patience": 0.0, "steps": 0.0, "harm": 0.0}
    return {name: ops.full((), value) for name, value in first.items()}


def limited(info: StepInfo, held: Tree, rule: SigmaRule) -> StepInfo:
    """With the most harm that this step may do, and still move the weights.

    A run starts without patience. Then a step whose noise is far too large moves no weight, and
    the factor falls steeply, so that sigma is right before a trained network can be harmed.
    """
    is_strict = ops.all(
        ops.stack([held["active"] > 0, _patience(held) <= 0, held["factor"] > _LEAST])
    )
    most = ops.where(is_strict, _FAR * _tolerance(held, rule), float("inf"))
    return info._replace(gain=held["factor"], most_excess=most)


def adapted(held: Tree, info: StepInfo, report: Report, rule: SigmaRule) -> Tree:
    """Raises the factor while no noise changes the score, and lowers it while the noise does more
    harm than is tolerated. Otherwise the factor returns to where it rests, which is mostly 1.
    """
    old, tolerance = held["factor"], _tolerance(held, rule)
    harm = ops.cast(report.harm.excess, old.dtype)
    is_far = harm > _FAR * tolerance
    is_flat = report.is_flat if rule.widens_when_flat else False
    grows = ops.logical_and(is_flat, harm <= tolerance)
    resting = ops.ones_like(old)
    if rule.widest > 1:
        resting = ops.where(report.harm.in_steps, ops.maximum(old, rule.widest), resting)
    new = ops.clip(resting, old * _DECLINE, old / _DECLINE)
    new = ops.where(harm > tolerance, old * _DECLINE, ops.where(grows, old * _GROWTH, new))
    new = ops.where(harm > info.most_excess, old * ops.maximum(tolerance / harm, _STEEPEST), new)
    if rule.restarts:
        default_or_wider = ops.maximum(new, 1.0)
        new = ops.where(report.harm.in_steps, default_or_wider, new)
    counts = ops.cast(
        ops.logical_and(held["steps"] < _FIRST_STEPS, ops.logical_not(grows)), old.dtype
    )
    steps = held["steps"] + counts
    changes = {
        "factor": ops.where(held["active"] > 0, ops.clip(new, _LEAST, _MOST), old),
        "patience": ops.where(is_far, ops.maximum(_patience(held) - 1, 0.0), _PATIENCE),
        "steps": steps,
        "harm": held["harm"]
        + ops.divide_no_nan(counts, steps) * (ops.clip(harm, -1.0, 1.0) - held["harm"]),
    }
    return trees.select(ops.logical_or(report.applied, harm > tolerance), held | changes, held)


def _tolerance(held: Tree, rule: SigmaRule) -> Tensor:
    if not rule.spares_trained:
        return ops.ones(())
    is_cautious = ops.logical_or(held["steps"] < _FIRST_STEPS, held["harm"] > _TRAINED)
    return ops.where(is_cautious, _CAUTIOUS, 1.0)


def _patience(held: Tree) -> Tensor:
    return ops.where(held["steps"] > 0, held["patience"], 0.0)
