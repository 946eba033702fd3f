"""The swarm in which related walkers pool what they have learnt.

Copying alone keeps the work of one walker. The mean of walkers in one basin keeps that of all, as
a population that many times larger would. Walkers are related if their mean does no worse than
they do on average.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Batch, Harm, Key, Report, State, StepInfo, Tensor, Tree, trees
from keras_es.sampling import noise
from keras_es.sampling.shaping import are_flat
from keras_es.swarm import cloning
from keras_es.swarm.averaging import (
    average_members,
    extract_averaged,
    interpolate,
    replace_averaged,
)
from keras_es.swarm.copying import SCORE_STREAM, CopyingSwarm
from keras_es.swarm.excursion import Excursion
from keras_es.swarm.multipliers import RATE, clip_to_bounds
from keras_es.swarm.state import (
    EliteAndSwarm,
    Promotion,
    SwarmState,
    adopt_user_changes,
    average_living,
    promote_best,
    update_rewards,
)
from keras_es.swarm.verdicts import Verdict, compare_walkers

# A walker is left out of the mean if it trails the best this many times as far as the walker does
# that closes the best third. Chance seldom does that, and a step that was far too large does.
_FURTHEST_BEHIND = 12.0
# The elite is a running mean over about this share of the steps so far. It serves as a decay of
# the learning rate would, but needs no plan of how long the run is.
_AVERAGED_SHARE = 1 / 8


class Blend(NamedTuple):
    """What the last cloning has found, for the steps until the next. The names are saved."""

    members: Tensor  # (walkers,): 1 for each walker whose mean the elite follows; else 0
    age: Tensor  # the number of steps for which the elite has followed such a mean
    diversity: Tensor  # the walkers' mean distance from their companions
    excursion: Excursion


@dataclasses.dataclass(frozen=True)
class BlendingSwarm(CopyingSwarm):
    """Walkers are judged before they move, so on a batch that they have not just learnt from."""

    clone_every: int
    # Whether all go on from the best walker at the first cloning. The first rates of a search lie
    # so far apart that a mean would keep the harm of the highest, such as saturated units.
    first_keeps_best: bool = False

    def step(self, state: State, batch: Batch, info: StepInfo) -> tuple[State, Report]:
        """Judges and blends the walkers if that is due, moves them, and lets the elite follow."""
        count = self.settings.walkers
        elite, swarm = adopt_user_changes(state, self.walker.adopt)
        score_key = noise.fold_in(info.key, SCORE_STREAM)
        elite_clean = self.walker.source.run(elite, batch, score_key).result
        elite_verdict = self._judge(elite, elite_clean, batch, score_key)

        # Walkers are judged at the start, and on the last `reward_batches` up to each cloning.
        steps_since_cloning = ops.cast(info.step, "int") % self.clone_every
        is_start = swarm.seen == 0
        is_due = ops.logical_and(steps_since_cloning == 0, ops.logical_not(is_start))
        is_nearly_due = steps_since_cloning > self.clone_every - self.settings.reward_batches
        judges_walkers = ops.any(ops.stack([is_due, is_nearly_due, is_start]))

        excursion = _get_blend(swarm).excursion
        excursion = excursion.watch(elite_verdict.reward, elite_verdict.remainder, is_start)
        judges_mean = ops.logical_and(is_due, ops.logical_not(excursion.is_away))
        swarm = _update_blend(_reset_lineage(swarm), excursion=excursion)
        unjudged = EliteAndSwarm(elite, swarm)
        elite, swarm = ops.cond(
            judges_walkers,
            lambda: self._judge_and_clone(*unjudged, elite_verdict, is_due, batch, info),
            lambda: unjudged,
        )

        excursion = _get_blend(swarm).excursion
        boosts = self._compute_boosts(swarm, steps_since_cloning)
        walkers, reports = self._move_walkers(swarm, batch, info, lambda walker, _: walker, boosts)
        swarm = swarm._replace(walkers=walkers, moves=swarm.moves + np.uint32(1))
        is_sound = _find_finite_rows(walkers.weights)
        leader = ops.argmax(ops.where(is_sound, swarm.ranking[:-1], -np.inf))
        elite, swarm = self._follow_members(elite, swarm, is_sound, leader)

        # The elite is judged in every step, and the walkers keep their latest rewards.
        elite_row = ops.stack([elite_verdict.score, elite_verdict.reward])
        swarm = swarm._replace(scored=trees.append(swarm.scored[:-1], elite_row))
        rewards = swarm.scored[:, 1]
        if reports.has_candidates:
            scores = ops.take(reports.scores, leader, axis=0)
            is_flat = ops.take(reports.is_flat, leader)
        else:  # the walkers are the only candidates
            scores = rewards
            is_flat = are_flat(rewards)
        alive = ops.logical_and(is_sound, ops.isfinite(swarm.rewards[:-1]))
        has_moved = ops.any(ops.logical_and(alive, reports.applied))
        judging_passes = 1 + count * ops.cast(judges_walkers, "int") + ops.cast(judges_mean, "int")
        report = Report(
            metrics=elite_clean.metrics,
            scores=scores,
            applied=ops.logical_or(has_moved, excursion.is_away),
            passes=reports.passes + ops.cast(judging_passes, "uint32"),
            means=self._make_mean_logs(swarm, rewards, _get_blend(swarm).diversity, is_due, batch),
            latest=self._make_latest_logs(elite, swarm, info) | trees.take(reports.logs, leader),
            harm=Harm(ops.where(excursion.is_away, 0.0, reports.excess), reports.score_has_jumps),
            is_flat=is_flat,
            score=elite_verdict.reported_score,
        )
        return EliteAndSwarm(elite, swarm).join(), report

    def _make_first_state(self, elite: State) -> SwarmState:
        """Until they are judged, only the walkers with the lower rates are trusted."""
        swarm = super()._make_first_state(elite)
        rates = ops.convert_to_numpy(swarm.sizes)[:-1, RATE]
        members = ops.cast(rates <= np.median(rates), swarm.rewards.dtype)
        zero = ops.zeros(())
        blend = Blend(members, age=zero, diversity=zero, excursion=Excursion.start_from(zero))
        return swarm._replace(blend=[blend])

    def _run_and_judge(self, walker: State, batch: Batch, key: Key) -> Verdict:
        clean = self.walker.source.run(walker, batch, key).result
        return self._judge(walker, clean, batch, key)

    def _judge_and_clone(
        self,
        elite: State,
        swarm: SwarmState,
        elite_verdict: Verdict,
        is_due: Tensor,
        batch: Batch,
        info: StepInfo,
    ) -> EliteAndSwarm:
        """Counts this batch in the walkers' rewards, and then clones if that is due."""
        score_key = noise.fold_in(info.key, SCORE_STREAM)
        verdicts = self.layout.map(
            lambda walker: self._run_and_judge(walker, batch, score_key), swarm.walkers
        )
        verdicts = compare_walkers(trees.append(verdicts, elite_verdict))
        swarm = update_rewards(swarm, verdicts, batch, self.settings.reward_batches)

        def clone_unless_away() -> EliteAndSwarm:
            return ops.cond(
                _get_blend(swarm).excursion.is_away,
                lambda: _continue_excursion(elite, swarm),
                lambda: self._clone_and_blend(elite, swarm, verdicts, batch, info),
            )

        return ops.cond(is_due, clone_unless_away, lambda: EliteAndSwarm(elite, swarm))

    def _clone_and_blend(
        self, elite: State, swarm: SwarmState, verdicts: Verdict, batch: Batch, info: StepInfo
    ) -> EliteAndSwarm:
        """Walkers clone by the fractal rule. If they are related, all then take their mean."""
        count = self.settings.walkers
        is_first_cloning = ops.cast(swarm.moves[0], "int") <= self.clone_every
        only_best = ops.logical_and(is_first_cloning, self.first_keeps_best)
        is_near_best = _find_near_best(swarm.ranking[:-1], only_best)
        is_member = ops.concatenate([is_near_best, ops.zeros((1,), "bool")])  # the elite is none
        mean = self._constrain(average_members(extract_averaged(swarm.walkers), is_near_best))
        mean_verdict = self._judge_mean(mean, swarm, batch, info)
        lead = _measure_lead(mean_verdict, verdicts, is_member)
        is_one_member = ops.sum(ops.cast(is_member, "int32")) == 1  # whose lead is only rounding
        are_related = ops.logical_or(lead >= 0, is_one_member)

        # Unrelated walkers do as those of a `CopyingSwarm`: the best may become the elite.
        unpromoted = Promotion(elite, swarm, ops.arange(count + 1, dtype="int32"))
        elite, swarm, rows = trees.select(are_related, unpromoted, promote_best(elite, swarm))
        alive = ops.where(are_related, is_member, ops.isfinite(swarm.rewards))
        behaviors = trees.take(verdicts.behavior, rows)
        distances = self._measure_distances(elite, swarm, behaviors, alive, info)
        ranking = swarm.ranking
        if self.layout.batch_parts > 1:
            # A part of the batch adds noise, for which the walkers would prefer ever lower rates.
            # Their mean has seen the whole batch, so they are judged as if each had too.
            costs = _estimate_noise_costs(lead, mean_verdict, verdicts, is_member)
            unseen_share = 1 - ops.cast(self.layout.measure_share(batch), costs.dtype)
            ranking += ops.where(are_related, unseen_share * costs, 0.0)
        swarm = self._clone(elite, swarm, ranking, distances, batch, info)

        # Related walkers all take the mean, and the elite takes their multipliers' geometric mean.
        blended = replace_averaged(swarm.walkers, trees.repeat(mean, count))
        mean_multipliers = ops.exp(ops.mean(ops.log(swarm.sizes[:-1]), 0))
        blended_sizes = trees.append(swarm.sizes[:-1], mean_multipliers)
        swarm = swarm._replace(
            walkers=trees.select(are_related, blended, swarm.walkers),
            sizes=ops.where(are_related, blended_sizes, swarm.sizes),
        )

        blend = _get_blend(swarm)
        excursion = blend.excursion.leave_if_still(are_related)
        stays_home = excursion.left == 0
        elite_follows = ops.cast(ops.logical_and(are_related, stays_home), mean_multipliers.dtype)
        swarm = _update_blend(
            swarm,
            members=elite_follows * ops.ones((count,)),
            age=elite_follows * blend.age,
            diversity=average_living(distances.to_companion, alive),
            excursion=excursion,
        )
        return EliteAndSwarm(elite, swarm)

    def _judge_mean(self, mean: Tree, swarm: SwarmState, batch: Batch, info: StepInfo) -> Verdict:
        """What a mean of walkers lacks for a pass, it takes from the best one."""
        best_walker = trees.take(swarm.walkers, ops.argmax(swarm.ranking[:-1]))
        score_key = noise.fold_in(info.key, SCORE_STREAM)
        return self._run_and_judge(replace_averaged(best_walker, mean), batch, score_key)

    def _compute_boosts(self, swarm: SwarmState, steps_since_cloning: Tensor) -> Tensor:
        """By how much an excursion scales each walker's multipliers, as (walkers, 2); 1 at home."""
        at_home = swarm.sizes[:-1]
        elapsed = ops.cast(steps_since_cloning, at_home.dtype) / self.clone_every
        raised = _get_blend(swarm).excursion.raise_multipliers(at_home, elapsed)
        return clip_to_bounds(raised, swarm.bounds) / at_home

    def _follow_members(
        self, elite: State, swarm: SwarmState, is_sound: Tensor, leader: Tensor
    ) -> EliteAndSwarm:
        """The elite moves toward the members' mean, and takes the rest from the leading walker."""
        blend = _get_blend(swarm)
        is_member = ops.logical_and(blend.members > 0, is_sound)
        has_members = ops.any(is_member)
        old = extract_averaged(elite)
        mean = average_members(extract_averaged(swarm.walkers), is_member)
        share = 1 / (1 + _AVERAGED_SHARE * blend.age)
        new = trees.select(has_members, self._constrain(interpolate(old, mean, share)), old)
        # During an excursion the elite keeps its optimizer's state too, for walkers that come back
        # with nothing.
        rest = trees.select(blend.excursion.is_away, elite, trees.take(swarm.walkers, leader))
        age = blend.age + ops.cast(has_members, blend.age.dtype)
        return EliteAndSwarm(replace_averaged(rest, new), _update_blend(swarm, age=age))

    def _constrain(self, averaged: Tree) -> Tree:
        """Applies the weights' constraints, which a mean may break."""
        return averaged | {"weights": self.walker.source.pure.constrain(averaged["weights"])}


