"""The swarm's step: every walker moves, all are scored, and now and then some clone others.

The state's own weights and memory are the elite's. The moving walkers are a stack of such states,
which one traced loop passes through the inner stepper.
"""

import dataclasses
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import noise, trees
from keras_es.core.seams import MakeEvaluator, Recall, Report, Stepper, Tools
from keras_es.core.types import Batch, Key, State, Tensor, Tick, Tree
from keras_es.swarm import cloning, step_sizes
from keras_es.swarm.distances import Distance
from keras_es.swarm.flock import Flock, Verdict, first_flock, network_of
from keras_es.swarm.settings import Swarm

MEAN_LOGS = ("swarm_best_reward", "swarm_mean_reward", "swarm_clone_rate", "swarm_diversity")
LATEST_LOGS = ("swarm_sigma", "swarm_learning_rate")
_MOVE, _SCORE, _COMPANIONS, _CLONE, _JITTER, _RECALL, _REMEMBER = range(7)


class _Round(NamedTuple):
    """What a step has found out about every walker, with the elite last."""

    features: Tree  # what the distance is taken between
    distances: Tensor
    alive: Tensor


@dataclasses.dataclass(frozen=True)
class SwarmStepper(Stepper):
    inner: Stepper
    swarm: Swarm
    tools: Tools
    clone_every: int | None
    distance: Distance  # logged as the diversity, even where cloning ignores it
    make_judge: MakeEvaluator | None  # for the reward, where that is not the objective
    bounds: np.ndarray  # of the step sizes

    def init(self, state: State, recall: Recall) -> State:
        elite = self.inner.init(state, recall)
        return elite.remember(swarm=recall("swarm", first_flock(elite, self.swarm, self.bounds)))

    def step(self, state: State, batch: Batch, tick: Tick) -> tuple[State, Report]:
        elite, flock = self._take_up(state.forget("swarm"), state.memory["swarm"])
        score_key = noise.fold_in(tick.key, _SCORE)
        elite_verdict, metrics = self._judge(elite, batch, score_key)
        walkers, verdicts, (scores, applied, passes) = self._move(flock, batch, tick, score_key)
        verdicts = trees.append(verdicts, elite_verdict)
        flock = _rated(flock._replace(walkers=walkers), verdicts, batch, self.swarm.reward_batches)
        elite, flock, rows = _promoted(elite, flock)

        alive = ops.isfinite(flock.rewards)
        features = trees.take(verdicts.behavior, rows)
        if self.distance.of_weights:
            features = trees.append(walkers.weights, elite.weights)
        others = cloning.companions(noise.fold_in(tick.key, _COMPANIONS), alive)
        distances = self.distance.between(features, trees.take(features, others))
        rewards, leader = flock.rewards, ops.argmax(flock.ranking[:-1])
        flock, clone_rate = self._maybe_clone(
            elite, flock, _Round(features, distances, alive), batch, tick
        )

        size = ops.cast(batch.size, rewards.dtype)
        means = [(rewards[-1], size), (_mean(rewards[:-1], alive[:-1]), size), clone_rate]
        means.append((_mean(distances[:-1], alive[:-1]), size))
        latest = {"swarm_sigma": tick.sigma * flock.sizes[-1, 0]}
        if elite.slots:
            rate = ops.cast(self.tools.learning_rate(), flock.sizes.dtype)
            latest["swarm_learning_rate"] = rate * flock.sizes[-1, 1]
        report = Report(
            metrics,
            ops.take(scores, leader, axis=0) if scores.shape[1] else verdicts.reward,
            ops.any(ops.logical_and(alive[:-1], applied)),
            ops.cast(ops.sum(ops.cast(passes, "int")) + self.swarm.walkers + 1, "uint32"),
            dict(zip(MEAN_LOGS, means, strict=True)),
            latest,
        )
        return elite.remember(swarm=flock._replace(shown=elite._replace(memory={}))), report

    def _take_up(self, given: State, flock: Flock) -> tuple[State, Flock]:
        """All walkers take over what a user or a callback has set since the last step."""
        shown, count = flock.shown, self.swarm.walkers
        restart = trees.differ(network_of(given), network_of(shown))
        changes = list(map(trees.differ, given.slots, shown.slots))

        def taken_up() -> tuple[State, Flock]:
            kept = given._replace(weights=shown.weights, buffers=shown.buffers)
            elite = trees.select(restart, self.inner.adopt(given), kept)
            copies = trees.repeat(elite, count)
            slots = list(map(trees.select, changes, copies.slots, flock.walkers.slots))
            walkers = trees.select(restart, copies, flock.walkers._replace(slots=slots))
            return elite, flock._replace(walkers=walkers, seen=ops.where(restart, 0.0, flock.seen))

        changed = ops.any(ops.stack([restart, *changes]))
        return ops.cond(changed, taken_up, lambda: (shown._replace(memory=given.memory), flock))

    def _move(self, flock: Flock, batch: Batch, tick: Tick, score_key: Key) -> Tree:
        key = noise.fold_in(tick.key, _MOVE)

        def move(row: tuple[Tensor, State, Tensor]) -> Tree:
            place, walker, sizes = row
            rate = sizes[1] if self.swarm.learning_rate_range else None
            # The key goes with the place, so a clone parts ways with its source.
            own = tick._replace(
                key=noise.fold_in(key, place), sigma=tick.sigma * sizes[0], rate=rate, walker=place
            )
            walker, report = self.inner.step(walker, batch, own)
            figures = trees.to_tensors((report.scores, report.applied, report.passes))
            return walker, self._judge(walker, batch, score_key)[0], figures

        places = ops.arange(self.swarm.walkers, dtype="int32")
        return backend.map_rows(move, (places, flock.walkers, flock.sizes[:-1]))

    def _judge(self, walker: State, batch: Batch, key: Key) -> tuple[Verdict, list[Tensor]]:
        clean = judged = self.tools.make_evaluator(walker, batch, key).clean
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
        self, elite: State, flock: Flock, found: _Round, batch: Batch, tick: Tick
    ) -> tuple[Flock, tuple[Tensor, Tensor]]:
        """Also gives the share of walkers that cloned, and a weight of 1 if there was a cloning."""
        flock = flock._replace(sources=ops.cast(np.arange(self.swarm.walkers), "uint32"))
        if self.clone_every is None:
            return flock, (ops.zeros(()), ops.ones(()))
        due = ops.cast(tick.step, "int") % self.clone_every == self.clone_every - 1
        flock = ops.cond(due, lambda: self._clone(elite, flock, found, batch, tick), lambda: flock)
        cloned = ops.cast(flock.sources, "int32") != ops.arange(self.swarm.walkers, dtype="int32")
        dtype = keras.config.floatx()
        return flock, (ops.mean(ops.cast(cloned, dtype)), ops.cast(due, dtype))

    def _clone(self, elite: State, flock: Flock, found: _Round, batch: Batch, tick: Tick) -> Flock:
        count = self.swarm.walkers
        distances = [] if self.swarm.distance is None else [found.distances]
        everyone = trees.append(flock.walkers, elite)
        if self.swarm.memory:
            distances.append(self._distances_to_the_past(flock, found, batch, tick))
            flock = _remembering(flock, everyone, found.alive, noise.fold_in(tick.key, _REMEMBER))
        virtual = cloning.log_virtual_reward(
            flock.ranking, distances, found.alive, self.swarm.balance
        )
        sources = cloning.sources(noise.fold_in(tick.key, _CLONE), virtual, found.alive)
        places = ops.arange(count + 1, dtype="int32")
        worst = places[:-1] == ops.cast(ops.argmin(flock.ranking[:-1]), "int32")
        sources = ops.where(ops.logical_and(worst, flock.copy_owed > 0), count, sources)
        rows = ops.concatenate([sources, places[-1:]])
        flock = flock.with_rows(rows)
        key = noise.fold_in(tick.key, _JITTER)
        return flock._replace(
            walkers=trees.take(everyone, sources),
            sizes=step_sizes.jittered(
                key, flock.sizes, rows != places, self.swarm.jitter, flock.bounds
            ),
            sources=ops.cast(sources, "uint32"),
            copy_owed=ops.zeros_like(flock.copy_owed),
        )

    def _distances_to_the_past(
        self, flock: Flock, found: _Round, batch: Batch, tick: Tick
    ) -> Tensor:
        """Past walkers are run again, since predictions compare only on the same minibatch."""
        past, key = flock.past[0], noise.fold_in(tick.key, _SCORE)
        if self.distance.of_weights:
            features = past.weights
        else:
            make = self.tools.make_evaluator
            features = backend.map_rows(lambda w: make(w, batch, key).clean.behavior, past)
        draws = noise.uniform(noise.fold_in(tick.key, _RECALL), (self.swarm.walkers + 1,))
        picks = ops.cast(draws * self.swarm.memory, "int32")
        return self.distance.between(found.features, trees.take(features, picks))


