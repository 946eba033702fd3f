"""Walkers that blend: worked by hand on a fake walker, and then through `ESModel`."""

import dataclasses
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

from keras_es import ESModel, Swarm
from keras_es.core import Clean
from keras_es.strategies import OpenES, RandomWalk
from keras_es.swarm import cloning
from keras_es.swarm.blending import BlendingSwarm
from keras_es.swarm.multipliers import make_multiplier_ranges
from tests.helpers import BACKEND, compiled, regression_data, small_network
from tests.swarm.test_copying import Walkers


def blending(score, walkers=4, **settings):
    """`score` is a function of the one weight and of the batch's value."""

    def run(state, batch, key):
        weight = state.weights[0]
        return SimpleNamespace(result=Clean(score(weight[0], batch.x[0]), weight, []))

    return Walkers(BlendingSwarm, run, **{"walkers": walkers, "clone_every": 1} | settings)


def bowl(weight, target):
    return -ops.square(weight - target)


def two_wells(weight, target):
    return -ops.minimum(ops.square(weight - 10), ops.square(weight + 10))


def cloned(walk, *weights, target=0):
    """Every weight, the elite's last, after a cloning of walkers at these places."""
    walk.step(target, sigma=0.0)
    walk.place(*weights)
    walk.step(target, sigma=0.0)
    return walk.everyone[:, 0]


def test_walkers_in_one_basin_all_take_their_mean():
    walk = blending(bowl)
    assert cloned(walk, -2, 1, 3, 4)[:-1].tolist() == [1.5] * 4
    assert walk.everyone[-1, 0] == pytest.approx(1.5 / (1 + 1 / 8))  # from 0, in its second step


@pytest.mark.parametrize("lost", [50, np.nan])
def test_a_walker_that_is_far_behind_or_dead_is_left_out_of_the_mean(lost):
    walk = blending(bowl)
    assert cloned(walk, -1, 2, lost, 2)[:-1].tolist() == [1] * 4
    assert walk.swarm_state.sources[2] in (0, 1, 3)


def test_a_search_goes_on_from_the_best_walker_at_its_first_cloning_only():
    walk = blending(bowl)
    walk.swarm = dataclasses.replace(walk.swarm, first_keeps_best=True)
    assert cloned(walk, -2, 1, 3, 4)[:-1].tolist() == [1] * 4
    assert walk.swarm_state.sources.tolist() == [1] * 4
    assert cloned(walk, -2, 1, 3, 4)[:-1].tolist() == [1.5] * 4


@pytest.mark.parametrize(("examples", "share"), [(128, 1 / 4), (64, 1 / 2), (32, 1)])
def test_a_walker_with_a_part_of_the_batch_bears_that_part_of_its_noise(
    examples, share, monkeypatch
):
    rankings, rule = [], cloning.log_virtual_reward
    monkeypatch.setattr(
        cloning, "log_virtual_reward", lambda *given: rankings.append(given[0]) or rule(*given)
    )
    walk, weights = blending(bowl, batch_parts=4), np.array([-2, 1, 3, 4])
    walk.step(0, examples, sigma=0.0)
    walk.place(*weights)
    walk.step(0, examples, sigma=0.0)
    offsets = weights - 1.5  # on a bowl, the reward is -(1.5 + offset)^2
    wanted = -2 * 1.5 * offsets - share * offsets**2
    found = ops.convert_to_numpy(rankings[-1])[:-1]
    np.testing.assert_allclose(found - found[0], wanted - wanted[0], atol=1e-5)


def test_walkers_in_two_basins_only_copy_and_the_best_is_the_elite():
    *walkers, elite = cloned(blending(two_wells), -12, -11, 10.5, 12)
    assert elite == 10.5
    assert set(walkers) <= {-12, -11, 10.5, 12}


def test_walkers_are_judged_before_they_move_and_only_around_a_cloning():
    walk = blending(bowl, clone_every=4, reward_batches=2)
    passes = [int(walk.step(9).passes) - 4 * 5 for _ in range(5)]
    assert passes == [1 + 4, 1, 1, 1 + 4, 1 + 4 + 1]
    assert walk.swarm_state.scored[0, 0] == -((9 - 4) ** 2)
    assert walk.everyone[0, 0] == 5


