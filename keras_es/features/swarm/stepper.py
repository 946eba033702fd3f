"""The published swarm: every walker moves, all are scored, and now and then some copy others.

The state's own weights and extras are the elite's. The moving walkers are a stack of such states,
which one traced loop passes through the inner stepper.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import harm, noise, trees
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
from keras_es.features.swarm.state import (
    SwarmState,
    Verdict,
    first_state,
    living_mean,
    network_of,
    promoted,
    rated,
)

MEAN_LOGS = ("swarm_best_reward", "swarm_mean_reward", "swarm_clone_rate", "swarm_diversity")
LATEST_LOGS = ("swarm_sigma", "swarm_learning_rate")
_MOVE, SCORE, _COMPANIONS, _CLONE, _JITTER, _PAST, _REMEMBER = range(7)
_LAG = 4.0  # walkers trail the elite by the noise of about this many steps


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
    has_slopes: Tensor


@dataclasses.dataclass(frozen=True)
class SwarmStepper(Wrapper):
    inner: Stepper
    settings: Swarm
    context: Context[Evaluator]
    clone_every: int | None
    distance: Distance  # logged as the diversity, even where cloning ignores it
    make_judge: MakeEvaluator[Evaluator] | None  # for the reward, where that is not the objective
    ranges: step_sizes.Ranges

    def init(self, state: State, restore: Restore) -> State:
        elite = self.inner.init(state, restore)
        return elite.with_extras(swarm=restore("swarm", self._first_state(elite)))

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        elite, swarm = self._take_up(state.without("swarm"), state.extras["swarm"])
        score_key, count = noise.fold_in(info.key, SCORE), self.settings.walkers
        elite_verdict, metrics = self._judge(elite, batch, score_key)

        def judged(walker: State, report: Report) -> tuple[State, Verdict]:
            evaluator = self.context.make_evaluator(walker, batch, score_key)
            verdict = self._judge(walker, batch, score_key, evaluator)[0]
            if not report.scores.shape[0]:  # no candidate has added to a simulator's statistics
                walker = walker._replace(extras=evaluator.observed(walker).extras)
            return walker, verdict

        (walkers, verdicts), moves = self._move(swarm, batch, info, judged)
        verdicts = trees.append(verdicts, elite_verdict)
        swarm = swarm._replace(
            walkers=walkers, moves=swarm.moves + np.array([1] * count + [0], "uint32")
        )
        swarm = rated(swarm, verdicts, batch, self.settings.reward_batches)
        elite, swarm, rows = promoted(elite, swarm)

        alive = ops.isfinite(swarm.rewards)
        found = self._compared(elite, swarm, trees.take(verdicts.behavior, rows), alive, info)
        rewards, leader = swarm.rewards, ops.argmax(swarm.ranking[:-1])
        swarm, due = swarm._replace(sources=ops.cast(np.arange(count), "uint32")), ops.array(True)
        if every := self.clone_every:
            due, before = ops.cast(info.step, "int") % every == every - 1, swarm
            swarm = ops.cond(
                due, lambda: self._clone(elite, before, found, batch, info), lambda: before
            )
        excess = moves.excess
        if self.clone_every and not moves.scores.shape[1]:  # the walkers are the only candidates
            own = harm.of_population(verdicts.reward[:-1], elite_verdict.reward, mirrored=False)
            excess = own.excess / _LAG
        report = Report(
            metrics,
            ops.take(moves.scores, leader, axis=0) if moves.scores.shape[1] else verdicts.reward,
            ops.any(ops.logical_and(alive[:-1], moves.applied)),
            moves.passes + np.uint32(count + 1),
            self._means(swarm, rewards, living_mean(found.distances, alive), due, batch),
            self._latest(elite, swarm, info),
            harm.Harm(excess),
            moves.has_slopes,
            elite_verdict.reward,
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
            rate = ops.cast(self.context.learning_rate(), swarm.sizes.dtype)
            latest["swarm_learning_rate"] = rate * swarm.sizes[-1, 1]
        return latest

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
            walker, report = self.inner.step(walker, batch, own)
            figures = trees.to_tensors((report.scores, report.applied, report.passes))
            excess = ops.cast(report.harm.excess, keras.config.floatx())
            return then(walker, report), (*figures, excess, ops.cast(report.has_slopes, "bool"))

        places = ops.arange(self.settings.walkers, dtype="int32")
        results, figures = backend.map_rows(move, (places, swarm.walkers, swarm.sizes[:-1]))
        passes = ops.cast(ops.sum(ops.cast(figures[2], "int")), "uint32")
        excess = ops.sort(figures[3])[(self.settings.walkers - 1) // 2]
        return results, _Moves(figures[0], figures[1], passes, excess, ops.any(figures[4]))

    def _judge(
        self, walker: State, batch: Batch, key: Key, evaluator: Evaluator | None = None
    ) -> tuple[Verdict, list[Tensor]]:
        clean = judged = (evaluator or self.context.make_evaluator(walker, batch, key)).clean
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
        past, key = swarm.past[0], noise.fold_in(info.key, SCORE)
        if self.distance.of_weights:
            features = past.weights
        else:
            make = self.context.make_evaluator
            features = backend.map_rows(lambda w: make(w, batch, key).clean.behavior, past)
        draws = noise.uniform(noise.fold_in(info.key, _PAST), (self.settings.walkers + 1,))
        picks = ops.cast(draws * self.settings.memory, "int32")
        return self.distance.between(found.features, trees.take(features, picks))


def _remembering(swarm: SwarmState, everyone: State, alive: Tensor, key: Key) -> SwarmState:
    """A living walker, drawn at random, replaces the oldest of the remembered ones."""
    newest = trees.take(everyone._replace(slots=[]), cloning.companions(key, alive)[-1])
    younger = keras.tree.map_structure(lambda stack: stack[1:], swarm.past[0])
    return swarm._replace(past=[trees.append(younger, newest)])
