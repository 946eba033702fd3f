"""The published swarm: every walker moves, all are scored, and now and then some copy others.

The state's own weights and extras are the elite's. The moving walkers are a stack of such states,
which one traced loop passes through a walker's update.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import (
    Batch,
    Clean,
    Harm,
    Key,
    Report,
    Restore,
    State,
    StepInfo,
    Tensor,
    Tree,
    trees,
)
from keras_es.objectives.failures import Outcomes, compare, score_alone
from keras_es.sampling import noise
from keras_es.sampling.adaptation import population_harm
from keras_es.sampling.candidates import Pass
from keras_es.sampling.shaping import are_flat
from keras_es.swarm import Ranges, Swarm, cloning, first_sizes, jittered
from keras_es.swarm.cloning import Distance


class Verdict(NamedTuple):
    """How one walker did on a step's data."""

    score: Tensor  # by the objective of the moves
    reward: Tensor  # NaN if it is dead
    remainder: Tensor  # what rounding has taken from the reward
    behavior: Tree
    is_sound: Tensor  # whether its weights and its behaviour are finite
    outcomes: list[Outcomes]  # of the examples behind the reward; empty for a loss or a simulator


def compare_walkers(verdicts: Verdict) -> Verdict:
    """A stack of verdicts, with rewards in which a failed example counts alike for all of them."""
    if not verdicts.outcomes:
        return verdicts
    (outcomes,) = verdicts.outcomes
    alive = ops.isfinite(verdicts.reward)
    living = outcomes._replace(values=ops.where(alive[:, None], outcomes.values, np.nan))
    comparison = compare(living)
    return verdicts._replace(
        reward=ops.where(alive, ops.cast(comparison.scores, verdicts.reward.dtype), np.nan),
        remainder=ops.cast(comparison.remainders, verdicts.remainder.dtype),
    )


def own_score(verdict: Verdict) -> Tensor:
    """For the `Report`, where it is not finite if any example has failed even without noise."""
    return ops.where(ops.isfinite(verdict.score), verdict.reward, np.nan)


class SwarmState(NamedTuple):
    """What the swarm remembers between steps. The fields' names are part of the file format."""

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

    blend: list[Tree]  # one `Blend`; empty where walkers only copy

    def with_rows(self, rows: Tensor) -> "SwarmState":
        names = ("sizes", "rewards", "remainders", "moves")
        return self._replace(**{name: trees.take(getattr(self, name), rows) for name in names})

    @property
    def ranking(self) -> Tensor:
        """The rewards less the best, so that an offset rounds nothing away. The dead get -inf."""
        alive = ops.isfinite(self.rewards)
        gaps = self.rewards - ops.max(ops.where(alive, self.rewards, -np.inf)) + self.remainders
        return ops.where(alive, ops.maximum(gaps, np.finfo("float32").min), -np.inf)


