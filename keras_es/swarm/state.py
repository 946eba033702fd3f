"""What a swarm remembers between steps, and the changes to it that run no network.

A state's own weights and extras are the elite's. Its extra `swarm` is the `SwarmState`, in which
the moving walkers are a stack of such states.
"""

from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Key, State, Tensor, Tree, trees
from keras_es.swarm.cloning import draw_companions
from keras_es.swarm.multipliers import Ranges, spread_evenly
from keras_es.swarm.settings import Swarm
from keras_es.swarm.verdicts import Verdict


class SwarmState(NamedTuple):
    """The fields' names are part of the file format, and so are the lists of at most one item."""

    walkers: State  # those that move, stacked
    past: list[State]  # empty, or one stack of remembered walkers, the oldest first
    shown: State  # what the last step left in the model's variables, to tell a user's change by

    # These four have a row for each walker, with the elite last. A clone takes its source's.
    sizes: Tensor  # (walkers + 1, 2): multipliers on sigma and on the learning rate
    rewards: Tensor  # running means; NaN for the dead
    remainders: Tensor  # what rounding has taken from the rewards
    moves: Tensor  # uint32: the steps made by the walker and its ancestors

    bounds: Tensor  # (2, 2): of `sizes`
    seen: Tensor  # the number of examples behind `rewards`
    largest_batch: Tensor
    copy_owed: Tensor  # 1 if the elite has changed since the last cloning

    # These three record the last step, for the lineage.
    scored: Tensor  # (walkers + 1, 2): each walker's score and reward, before any cloning
    heir: Tensor  # uint32: the index that the elite came from
    sources: Tensor  # (walkers,) of uint32: the index that each moving walker came from

    blend: list[Tree]  # one `Blend`; empty where walkers only copy

    def take_rows(self, rows: Tensor) -> "SwarmState":
        """Gives each walker, and the elite, the multipliers and the record of the one in `rows`."""
        return self._replace(
            sizes=trees.take(self.sizes, rows),
            rewards=trees.take(self.rewards, rows),
            remainders=trees.take(self.remainders, rows),
            moves=trees.take(self.moves, rows),
        )

    @property
    def ranking(self) -> Tensor:
        """The rewards less the best, so that an offset rounds nothing away. The dead get -inf."""
        alive = ops.isfinite(self.rewards)
        best = ops.max(ops.where(alive, self.rewards, -np.inf))
        gaps = self.rewards - best + self.remainders
        return ops.where(alive, ops.maximum(gaps, np.finfo("float32").min), -np.inf)


class EliteAndSwarm(NamedTuple):
    """A whole state, taken apart for the length of a step."""

    elite: State
    swarm: SwarmState

    def join(self) -> State:
        """The whole state, which notes what the model's variables are about to show."""
        shown = self.elite._replace(extras={})
        return self.elite.with_extras(swarm=self.swarm._replace(shown=shown))


def make_first_state(start: State, settings: Swarm, ranges: Ranges) -> SwarmState:
    """A swarm in which every walker, and every remembered one, is a copy of `start`."""
    count = settings.walkers
    past = []
    if settings.memory:
        past.append(trees.repeat(start._replace(slots=[]), settings.memory))
    first = SwarmState(
        walkers=trees.repeat(start, count),
        past=past,
        shown=start._replace(extras={}),
        sizes=spread_evenly(ranges.first, count),
        rewards=ops.zeros((count + 1,)),
        remainders=ops.zeros((count + 1,)),
        moves=np.zeros(count + 1, "uint32"),
        bounds=ranges.bounds,
        seen=ops.zeros(()),
        largest_batch=ops.zeros(()),
        copy_owed=ops.zeros(()),
        scored=ops.zeros((count + 1, 2)),
        heir=np.uint32(count),
        sources=np.arange(count, dtype="uint32"),
        blend=[],
    )
    return trees.to_tensors(first)


