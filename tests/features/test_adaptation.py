import numpy as np
import pytest
from keras import ops

from keras_es.core import noise
from keras_es.core.protocols import Report, Stepper
from keras_es.core.types import State, StepInfo
from keras_es.features.adaptation import AdaptingStepper, factor


class Scored(Stepper):
    """Reports the losses that it is given as its batch: the network's, then the candidates'."""

    def step(self, state, batch, info):
        self.gain, scores = info.gain, -ops.array(batch, "float32")
        return state, Report([], scores[1:], ops.array(True), 0, clean=scores[0])


FLAT, SWAMPED, USUAL = [1, 1, 1], [1, 3, 4], [1, 1.1, 0.9]


@pytest.mark.parametrize(
    ("losses", "wanted"),
    [
        ([USUAL] * 3, 1),
        ([FLAT] * 3, 8),
        ([FLAT] * 20, 4096),
        ([FLAT, USUAL], 2 * 0.95),
        ([FLAT, *[USUAL] * 15], 1),
        ([SWAMPED] * 3, 0.95**3),
        ([SWAMPED, USUAL, USUAL], 1),
        ([[1, np.inf, np.inf]], 0.95),
    ],
)
def test_the_factor_follows_the_scores(losses, wanted):
    inner = Scored()
    stepper = AdaptingStepper(inner)
    state = stepper.init(State([], [], [], {}), lambda name, first: first)
    for batch in losses:
        before = float(factor(state.extras))
        state, _ = stepper.step(state, batch, StepInfo(0, noise.key_of(0), 0.1))
        assert float(inner.gain) == max(before, 1)
    assert float(factor(state.extras)) == pytest.approx(wanted)