def first_state(start: State, swarm: Swarm, ranges: Ranges) -> SwarmState:
    count = swarm.walkers
    first = SwarmState(
        walkers=trees.repeat(start, count),
        past=[trees.repeat(start._replace(slots=[]), swarm.memory)] if swarm.memory else [],
        shown=start._replace(extras={}),
        sizes=first_sizes(ranges.first, count),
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
    """Count this minibatch in the running rewards by its size: an epoch's last may be tiny.

    A batch whose examples fail for every walker says nothing of any, and kills none that is sound.
    """
    size = ops.cast(batch.size, swarm.seen.dtype)
    largest = ops.maximum(swarm.largest_batch, size)
    seen = ops.minimum(swarm.seen + size, batches * largest)
    change = (verdicts.reward - swarm.rewards) + (verdicts.remainder - swarm.remainders)
    change = swarm.remainders + size / seen * change
    blended = swarm.rewards + change
    afresh = ops.logical_or(size == seen, ops.logical_not(ops.isfinite(swarm.rewards)))
    rewards = ops.where(afresh, verdicts.reward, blended)
    counted = swarm._replace(
        rewards=rewards,
        remainders=ops.where(afresh, verdicts.remainder, change - (blended - swarm.rewards)),
        seen=seen,
        largest_batch=largest,
        scored=ops.stack([verdicts.score, rewards], 1),
    )
    if not verdicts.outcomes:
        return counted
    is_unsolved = ops.logical_not(ops.any(verdicts.outcomes[0].succeeded))
    earlier = ops.where(verdicts.is_sound, swarm.rewards, np.nan)
    return trees.select(
        is_unsolved, swarm._replace(rewards=earlier, scored=counted.scored), counted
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


MEAN_LOGS = ("swarm_best_reward", "swarm_mean_reward", "swarm_clone_rate", "swarm_diversity")
LATEST_LOGS = ("swarm_sigma", "swarm_learning_rate")
_MOVE, SCORE, _COMPANIONS, _CLONE, _JITTER, _PAST, _REMEMBER = range(7)
_LAG = 4.0  # walkers trail the elite by the noise of about this many steps


class Walker(Protocol):
    """What the swarm needs of the step of one network."""

    @property
    def source(self) -> Any:
        """The `Source` of its scores."""

    def update(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]: ...

    def adopt(self, state: State) -> State:
        """`state`, with extras that suit weights which a user has set."""

    def learning_rate(self) -> Tensor: ...


class _Round(NamedTuple):
    """What a step has found out about every walker, with the elite last."""

    features: Tree  # what the distance is taken between
    distances: Tensor
    alive: Tensor


class _Moves(NamedTuple):
    """From the walkers' reports."""

    scores: Tensor
    applied: Tensor
    passes: Tensor  # of all together
    excess: Tensor  # the median
    in_steps: Tensor  # for most of them
    is_flat: Tensor  # for each walker
    logs: dict[str, Tensor]  # likewise


@dataclasses.dataclass(frozen=True)
class CopyingSwarm:
    walker: Walker
    settings: Swarm
    clone_every: int | None
    distance: Distance  # logged as the diversity, even where cloning ignores it
    ranges: Ranges

    def init(self, elite: State, restore: Restore) -> State:
        return elite.with_extras(swarm=restore("swarm", self._first_state(elite)))

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        elite, swarm = self._take_up(state.without("swarm"), state.extras["swarm"])
        score_key, count = noise.fold_in(info.key, SCORE), self.settings.walkers
        elite_verdict, metrics = self._judge(elite, batch, score_key)

        def judged(walker: State, report: Report) -> tuple[State, Verdict]:
            played = self.walker.source.run(walker, batch, score_key)
            verdict = self._judge(walker, batch, score_key, played)[0]
            if not report.scores.shape[0]:  # no candidate has added to a simulator's statistics
                walker = walker._replace(extras=played.observed(walker).extras)
            return walker, verdict

        (walkers, verdicts), moves = self._move(swarm, batch, info, judged)
        verdicts = compare_walkers(trees.append(verdicts, elite_verdict))
        swarm = swarm._replace(
            walkers=walkers, moves=swarm.moves + np.array([1] * count + [0], "uint32")
        )
        swarm = rated(swarm, verdicts, batch, self.settings.reward_batches)
        elite, swarm, rows = promoted(elite, swarm)

        alive = ops.isfinite(swarm.rewards)
        found = self._compared(elite, swarm, trees.take(verdicts.behavior, rows), alive, info)
        rewards = ops.where(ops.isfinite(ops.take(verdicts.reward, rows)), swarm.rewards, np.nan)
        leader = ops.argmax(swarm.ranking[:-1])
        swarm, due = swarm._replace(sources=ops.cast(np.arange(count), "uint32")), ops.array(True)
        if every := self.clone_every:
            due, before = ops.cast(info.step, "int") % every == every - 1, swarm
            swarm = ops.cond(
                due, lambda: self._clone(elite, before, found, batch, info), lambda: before
            )
        excess = moves.excess
        if self.clone_every and not moves.scores.shape[1]:  # the walkers are the only candidates
            own = population_harm(verdicts.reward[:-1], verdicts.reward[-1], mirrored=False)
            excess = own.excess / _LAG
        is_flat = ops.take(moves.is_flat, leader)
        if not moves.scores.shape[1]:
            is_flat = ops.logical_and(are_flat(verdicts.reward), are_flat(verdicts.remainder))
        report = Report(
            metrics,
            ops.take(moves.scores, leader, axis=0) if moves.scores.shape[1] else verdicts.reward,
            ops.any(ops.logical_and(alive[:-1], moves.applied)),
            moves.passes + np.uint32(count + 1),
            self._means(swarm, rewards, living_mean(found.distances, alive), due, batch),
            self._latest(elite, swarm, info) | trees.take(moves.logs, leader),
            Harm(excess, moves.in_steps),
            is_flat,
            own_score(elite_verdict),
        )
        return elite.with_extras(swarm=swarm._replace(shown=elite._replace(extras={}))), report

    def _first_state(self, elite: State) -> SwarmState:
        return first_state(elite, self.settings, self.ranges)

    def _means(
        self, swarm: SwarmState, rewards: Tensor, diversity: Tensor, due: Tensor, batch: Batch
    ) -> dict[str, tuple[Tensor, Tensor]]:
        size, places = ops.cast(batch.size, rewards.dtype), np.arange(self.settings.walkers)
        cloned = ops.cast(swarm.sources, "int32") != ops.cast(places, "int32")
        means = [
            (rewards[-1], size),
            (living_mean(rewards, ops.isfinite(rewards)), size),
            (ops.mean(ops.cast(cloned, size.dtype)), ops.cast(due, size.dtype)),
            (diversity, size),
        ]
        return dict(zip(MEAN_LOGS, means, strict=True))

    def _latest(self, elite: State, swarm: SwarmState, info: StepInfo) -> dict[str, Tensor]:
        latest = {"swarm_sigma": info.sigma * swarm.sizes[-1, 0]}
        if elite.slots:
            rate = ops.cast(self.walker.learning_rate(), swarm.sizes.dtype)
            latest["swarm_learning_rate"] = rate * swarm.sizes[-1, 1]
        return latest

    def _take_up(self, given: State, swarm: SwarmState) -> tuple[State, SwarmState]:
        """All walkers take over what a user or a callback has set since the last step."""
        shown, count = swarm.shown, self.settings.walkers
        restart = trees.differ(network_of(given), network_of(shown))
        changes = list(map(trees.differ, given.slots, shown.slots))

        def taken_up() -> tuple[State, SwarmState]:
            kept = given._replace(weights=shown.weights, buffers=shown.buffers)
            elite = trees.select(restart, self.walker.adopt(given), kept)
            copies = trees.repeat(elite, count)
            slots = list(map(trees.select, changes, copies.slots, swarm.walkers.slots))
            walkers = trees.select(restart, copies, swarm.walkers._replace(slots=slots))
            return elite, swarm._replace(walkers=walkers, seen=ops.where(restart, 0.0, swarm.seen))

        changed = ops.any(ops.stack([restart, *changes]))
        return ops.cond(changed, taken_up, lambda: (shown._replace(extras=given.extras), swarm))

    def _move(
        self,
        swarm: SwarmState,
        batch: Batch,
        info: StepInfo,
        then: Callable[[State, Report], Tree],
        factors: Tensor | None = None,
    ) -> tuple[Tree, _Moves]:
        """Every walker takes a step. What `then` makes of each is stacked.

        `factors` change the walkers' sizes for this step. A larger sigma then shrinks no estimate.
        """
        key = noise.fold_in(info.key, _MOVE)

        def move(row: tuple[Tensor, State, Tensor]) -> Tree:
            place, walker, sizes = row
            gain = info.gain
            if factors is not None:
                extra = ops.take(factors, place, axis=0)
                sizes, gain = sizes * extra, extra[0] * (1.0 if gain is None else gain)
            rate = sizes[1] if self.ranges.has_rates else None
            # The key goes with the place, so a clone parts ways with its source.
            own = info._replace(
                key=noise.fold_in(key, place),
                sigma=info.sigma * sizes[0],
                rate=rate,
                gain=gain,
                walker=place,
            )
            walker, report = self.walker.update(walker, batch, own)
            figures = _Moves(
                report.scores,
                report.applied,
                report.passes,
                ops.cast(report.harm.excess, keras.config.floatx()),
                report.harm.in_steps,
                report.is_flat,
                dict(report.latest),
            )
            return then(walker, report), trees.to_tensors(figures)

        places = ops.arange(self.settings.walkers, dtype="int32")
        results, moves = backend.map_rows(move, (places, swarm.walkers, swarm.sizes[:-1]))
        passes = ops.cast(ops.sum(ops.cast(moves.passes, "int")), "uint32")
        excess = ops.sort(moves.excess)[(self.settings.walkers - 1) // 2]
        in_steps = ops.mean(ops.cast(moves.in_steps, excess.dtype)) > 0.5
        return results, moves._replace(passes=passes, excess=excess, in_steps=in_steps)

    def _judge(
        self, walker: State, batch: Batch, key: Key, played: Pass | None = None
    ) -> tuple[Verdict, list[Tensor]]:
        clean = judged = (played or self.walker.source.run(walker, batch, key)).clean
        if self.settings.reward is not None:
            judged = self.walker.source.reward(walker, batch, key)
        reward, remainder = _score_with_failures(judged)
        # An accuracy is finite even where the predictions are not.
        needed = [clean.behavior, walker.weights] + ([] if clean.outcomes else [clean.score])
        is_sound = trees.all_finite(needed)
        verdict = Verdict(
            score=ops.cast(clean.score, reward.dtype),
            reward=ops.where(ops.logical_and(is_sound, ops.isfinite(reward)), reward, np.nan),
            remainder=remainder,
            behavior=clean.behavior,
            is_sound=is_sound,
            outcomes=[judged.outcomes] if judged.outcomes else [],
        )
        return verdict, clean.metrics

    def _compared(
        self, elite: State, swarm: SwarmState, behaviors: Tree, alive: Tensor, info: StepInfo
    ) -> _Round:
        features = behaviors
        if self.distance.of_weights:
            features = trees.append(swarm.walkers.weights, elite.weights)
        others = cloning.companions(noise.fold_in(info.key, _COMPANIONS), alive)
        return _Round(
            features, self.distance.between(features, trees.take(features, others)), alive
        )

    def _clone(
        self, elite: State, swarm: SwarmState, found: _Round, batch: Batch, info: StepInfo
    ) -> SwarmState:
        count = self.settings.walkers
        distances = [] if self.settings.distance is None else [found.distances]
        everyone = trees.append(swarm.walkers, elite)
        if self.settings.memory:
            distances.append(self._distances_to_the_past(swarm, found, batch, info))
            swarm = _remembering(swarm, everyone, found.alive, noise.fold_in(info.key, _REMEMBER))
        virtual = cloning.log_virtual_reward(
            swarm.ranking, distances, found.alive, self.settings.balance
        )
        sources = cloning.sources(noise.fold_in(info.key, _CLONE), virtual, found.alive)
        places = ops.arange(count + 1, dtype="int32")
        worst = places[:-1] == ops.cast(ops.argmin(swarm.ranking[:-1]), "int32")
        sources = ops.where(ops.logical_and(worst, swarm.copy_owed > 0), count, sources)
        rows = ops.concatenate([sources, places[-1:]])
        swarm = swarm.with_rows(rows)
        key = noise.fold_in(info.key, _JITTER)
        return swarm._replace(
            walkers=trees.take(everyone, sources),
            sizes=jittered(key, swarm.sizes, rows != places, self.settings.jitter, swarm.bounds),
            sources=ops.cast(sources, "uint32"),
            copy_owed=ops.zeros_like(swarm.copy_owed),
        )

    def _distances_to_the_past(
        self, swarm: SwarmState, found: _Round, batch: Batch, info: StepInfo
    ) -> Tensor:
        """Past walkers are run again, since predictions compare only on the same minibatch."""
        past, key = swarm.past[0], noise.fold_in(info.key, SCORE)
        if self.distance.of_weights:
            features = past.weights
        else:
            features = backend.map_rows(
                lambda w: self.walker.source.run(w, batch, key).clean.behavior, past
            )
        draws = noise.uniform(noise.fold_in(info.key, _PAST), (self.settings.walkers + 1,))
        picks = ops.cast(draws * self.settings.memory, "int32")
        return self.distance.between(found.features, trees.take(features, picks))


def _score_with_failures(clean: Clean) -> tuple[Tensor, Tensor]:
    """The score, finite if any example has succeeded, and what rounding has taken from it."""
    dtype = keras.config.floatx()
    if not clean.outcomes:
        return ops.cast(clean.score, dtype), ops.cast(clean.remainder, dtype)
    alone = score_alone(clean.outcomes)
    return ops.cast(alone.scores[0], dtype), ops.cast(alone.remainders[0], dtype)


def _remembering(swarm: SwarmState, everyone: State, alive: Tensor, key: Key) -> SwarmState:
    """A living walker, drawn at random, replaces the oldest of the remembered ones."""
    newest = trees.take(everyone._replace(slots=[]), cloning.companions(key, alive)[-1])
    younger = keras.tree.map_structure(lambda stack: stack[1:], swarm.past[0])
    return swarm._replace(past=[trees.append(younger, newest)])
