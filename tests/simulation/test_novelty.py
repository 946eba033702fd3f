import keras
import numpy as np
import pytest
from keras import ops
from scipy import optimize, stats
from scipy.spatial.distance import cdist

from keras_es import ESModel, Novelty, Swarm
from keras_es.backends import backend
from keras_es.fitness import BlackBox
from keras_es.simulation import novelty
from keras_es.strategies import OpenES, RandomWalk
from tests import reference
from tests.helpers import assert_close, numbers
from tests.simulation.toys import linear, simulated

RNG = np.random.default_rng(0)
OLD, NEW = RNG.normal(size=(6, 2)), RNG.normal(1, 2, (6, 2))
ALL = np.ones(6, bool)


def solve_transport(costs, smoothing):
    shares = np.full(costs.shape[1], 1 / costs.shape[1])
    arguments = tensors(costs, smoothing, shares)
    return numbers(list(backend.compile_pure(novelty.solve_transport)(*arguments)))


def tensors(*arrays):
    return [ops.array(array, "float32") for array in arrays]


def test_the_entropic_distance_tends_to_the_exact_one():
    costs = cdist(OLD, NEW, "sqeuclidean")
    exact = costs[optimize.linear_sum_assignment(costs)].mean()
    for smoothing in (1, 0.05):
        f, g = solve_transport(costs, smoothing)
        plan = np.exp((f[:, None] + g - costs) / smoothing) / costs.size
        np.testing.assert_allclose([plan.sum(0), plan.sum(1)], 1 / 6, rtol=0.01)
        assert exact - 1e-3 < f.mean() + g.mean() < exact + smoothing * np.log(6) + 1e-3


def test_a_candidates_score_is_the_exact_distances_slope_in_its_mass():
    costs = cdist(OLD[:5], NEW[:3], "sqeuclidean")
    sums = np.vstack([np.kron(np.eye(5), np.ones(3)), np.kron(np.ones(5), np.eye(3))])
    exact = optimize.linprog(costs.ravel(), A_eq=sums, b_eq=[1 / 5] * 5 + [1 / 3] * 3)
    slopes, scores = exact.eqlin.marginals[5:], solve_transport(costs, 0.02)[1]
    np.testing.assert_allclose(scores - scores.mean(), slopes - slopes.mean(), atol=0.1)


def test_the_density_score_is_minus_a_kernel_density_of_what_was_visited():
    visited = novelty.compute_density_scores(*tensors(OLD, np.zeros(1000)), ALL)[1]
    scores = novelty.compute_density_scores(*tensors(NEW), visited, ALL)[0]
    kernel = np.exp(-cdist(NEW, np.r_[OLD, NEW], "sqeuclidean") / 2)
    np.testing.assert_allclose(scores, -kernel.sum(1) / 6, atol=0.12)  # 1,000 random features


def test_a_large_population_is_scored_in_parts(monkeypatch):
    recent, present = tensors(np.tile(OLD, (3, 1)), np.tile(NEW, (3, 1))[:16])
    arguments = (present, ops.zeros((1000,)), np.ones(16, bool))
    density = numbers(list(novelty.compute_density_scores(*arguments)))
    transport = np.resize(novelty.compute_wasserstein_scores(*tensors(NEW, OLD), ALL), 16)
    sides, compute_costs = [], novelty.compute_costs
    monkeypatch.setattr(novelty, "_ROWS", 6)
    monkeypatch.setattr(
        novelty, "compute_costs", lambda *a: sides.extend(map(len, a)) or compute_costs(*a)
    )
    assert_close(numbers(list(novelty.compute_density_scores(*arguments))), density, 1e-5)
    in_parts = novelty.compute_wasserstein_scores(present, recent, arguments[2])
    assert_close(numbers([in_parts]), [transport], 1e-5)
    assert max(sides) == 6


