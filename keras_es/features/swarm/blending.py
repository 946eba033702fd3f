"""The swarm in which related walkers pool what they have learnt.

Copying alone keeps the work of one walker. The mean of walkers in one basin keeps that of all, as
a population that many times larger would.
"""

import dataclasses

import keras
import numpy as np
from keras import ops
from keras.backend import is_float_dtype

from keras_es.backends import backend
from keras_es.core import noise, trees
from keras_es.core.protocols import Report
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree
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
        wait = self.clone_every - 1 - (step + self.clone_every - 1) % self.clone_every
        judges = ops.logical_or(wait < self.settings.reward_batches, swarm.seen == 0)
        due = ops.logical_and(wait == 0, swarm.seen > 0)
        unchanged = trees.to_tensors((np.arange(count, dtype="uint32"), np.uint32(count)))
        before = elite, swarm._replace(sources=unchanged[0], heir=unchanged[1])
        elite, swarm = ops.cond(
            judges, lambda: self._judged(*before, verdict, due, batch, info), lambda: before
        )

        walkers, moves = self._move(swarm, batch, info, lambda walker, _: walker)
        swarm = swarm._replace(walkers=walkers, moves=swarm.moves + np.uint32(1))
        sound = _finite_rows(walkers.weights)
        leader = ops.argmax(ops.where(sound, swarm.ranking[:-1], -np.inf))
        elite, swarm = self._following(elite, swarm, sound, leader)
        rewards = ops.concatenate([swarm.scored[:-1, 1], ops.reshape(verdict.reward, (1,))])
        swarm = swarm._replace(
            scored=trees.append(swarm.scored[:-1], ops.stack([verdict.score, verdict.reward]))
        )
        alive = ops.logical_and(sound, ops.isfinite(swarm.rewards[:-1]))
        passes = 1 + count * ops.cast(judges, "int") + ops.cast(due, "int")
        report = Report(
            metrics,
            ops.take(moves.scores, leader, axis=0) if moves.scores.shape[1] else rewards,
            ops.any(ops.logical_and(alive, moves.applied)),
            moves.passes + ops.cast(passes, "uint32"),
            self._means(swarm, rewards, swarm.blend[0].diversity, due, batch),
            self._latest(elite, swarm, info),
        )
        return elite.with_extras(swarm=swarm._replace(shown=elite._replace(extras={}))), report

    def _first_state(self, elite: State) -> SwarmState:
        """Until they are judged, only the walkers with the lower rates are trusted."""
        swarm = super()._first_state(elite)
        rates = ops.convert_to_numpy(swarm.sizes)[:-1, 1]
        members = ops.cast(rates <= np.median(rates), swarm.rewards.dtype)
        return swarm._replace(blend=[Blend(members, ops.zeros(()), ops.zeros(()))])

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
        return ops.cond(
            due, lambda: self._blended(elite, swarm, verdicts, batch, info), lambda: (elite, swarm)
        )

    def _blended(
        self, elite: State, swarm: SwarmState, verdicts: Verdict, batch: Batch, info: StepInfo
    ) -> tuple[State, SwarmState]:
        """Walkers clone by the fractal rule. If they are related, all then take their mean."""
        count, gaps = self.settings.walkers, -swarm.ranking[:-1]
        gaps -= ops.min(gaps)
        limit = _FURTHEST_BEHIND * ops.sort(gaps)[max(1, (count - 1) // 3)]
        near = ops.logical_and(ops.isfinite(gaps), gaps <= limit)
        mean = self._constrained(_mean(_blendable(swarm.walkers), near))
        centre = _with_blendable(trees.take(swarm.walkers, ops.argmax(swarm.ranking[:-1])), mean)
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
        pooled = _with_blendable(swarm.walkers, trees.repeat(mean, count))
        typical = ops.exp(ops.mean(ops.log(swarm.sizes[:-1]), 0))
        flag = ops.cast(related, typical.dtype)
        return elite, swarm._replace(
            walkers=trees.select(related, pooled, swarm.walkers),
            sizes=ops.where(related, trees.append(swarm.sizes[:-1], typical), swarm.sizes),
            blend=[
                Blend(
                    flag * ops.ones((count,)),
                    flag * swarm.blend[0].age,
                    living_mean(found.distances, alive),
                )
            ],
        )

    def _following(
        self, elite: State, swarm: SwarmState, sound: Tensor, leader: Tensor
    ) -> tuple[State, SwarmState]:
        """The elite moves toward the members' mean, and takes the rest from the leading walker."""
        (blend,) = swarm.blend
        members = ops.logical_and(blend.members > 0, sound)
        share, follows = 1 / (1 + _AVERAGED_SHARE * blend.age), ops.any(members)

        def toward(old: Tensor, new: Tensor) -> Tensor:
            start = ops.cast(old, dtype := _wide(old))
            moved = start + ops.cast(share, dtype) * (ops.cast(new, dtype) - start)
            return ops.cast(moved, old.dtype)

        old, mean = _blendable(elite), _mean(_blendable(swarm.walkers), members)
        moved = self._constrained(keras.tree.map_structure(toward, old, mean))
        elite = _with_blendable(
            trees.take(swarm.walkers, leader), trees.select(follows, moved, old)
        )
        age = blend.age + ops.cast(follows, blend.age.dtype)
        return elite, swarm._replace(blend=[blend._replace(age=age)])

    def _constrained(self, parts: Tree) -> Tree:
        return parts | {"weights": self.context.constrain(parts["weights"])}


def _blendable(state: State) -> Tree:
    """All that decides what a walker predicts, as far as it can be averaged."""
    return {
        "weights": state.weights,
        "buffers": {str(i): b for i, b in enumerate(state.buffers) if is_float_dtype(b.dtype)},
        "extras": {name: part for name, part in state.extras.items() if name == "observations"},
    }


def _with_blendable(state: State, parts: Tree) -> State:
    buffers = [parts["buffers"].get(str(i), buffer) for i, buffer in enumerate(state.buffers)]
    return state._replace(weights=parts["weights"], buffers=buffers).with_extras(**parts["extras"])


def _mean(stacks: Tree, members: Tensor) -> Tree:
    """Taken from one member, so that the mean of equal rows is exact."""
    first = ops.argmax(ops.cast(members, "int32"))

    def mean(stack: Tensor) -> Tensor:
        rows = ops.cast(stack, _wide(stack))
        start = ops.take(rows, first, axis=0)
        counted = ops.reshape(members, (-1,) + (1,) * len(start.shape))
        total = ops.sum(ops.where(counted, rows - start, 0.0), 0)
        return ops.cast(start + total / ops.sum(ops.cast(members, rows.dtype)), stack.dtype)

    return keras.tree.map_structure(mean, stacks)


def _finite_rows(stacks: list[Tensor]) -> Tensor:
    rows = (ops.reshape(ops.isfinite(stack), (stack.shape[0], -1)) for stack in stacks)
    return ops.all(ops.stack([ops.all(row, 1) for row in rows]), 0)


def _wide(x: Tensor) -> str:
    return str(keras.backend.result_type(x.dtype, "float32"))
