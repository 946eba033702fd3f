"""Adapts sigma where the user has given none."""

from keras import ops

from keras_es.core.protocols import Report, Restore, Wrapper
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree

_GROWTH, _DECLINE = 2.0, 0.95  # in one step
_LEAST, _MOST = 2.0**-10, 2.0**12
_TOO_NOISY = 2.0  # the candidates' mean loss, over the network's own


def factor(extras: dict[str, Tree]) -> Tensor:
    """What the strategy's sigma has been multiplied by."""
    return extras["adaptation"]["factor"] if "adaptation" in extras else 1.0


class AdaptingStepper(Wrapper):
    """Raises the factor while all candidates score alike, and lowers it while the noise makes up
    most of their loss. Otherwise the factor returns to 1.

    Across a step in the score, an estimate that divides by sigma shrinks as sigma grows, and Adam
    would stall. So that part of the division is undone.
    """

    def init(self, state: State, restore: Restore) -> State:
        # A callback that sets sigma sets "active" to 0.
        held = restore("adaptation", {"factor": ops.ones(()), "active": ops.ones(())})
        return self.inner.init(state, restore).with_extras(adaptation=held)

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        held = state.extras["adaptation"]
        old = held["factor"]
        info = info._replace(gain=ops.maximum(old, 1.0))
        state, report = self.inner.step(state.without("adaptation"), batch, info)
        scores = report.scores
        new = ops.clip(ops.ones_like(old), old * _DECLINE, old / _DECLINE)
        if report.clean is not None:
            swamped = ops.logical_and(
                report.clean < 0, ops.mean(scores) < _TOO_NOISY * report.clean
            )
            new = ops.where(swamped, old * _DECLINE, new)
        if scores.shape[0] > 1:
            flat = ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))
            new = ops.where(ops.logical_and(flat, report.has_slopes), old * _GROWTH, new)
        adapts = ops.logical_and(held["active"] > 0, report.applied)
        new = ops.where(adapts, ops.clip(new, _LEAST, _MOST), old)
        return state.with_extras(adaptation={**held, "factor": new}), report
