"""Adapts sigma where the user has given none."""

from keras import ops

from keras_es.core import trees
from keras_es.core.protocols import Report, Restore, Wrapper
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree

_GROWTH, _DECLINE, _STEEPEST = 2.0, 0.95, 1 / 4  # in one step
_LEAST, _MOST = 2.0**-16, 2.0**12
_FAR = 2.5  # from this multiple of the tolerated harm on, a step would teach more noise than truth
_PATIENCE = 3.0  # such steps in a row: one small batch may look like that by chance
# A network that learns under wide noise gains from it: a point on MNIST with sign activations. One
# that was trained without would lose, and is allowed only a share of the usual harm. It is known by
# the mean harm of its first steps, since noise helps an untrained network as often as it harms it.
_CAUTIOUS, _FIRST_STEPS, _TRAINED = 0.4, 16.0, 0.25


def factor(extras: dict[str, Tree]) -> Tensor:
    """What the strategy's sigma has been multiplied by."""
    return extras["adaptation"]["factor"] if "adaptation" in extras else 1.0


class AdaptingStepper(Wrapper):
    """Raises the factor while no noise changes the score, and lowers it while the noise does more
    harm than is tolerated: see `core.harm`. Otherwise the factor returns to 1.

    A run starts without patience. Then a step whose noise is far too large moves no weight, and
    the factor falls steeply, so that sigma is right before a trained network can be harmed.
    """

    def init(self, state: State, restore: Restore) -> State:
        # A callback that sets sigma sets "active" to 0. "harm" is the mean of the first "steps".
        first = {"factor": 1.0, "active": 1.0, "patience": 0.0, "steps": 0.0, "harm": 0.0}
        held = restore("adaptation", {name: ops.full((), value) for name, value in first.items()})
        return self.inner.init(state, restore).with_extras(adaptation=held)

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        held = state.extras["adaptation"]
        old, is_active, is_early = held["factor"], held["active"] > 0, held["steps"] < _FIRST_STEPS
        patience = ops.where(held["steps"] > 0, held["patience"], 0.0)
        tolerance = ops.where(ops.logical_or(is_early, held["harm"] > _TRAINED), _CAUTIOUS, 1.0)
        is_strict = ops.all(ops.stack([is_active, patience <= 0, old > _LEAST]))
        most = ops.where(is_strict, _FAR * tolerance, float("inf"))
        info = info._replace(gain=old, most_excess=most)
        state, report = self.inner.step(state.without("adaptation"), batch, info)

        scores, harm = report.scores, ops.cast(report.harm.excess, old.dtype)
        grows, is_far = ops.array(False), harm > _FAR * tolerance
        if scores.shape[0] > 1:
            flat = ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))
            grows = ops.all(ops.stack([flat, report.has_slopes, harm <= tolerance]))
        new = ops.clip(ops.ones_like(old), old * _DECLINE, old / _DECLINE)
        new = ops.where(harm > tolerance, old * _DECLINE, ops.where(grows, old * _GROWTH, new))
        new = ops.where(harm > most, old * ops.maximum(tolerance / harm, _STEEPEST), new)
        counts = ops.cast(ops.logical_and(is_early, ops.logical_not(grows)), old.dtype)
        steps = held["steps"] + counts
        changes = {
            "factor": ops.where(is_active, ops.clip(new, _LEAST, _MOST), old),
            "patience": ops.where(is_far, ops.maximum(patience - 1, 0.0), _PATIENCE),
            "steps": steps,
            "harm": held["harm"]
            + ops.divide_no_nan(counts, steps) * (ops.clip(harm, -1.0, 1.0) - held["harm"]),
        }
        is_told = ops.logical_or(report.applied, harm > tolerance)
        return state.with_extras(adaptation=trees.select(is_told, held | changes, held)), report
