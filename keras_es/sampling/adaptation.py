"""Adapts sigma where the user has given none, by the harm that the noise does to the scores.

Small noise helps one candidate of a mirrored pair about as much as it harms the other, and that
difference is what a strategy learns from. Large noise harms both. So the ratio of the harm to the
difference tells whether sigma is too large, whatever the sign, offset or scale of the scores.

The strategy's default sigma is multiplied by a factor. The entry `adaptation` of a state's extras
holds five scalars:

- `factor`: what sigma is multiplied by.
- `active`: 1, until a callback sets sigma itself.
- `patience`: how many more steps in a row may do far too much harm, and still move the weights.
- `steps`: how many of the run's first steps have been counted.
- `harm`: the mean harm of those steps.
"""

from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Harm, Report, StepInfo, Tensor, Tree, trees
from keras_es.sampling.probing import append_clean_scores

# The harm that is tolerated, over the difference. On a squared error, an example's ratio is 1 when
# the noise is about as large as its error. In a batch's mean the differences partly cancel and the
# harm does not, so more is tolerated there.
TOLERATED_PER_EXAMPLE = 1.0
TOLERATED_PER_BATCH = 4.0
_MAX_EXCESS = 1e6  # the excess where all candidates are harmed alike
_ROUNDING = 1e-6  # of a score: candidates and the clean pass add up in different orders

# What one step may multiply the factor by.
_GROWTH = 2.0
_DECLINE = 0.95
_STEEPEST_DECLINE = 1 / 4

_MIN_FACTOR = 2.0**-16
_MAX_FACTOR = 2.0**12

# From this multiple of the tolerated harm on, a step would teach more noise than truth.
_FAR_TOO_MUCH = 2.5
# So many steps in a row may do that much harm: one small batch may look like that by chance.
_PATIENCE = 3.0

# A network that learns under wide noise profits from it: by a point on MNIST with sign activations.
# A network that was trained without would lose, and is allowed only a share of the usual harm. It
# is known by the mean harm of its first steps, since noise helps an untrained network as often as
# it harms it.
_TRAINED_TOLERANCE = 0.4
_FIRST_STEPS = 16.0
_HARM_IF_TRAINED = 0.25


def harm_sums(scores: Tensor, clean: Tensor) -> Tensor:
    """Sums over the examples what `judge_harm` needs of each mirrored pair.

    Args:
        scores: The candidates' scores, as (pairs, 2, examples).
        clean: The scores without noise, as (examples,).

    Returns:
        A tensor of (pairs, 3). Its columns are the harm, half the absolute difference within the
        pair, and the votes for a score that changes in steps.
    """
    scores = ops.cast(scores, keras.config.floatx())
    plus, minus, baseline = ops.unstack(append_clean_scores(scores, clean), 3, 1)

    harm = ((baseline - plus) + (baseline - minus)) / 2
    exceeds_rounding = ops.abs(harm) > _ROUNDING * ops.abs(baseline)
    harm = ops.where(ops.logical_and(ops.isfinite(clean), exceeds_rounding), harm, 0.0)

    difference = ops.abs(plus - minus) / 2

    # An example votes +1 if one side of the pair changes its score, and -1 if both sides do.
    changed_sides = ops.abs(ops.sign(baseline - plus)) + ops.abs(ops.sign(baseline - minus))
    votes = ops.where(changed_sides == 2, -1.0, changed_sides)

    return ops.sum(ops.stack([harm, difference, votes], 1), 2)


def judge_harm(rows: Tensor, tolerated: Tensor = TOLERATED_PER_EXAMPLE) -> Harm:
    """Compares a step's harm with what is tolerated. `rows` is from `harm_sums`, as (pairs, 3)."""
    harm, difference, votes = ops.unstack(ops.sum(rows, 0), 3)
    excess = ops.clip(harm / (tolerated * difference), -_MAX_EXCESS, _MAX_EXCESS)
    excess = ops.where(ops.isnan(excess), 0.0, excess)
    return Harm(excess, score_has_jumps=votes > 0)


def population_harm(scores: Tensor, clean: Tensor, mirrored: bool) -> Harm:
    """Judges the harm from one score for each candidate, as (candidates,), and the clean score."""
    if not mirrored:  # each candidate is then paired with its neighbour
        scores = ops.stack([scores, ops.roll(scores, 1, 0)], 1)
    pairs = ops.reshape(scores, (-1, 2, 1))
    harm = judge_harm(harm_sums(pairs, clean), TOLERATED_PER_BATCH)
    return Harm(harm.excess)


class SigmaRule(NamedTuple):
    """The limits of adaptation, for a kind of score that needs others than the usual."""

    widest: float = 1.0  # the first factor; and the least to rest at while the score seldom changes
    widens_when_flat: bool = True  # whether the factor grows while no noise changes the score
    spares_trained: bool = True  # whether a network that is trained already is allowed less harm
    # Whether sigma goes back to its default once the noise seldom crosses a step. Weights that act
    # in steps would freeze there, where often only two changes together could improve the score.
    restarts: bool = False


