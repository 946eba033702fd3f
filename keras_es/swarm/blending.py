"""The swarm in which related walkers pool what they have learnt.

Copying alone keeps the work of one walker. The mean of walkers in one basin keeps that of all, as
a population that many times larger would.
"""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
from keras import ops
from keras.backend import is_float_dtype

from keras_es.backends import backend
from keras_es.core import Batch, Harm, Report, State, StepInfo, Tensor, Tree, trees
from keras_es.sampling import noise
from keras_es.sampling.shaping import are_flat
from keras_es.swarm.copying import (
    SCORE,
    CopyingSwarm,
    SwarmState,
    Verdict,
    compare_walkers,
    living_mean,
    own_score,
    promoted,
    rated,
)


def parts_of(state: State) -> Tree:
    """All that decides what a walker predicts, as far as it can be averaged; and its maps."""
    return {
        "weights": state.weights,
        "buffers": {str(i): b for i, b in enumerate(state.buffers) if is_float_dtype(b.dtype)},
        "extras": {k: v for k, v in state.extras.items() if k in ("observations", "maps")},
    }


def with_parts(state: State, parts: Tree) -> State:
    buffers = [parts["buffers"].get(str(i), buffer) for i, buffer in enumerate(state.buffers)]
    return state._replace(weights=parts["weights"], buffers=buffers).with_extras(**parts["extras"])


def mean_of(stacks: Tree, members: Tensor) -> Tree:
    """Taken from one member, so that the mean of equal rows is exact."""
    first = ops.argmax(ops.cast(members, "int32"))

    def mean(stack: Tensor) -> Tensor:
        rows = ops.cast(stack, _wide(stack))
        start = ops.take(rows, first, axis=0)
        counted = ops.reshape(members, (-1,) + (1,) * len(start.shape))
        total = ops.sum(ops.where(counted, rows - start, 0.0), 0)
        return ops.cast(start + total / ops.sum(ops.cast(members, rows.dtype)), stack.dtype)

    return keras.tree.map_structure(mean, stacks)


def toward(old: Tree, new: Tree, share: Tensor) -> Tree:
    def moved(a: Tensor, b: Tensor) -> Tensor:
        start = ops.cast(a, dtype := _wide(a))
        return ops.cast(start + ops.cast(share, dtype) * (ops.cast(b, dtype) - start), a.dtype)

    return keras.tree.map_structure(moved, old, new)


def finite_rows(stacks: list[Tensor]) -> Tensor:
    rows = (ops.reshape(ops.isfinite(stack), (stack.shape[0], -1)) for stack in stacks)
    return ops.all(ops.stack([ops.all(row, 1) for row in rows]), 0)


def _wide(x: Tensor) -> str:
    return str(keras.backend.result_type(x.dtype, "float32"))


# The elite stands still if, in this many steps, its reward varies by this share of its gain so far.
_STEPS, _STILL = 10, 0.003
_LENGTH = 8  # in clonings
# The multipliers at the start run from a large rate, to jump a barrier, to a large sigma, to smooth
# it away.
_FIRST_WALKER, _LAST_WALKER = (1.0, 10.0), (100.0, 1.0)


