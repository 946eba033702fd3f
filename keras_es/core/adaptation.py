"""Adapts sigma where the user has given none."""

from keras import ops

from keras_es.core.seams import Recall, Report, Stepper
from keras_es.core.types import Batch, State, Tensor, Tick, Tree

_GROWTH, _DECLINE = 2.0, 0.95  # in one step
_LEAST, _MOST = 2.0**-10, 2.0**12
_TOO_NOISY = 2.0  # the candidates' mean loss, over the network's own


def factor(memory: dict[str, Tree]) -> Tensor:
    """What the strategy's sigma has been multiplied by."""
    return memory["adaptation"]["factor"] if "adaptation" in memory else 1.0


class AdaptingStepper(Stepper):
    """Raises the factor while all candidates score alike, and lowers it while the noise makes up
    most of their loss. Otherwise the factor returns to 1.

    Across a step in the score, an estimate that `divides_by_sigma` shrinks as sigma grows, and Adam
    would stall. So that part of the division is undone.
    """

    def __init__(self, inner: Stepper, divides_by_sigma: bool) -> None:
        self._inner, self._divides_by_sigma = inner, divides_by_sigma

    def init(self, state: State, recall: Recall) -> State:
        # A callback that sets sigma sets "active" to 0.
        held = recall("adaptation", {"factor": ops.ones(()), "active": ops.ones(())})
        return self._inner.init(state, recall).remember(adaptation=held)

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        held = state.memory["adaptation"]
        old = held["factor"]
        if self._divides_by_sigma:
            tick = tick._replace(gain=ops.maximum(old, 1.0))
        state, report = self._inner.step(state.forget("adaptation"), batch, tick)
        scores = report.scores
        new = ops.clip(ops.ones_like(old), old * _DECLINE, old / _DECLINE)
        if report.clean is not None:
            swamped = ops.logical_and(
                report.clean < 0, ops.mean(scores) < _TOO_NOISY * report.clean
            )
            new = ops.where(swamped, old * _DECLINE, new)
        if scores.shape[0] > 1:
            flat = ops.all(ops.logical_and(scores == scores[0], ops.isfinite(scores)))
            new = ops.where(flat, old * _GROWTH, new)
        adapts = ops.logical_and(held["active"] > 0, report.applied)
        new = ops.where(adapts, ops.clip(new, _LEAST, _MOST), old)
        return state.remember(adaptation={**held, "factor": new}), report
