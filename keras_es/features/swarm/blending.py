"""The swarm in which related walkers pool what they have learnt.

Copying alone keeps the work of one walker. The mean of walkers in one basin keeps that of all, as
a population that many times larger would.
"""

import dataclasses

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import harm, noise, trees
from keras_es.core.protocols import Report
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree
from keras_es.features.swarm.excursions import Excursion
from keras_es.features.swarm.means import finite_rows, mean_of, parts_of, toward, with_parts
from keras_es.features.swarm.state import (
    Blend,
    SwarmState,
    Verdict,
    living_mean,
    promoted,
    rated,
)
from keras_es.features.swarm.stepper import SCORE, SwarmStepper

# A walker is left out of the mean if it trails the best this many times as far as the walker does
# that closes the best third. Chance seldom does that, and a step that was far too large does.
_FURTHEST_BEHIND = 12.0
# The elite is a running mean over about this share of the steps so far. It serves as a decay of
# the learning rate would, but needs no plan of how long the run is.
_AVERAGED_SHARE = 1 / 8


@dataclasses.dataclass(frozen=True)
class BlendingStepper(SwarmStepper):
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
            self._latest(elite, swarm, info),
            harm.Harm(ops.where(excursion.is_away, 0.0, moves.excess)),
            moves.has_slopes,
            verdict.reward,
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
        verdicts = trees.append(verdicts, verdict)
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
        leads = (own.reward - verdicts.reward) + (own.remainder - verdicts.remainder)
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
        return parts | {"weights": self.context.constrain(parts["weights"])}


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