class Excursion(NamedTuple):
    """Gets a swarm out of a local optimum.

    Walkers that choose their own step sizes shrink them until they sit in the nearest optimum. Once
    the elite's reward stands still, they leave it, each alone, with large steps that shrink again.
    Noise in the reward hides such a standstill, so this seldom happens on minibatches.
    """

    left: Tensor  # clonings until the walkers return; 0 while they are at home
    wait: Tensor  # clonings until they may leave again
    pause: Tensor  # the last such wait. It doubles with each excursion that finds nothing.
    start: Tensor  # the elite's first reward
    steps: Tensor  # for which it has been watched
    least: Tensor  # its gain on the first reward, in those steps
    most: Tensor

    @classmethod
    def first(cls, reward: Tensor) -> "Excursion":
        zero = ops.zeros_like(reward)
        return cls(zero, zero, zero + 1, reward, zero, zero, zero)

    @property
    def is_away(self) -> Tensor:
        return self.left > 0

    def noting(self, reward: Tensor, remainder: Tensor, afresh: Tensor) -> "Excursion":
        gain = reward - self.start + remainder
        noted = self._replace(
            steps=self.steps + 1,
            least=ops.minimum(self.least, gain),
            most=ops.maximum(self.most, gain),
        )
        afresh = ops.logical_or(afresh, ops.logical_not(ops.isfinite(self.start)))
        return trees.select(afresh, Excursion.first(reward), noted)

    def after_cloning(self, related: Tensor) -> "Excursion":
        """At home. The walkers leave if they have come to rest in one basin."""
        is_known = self.steps >= _STEPS
        is_still = self.most - self.least <= _STILL * ops.abs(self.most)
        leaves = ops.all(ops.stack([related, is_known, is_still, self.wait <= 0]))
        left = _LENGTH * ops.cast(leaves, self.left.dtype)
        after = self._replace(left=left, wait=ops.maximum(self.wait - 1, 0.0))
        return trees.select(is_known, after._unseen(), after)

    def after_round(self, has_found: Tensor) -> "Excursion":
        """Away, where a cloning would have been. `has_found` counts only at the return."""
        pause = ops.where(self.left > 1, self.pause, ops.where(has_found, 1.0, 2 * self.pause))
        return self._replace(left=self.left - 1, wait=pause, pause=pause)._unseen()

    def sizes(self, own: Tensor, passed: Tensor) -> Tensor:
        """The walkers' multipliers, once this share of the time between two clonings has passed."""
        far = ops.array(np.geomspace(_FIRST_WALKER, _LAST_WALKER, own.shape[0]), own.dtype)
        power = ops.sqrt(ops.maximum(self.left - passed, 0.0) / _LENGTH)
        return own * ops.power(far / own, power)

    def _unseen(self) -> "Excursion":
        endless = ops.full_like(self.most, np.finfo("float32").max)
        return self._replace(steps=0 * self.steps, least=endless, most=-endless)


class Blend(NamedTuple):
    """What the last cloning has found, for the steps until the next."""

    members: Tensor  # 1 for each walker whose mean the elite follows; else 0
    age: Tensor  # the number of steps for which it has followed such a mean
    diversity: Tensor
    excursion: Excursion