def _rated(flock: Flock, verdicts: Verdict, batch: Batch, batches: int) -> Flock:
    """Count this minibatch in the running rewards by its size: an epoch's last may be tiny."""
    size = ops.cast(batch.size, flock.seen.dtype)
    largest = ops.maximum(flock.largest_batch, size)
    seen = ops.minimum(flock.seen + size, batches * largest)
    change = (verdicts.reward - flock.rewards) + (verdicts.remainder - flock.remainders)
    change = flock.remainders + size / seen * change
    blended = flock.rewards + change
    afresh = ops.logical_or(size == seen, ops.logical_not(ops.isfinite(flock.rewards)))
    rewards = ops.where(afresh, verdicts.reward, blended)
    moved = np.uint32(np.arange(rewards.shape[0]) < rewards.shape[0] - 1)
    return flock._replace(
        rewards=rewards,
        remainders=ops.where(afresh, verdicts.remainder, change - (blended - flock.rewards)),
        moves=flock.moves + moved,
        seen=seen,
        largest_batch=largest,
        scored=ops.stack([verdicts.score, rewards], 1),
    )


def _promoted(elite: State, flock: Flock) -> tuple[State, Flock, Tensor]:
    """A walker that beats the elite becomes the elite. Also gives the rows that say so."""
    ranking, count = flock.ranking, flock.rewards.shape[0] - 1
    leader = ops.cast(ops.argmax(ranking[:-1]), "int32")
    better = ops.take(ranking, leader) > ranking[-1]
    heir = ops.where(better, leader, count)
    rows = ops.concatenate([ops.arange(count, dtype="int32"), ops.reshape(heir, (1,))])
    flock = flock.with_rows(rows)._replace(
        heir=ops.cast(heir, "uint32"), copy_owed=ops.where(better, 1.0, flock.copy_owed)
    )
    return trees.select(better, trees.take(flock.walkers, leader), elite), flock, rows


def _remembering(flock: Flock, everyone: State, alive: Tensor, key: Key) -> Flock:
    """A living walker, drawn at random, replaces the oldest of the remembered ones."""
    newest = trees.take(everyone._replace(slots=[]), cloning.companions(key, alive)[-1])
    younger = keras.tree.map_structure(lambda stack: stack[1:], flock.past[0])
    return flock._replace(past=[trees.append(younger, newest)])


def _mean(values: Tensor, alive: Tensor) -> Tensor:
    return ops.sum(ops.where(alive, values, 0.0)) / ops.sum(ops.cast(alive, values.dtype))
