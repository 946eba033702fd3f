"""The example of a convolutional network before a solver."""

import itertools
import re

import numpy as np
import paths


def test_the_solver_finds_the_cheapest_of_all_paths():
    costs = np.random.default_rng(0).normal(size=(50, 4, 4))
    totals = []
    for downs in itertools.combinations(range(6), 3):
        rows = np.cumsum([0] + [move in downs for move in range(6)])
        totals.append(costs[:, rows, np.arange(7) - rows].sum(1))
    np.testing.assert_allclose(paths.path_cost(costs, costs), np.min(totals, 0))


def test_training_on_the_paths_costs_lowers_the_regret(capsys):
    paths.main(["--steps", "150"])
    before, after = map(float, re.findall(r"training: ([\d.]+)%", capsys.readouterr().out))
    assert after < before / 3