# A walker is left out of the mean if it trails the best this many times as far as the walker does
# that closes the best third. Chance seldom does that, and a step that was far too large does.
_FURTHEST_BEHIND = 12.0
# The elite is a running mean over about this share of the steps so far. It serves as a decay of
# the learning rate would, but needs no plan of how long the run is.
_AVERAGED_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class BlendingSwarm(CopyingSwarm):
    """Walkers are judged before they move, so on a batch that they have not just learnt from."""

    clone_every: int

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        elite, swarm = self._take_up(state.without("swarm"), state.extras["swarm"])
        count, step = self.settings.walkers, ops.cast(info.step, "int")
        verdict, metrics = self._judge(elite, batch, noise.fold_in(info.key, SCORE))
        passed, afresh = step % self.clone_every, swarm.seen == 0
        due = ops.logical_and(passed == 0, ops.logical_not(afresh))
        is_near = passed > self.clone_every - self.settings.reward_batches
        judges = ops.any(ops.stack([due, is_near, afresh]))
        excursion = swarm.blend[0].excursion.noting(verdict.reward, verdict.remainder, afresh)
        blends = ops.logical_and(due, ops.logical_not(excursion.is_away))
        sources, heir = trees.to_tensors((np.arange(count, dtype="uint32"), np.uint32(count)))
        before = elite, _noting(swarm._replace(sources=sources, heir=heir), excursion=excursion)
        elite, swarm = ops.cond(
            judges, lambda: self._judged(*before, verdict, due, batch, info), lambda: before
        )

        excursion, own = swarm.blend[0].excursion, swarm.sizes[:-1]
        sizes = excursion.sizes(own, ops.cast(passed, own.dtype) / self.clone_every)
        sizes = ops.minimum(ops.maximum(sizes, swarm.bounds[0]), swarm.bounds[1])
        walkers, moves = self._move(swarm, batch, info, lambda walker, _: walker, sizes / own)
        swarm = swarm._replace(walkers=walkers, moves=swarm.moves + np.uint32(1))
        sound = finite_rows(walkers.weights)
        leader = ops.argmax(ops.where(sound, swarm.ranking[:-1], -np.inf))
        elite, swarm = self._following(elite, swarm, sound, leader)
        rewards = ops.concatenate([swarm.scored[:-1, 1], ops.reshape(verdict.reward, (1,))])
        swarm = swarm._replace(
            scored=trees.append(swarm.scored[:-1], ops.stack([verdict.score, verdict.reward]))
        )
        alive = ops.logical_and(sound, ops.isfinite(swarm.rewards[:-1]))
        passes = 1 + count * ops.cast(judges, "int") + ops.cast(blends, "int")
        report = Report(
            metrics,
            ops.take(moves.scores, leader, axis=0) if moves.scores.shape[1] else rewards,
            ops.logical_or(ops.any(ops.logical_and(alive, moves.applied)), excursion.is_away),
            moves.passes + ops.cast(passes, "uint32"),
            self._means(swarm, rewards, swarm.blend[0].diversity, due, batch),
            self._latest(elite, swarm, info) | trees.take(moves.logs, leader),
            Harm(ops.where(excursion.is_away, 0.0, moves.excess), moves.in_steps),
            ops.take(moves.is_flat, leader) if moves.scores.shape[1] else are_flat(rewards),
            own_score(verdict),
        )
        return elite.with_extras(swarm=swarm._replace(shown=elite._replace(extras={}))), report

    def _first_state(self, elite: State) -> SwarmState:
        """Until they are judged, only the walkers with the lower rates are trusted."""
        swarm = super()._first_state(elite)
        rates = ops.convert_to_numpy(swarm.sizes)[:-1, 1]
        members = ops.cast(rates <= np.median(rates), swarm.rewards.dtype)
        zero = ops.zeros(())
        return swarm._replace(blend=[Blend(members, zero, zero, Excursion.first(zero))])

    def _judged(
        self,
        elite: State,
        swarm: SwarmState,
        verdict: Verdict,
        due: Tensor,
        batch: Batch,
        info: StepInfo,
    ) -> tuple[State, SwarmState]:
        """With this batch counted in the rewards, and after the cloning if one is `due`."""
        key = noise.fold_in(info.key, SCORE)
        verdicts = backend.map_rows(lambda one: self._judge(one, batch, key)[0], swarm.walkers)
        verdicts = compare_walkers(trees.append(verdicts, verdict))
        swarm = rated(swarm, verdicts, batch, self.settings.reward_batches)

        def cloned() -> tuple[State, SwarmState]:
            return ops.cond(
                swarm.blend[0].excursion.is_away,
                lambda: _after_round(elite, swarm),
                lambda: self._blended(elite, swarm, verdicts, batch, info),
            )

        return ops.cond(due, cloned, lambda: (elite, swarm))

    def _blended(
        self, elite: State, swarm: SwarmState, verdicts: Verdict, batch: Batch, info: StepInfo
    ) -> tuple[State, SwarmState]:
        """Walkers clone by the fractal rule. If they are related, all then take their mean."""
        count, gaps = self.settings.walkers, -swarm.ranking[:-1]
        gaps -= ops.min(gaps)
        limit = _FURTHEST_BEHIND * ops.sort(gaps)[max(1, (count - 1) // 3)]
        near = ops.logical_and(ops.isfinite(gaps), gaps <= limit)
        mean = self._constrained(mean_of(parts_of(swarm.walkers), near))
        centre = with_parts(trees.take(swarm.walkers, ops.argmax(swarm.ranking[:-1])), mean)
        own = self._judge(centre, batch, noise.fold_in(info.key, SCORE))[0]
        # In one basin the mean does no worse than its walkers on average. Whatever luck a walker
        # has on this batch is, to first order, in both sides of that comparison.
        both = compare_walkers(trees.append(verdicts, own))
        leads = (both.reward[-1] - both.reward[:-1]) + (both.remainder[-1] - both.remainder[:-1])
        members = ops.concatenate([near, ops.zeros((1,), "bool")])
        related = living_mean(leads, members) >= 0

        rows = ops.arange(count + 1, dtype="int32")
        elite, swarm, rows = trees.select(related, (elite, swarm, rows), promoted(elite, swarm))
        alive = ops.where(related, members, ops.isfinite(swarm.rewards))
        found = self._compared(elite, swarm, trees.take(verdicts.behavior, rows), alive, info)
        swarm = self._clone(elite, swarm, found, batch, info)
        pooled = with_parts(swarm.walkers, trees.repeat(mean, count))
        typical = ops.exp(ops.mean(ops.log(swarm.sizes[:-1]), 0))
        swarm = swarm._replace(
            walkers=trees.select(related, pooled, swarm.walkers),
            sizes=ops.where(related, trees.append(swarm.sizes[:-1], typical), swarm.sizes),
        )
        excursion = swarm.blend[0].excursion.after_cloning(related)
        follows = ops.cast(ops.logical_and(related, excursion.left == 0), typical.dtype)
        return elite, _noting(
            swarm,
            members=follows * ops.ones((count,)),
            age=follows * swarm.blend[0].age,
            diversity=living_mean(found.distances, alive),
            excursion=excursion,
        )

    def _following(
        self, elite: State, swarm: SwarmState, sound: Tensor, leader: Tensor
    ) -> tuple[State, SwarmState]:
        """The elite moves toward the members' mean, and takes the rest from the leading walker."""
        (blend,) = swarm.blend
        members = ops.logical_and(blend.members > 0, sound)
        share, follows = 1 / (1 + _AVERAGED_SHARE * blend.age), ops.any(members)
        old, mean = parts_of(elite), mean_of(parts_of(swarm.walkers), members)
        moved = trees.select(follows, self._constrained(toward(old, mean, share)), old)
        # It keeps the optimizer's state too, for walkers that come back with nothing.
        rest = trees.select(blend.excursion.is_away, elite, trees.take(swarm.walkers, leader))
        age = blend.age + ops.cast(follows, blend.age.dtype)
        return with_parts(rest, moved), _noting(swarm, age=age)

    def _constrained(self, parts: Tree) -> Tree:
        return parts | {"weights": self.walker.source.pure.constrain(parts["weights"])}


def _after_round(elite: State, swarm: SwarmState) -> tuple[State, SwarmState]:
    """Of an excursion. At its end, all start again from the best of the walkers and the elite."""
    excursion, count = swarm.blend[0].excursion, swarm.sources.shape[0]
    best, home, _ = promoted(elite, swarm)
    rows = ops.full((count + 1,), count, "int32")
    home = home.with_rows(rows)._replace(
        walkers=trees.repeat(best, count),
        sizes=swarm.sizes,
        sources=ops.cast(rows[:-1], "uint32"),
        copy_owed=swarm.copy_owed,
    )
    home = _noting(home, members=ops.ones((count,)))
    elite, swarm = trees.select(excursion.left == 1, (best, home), (elite, swarm))
    return elite, _noting(swarm, excursion=excursion.after_round(home.heir != np.uint32(count)))


def _noting(swarm: SwarmState, **changes: Tree) -> SwarmState:
    return swarm._replace(blend=[swarm.blend[0]._replace(**changes)])