def adopt_user_changes(state: State, adopt: Callable[[State], State]) -> EliteAndSwarm:
    """Takes a state apart. All walkers take over what a user or a callback has set in it.

    New weights or buffers restart every walker from them, and `adopt` makes the extras suit them.
    A new value in a slot of the optimizer replaces only that slot.
    """
    given = state.without("swarm")
    swarm: SwarmState = state.extras["swarm"]
    shown = swarm.shown
    restarts = trees.differ(given.weights + given.buffers, shown.weights + shown.buffers)
    slot_pairs = zip(given.slots, shown.slots, strict=False)
    slots_changed = [trees.differ(new, old) for new, old in slot_pairs]

    def apply_changes() -> EliteAndSwarm:
        with_old_network = given._replace(weights=shown.weights, buffers=shown.buffers)
        elite = trees.select(restarts, adopt(given), with_old_network)
        copies = trees.repeat(elite, swarm.sources.shape[0])
        slots = []
        for changed, new, old in zip(
            slots_changed, copies.slots, swarm.walkers.slots, strict=False
        ):
            slots.append(trees.select(changed, new, old))
        walkers = trees.select(restarts, copies, swarm.walkers._replace(slots=slots))
        seen = ops.where(restarts, 0.0, swarm.seen)
        return EliteAndSwarm(elite, swarm._replace(walkers=walkers, seen=seen))

    def keep() -> EliteAndSwarm:
        return EliteAndSwarm(shown._replace(extras=given.extras), swarm)

    has_changes = ops.any(ops.stack([restarts, *slots_changed]))
    return ops.cond(has_changes, apply_changes, keep)


def update_rewards(swarm: SwarmState, verdicts: Verdict, batch: Batch, batches: int) -> SwarmState:
    """Counts this minibatch in the rewards, which are running means over about so many `batches`.

    It counts by its size, since an epoch's last may be tiny. A batch whose examples fail for every
    walker says nothing of any, and kills none that is sound.
    """
    size = ops.cast(batch.size, swarm.seen.dtype)
    largest_batch = ops.maximum(swarm.largest_batch, size)
    seen = ops.minimum(swarm.seen + size, batches * largest_batch)

    # A compensated sum: what rounding takes from a mean is kept as its remainder.
    difference = (verdicts.reward - swarm.rewards) + (verdicts.remainder - swarm.remainders)
    change = swarm.remainders + size / seen * difference
    means = swarm.rewards + change
    remainders = change - (means - swarm.rewards)

    starts_afresh = ops.logical_or(size == seen, ops.logical_not(ops.isfinite(swarm.rewards)))
    rewards = ops.where(starts_afresh, verdicts.reward, means)
    counted = swarm._replace(
        rewards=rewards,
        remainders=ops.where(starts_afresh, verdicts.remainder, remainders),
        seen=seen,
        largest_batch=largest_batch,
        scored=ops.stack([verdicts.score, rewards], 1),
    )
    if not verdicts.outcomes:
        return counted
    all_failed = ops.logical_not(ops.any(verdicts.outcomes.succeeded))
    earlier_rewards = ops.where(verdicts.is_sound, swarm.rewards, np.nan)
    uncounted = swarm._replace(rewards=earlier_rewards, scored=counted.scored)
    return trees.select(all_failed, uncounted, counted)


class Promotion(NamedTuple):
    """A swarm whose elite is its best walker so far."""

    elite: State
    swarm: SwarmState
    rows: Tensor  # (walkers + 1,): the index that each walker, and the elite, had before


def promote_best(elite: State, swarm: SwarmState) -> Promotion:
    """If the best walker beats the elite, the elite becomes a copy of it."""
    count = swarm.sources.shape[0]
    ranking = swarm.ranking
    leader = ops.cast(ops.argmax(ranking[:-1]), "int32")
    beats_elite = ops.take(ranking, leader) > ranking[-1]
    heir = ops.where(beats_elite, leader, count)
    rows = ops.concatenate([ops.arange(count, dtype="int32"), ops.reshape(heir, (1,))])
    swarm = swarm.take_rows(rows)._replace(
        heir=ops.cast(heir, "uint32"), copy_owed=ops.where(beats_elite, 1.0, swarm.copy_owed)
    )
    elite = trees.select(beats_elite, trees.take(swarm.walkers, leader), elite)
    return Promotion(elite, swarm, rows)


def remember_walker(swarm: SwarmState, everyone: State, alive: Tensor, key: Key) -> SwarmState:
    """A living walker, drawn from the stack `everyone`, replaces the oldest remembered one."""
    drawn = draw_companions(key, alive)[-1]
    newest = trees.take(everyone._replace(slots=[]), drawn)
    younger = keras.tree.map_structure(lambda stack: stack[1:], swarm.past[0])
    return swarm._replace(past=[trees.append(younger, newest)])


def average_living(values: Tensor, alive: Tensor) -> Tensor:
    """The mean of `values`, of shape (walkers + 1,), over the living walkers but the elite."""
    total = ops.sum(ops.where(alive[:-1], values[:-1], 0.0))
    return total / ops.sum(ops.cast(alive[:-1], values.dtype))
