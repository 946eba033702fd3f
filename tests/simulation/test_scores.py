"""Marks of failure and large offsets in a simulator's scores."""

import sys

import numpy as np
import pytest
from keras import ops
from scipy import stats

from keras_es import ESModel, Novelty, Swarm
from keras_es.fitness import BlackBox, Minimize
from keras_es.simulation.rounding import round_for_comparing, round_for_logs
from keras_es.strategies import ARS, PGPE, SNES, OpenES, RandomWalk
from tests.helpers import assert_close, assert_identical, cosine, numbers, sized
from tests.simulation.toys import linear, simulated


@pytest.mark.parametrize("novelty", [None, Novelty(0.2)])
def test_the_default_gives_one_estimate_whatever_marks_a_failure(novelty):
    def cost(policy, seed):
        kernel, bias = policy.weights
        failed = bias[0] * bias[1] > 0  # about half of the candidates
        return mark if failed else np.sum((kernel - 1.5) ** 2), bias

    model = ESModel(linear(), fitness=Minimize(BlackBox(cost)), novelty=novelty)
    model.compile("sgd")
    estimates = []
    for mark in (1e3, 1e9, 10**30, 1e300, sys.float_info.max, np.inf, -np.inf, np.nan):  # noqa: B007
        estimates.append(numbers(model.estimate_gradient(step=0))[0])
        assert cosine(estimates[-1], model.network.get_weights()[0] - 1.5) > 0.8
    # `Novelty` blends a finite mark, but leaves the others the very worst.
    alike = estimates[:5] if novelty else estimates
    assert_close(alike[1:], alike[:-1], 1e-4)


@pytest.mark.parametrize("make_strategy", [OpenES, PGPE, SNES, ARS])
def test_an_offset_changes_the_logs_and_not_the_estimate(make_strategy):
    strategy = sized(make_strategy, population_size=6, sigma=0.5, chunk_size=4)
    offset = 0.0
    box = BlackBox(lambda policy, seed: offset + float(policy.weights[0].sum()))
    model = simulated(box, linear(kernel_regularizer="l2"), strategy)
    wanted = numbers(model.estimate_gradient(step=0))
    offset = 1e9
    assert_close(numbers(model.estimate_gradient(step=0)), wanted, 1e-4)
    logs = model.train_on_batch(return_dict=True)
    for name in ("fitness", "population_mean", "population_best"):
        assert logs[name] == pytest.approx(1e9)
    assert model._run._alarm._flat_steps == 0


def test_an_offset_does_not_change_whom_a_swarm_keeps():
    offset = 0.0
    box = BlackBox(lambda policy, seed: offset + float(policy.weights[0].sum()))
    results, start = [], linear(kernel_initializer="zeros").get_weights()
    for offset in (0.0, 1e9):
        network = linear(kernel_initializer="zeros")
        model = simulated(box, network, RandomWalk(sigma=0.25), swarm=Swarm(walkers=3))
        logs = model.fit(epochs=2, verbose=0).history
        results.append(network.get_weights())
        assert logs["swarm_best_reward"][-1] == pytest.approx(offset + results[-1][0].sum())
    assert_identical(*results)
    assert results[0][0].sum() > start[0].sum()


@pytest.mark.parametrize(
    "scores",
    [
        [1e12, 1e-3, 2e-3, 1e-3, 0],
        [1e-90, 3e-90, 2e-200, 1e-200, -1e9],
        [1.7e308, -1.7e308, 1e300, 0, 1e-300],
        [0, -1e300, -1e299, 0, -1],
        [7, 7],
    ],
)
def test_scores_keep_their_order_and_their_ties(scores):
    got = round_for_comparing(np.array([*scores, np.nan, np.inf, -np.inf]))
    got = ops.convert_to_numpy(got + 0)  # a backend may take the very smallest numbers for zero
    assert np.isnan(got[-3:]).all()
    assert np.isfinite(got[:-3]).all()
    np.testing.assert_array_equal(stats.rankdata(got[:-3]), stats.rankdata(scores))


def test_scores_of_which_none_is_finite_stay_so():
    scores = np.array([np.nan, -np.inf])
    assert not np.isfinite(numbers([round_for_comparing(scores), round_for_logs(scores)])).any()
