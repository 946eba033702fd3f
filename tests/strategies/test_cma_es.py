"""`CMAES` beside the `cmaes` package, and where float32, failures and constraints try it."""

import keras
import numpy as np
import pytest
from cmaes import CMA as Peer
from keras import ops
from scipy.linalg import polar
from scipy.optimize import nnls
from scipy.stats import ortho_group

from keras_es import Swarm
from keras_es.core import State
from keras_es.fitness import BlackBox, Minimize
from keras_es.sampling import noise
from keras_es.strategies.cma_es import CMAES
from tests.helpers import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled,
    extras_of,
    fit_steps,
    flat,
    numbers,
    regression_data,
    summary_of,
)
from tests.strategies.fakes import SHAPES, NumPyPass, built, estimate


def stretched(n, condition):
    """A matrix X for which |X w|^2 is a rotated ellipsoid of that condition."""
    return np.geomspace(1, condition**0.5, n)[:, None] * ortho_group.rvs(n, random_state=0)


def linear(start, **options):
    layer = keras.layers.Dense(1, use_bias=False, **options)
    network = keras.Sequential([keras.Input((len(start),)), layer])
    network.set_weights([np.reshape(start, (-1, 1))])
    return network


def rotation_of(state):
    """The R in A = C^(1/2) R, which turns our path of sigma into the tutorial's."""
    return polar(np.float64(state.cholesky))[0]


# The population of 300 is so large that C keeps nothing of its past. That of 3 has one parent.
@pytest.mark.parametrize(("size", "steps"), [(None, 25), (300, 4), (3, 4)])
@pytest.mark.filterwarnings("ignore:divide by zero")  # in the peer's constants, with one parent
def test_each_update_is_that_of_the_cmaes_package(size, steps):
    sigma, x = 0.01, stretched(9, 1e4)
    peer = Peer(np.ones(9), sigma, population_size=size)
    peer._g = -1  # its h_sigma counts one generation more than the tutorial's
    strategy = CMAES(population_size=size, initial_sigma=sigma)
    estimator, state = built(strategy, list(map(ops.ones, SHAPES)), chunk_size=128)
    rotation, waits = np.eye(9), set()

    def score(rows):
        values = np.square(rows @ x.T).sum(1)
        peer.tell(list(zip(np.float64(rows), values, strict=True)))
        return -values

    for step in range(steps):
        old_path = peer._pc
        told = estimator.estimate(NumPyPass(score, state), noise.key_of(step), ops.array(sigma))
        weights = [a - b for a, b in zip(state.weights, told.gradients, strict=True)]
        state = State(weights, [], [], told.extras)

        ours = keras.tree.map_structure(ops.convert_to_numpy, told.extras["strategy"])
        assert_close([flat(numbers(weights)) - 1], [peer.mean - 1])
        assert_close([sigma * ours.step_size, ours.p_c], [peer._sigma, peer._pc])
        assert_close([ours.cholesky @ ours.cholesky.T - np.eye(9)], [peer._C - np.eye(9)])
        assert_close([rotation @ ours.p_sigma], [peer._p_sigma])
        waits.add(np.allclose(peer._pc, (1 - peer._cc) * old_path))

        # The one difference: our path of sigma turns with the factor of C.
        peer._p_sigma = rotation_of(ours) @ rotation.T @ peer._p_sigma
        rotation = rotation_of(ours)
    assert size or waits == {True, False}


def test_failed_candidates_get_no_weight_and_equal_scores_teach_nothing():
    seen = []

    def score(rows):
        seen.append(rows)
        return [np.nan, 1.0, -np.inf, 1.0, np.inf, 1.0]

    strategy = CMAES(population_size=6, initial_sigma=0.1)
    result = estimate(strategy, score, chunk_size=4)
    assert_close([-flat(numbers(result.gradients))], [seen[0][1::2].mean(0)])
    assert np.isfinite(flat(numbers(result.extras["strategy"]))).all()

    level = estimate(strategy, lambda rows: np.ones(6))
    _, first = built(strategy, list(map(ops.zeros, SHAPES)))
    assert not flat(numbers(level.gradients)).any()
    assert_identical(numbers(level.extras["strategy"]), numbers(first.extras["strategy"]))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", sorted({True, BACKEND == "jax"}))
def test_float32_solves_a_condition_of_1e10_despite_adam_and_outlasts_noise(jit_compile):
    x = stretched(6, 1e10).astype("float32")
    options = {"optimizer": "adam", "jit_compile": jit_compile, "steps_per_execution": 100}
    model = compiled(linear(np.ones(6)), "cma_es", **options)
    fit_steps(model, 700, x, np.zeros((6, 1), "float32"))
    assert np.abs(model.network.get_weights()[0]).max() < 1e-6
    cholesky = extras_of(model).array("strategy.cholesky").astype("float64")
    assert np.linalg.cond(x @ cholesky) < 10  # C has become the inverse of the Hessian
    assert "A step has 9 candidates" in summary_of(model)

    # Where every batch is another problem, C degenerates. That must never overflow or raise.
    # Sigma is at first too small to change these scores, and has to grow again.
    x, y = np.random.default_rng(0).normal(size=(2, 6 * 3000, 6)).astype("float32")
    model.fit(x, y[:, :1], batch_size=6, verbose=0)
    assert np.isfinite(flat(model.get_weights())).all()
    assert 1e-5 < np.abs(model.network.get_weights()[0]).max() < 10


