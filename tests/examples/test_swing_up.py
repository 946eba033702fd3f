"""The example of a simulator in `keras.ops`."""

import keras
import numpy as np
import pytest
import swing_up
from keras import ops
from PIL import Image


def test_the_physics_keeps_its_energy_without_force_and_friction(monkeypatch):
    monkeypatch.setattr(swing_up, "FRICTION", 0.0)
    monkeypatch.setattr(swing_up, "SECONDS", 1e-3)

    def compute_energy(state):
        """Of a cart of 0.5 kg, and a rod of 0.5 kg and 0.6 m whose tip leans left of it."""
        _, speed, angle, spin = map(ops.convert_to_numpy, state)
        rod = (speed - 0.3 * spin * np.cos(angle)) ** 2 + (0.3 * spin * np.sin(angle)) ** 2
        kinetic = 0.25 * (speed**2 + rod + 0.6**2 / 12 * spin**2)
        return kinetic + 0.5 * 9.82 * 0.3 * np.cos(angle)

    first = state = tuple(ops.array([value]) for value in (0.0, 0.5, 1.0, 2.0))
    for _ in range(100):
        state, *_ = swing_up.step(state, ops.zeros((1, 1)))
    assert float(state[3][0]) > 3.5
    assert compute_energy(state) == pytest.approx(compute_energy(first), abs=0.005)


@pytest.mark.slow
def test_it_learns_and_draws(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(swing_up, "TIME_STEPS", 200)
    monkeypatch.setattr(swing_up, "STEPS_PER_EPOCH", 30)
    swing_up.main(["--epochs", "1", "--out", str(tmp_path)])
    assert float(capsys.readouterr().out.split()[-1]) > 50  # a pole that hangs earns about 1
    assert keras.saving.load_model(tmp_path / "policy.keras").input_shape == (None, 5)
    assert np.asarray(Image.open(tmp_path / "episode.png")).std() > 0