def test_the_elite_is_a_running_mean_that_reaches_further_back_as_the_run_goes_on():
    walk, wanted = blending(bowl, clone_every=1000), 0.0
    for step in range(12):
        walk.step(0)
        wanted += (step + 1 - wanted) * 8 / (8 + step)
        assert walk.everyone[-1, 0] == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize(("prize", "end"), [(7.0, 7.0), (None, 0.0)])
def test_a_swarm_at_rest_makes_an_excursion_and_keeps_only_what_is_better(prize, end):
    walk = blending(lambda weight, _: ops.where(weight == 7, 1.0, -ops.abs(weight)))
    for _ in range(11):
        walk.step(0, sigma=0.0)
    for _ in range(7):
        walk.place(3, 4, prize or 5, 6)
        walk.step(0, sigma=0.0)
        assert walk.everyone[:, 0].tolist() == [3, 4, prize or 5, 6, 0]
    walk.step(0, sigma=0.0)
    assert walk.everyone[:, 0].tolist() == [end] * 5
    assert walk.swarm_state.blend[0].excursion.wait == (1 if prize else 2)


def test_a_reward_that_varies_from_batch_to_batch_starts_no_excursion():
    walk = blending(bowl, clone_every=2)
    for step in range(13):
        walk.step(step % 2, sigma=0.0)
        assert not walk.swarm_state.blend[0].excursion.left


def test_a_search_starts_around_the_models_values_and_a_given_range_holds():
    found = make_multiplier_ranges(Swarm(), 0.1, 0.01, searches=True)
    np.testing.assert_allclose(found.first, [[1 / 3, 1 / 30], [3, 30]], rtol=1e-6)
    given = make_multiplier_ranges(Swarm(sigma_range=(0.2, 0.4)), 0.1, 0.01, searches=True)
    assert given.first[:, 0].tolist() == given.bounds[:, 0].tolist() == [2, 4]
    assert (make_multiplier_ranges(Swarm(), 0.1, 0.01, searches=False).bounds == 1).all()


def test_the_default_swarm_recovers_from_a_rate_that_is_far_too_high_or_too_low():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16 * 300, 4)).astype("float32")
    y = x @ rng.normal(size=(4, 1)) + 0.1 * rng.normal(size=(len(x), 1))
    network = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    start, losses = network.get_weights(), {}
    for swarm in (None, Swarm()):
        for rate in (3.0, 3e-4):
            network.set_weights(start)
            model = ESModel(network, OpenES(population_size=4), swarm=swarm, seed=0)
            model.compile(keras.optimizers.Adam(rate), "mse", jit_compile=BACKEND == "jax")
            model.fit(x, y, 16, shuffle=False, verbose=0)
            losses[bool(swarm), rate] = model.evaluate(x, y, 4800, verbose=0)
    assert max(losses[True, 3.0], losses[True, 3e-4]) < 0.02  # the noise in y is 0.01
    assert min(losses[False, 3.0], losses[False, 3e-4]) > 0.2


def test_a_mean_stays_within_the_constraints_and_a_saved_swarm_resumes_exactly(tmp_path):
    network, swarm = small_network(kernel_constraint="unit_norm"), Swarm(walkers=3, clone_every=2)
    model = compiled(network, OpenES(population_size=2), swarm=swarm, optimizer="adam")
    model.fit(*regression_data(), epochs=3, shuffle=False, verbose=0)
    for layer in filter(lambda layer: layer.kernel.constraint, network.layers):
        np.testing.assert_allclose(np.linalg.norm(layer.kernel.numpy(), axis=0), 1, rtol=1e-5)
    model.save(tmp_path / "run.keras")
    again = keras.saving.load_model(tmp_path / "run.keras")
    for one in (model, again):
        one.fit(*regression_data(), epochs=3, shuffle=False, verbose=0)
    for got, wanted in zip(again.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_what_cannot_blend_is_refused():
    with pytest.raises(ValueError, match="needs a `clone_every`"):
        Swarm(cloning="blend", clone_every=None)
    with pytest.raises(ValueError, match="no chain of seeds"):
        ESModel(small_network(), RandomWalk(), swarm=Swarm(cloning="Blend"))