def test_it_finds_the_optimum_within_a_constraint():
    x = stretched(8, 100).astype("float32")
    y = x @ np.float32([1, -1, 2, -2, 0.5, -0.5, 1, -1])
    wanted = nnls(x, y)[0]
    assert 2 <= np.sum(wanted == 0) < 8
    network = linear(np.ones(8), kernel_constraint="non_neg")
    model = compiled(network, CMAES(initial_sigma=0.5), steps_per_execution=100)
    fit_steps(model, 300, x, y[:, None])
    np.testing.assert_allclose(network.get_weights()[0].ravel(), wanted, atol=0.01)


@pytest.mark.slow
def test_a_simulator_gets_only_allowed_weights_and_the_optimum_may_lie_on_a_sphere():
    lengths = []

    def score(policy, seed):
        lengths.append(np.linalg.norm(policy.weights[0]))
        return float(policy.weights[0].ravel() @ [2, -1, 2])

    network = linear(np.float32([0, 1, 0]), kernel_constraint="unit_norm")
    model = compiled(network, CMAES(initial_sigma=0.3), loss=None, fitness=BlackBox(score))
    model.fit(steps_per_epoch=30, verbose=0)
    np.testing.assert_allclose(lengths, 1, atol=1e-5)
    np.testing.assert_allclose(3 * network.get_weights()[0].ravel(), [2, -1, 2], atol=0.1)


def test_a_default_sigma_shrinks_while_every_candidate_fails():
    def fragile(y, p):
        return ops.where(ops.abs(p) < 1e-4, ops.square(1e5 * p - 5), np.nan)

    model = compiled(linear(np.zeros(4)), "cma_es", loss=fragile)
    with pytest.warns(RuntimeWarning):
        fit_steps(model, 150, np.ones((1, 4), "float32"), np.zeros((1, 1), "float32"))
    np.testing.assert_allclose(model.network.get_weights()[0].sum(), 5e-5, rtol=0.05)


def test_on_a_simulator_it_scores_the_candidates_that_it_learns_from():
    """The candidates are formed apart from the step there, and in chunks."""
    seen = []

    def score(policy, seed):
        seen.append(policy.weights[0].ravel().copy())
        return float(seen[-1] @ [1, 2, 3])

    start = np.float32([0, 0.1, 5])
    network = linear(start)
    strategy = CMAES(population_size=7, initial_sigma=0.5, chunk_size=4)
    model = compiled(network, strategy, loss=None, fitness=Minimize(BlackBox(score)))
    logs = model.fit(verbose=0).history
    candidates = np.array([row for row in seen if (row != start).any()])
    assert len(candidates) == 7

    peer = Peer(np.float64(start), 0.5)
    peer.tell([(row, row @ [1, 2, 3]) for row in candidates])
    assert_close([network.get_weights()[0].ravel()], [peer.mean], 1e-5)
    np.testing.assert_allclose(logs["sigma"], [0.5])


@pytest.mark.slow
def test_a_swarm_keeps_the_steps_whole_and_a_saved_run_resumes_exactly(tmp_path):
    x, y = regression_data()
    layer = keras.layers.Dense(3, bias_constraint="non_neg")
    network = keras.Sequential([keras.Input((4,)), layer])
    model = compiled(network, CMAES(initial_sigma=0.3), swarm=Swarm(walkers=3))
    fit_steps(model, 30, x, y)
    model.save(tmp_path / "run.keras")
    loaded = keras.saving.load_model(tmp_path / "run.keras")
    for one in (model, loaded):
        fit_steps(one, 170, x, y)
    assert_identical(model.get_weights(), loaded.get_weights())
    assert np.mean(np.square(network(x) - y)) < 1e-6
    factors = extras_of(loaded).array("swarm.walkers.extras.strategy.cholesky")
    assert factors.shape == (3, 15, 15)


@pytest.mark.parametrize(
    ("weights", "budget", "message"),
    [
        (200_000, None, r"(?s)160\.0 GB.*`SepCMA`.*Received: 200,000 weights"),
        (1000, 10**7, r"covariance of 1,000 weights.*`SepCMA`.*memory_budget=10,000,000"),
    ],
)
def test_a_covariance_that_would_not_fit_is_refused(weights, budget, message):
    model = compiled(linear(np.ones(weights)), "cma_es", memory_budget=budget)
    with pytest.raises(ValueError, match=message):
        model.train_on_batch(np.ones((2, weights), "float32"), np.ones((2, 1), "float32"))