def sigma_factor(extras: dict[str, Tree]) -> Tensor:
    """What adaptation has multiplied the strategy's sigma by."""
    if "adaptation" not in extras:
        return 1.0
    return extras["adaptation"]["factor"]


def init_adaptation(rule: SigmaRule) -> Tree:
    """The entry `adaptation` of a state's extras, before the first step."""
    first = {"factor": rule.widest, "active": 1.0, "patience": 0.0, "steps": 0.0, "harm": 0.0}
    return {name: ops.full((), value) for name, value in first.items()}


def limit_harm(info: StepInfo, adaptation: Tree, rule: SigmaRule) -> StepInfo:
    """Adds to `info` sigma's factor, and the most harm that this step may do and still be applied.

    A run starts without patience. Then a step whose noise is far too large moves no weight, and
    the factor falls steeply, so that sigma is right before a trained network can be harmed.
    """
    is_active = adaptation["active"] > 0
    is_out_of_patience = _patience(adaptation) <= 0
    can_shrink = adaptation["factor"] > _MIN_FACTOR
    is_strict = ops.all(ops.stack([is_active, is_out_of_patience, can_shrink]))
    max_excess = ops.where(is_strict, _FAR_TOO_MUCH * _tolerance(adaptation, rule), float("inf"))
    return info._replace(sigma_factor=adaptation["factor"], max_excess=max_excess)


def update_adaptation(adaptation: Tree, info: StepInfo, report: Report, rule: SigmaRule) -> Tree:
    """The entry `adaptation` after a step.

    The factor rises while no noise changes the score, and falls while the noise does more harm than
    is tolerated. Otherwise it returns to where it rests, which is mostly 1.
    """
    old_factor = adaptation["factor"]
    tolerance = _tolerance(adaptation, rule)
    harm = ops.cast(report.harm.excess, old_factor.dtype)
    is_harmful = harm > tolerance
    is_flat = report.is_flat if rule.widens_when_flat else False
    should_grow = ops.logical_and(is_flat, harm <= tolerance)

    # Each of these cases overrules those above it.
    factor = _move_towards_rest(old_factor, report.harm, rule)
    factor = ops.where(should_grow, old_factor * _GROWTH, factor)
    factor = ops.where(is_harmful, old_factor * _DECLINE, factor)
    steep_decline = ops.maximum(tolerance / harm, _STEEPEST_DECLINE)
    factor = ops.where(harm > info.max_excess, old_factor * steep_decline, factor)
    if rule.restarts:
        factor = ops.where(report.harm.score_has_jumps, ops.maximum(factor, 1.0), factor)
    factor = ops.clip(factor, _MIN_FACTOR, _MAX_FACTOR)
    factor = ops.where(adaptation["active"] > 0, factor, old_factor)

    patience_left = ops.maximum(_patience(adaptation) - 1, 0.0)
    patience = ops.where(harm > _FAR_TOO_MUCH * tolerance, patience_left, _PATIENCE)

    updated = adaptation | {"factor": factor, "patience": patience}
    updated |= _average_first_harm(adaptation, harm, is_counted=ops.logical_not(should_grow))
    return trees.select(ops.logical_or(report.applied, is_harmful), updated, adaptation)


def _move_towards_rest(factor: Tensor, harm: Harm, rule: SigmaRule) -> Tensor:
    """The factor, one small step nearer to where it rests."""
    resting = ops.ones_like(factor)
    if rule.widest > 1:
        resting = ops.where(harm.score_has_jumps, ops.maximum(factor, rule.widest), resting)
    return ops.clip(resting, factor * _DECLINE, factor / _DECLINE)


def _average_first_harm(adaptation: Tree, harm: Tensor, is_counted: Tensor) -> Tree:
    """The entries `steps` and `harm`, with this step in the mean if it is among the first."""
    is_counted = ops.logical_and(adaptation["steps"] < _FIRST_STEPS, is_counted)
    increment = ops.cast(is_counted, harm.dtype)
    steps = adaptation["steps"] + increment
    deviation = ops.clip(harm, -1.0, 1.0) - adaptation["harm"]
    mean_harm = adaptation["harm"] + ops.divide_no_nan(increment, steps) * deviation
    return {"steps": steps, "harm": mean_harm}


def _tolerance(adaptation: Tree, rule: SigmaRule) -> Tensor:
    """The share of the usual harm that this network is allowed."""
    if not rule.spares_trained:
        return ops.ones(())
    is_too_early_to_tell = adaptation["steps"] < _FIRST_STEPS
    is_trained = adaptation["harm"] > _HARM_IF_TRAINED
    return ops.where(ops.logical_or(is_too_early_to_tell, is_trained), _TRAINED_TOLERANCE, 1.0)


def _patience(adaptation: Tree) -> Tensor:
    """The patience that is left. There is none until a step has been counted."""
    return ops.where(adaptation["steps"] > 0, adaptation["patience"], 0.0)