@pytest.mark.parametrize("score", ["density", "wasserstein"])
def test_a_behaviour_that_is_not_finite_changes_no_other_score(score):
    bonus = novelty.NoveltyBonus(Novelty(score=score), length=2)
    memory = bonus.scores(OLD, bonus.init(6)).memory
    behaviors = NEW.copy()
    behaviors[[0, 3], 1] = np.nan, np.inf
    scores, new_memory = bonus.scores(behaviors, memory)
    kept = [1, 2, 4, 5]
    if score == "density":
        wanted = -np.exp(-cdist(NEW[kept], OLD, "sqeuclidean") / 2).mean(1)
        wanted -= np.exp(-cdist(NEW[kept], NEW[kept], "sqeuclidean") / 2).mean(1)
    else:
        costs = cdist(OLD, NEW[kept], "sqeuclidean")
        wanted = solve_transport(costs, 0.05 * costs.mean())[1]
    scores = np.asarray(scores)
    assert np.isnan(scores[[0, 3]]).all()
    np.testing.assert_allclose(stats.zscore(scores[kept]), stats.zscore(wanted), atol=0.2)
    np.testing.assert_allclose(new_memory["recent"], NEW[[*kept, 1, 2]], rtol=1e-6)


def test_the_estimate_is_method_d_and_the_logs_stay_raw():
    rollouts = []

    def play(policy, seed):
        rollouts.append((np.sum(policy.weights[0] ** 3), policy.weights[0][0]))
        return rollouts[-1]

    strategy = OpenES(population_size=8, sigma=0.3, shaping=None, distribution="gaussian")
    guide = Novelty(0.25, score="wasserstein")
    model = simulated(BlackBox(play), None, strategy, keras.optimizers.SGD(1.0), novelty=guide)
    recent = None
    for step in range(2):
        before = model.network.get_weights()
        logs = model.train_on_batch(return_dict=True)
        rewards, behaviors = map(np.array, zip(*rollouts[-9:-1], strict=True))
        blend = 0.75 * stats.zscore(rewards)
        if recent is not None:
            costs = cdist(recent, behaviors, "sqeuclidean")
            blend += 0.25 * stats.zscore(solve_transport(costs, 0.05 * costs.mean())[1])
        noise = [reference.direction(1, step, k, before, "gaussian")[0] for k in range(4)]
        wanted = np.tensordot(blend[::2] - blend[1::2], noise, 1) / (2 * 0.3 * 4)
        assert_close([numbers(model.network.weights)[0] - before[0]], [wanted])
        assert logs["population_mean"] == pytest.approx(rewards.mean(), rel=1e-4)
        recent = behaviors


def test_novelty_alone_leaves_a_flat_start_and_composes_with_the_swarm():
    box = BlackBox(lambda policy, seed: (0.0, policy.weights[1]))
    strategy, swarm = (
        OpenES(population_size=6, sigma=0.3, chunk_size=4),
        Swarm(walkers=2, clone_every=None),
    )
    model = simulated(
        box, None, strategy, keras.optimizers.SGD(0.5), novelty=Novelty(1), swarm=swarm
    )
    history = model.fit(epochs=3, verbose=0).history
    assert history["swarm_diversity"][0] == 0 < history["swarm_diversity"][-1]
    assert np.abs(model.export_walker(0).get_weights()[1]).max() > 0.1


def test_no_behaviour_to_read_is_refused():
    with pytest.raises(ValueError, match="no behaviour to read on data"):
        ESModel(linear(), novelty=Novelty())
    calls = []
    box = BlackBox(lambda policy, seed: calls.append(seed) or 1.0)
    with pytest.raises(ValueError, match=r"no behaviour to read.*\(score, behavior\)"):
        simulated(box, novelty=Novelty()).fit()
    assert len(calls) == 1
    with pytest.raises(ValueError, match="`RandomWalk` has none"):
        simulated(box, None, RandomWalk(), novelty=Novelty(), swarm=Swarm())
    with pytest.raises(ValueError, match=r"`weight` must be a number in \[0, 1\]"):
        Novelty(2)
