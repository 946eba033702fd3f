import numpy as np
import pytest

from keras_es.schedules import FlooredExponentialDecay, StepDecay


def test_decay_to_a_floor_matches_a_loop():
    schedule, value = FlooredExponentialDecay(0.1, 0.99, 0.01), 0.1
    for step in range(300):
        assert float(schedule(step)) == pytest.approx(value, rel=1e-4)
        value = max(value * 0.99, 0.01)
    assert value == 0.01


def test_step_decay_drops_one_step_before_each_multiple():
    values = [float(StepDecay(0.4, 0.5)(step)) for step in (0, 48, 49, 98, 99)]
    np.testing.assert_allclose(values, [0.4, 0.4, 0.2, 0.2, 0.1], rtol=1e-6)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: FlooredExponentialDecay(0.1, 0.9, 0), "floor"),
        (lambda: FlooredExponentialDecay(0.1, 0.9, 0.2), "floor"),
        (lambda: StepDecay(-1, 0.5), "initial_value"),
        (lambda: StepDecay(1, 0.5, 0), "decay_steps"),
    ],
)
def test_bad_arguments_are_named(make, name):
    with pytest.raises(ValueError, match=name):
        make()
