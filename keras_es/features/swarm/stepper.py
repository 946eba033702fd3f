"""The swarm's step: every walker moves, all are scored, and now and then some clone others.

The state's own weights and extras are the elite's. The moving walkers are a stack of such states,
which one traced loop passes through the inner stepper.
"""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import noise, trees
from keras_es.core.protocols import (
    Context,
    Evaluator,
    MakeEvaluator,
    Report,
    Restore,
    Stepper,
    Wrapper,
)
from keras_es.core.types import Batch, Key, State, StepInfo, Tensor, Tree
from keras_es.features.swarm import cloning, step_sizes
from keras_es.features.swarm.distances import Distance
from keras_es.features.swarm.settings import Swarm
from keras_es.features.swarm.state import SwarmState, Verdict, first_state, network_of

MEAN_LOGS = ("swarm_best_reward", "swarm_mean_reward", "swarm_clone_rate", "swarm_diversity")
LATEST_LOGS = ("swarm_sigma", "swarm_learning_rate")
_MOVE, _SCORE, _COMPANIONS, _CLONE, _JITTER, _PAST, _REMEMBER = range(7)


class _Round(NamedTuple):
    """What a step has found out about every walker, with the elite last."""

    features: Tree  # what the distance is taken between
    distances: Tensor
    alive: Tensor


@dataclasses.dataclass(frozen=True)
class SwarmStepper(Wrapper):
    inner: Stepper
    settings: Swarm
    context: Context[Evaluator]
    clone_every: int | None
    distance: Distance  # logged as the diversity, even where cloning ignores it
    make_judge: MakeEvaluator[Evaluator] | None  # for the reward, where that is not the objective
    bounds: np.ndarray  # of the step sizes

    def init(self, state: State, restore: Restore) -> State:
        elite = self.inner.init(state, restore)
        return elite.with_extras(
            swarm=restore("swarm", first_state(elite, self.settings, self.bounds))
        )

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        elite, swarm = self._take_up(state.without("swarm"), state.extras["swarm"])
        score_key = noise.fold_in(info.key, _SCORE)
        elite_verdict, metrics = self._judge(elite, batch, score_key)
        walkers, verdicts, (scores, applied, passes) = self._move(swarm, batch, info, score_key)
        verdicts = trees.append(verdicts, elite_verdict)
        swarm = _rated(
            swarm._replace(walkers=walkers), verdicts, batch, self.settings.reward_batches
        )
        elite, swarm, rows = _promoted(elite, swarm)

        alive = ops.isfinite(swarm.rewards)
        features = trees.take(verdicts.behavior, rows)
        if self.distance.of_weights:
            features = trees.append(walkers.weights, elite.weights)
        others = cloning.companions(noise.fold_in(info.key, _COMPANIONS), alive)
        distances = self.distance.between(features, trees.take(features, others))
        rewards, leader = swarm.rewards, ops.argmax(swarm.ranking[:-1])
        swarm, clone_rate = self._maybe_clone(
            elite, swarm, _Round(features, distances, alive), batch, info
        )

        size = ops.cast(batch.size, rewards.dtype)
        means = [(rewards[-1], size), (_mean(rewards[:-1], alive[:-1]), size), clone_rate]
        means.append((_mean(distances[:-1], alive[:-1]), size))
        latest = {"swarm_sigma": info.sigma * swarm.sizes[-1, 0]}
        if elite.slots:
            rate = ops.cast(self.context.learning_rate(), swarm.sizes.dtype)
            latest["swarm_learning_rate"] = rate * swarm.sizes[-1, 1]
        report = Report(
            metrics,
            ops.take(scores, leader, axis=0) if scores.shape[1] else verdicts.reward,
            ops.any(ops.logical_and(alive[:-1], applied)),
            ops.cast(ops.sum(ops.cast(passes, "int")) + self.settings.walkers + 1, "uint32"),
            dict(zip(MEAN_LOGS, means, strict=True)),
            latest,
        )
        return elite.with_extras(swarm=swarm._replace(shown=elite._replace(extras={}))), report

    def _take_up(self, given: State, swarm: SwarmState) -> tuple[State, SwarmState]:
        """All walkers take over what a user or a callback has set since the last step."""
        shown, count = swarm.shown, self.settings.walkers
        restart = trees.differ(network_of(given), network_of(shown))
        changes = list(map(trees.differ, given.slots, shown.slots))

        def taken_up() -> tuple[State, SwarmState]:
            kept = given._replace(weights=shown.weights, buffers=shown.buffers)
            elite = trees.select(restart, self.inner.adopt(given), kept)
            copies = trees.repeat(elite, count)
            slots = list(map(trees.select, changes, copies.slots, swarm.walkers.slots))
            walkers = trees.select(restart, copies, swarm.walkers._replace(slots=slots))
            return elite, swarm._replace(walkers=walkers, seen=ops.where(restart, 0.0, swarm.seen))

        changed = ops.any(ops.stack([restart, *changes]))
        return ops.cond(changed, taken_up, lambda: (shown._replace(extras=given.extras), swarm))

    def _move(self, swarm: SwarmState, batch: Batch, info: StepInfo, score_key: Key) -> Tree:
        key = noise.fold_in(info.key, _MOVE)

        def move(row: tuple[Tensor, State, Tensor]) -> Tree:
            place, walker, sizes = row
            rate = sizes[1] if self.settings.learning_rate_range else None
            # The key goes with the place, so a clone parts ways with its source.
            own = info._replace(
                key=noise.fold_in(key, place), sigma=info.sigma * sizes[0], rate=rate, walker=place
            )
            walker, report = self.inner.step(walker, batch, own)
            figures = trees.to_tensors((report.scores, report.applied, report.passes))
            return walker, self._judge(walker, batch, score_key)[0], figures

        places = ops.arange(self.settings.walkers, dtype="int32")
        return backend.map_rows(move, (places, swarm.walkers, swarm.sizes[:-1]))

    def _judge(self, walker: State, batch: Batch, key: Key) -> tuple[Verdict, list[Tensor]]:
        clean = judged = self.context.make_evaluator(walker, batch, key).clean
        if self.make_judge is not None:
            judged = self.make_judge(walker, batch, key).clean
        score, reward, remainder = (
            ops.cast(value, keras.config.floatx())
            for value in (clean.score, judged.score, judged.remainder)
        )
        # An accuracy is finite even where the predictions are not.
        sound = trees.all_finite([score, reward, clean.behavior, walker.weights])
        reward = ops.where(sound, reward, np.nan)
        return Verdict(score, reward, remainder, clean.behavior), clean.metrics

    def _maybe_clone(
        self, elite: State, swarm: SwarmState, found: _Round, batch: Batch, info: StepInfo
    ) -> tuple[SwarmState, tuple[Tensor, Tensor]]:
        """Also gives the share of walkers that cloned, and a weight of 1 if there was a cloning."""
        swarm = swarm._replace(sources=ops.cast(np.arange(self.settings.walkers), "uint32"))
        if self.clone_every is None:
            return swarm, (ops.zeros(()), ops.ones(()))
        due = ops.cast(info.step, "int") % self.clone_every == self.clone_every - 1
        swarm = ops.cond(due, lambda: self._clone(elite, swarm, found, batch, info), lambda: swarm)
        cloned = ops.cast(swarm.sources, "int32") != ops.arange(
            self.settings.walkers, dtype="int32"
        )
        dtype = keras.config.floatx()
        return swarm, (ops.mean(ops.cast(cloned, dtype)), ops.cast(due, dtype))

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
            sizes=step_sizes.jittered(
                key, swarm.sizes, rows != places, self.settings.jitter, swarm.bounds
            ),
            sources=ops.cast(sources, "uint32"),
            copy_owed=ops.zeros_like(swarm.copy_owed),
        )

    def _distances_to_the_past(
        self, swarm: SwarmState, found: _Round, batch: Batch, info: StepInfo
    ) -> Tensor:
        """Past walkers are run again, since predictions compare only on the same minibatch."""
        past, key = swarm.past[0], noise.fold_in(info.key, _SCORE)
        if self.distance.of_weights:
            features = past.weights
        else:
            make = self.context.make_evaluator
            features = backend.map_rows(lambda w: make(w, batch, key).clean.behavior, past)
        draws = noise.uniform(noise.fold_in(info.key, _PAST), (self.settings.walkers + 1,))
        picks = ops.cast(draws * self.settings.memory, "int32")
        return self.distance.between(found.features, trees.take(features, picks))


