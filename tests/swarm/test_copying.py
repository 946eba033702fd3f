"""The swarm's step, over a fake walker and a fake pass: there is no network and no trace."""

import contextlib
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import ops

from keras_es import Swarm
from keras_es.backends import backend
from keras_es.core import Batch, Clean, Report, State, StepInfo, trees
from keras_es.sampling import noise
from keras_es.swarm import cloning
from keras_es.swarm.copying import CopyingSwarm
from keras_es.swarm.layout import WalkerLayout
from keras_es.swarm.multipliers import make_multiplier_ranges
from tests.helpers import BACKEND, assert_identical

WALKERS = 3
ELITE = WALKERS


class Drifting:
    """Adds sigma to the one weight, and notes its draw in every other part of the state."""

    calls = 0

    def __init__(self, run):
        self.source = SimpleNamespace(run=run, pure=SimpleNamespace(constrain=list))

    def adopt(self, state):
        return state

    def learning_rate(self):
        return ops.ones(())

    def update(self, state, batch, info):
        self.calls += 1
        draw = noise.uniform(info.key, (1,))
        moved = State([state.weights[0] + info.sigma], [draw], [draw], {"draw": draw})
        return moved, Report([], ops.zeros((0,)), ops.array(True), np.uint32(5))


def run(state, batch, key):
    """The score is minus the distance from the weight to the batch's mean."""
    weight = state.weights[0]
    clean = Clean(-ops.abs(weight[0] - ops.mean(batch.x)), weight, [])
    return SimpleNamespace(result=clean, observed=lambda state: state)


class Walkers:
    """A swarm whose walkers start at 0, and its state."""

    def __init__(self, kind=CopyingSwarm, run=run, batch_parts=1, **settings):
        swarm = Swarm(**{"walkers": WALKERS, "clone_every": None} | settings)
        distance, ranges = (
            cloning.DISTANCES["predictions"],
            make_multiplier_ranges(swarm, 1.0, 1.0, False),
        )
        layout = WalkerLayout(batch_parts)
        self.swarm = kind(Drifting(run), swarm, swarm.clone_every, distance, ranges, layout)
        start = State(*([ops.zeros((1,))] for _ in range(3)), {"draw": ops.zeros((1,))})
        self.state, self.steps = self.swarm.init(start, lambda name, first: first), 0

    def arguments(self, target, size=4, sigma=1.0):
        key = noise.fold_in(noise.key_of(0), self.steps)
        info = StepInfo(ops.array(self.steps, "uint32"), key, ops.array(sigma))
        return self.state, Batch(ops.full((size,), float(target))), info

    def step(self, *arguments, **options):
        with untraced():
            self.state, report = self.swarm.step(*self.arguments(*arguments, **options))
        self.steps += 1
        return report

    @property
    def swarm_state(self):
        return trees.to_numpy(self.state.extras["swarm"])

    @property
    def everyone(self):
        """A row for each walker and the elite: weight, buffer, slot and memory."""
        stacks = trees.append(self.state.extras["swarm"].walkers, self.state.without("swarm"))
        return np.hstack(keras.tree.flatten(trees.to_numpy(stacks)))

    def place(self, *weights):
        swarm_state = self.state.extras["swarm"]
        walkers = swarm_state.walkers._replace(weights=[ops.array(weights, "float32")[:, None]])
        self.state = self.state.with_extras(swarm=swarm_state._replace(walkers=walkers))


def untraced():
    if BACKEND != "jax":
        return contextlib.nullcontext()
    import jax

    return jax.disable_jit()


def test_each_walker_moves_by_its_own_sigma_and_the_best_so_far_is_the_elite():
    walk = Walkers(sigma_range=(1, 4))
    sigmas = walk.swarm_state.sizes[:-1, 0]
    np.testing.assert_allclose(sorted(sigmas), [1, 2, 4])
    # The walkers are at 1, 2 and 4, then 2, 4 and 8, then 3, 6 and 12.
    for step, elite in enumerate([4, 8, 8], 1):
        report = walk.step(8.5)
        np.testing.assert_allclose(walk.everyone[:, 0], [*(step * sigmas), elite])
        assert float(report.means["swarm_best_reward"][0]) == -abs(elite - 8.5)
        wanted = -np.mean(abs(step * sigmas - 8.5))
        assert float(report.means["swarm_mean_reward"][0]) == pytest.approx(wanted)
        assert float(report.latest["swarm_sigma"]) == pytest.approx(4)
        assert walk.swarm_state.moves.tolist() == [step] * WALKERS + [min(step, 2)]
        assert int(report.passes) == WALKERS * 5 + WALKERS + 1


