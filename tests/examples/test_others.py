"""The examples of simulators and of the swarm, for a few steps."""

import importlib

import keras
import numpy as np
import pytest
from PIL import Image

from examples import cifar10, feature_selection, gym_policy, trap
from tests.examples.test_images import arrays, npz
from tests.helpers import ROOT


def test_gym_policy_writes_a_policy_that_acts(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gym_policy, "STEPS_PER_EPOCH", 1)
    gym_policy.main(["--epochs", "1", "--out", str(tmp_path)])
    assert 8 < float(capsys.readouterr().out.split()[-1]) <= 500
    actions = keras.saving.load_model(tmp_path / "policy.keras").predict_on_batch(np.eye(4))
    assert set(actions.tolist()) <= {0, 1}
    with pytest.raises(SystemExit, match="CartPol"):
        gym_policy.main(["--env", "CartPol-v1"])


def test_the_trap_stops_a_straight_run_and_not_one_that_goes_round():
    class Steering:
        def __init__(self, swerve):
            self.swerve = swerve

        def predict_on_batch(self, states):
            x, y, vx, vy = states[0, :4]
            push = (25 - x - 0.5 * vx, self.swerve * (x < 14) - y - 0.2 * vy)
            return np.clip([push], -1, 1)

    straight, round_ = (trap.path_of(Steering(swerve)) for swerve in (0, 4))
    assert 13 < straight[:, 0].max() < trap.BACK
    assert (trap.escapes(straight), trap.escapes(round_)) == (False, True)


def test_the_toeplitz_layer_and_the_picture(tmp_path, capsys):
    layer = trap.Toeplitz(3)
    layer.build((None, 2))
    layer.kernel.assign([0.1, 0.2, 0.3, 0.4])
    wanted = np.tanh([[0.2, 0.3, 0.4], [0.1, 0.2, 0.3]])
    np.testing.assert_allclose(layer(np.eye(2)), wanted, rtol=1e-5)
    trap.main(["--scores", "density", "--seeds", "1", "--steps", "1", "--out", f"{tmp_path}/t.png"])
    assert "Novelty, density: 0 of 1 escape" in capsys.readouterr().out
    assert Image.open(tmp_path / "t.png").size == (450, 360)


def test_feature_selection_reports_both_runs(capsys):
    feature_selection.main(["--steps", "1"])
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == [
        "dense:",
        "sparse:",
    ]


def test_random_walk_writes_a_tiny_chain(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    options = ["--walkers", "2", "--epochs", "2", "--out", str(tmp_path)]
    importlib.import_module("random_walk").main(
        [*options, "--data", npz(tmp_path, arrays(cifar10))]
    )
    assert capsys.readouterr().out.splitlines()[-1].startswith("test accuracy: 0.")
    assert (tmp_path / "best.chain").stat().st_size < 2000
    assert (tmp_path / "lineage.png").exists()
