"""Adapts sigma where the user has given none."""

from keras import ops

from keras_es.core.protocols import Report, Restore, Wrapper
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree

_GROWTH, _DECLINE, _STEEPEST = 2.0, 0.95, 1 / 4  # in one step
_LEAST, _MOST = 2.0**-16, 2.0**12
_FAR = 2.0  # from this multiple of the tolerated harm on, a step would teach more noise than truth
_PATIENCE = 3.0  # such steps in a row: one small batch may look like that by chance
# A network that learns under wide noise gains from it: a point on MNIST with sign activations. One
# that this share of the usual harm meets at its first step was trained without, and would lose.
_CAUTIOUS = 0.5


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
        # A callback that sets sigma sets "active" to 0. A "tolerance" of 0 is not yet known.
        first = {"factor": 1.0, "active": 1.0, "patience": 0.0, "tolerance": 0.0}
        held = restore("adaptation", {name: ops.full((), value) for name, value in first.items()})
        return self.inner.init(state, restore).with_extras(adaptation=held)

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        held = state.extras["adaptation"]
        old, is_active, is_known = held["factor"], held["active"] > 0, held["tolerance"] > 0
        patience = ops.where(is_known, held["patience"], 0.0)
        tolerance = ops.where(is_known, held["tolerance"], _CAUTIOUS)
        is_strict = ops.all(ops.stack([is_active, patience <= 0, old > _LEAST]))
        most = ops.where(is_strict, _FAR * tolerance, float("inf"))
        info = info._replace(gain=old, most_excess=most)
        state, report = self.inner.step(state.without("adaptation"), batch, info)

        scores, excess = report.scores, ops.cast(report.harm.excess, old.dtype) / tolerance
        grows = ops.array(False)
        if scores.shape[0] > 1:
            flat = ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))
            grows = ops.all(ops.stack([flat, report.has_slopes, excess <= 1]))
        new = ops.clip(ops.ones_like(old), old * _DECLINE, old / _DECLINE)
        new = ops.where(report.applied, ops.where(grows, old * _GROWTH, new), old)
        fall = ops.where(is_strict, ops.maximum(1 / excess, _STEEPEST), _DECLINE)
        new = ops.where(excess > 1, old * fall, new)
        found = ops.where(excess > 1, tolerance, 1 - ops.cast(grows, old.dtype))
        changes = {
            "factor": ops.where(is_active, ops.clip(new, _LEAST, _MOST), old),
            "patience": ops.where(excess > _FAR, ops.maximum(patience - 1, 0.0), _PATIENCE),
            "tolerance": ops.where(is_known, tolerance, found),
        }
        return state.with_extras(adaptation=held | changes), report