def test_a_clone_takes_everything_from_its_source_and_then_parts_ways():
    walk = Walkers(clone_every=2, sigma_range=(1, 4), jitter=1)
    walk.step(0)
    assert walk.swarm_state.sources.tolist() == [0, 1, 2]
    walk.place(np.nan, np.inf, 1)  # so the first two must clone the third or the elite
    before = walk.swarm_state.sizes
    report = walk.step(0)
    sources = walk.swarm_state.sources
    assert set(sources[:2]) <= {2, ELITE}
    assert float(report.means["swarm_clone_rate"][0]) == pytest.approx(np.mean(sources != range(3)))
    np.testing.assert_allclose(walk.swarm_state.sizes[:-1], before[sources])
    # The same steps with no cloning show what each source held.
    alone = Walkers(sigma_range=(1, 4))
    alone.step(0)
    alone.place(np.nan, np.inf, 1)
    alone.step(0)
    assert_identical(walk.everyone[:-1], alone.everyone[sources])
    walk.step(0)
    assert len(set(walk.everyone[:-1, 1])) == WALKERS


def test_a_new_elite_replaces_the_worst_walker_once():
    walk = Walkers(clone_every=1, balance=0, distance=None)  # no walker has cause to clone
    walk.place(1, 5, 9)
    walk.step(6, sigma=0.0)
    assert (walk.swarm_state.heir, walk.swarm_state.sources.tolist()) == (1, [ELITE, 1, 2])
    walk.step(6, sigma=0.0)
    assert (walk.swarm_state.heir, walk.swarm_state.sources.tolist()) == (ELITE, [0, 1, 2])
    assert walk.everyone[:, 0].tolist() == [5, 5, 9, 5]


def test_the_elite_is_rescored_and_a_tiny_last_batch_counts_by_its_size():
    walk = Walkers()
    walk.step(-2, size=16)
    walk.step(-10, size=1)
    assert walk.swarm_state.rewards[ELITE] == pytest.approx((15 * -2 - 10) / 16)
    walk.step(-3, size=16)
    assert walk.swarm_state.rewards[ELITE] == -3


def test_rewards_are_running_means_over_reward_batches():
    walk = Walkers(reward_batches=2)
    for target, wanted in ((-2, -2), (-4, -3), (-9, -6)):
        walk.step(target)
        assert walk.swarm_state.rewards[ELITE] == wanted


def test_the_memory_holds_one_living_walker_from_each_of_the_last_clonings():
    walk = Walkers(clone_every=1, memory=2)
    for weight, wanted in ((3, [0, 3]), (4, [3, 4]), (5, [4, 5])):
        walk.place(np.nan, weight, np.nan)
        walk.step(0, sigma=0.0)
        assert walk.swarm_state.past[0].weights[0].ravel().tolist() == wanted


def test_weights_that_the_user_sets_restart_all_and_a_slot_moves_none():
    walk = Walkers()
    walk.place(1, 2, 3)
    walk.state = walk.state._replace(slots=[ops.full((1,), 7.0)])
    walk.step(0, sigma=0.0)
    assert walk.everyone[:, 0].tolist() == [1, 2, 3, 0]
    assert walk.everyone[ELITE, 2] == 7
    walk.state = walk.state._replace(weights=[ops.full((1,), 9.0)])
    walk.step(0)
    assert walk.everyone[:, 0].tolist() == [10, 10, 10, 9]


def test_the_most_walkers_share_one_trace_and_fit_in_memory():
    walk = Walkers(walkers=100_000, clone_every=1)  # a table of pairs would take 40 GB
    step = backend.compile_pure(lambda *given: walk.swarm.step(*given, info)[0])
    *arguments, info = walk.arguments(1)
    walk.state = backend.fused(lambda: step(*arguments))
    assert walk.swarm.walker.calls == 1
    assert (walk.everyone[:, 0] == 1).all()