def _continue_excursion(elite: State, swarm: SwarmState) -> EliteAndSwarm:
    """Skips a cloning. At the excursion's end, all restart from the best walker or the elite."""
    count = swarm.sources.shape[0]
    excursion = _get_blend(swarm).excursion
    best = promote_best(elite, swarm)
    elite_rows = ops.full((count + 1,), count, "int32")
    returned = best.swarm.take_rows(elite_rows)._replace(
        walkers=trees.repeat(best.elite, count),
        sizes=swarm.sizes,
        sources=ops.cast(elite_rows[:-1], "uint32"),
        copy_owed=swarm.copy_owed,
    )
    returned = _update_blend(returned, members=ops.ones((count,)))
    elite, swarm = trees.select(
        excursion.left == 1, EliteAndSwarm(best.elite, returned), EliteAndSwarm(elite, swarm)
    )
    has_improved = returned.heir != np.uint32(count)
    return EliteAndSwarm(elite, _update_blend(swarm, excursion=excursion.count_down(has_improved)))


def _measure_lead(mean: Verdict, verdicts: Verdict, is_member: Tensor) -> Tensor:
    """How much better the members' mean does on this batch than they do on average.

    In one basin it does no worse. Whatever luck a walker has on this batch is, to first order, in
    both sides of the comparison.
    """
    compared = compare_walkers(trees.append(verdicts, mean))  # the mean comes last
    reward_leads = compared.reward[-1] - compared.reward[:-1]
    remainder_leads = compared.remainder[-1] - compared.remainder[:-1]
    return average_living(reward_leads + remainder_leads, is_member)


