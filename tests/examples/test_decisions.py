import itertools
import re

import decisions
import numpy as np
import pytest
from PIL import Image

PLANS = np.array(list(itertools.product((0.0, 1.0), repeat=10)))


def by_search(prices, sizes, capacity):
    plans = PLANS[PLANS @ sizes <= capacity]
    return plans[np.argmax(plans @ prices)]


def test_the_solver_finds_the_best_plan():
    days = decisions.made_up(np.random.default_rng(0))[1]
    for day in list(zip(days["prices"] - 1, days["sizes"], days["capacity"], strict=True))[:5]:
        np.testing.assert_array_equal(decisions.plan(*day), by_search(*day))


@pytest.mark.parametrize("from_a_file", [False, True])
def test_training_for_the_plan_beats_least_squares(from_a_file, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(decisions, "plan", by_search)  # which is far quicker for ten items
    options = ["--out", str(tmp_path)]
    if from_a_file:
        x, days = decisions.made_up(np.random.default_rng(1))
        x, y = np.pad(x.reshape(-1, 2), [(0, 0), (1, 0)]), days["prices"].ravel()
        parts = {"X_1gtrain": x[:900], "X_1gtest": x[900:], "y_train": y[:900], "y_test": y[900:]}
        np.savez(tmp_path / "energy.npz", **parts, weights=np.full(10, 15))
        options += ["--data", str(tmp_path / "energy.npz")]
    decisions.main(options)
    theirs, ours = map(float, re.findall(r"test regret ([\d.]+)%", capsys.readouterr().out))
    assert ours < 0.7 * theirs
    assert Image.open(tmp_path / "plans.png").size == (700, 450)


def test_another_file_is_named(tmp_path):
    np.savez(tmp_path / "other.npz", x=np.zeros(3))
    with pytest.raises(SystemExit, match="X_1gtrain"):
        decisions.main(["--data", str(tmp_path / "other.npz")])
