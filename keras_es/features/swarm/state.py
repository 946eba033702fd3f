"""What the swarm remembers between steps. The names of the fields are part of the file format."""

from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import trees
from keras_es.core.types import Batch, State, Tensor, Tree
from keras_es.features.swarm import step_sizes
from keras_es.features.swarm.excursions import Excursion
from keras_es.features.swarm.settings import Swarm


class Verdict(NamedTuple):
    """How one walker did on a step's data."""

    score: Tensor  # by the objective of the moves
    reward: Tensor  # NaN if it is dead
    remainder: Tensor  # what rounding has taken from the reward
    behavior: Tree


class Blend(NamedTuple):
    """What the last cloning has found, for the steps until the next."""

    members: Tensor  # 1 for each walker whose mean the elite follows; else 0
    age: Tensor  # the number of steps for which it has followed such a mean
    diversity: Tensor
    excursion: Excursion


class SwarmState(NamedTuple):
    walkers: State  # those that move, stacked
    past: list[State]  # empty, or one stack of remembered walkers, the oldest first
    shown: State  # what the last step left in the model's variables, to tell a user's change by
    # These have a row for each walker, with the elite last. A clone takes its source's.
    sizes: Tensor  # multipliers on sigma and on the learning rate
    rewards: Tensor
    remainders: Tensor  # what rounding has taken from the rewards
    moves: Tensor  # uint32: the steps made by the walker and its ancestors

    bounds: Tensor  # of `sizes`
    seen: Tensor  # the number of examples behind `rewards`
    largest_batch: Tensor
    copy_owed: Tensor  # 1 if the elite has changed since the last cloning
    # For the lineage.
    scored: Tensor  # each walker's score and reward in the last step, before any cloning
    heir: Tensor  # uint32: whom the elite came from in the last step
    sources: Tensor  # uint32: whom each moving walker came from in the last step

    blend: list[Blend]  # empty where walkers only copy

    def with_rows(self, rows: Tensor) -> "SwarmState":
        names = ("sizes", "rewards", "remainders", "moves")
        return self._replace(**{name: trees.take(getattr(self, name), rows) for name in names})

    @property
    def ranking(self) -> Tensor:
        """The rewards less the best, so that an offset rounds nothing away. The dead get -inf."""
        alive = ops.isfinite(self.rewards)
        gaps = self.rewards - ops.max(ops.where(alive, self.rewards, -np.inf)) + self.remainders
        return ops.where(alive, ops.maximum(gaps, np.finfo("float32").min), -np.inf)


def first_state(start: State, swarm: Swarm, ranges: step_sizes.Ranges) -> SwarmState:
    count = swarm.walkers
    first = SwarmState(
        walkers=trees.repeat(start, count),
        past=[trees.repeat(start._replace(slots=[]), swarm.memory)] if swarm.memory else [],
        shown=start._replace(extras={}),
        sizes=step_sizes.first(ranges.first, count),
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


def network_of(state: State) -> list[Tensor]:
    return state.weights + state.buffers


def rated(swarm: SwarmState, verdicts: Verdict, batch: Batch, batches: int) -> SwarmState:
    """Count this minibatch in the running rewards by its size: an epoch's last may be tiny."""
    size = ops.cast(batch.size, swarm.seen.dtype)
    largest = ops.maximum(swarm.largest_batch, size)
    seen = ops.minimum(swarm.seen + size, batches * largest)
    change = (verdicts.reward - swarm.rewards) + (verdicts.remainder - swarm.remainders)
    change = swarm.remainders + size / seen * change
    blended = swarm.rewards + change
    afresh = ops.logical_or(size == seen, ops.logical_not(ops.isfinite(swarm.rewards)))
    rewards = ops.where(afresh, verdicts.reward, blended)
    return swarm._replace(
        rewards=rewards,
        remainders=ops.where(afresh, verdicts.remainder, change - (blended - swarm.rewards)),
        seen=seen,
        largest_batch=largest,
        scored=ops.stack([verdicts.score, rewards], 1),
    )


def promoted(elite: State, swarm: SwarmState) -> tuple[State, SwarmState, Tensor]:
    """A walker that beats the elite becomes the elite. Also gives the rows that say so."""
    ranking, count = swarm.ranking, swarm.rewards.shape[0] - 1
    leader = ops.cast(ops.argmax(ranking[:-1]), "int32")
    better = ops.take(ranking, leader) > ranking[-1]
    heir = ops.where(better, leader, count)
    rows = ops.concatenate([ops.arange(count, dtype="int32"), ops.reshape(heir, (1,))])
    swarm = swarm.with_rows(rows)._replace(
        heir=ops.cast(heir, "uint32"), copy_owed=ops.where(better, 1.0, swarm.copy_owed)
    )
    return trees.select(better, trees.take(swarm.walkers, leader), elite), swarm, rows


def living_mean(values: Tensor, alive: Tensor) -> Tensor:
    """Over the walkers that move."""
    total = ops.sum(ops.where(alive[:-1], values[:-1], 0.0))
    return total / ops.sum(ops.cast(alive[:-1], values.dtype))
