"""A failed example is worse than any success: in the logs, among candidates and in a swarm."""

import keras
import numpy as np
import pytest
from keras import layers, ops

from keras_es import Swarm
from keras_es.fitness import Minimize, NumPy
from keras_es.objectives.failures import Outcomes, compare
from keras_es.strategies import OpenES
from tests.helpers import assert_close, compiled, fit_steps, numbers, regression_data


def scored(fitness, strategy="auto", **options):
    keras.utils.set_random_seed(0)
    network = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
    return compiled(network, strategy, loss=None, fitness=fitness, **options)


def test_a_network_gains_nothing_by_failing():
    nan, inf = np.nan, np.inf
    values = ops.array([[5, -3, nan], [5, inf, nan], [4, 1, -inf], [nan, nan, nan]], "float32")
    scores = compare(Outcomes(values, 0 * ops.ones((4, 3)), ops.ones((4, 3)), ops.zeros(4))).scores
    failure = -3 - (5 - -3)
    wanted = [5 - 3 + failure, 5 + 2 * failure, 4 + 1 + failure, nan]
    np.testing.assert_allclose(3 * scores, wanted, rtol=1e-6)


@pytest.mark.parametrize(
    ("fitness", "sign"),
    [(NumPy(lambda y, p: y[:, 0]), 1), (Minimize(lambda y, p: y + 0 * p[:, :1]), -1)],
)
def test_the_logged_fitness_counts_a_failure_alike_in_every_evaluation(fitness, sign):
    model, x = scored(fitness), regression_data(4)[0]

    def evaluate(*values):
        y = sign * np.array(values, "float32")[:, None]
        logs = model.evaluate(x, y, batch_size=2, verbose=0, return_dict=True)
        return logs["fitness"], logs["failed_solves"]

    assert evaluate(*[np.nan] * 4) == (-np.inf, 4)
    assert evaluate(-9, 1, 2, 3) == (-3 / 4, 0)
    failure = -9 - (3 - -9)
    for mark in (np.nan, np.inf, -np.inf):
        assert evaluate(mark, 1, 2, 3) == ((failure + 6) / 4, 1)
    assert evaluate(np.nan, 10, 20, 30) == ((failure + 60) / 4, 1)
    assert evaluate(np.nan, -30, 0, 0) == ((-60 - 30) / 4, 1)


def test_examples_that_always_fail_leave_the_estimate_to_the_others():
    (x, y), strategy = regression_data(), OpenES(population_size=4, shaping=None)

    def estimate(mark):
        def fitness(y, p):
            return ops.where(y[:, 0] > 1, mark, -ops.sum(ops.square(y - p), 1))

        return numbers(scored(fitness, strategy, run_eagerly=True).estimate_gradient(x, y, step=0))

    assert_close(estimate(np.nan), estimate(0.0), 0.01)


@pytest.mark.slow
@pytest.mark.parametrize(("cloning", "as_reward"), [("blend", False), ("copy", True)])
def test_a_swarm_learns_from_the_examples_that_can_be_solved(cloning, as_reward):
    x, y = regression_data(32)
    error = NumPy(lambda y, p: np.where(y[:, 0] > 1, np.inf, np.square(y - p).sum(1)))
    reward = Minimize(error) if as_reward else None
    swarm = Swarm(walkers=3, clone_every=5, cloning=cloning, reward=reward)
    optimizer = keras.optimizers.Adam(0.1)
    model = scored(Minimize(error), OpenES(population_size=16), swarm=swarm, optimizer=optimizer)
    solvable = y[:, 0] <= 1
    before = np.square(model.network(x) - y)[solvable].mean()
    fit_steps(model, 60, x, y)
    # On a batch that fails for all, no walker dies.
    walkers = model._run.extras.array("swarm.walkers.weights.0")
    with pytest.warns(RuntimeWarning, match="Skipped 1 step"):
        model.train_on_batch(x, y + 100)
    assert np.isfinite(model._run.extras.array("swarm.rewards")).all() and np.ptp(walkers, 0).any()
    assert np.square(model.network(x) - y)[solvable].mean() < before / 10