def _rated(swarm: SwarmState, verdicts: Verdict, batch: Batch, batches: int) -> SwarmState:
    """Count this minibatch in the running rewards by its size: an epoch's last may be tiny."""
    size = ops.cast(batch.size, swarm.seen.dtype)
    largest = ops.maximum(swarm.largest_batch, size)
    seen = ops.minimum(swarm.seen + size, batches * largest)
    change = (verdicts.reward - swarm.rewards) + (verdicts.remainder - swarm.remainders)
    change = swarm.remainders + size / seen * change
    blended = swarm.rewards + change
    afresh = ops.logical_or(size == seen, ops.logical_not(ops.isfinite(swarm.rewards)))
    rewards = ops.where(afresh, verdicts.reward, blended)
    moved = np.uint32(np.arange(rewards.shape[0]) < rewards.shape[0] - 1)
    return swarm._replace(
        rewards=rewards,
        remainders=ops.where(afresh, verdicts.remainder, change - (blended - swarm.rewards)),
        moves=swarm.moves + moved,
        seen=seen,
        largest_batch=largest,
        scored=ops.stack([verdicts.score, rewards], 1),
    )


def _promoted(elite: State, swarm: SwarmState) -> tuple[State, SwarmState, Tensor]:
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


def _remembering(swarm: SwarmState, everyone: State, alive: Tensor, key: Key) -> SwarmState:
    """A living walker, drawn at random, replaces the oldest of the remembered ones."""
    newest = trees.take(everyone._replace(slots=[]), cloning.companions(key, alive)[-1])
    younger = keras.tree.map_structure(lambda stack: stack[1:], swarm.past[0])
    return swarm._replace(past=[trees.append(younger, newest)])


def _mean(values: Tensor, alive: Tensor) -> Tensor:
    return ops.sum(ops.where(alive, values, 0.0)) / ops.sum(ops.cast(alive, values.dtype))
