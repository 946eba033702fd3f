"""The published swarm: every walker moves, all are scored, and now and then some copy others.

The stack of moving walkers passes through one trace of the update of one network.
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
from keras_es.sampling import noise
from keras_es.sampling.adaptation import population_harm
from keras_es.sampling.shaping import are_flat
from keras_es.swarm import cloning
from keras_es.swarm.cloning import Distance
from keras_es.swarm.layout import WalkerLayout
from keras_es.swarm.multipliers import RATE, SIGMA, Ranges, jitter_clones
from keras_es.swarm.settings import Swarm
from keras_es.swarm.state import (
    EliteAndSwarm,
    SwarmState,
    adopt_user_changes,
    average_living,
    make_first_state,
    promote_best,
    remember_walker,
    update_rewards,
)
from keras_es.swarm.verdicts import Verdict, compare_walkers, make_verdict

MEAN_LOGS = ("swarm_best_reward", "swarm_mean_reward", "swarm_clone_rate", "swarm_diversity")
LATEST_LOGS = ("swarm_sigma", "swarm_learning_rate")

# The streams of noise under a step's key.
_MOVE_STREAM = 0
SCORE_STREAM = 1
_COMPANION_STREAM = 2
_CLONE_STREAM = 3
_JITTER_STREAM = 4
_PAST_STREAM = 5
_REMEMBER_STREAM = 6

_LAG = 4.0  # walkers trail the elite by the noise of about this many steps


class Walker(Protocol):
    """What the swarm needs of the step of one network."""

    @property
    def source(self) -> Any:
        """The `Source` of its scores."""

    @property
    def strategy(self) -> Any:
        """The `BuiltStrategy` that moves it."""

    def update(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]: ...

    def adopt(self, state: State) -> State:
        """`state`, with extras that suit weights which a user has set."""

    def learning_rate(self) -> Tensor: ...


class _Reports(NamedTuple):
    """What the swarm needs of the reports of all moving walkers."""

    scores: Tensor  # (walkers, candidates)
    applied: Tensor  # (walkers,)
    passes: Tensor  # (): of all walkers together
    excess: Tensor  # (): the median of their harms' excess
    score_has_jumps: Tensor  # (): whether most of them have found the score to change in steps
    is_flat: Tensor  # (walkers,)
    logs: dict[str, Tensor]  # each (walkers,)

    @property
    def has_candidates(self) -> bool:
        """False under a strategy that moves without scoring any."""
        return bool(self.scores.shape[1])


class _Moved(NamedTuple):
    """The result of one step of every moving walker."""

    results: Tree  # stacked: what the caller has made of each walker's new state
    reports: _Reports


class _JudgedWalker(NamedTuple):
    state: State
    verdict: Verdict


class _Distances(NamedTuple):
    """How far each walker is from a random other one. All have a row for each, the elite last."""

    features: Tree  # what the distance is taken between: behaviours or weights
    to_companion: Tensor
    alive: Tensor  # which walkers can be a companion


@dataclasses.dataclass(frozen=True)
class CopyingSwarm:
    """Walkers are judged after they move, and the elite is the best walker so far."""

    walker: Walker
    settings: Swarm
    clone_every: int | None
    distance: Distance  # logged as the diversity, even where cloning ignores it
    ranges: Ranges
    layout: WalkerLayout

    def init(self, elite: State, restore: Restore) -> State:
        """Adds the swarm to a state's extras: as an earlier run left it, or else a new one."""
        return elite.with_extras(swarm=restore("swarm", self._make_first_state(elite)))

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """Moves and judges every walker, promotes the best, and clones if that is due."""
        count = self.settings.walkers
        elite, swarm = adopt_user_changes(state, self.walker.adopt)
        score_key = noise.fold_in(info.key, SCORE_STREAM)
        elite_clean = self.walker.source.run(elite, batch, score_key).result
        elite_verdict = self._judge(elite, elite_clean, batch, score_key)

        def judge_moved(walker: State, report: Report) -> _JudgedWalker:
            clean_pass = self.walker.source.run(walker, batch, score_key)
            verdict = self._judge(walker, clean_pass.result, batch, score_key)
            if not report.scores.shape[0]:  # no candidate has added to a simulator's statistics
                walker = walker._replace(extras=clean_pass.observed(walker).extras)
            return _JudgedWalker(walker, verdict)

        judged, reports = self._move_walkers(swarm, batch, info, judge_moved)
        verdicts = compare_walkers(trees.append(judged.verdict, elite_verdict))
        new_moves = np.array([1] * count + [0], "uint32")  # the elite makes none
        swarm = swarm._replace(walkers=judged.state, moves=swarm.moves + new_moves)
        swarm = update_rewards(swarm, verdicts, batch, self.settings.reward_batches)
        elite, swarm, rows = promote_best(elite, swarm)

        alive = ops.isfinite(swarm.rewards)
        behaviors = trees.take(verdicts.behavior, rows)
        distances = self._measure_distances(elite, swarm, behaviors, alive, info)
        has_reward = ops.isfinite(ops.take(verdicts.reward, rows))
        logged_rewards = ops.where(has_reward, swarm.rewards, np.nan)
        leader = ops.argmax(swarm.ranking[:-1])

        uncloned = swarm._replace(sources=ops.cast(np.arange(count), "uint32"))
        if self.clone_every:
            is_due = ops.cast(info.step, "int") % self.clone_every == self.clone_every - 1
            swarm = ops.cond(
                is_due,
                lambda: self._clone(elite, uncloned, uncloned.ranking, distances, batch, info),
                lambda: uncloned,
            )
        else:
            is_due = ops.array(True)  # so that the logs count a clone rate of 0
            swarm = uncloned

        if reports.has_candidates:
            scores = ops.take(reports.scores, leader, axis=0)
            is_flat = ops.take(reports.is_flat, leader)
        else:  # the walkers are the only candidates
            scores = verdicts.reward
            is_flat = ops.logical_and(are_flat(verdicts.reward), are_flat(verdicts.remainder))
        diversity = average_living(distances.to_companion, alive)
        report = Report(
            metrics=elite_clean.metrics,
            scores=scores,
            applied=ops.any(ops.logical_and(alive[:-1], reports.applied)),
            passes=reports.passes + np.uint32(count + 1),
            means=self._make_mean_logs(swarm, logged_rewards, diversity, is_due, batch),
            latest=self._make_latest_logs(elite, swarm, info) | trees.take(reports.logs, leader),
            harm=self._measure_harm(reports, verdicts),
            is_flat=is_flat,
            score=elite_verdict.reported_score,
        )
        return EliteAndSwarm(elite, swarm).join(), report

    def _make_first_state(self, elite: State) -> SwarmState:
        return make_first_state(elite, self.settings, self.ranges)

    def _judge(self, walker: State, clean: Clean, batch: Batch, key: Key) -> Verdict:
        """Judges a walker by its `clean` pass, and by a further one if the swarm has a reward."""
        by_reward = clean
        if self.settings.reward is not None:
            by_reward = self.walker.source.reward(walker, batch, key)
        return make_verdict(walker, clean, by_reward)

    def _move_walkers(
        self,
        swarm: SwarmState,
        batch: Batch,
        info: StepInfo,
        after_move: Callable[[State, Report], Tree],
        boosts: Tensor | None = None,
    ) -> _Moved:
        """Every walker takes a step. What `after_move` makes of its new state is stacked.

        `boosts`, of shape (walkers, 2), scale the walkers' multipliers for this step alone. A sigma
        that is larger by a boost does not shrink the estimate.
        """
        key = noise.fold_in(info.key, _MOVE_STREAM)
        count = self.settings.walkers
        # The parts of the batch rotate, so that a walker sees all of a batch that comes again.
        first_turn = ops.cast(ops.cast(info.step, "int") % count, "int32")

        def move_walker(row: tuple[Tensor, State, Tensor]) -> _Moved:
            index, walker, multipliers = row
            sigma_factor = info.sigma_factor
            if boosts is not None:
                boost = ops.take(boosts, index, axis=0)
                multipliers = multipliers * boost
                sigma_factor = boost[SIGMA] * (1.0 if sigma_factor is None else sigma_factor)
            walker_info = info._replace(
                # The key goes with the index, so a clone parts ways with its source.
                key=noise.fold_in(key, index),
                sigma=info.sigma * multipliers[SIGMA],
                rate_factor=multipliers[RATE] if self.ranges.has_rates else None,
                sigma_factor=sigma_factor,
                walker=index,
            )
            examples = self.layout.take_part(batch, first_turn + index)
            walker, report = self.walker.update(walker, examples, walker_info)
            return _Moved(after_move(walker, report), _extract_report(report))

        indices = ops.arange(count, dtype="int32")
        results, reports = self.layout.map(move_walker, (indices, swarm.walkers, swarm.sizes[:-1]))
        reports = _pool_reports(reports, count)
        passes = self.layout.count_whole_passes(reports.passes, batch)
        return _Moved(results, reports._replace(passes=passes))

    def _measure_distances(
        self, elite: State, swarm: SwarmState, behaviors: Tree, alive: Tensor, info: StepInfo
    ) -> _Distances:
        """Pairs each walker with a random living one, and measures how far apart they are."""
        features = behaviors
        if self.distance.of_weights:
            features = trees.append(swarm.walkers.weights, elite.weights)
        companions = cloning.draw_companions(noise.fold_in(info.key, _COMPANION_STREAM), alive)
        to_companion = self.distance.between(features, trees.take(features, companions))
        return _Distances(features, to_companion, alive)

    def _measure_distances_to_past(
        self, swarm: SwarmState, features: Tree, batch: Batch, info: StepInfo
    ) -> Tensor:
        """How far each walker is from a random remembered one, as (walkers + 1,).

        Past walkers are run again, since predictions compare only on the same minibatch.
        """
        past = swarm.past[0]
        score_key = noise.fold_in(info.key, SCORE_STREAM)

        def observe(walker: State) -> Tree:
            return self.walker.source.run(walker, batch, score_key).result.behavior

        past_features = past.weights
        if not self.distance.of_weights:
            past_features = backend.map_rows(observe, past)
        draws = noise.uniform(noise.fold_in(info.key, _PAST_STREAM), (self.settings.walkers + 1,))
        picks = ops.cast(draws * self.settings.memory, "int32")
        return self.distance.between(features, trees.take(past_features, picks))

    def _clone(
        self,
        elite: State,
        swarm: SwarmState,
        ranking: Tensor,
        distances: _Distances,
        batch: Batch,
        info: StepInfo,
    ) -> SwarmState:
        """Walkers clone by the fractal rule. An elite that has changed replaces the worst one.

        `ranking`, of shape (walkers + 1,), has the rewards that the rule goes by.
        """
        settings = self.settings
        alive = distances.alive
        everyone = trees.append(swarm.walkers, elite)
        rewarded_distances = []
        if settings.distance is not None:
            rewarded_distances.append(distances.to_companion)
        if settings.memory:
            to_past = self._measure_distances_to_past(swarm, distances.features, batch, info)
            rewarded_distances.append(to_past)
            remember_key = noise.fold_in(info.key, _REMEMBER_STREAM)
            swarm = remember_walker(swarm, everyone, alive, remember_key)

        virtual = cloning.log_virtual_reward(ranking, rewarded_distances, alive, settings.balance)
        sources = cloning.draw_sources(noise.fold_in(info.key, _CLONE_STREAM), virtual, alive)
        indices = ops.arange(settings.walkers + 1, dtype="int32")
        is_worst = indices[:-1] == ops.cast(ops.argmin(ranking[:-1]), "int32")
        copies_elite = ops.logical_and(is_worst, swarm.copy_owed > 0)
        elite_index = settings.walkers
        sources = ops.where(copies_elite, elite_index, sources)

        rows = ops.concatenate([sources, indices[-1:]])  # the elite keeps its own
        swarm = swarm.take_rows(rows)
        jitter_key = noise.fold_in(info.key, _JITTER_STREAM)
        is_clone = rows != indices
        return swarm._replace(
            walkers=trees.take(everyone, sources),
            sizes=jitter_clones(jitter_key, swarm.sizes, is_clone, settings.jitter, swarm.bounds),
            sources=ops.cast(sources, "uint32"),
            copy_owed=ops.zeros_like(swarm.copy_owed),
        )

    def _measure_harm(self, reports: _Reports, verdicts: Verdict) -> Harm:
        """The harm of the noise. Cloning walkers without candidates are compared with the elite."""
        if reports.has_candidates or not self.clone_every:
            return Harm(reports.excess, reports.score_has_jumps)
        harm = population_harm(verdicts.reward[:-1], verdicts.reward[-1], mirrored=False)
        return Harm(harm.excess / _LAG, reports.score_has_jumps)

    def _make_mean_logs(
        self, swarm: SwarmState, rewards: Tensor, diversity: Tensor, is_due: Tensor, batch: Batch
    ) -> dict[str, tuple[Tensor, Tensor]]:
        """For each of `MEAN_LOGS`, its value and its weight in the epoch's mean."""
        examples = ops.cast(batch.size, rewards.dtype)
        indices = ops.cast(np.arange(self.settings.walkers), "int32")
        is_clone = ops.cast(swarm.sources, "int32") != indices
        clone_rate = ops.mean(ops.cast(is_clone, examples.dtype))
        return {
            "swarm_best_reward": (rewards[-1], examples),
            "swarm_mean_reward": (average_living(rewards, ops.isfinite(rewards)), examples),
            "swarm_clone_rate": (clone_rate, ops.cast(is_due, examples.dtype)),
            "swarm_diversity": (diversity, examples),
        }

    def _make_latest_logs(
        self, elite: State, swarm: SwarmState, info: StepInfo
    ) -> dict[str, Tensor]:
        """The elite's sigma, and its learning rate if it has an optimizer."""
        logs = {"swarm_sigma": info.sigma * swarm.sizes[-1, SIGMA]}
        if elite.slots:
            rate = ops.cast(self.walker.learning_rate(), swarm.sizes.dtype)
            logs["swarm_learning_rate"] = rate * swarm.sizes[-1, RATE]
        return logs


def _extract_report(report: Report) -> _Reports:
    """One walker's row of the `_Reports`, before they are stacked and pooled."""
    row = _Reports(
        scores=report.scores,
        applied=report.applied,
        passes=report.passes,
        excess=ops.cast(report.harm.excess, keras.config.floatx()),
        score_has_jumps=report.harm.score_has_jumps,
        is_flat=report.is_flat,
        logs=dict(report.latest),
    )
    return trees.to_tensors(row)


def _pool_reports(stack: _Reports, walkers: int) -> _Reports:
    """Reduces to scalars the fields that stand for the whole swarm."""
    passes = ops.cast(ops.sum(ops.cast(stack.passes, "int")), "uint32")
    median_excess = ops.sort(stack.excess)[(walkers - 1) // 2]
    mostly_in_steps = ops.mean(ops.cast(stack.score_has_jumps, median_excess.dtype)) > 0.5
    return stack._replace(passes=passes, excess=median_excess, score_has_jumps=mostly_in_steps)