def _estimate_noise_costs(
    lead: Tensor, mean: Verdict, verdicts: Verdict, is_member: Tensor
) -> Tensor:
    """How much reward each member has lost to noise that the mean is rid of, as (walkers + 1,).

    A walker's reward is the mean's, plus a term that is linear in its offset from the mean, less
    one that is quadratic. The linear terms cancel among the members, so the quadratic ones average
    to the `lead`. Each is taken to grow with the squared distance from the mean's predictions.
    """
    mean_row = trees.map_present(lambda leaf: leaf[None], mean.behavior)
    squares = ops.square(cloning.euclidean(verdicts.behavior, mean_row))
    costs = lead * squares / average_living(squares, is_member)
    return trees.zero_non_finite(ops.where(is_member, costs, 0.0))


def _find_near_best(ranking: Tensor, only_best: Tensor) -> Tensor:
    """Which of the moving walkers are alive, and not too far behind to count in the mean."""
    gaps = -ranking
    gaps -= ops.min(gaps)
    last_of_best_third = max(1, (ranking.shape[0] - 1) // 3)
    limit = ops.where(only_best, 0.0, _FURTHEST_BEHIND * ops.sort(gaps)[last_of_best_third])
    return ops.logical_and(ops.isfinite(gaps), gaps <= limit)


def _find_finite_rows(stacks: list[Tensor]) -> Tensor:
    """For stacks of shape (walkers, ...): which walkers have only finite numbers in all of them."""
    finite_by_stack = []
    for stack in stacks:
        is_finite = ops.reshape(ops.isfinite(stack), (stack.shape[0], -1))
        finite_by_stack.append(ops.all(is_finite, 1))
    return ops.all(ops.stack(finite_by_stack), 0)


def _reset_lineage(swarm: SwarmState) -> SwarmState:
    """Notes that each walker, and the elite, has come from itself."""
    count = swarm.sources.shape[0]
    return swarm._replace(
        sources=ops.convert_to_tensor(np.arange(count, dtype="uint32")),
        heir=ops.convert_to_tensor(np.uint32(count)),
    )


def _get_blend(swarm: SwarmState) -> Blend:
    return swarm.blend[0]


def _update_blend(swarm: SwarmState, **changes: Tree) -> SwarmState:
    return swarm._replace(blend=[_get_blend(swarm)._replace(**changes)])
