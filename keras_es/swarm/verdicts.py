"""How a walker did on one step's data, in a form in which walkers can be compared."""

from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Clean, State, Tensor, Tree, trees
from keras_es.objectives.failures import Outcomes, compare, score_alone


class Verdict(NamedTuple):
    """How one walker did. In a stack of verdicts, each tensor has a row for each walker."""

    score: Tensor  # by the objective of the moves
    reward: Tensor  # NaN if it is dead
    remainder: Tensor  # what rounding has taken from the reward
    behavior: Tree
    is_sound: Tensor  # whether its weights and its behaviour are finite
    # Of the examples behind the reward. Under a loss or a simulator there are none, and this is
    # empty instead of None, since verdicts are stacked leaf by leaf.
    outcomes: Outcomes | tuple[()]

    @property
    def reported_score(self) -> Tensor:
        """The reward for the `Report`: NaN if any example has failed even without noise."""
        return ops.where(ops.isfinite(self.score), self.reward, np.nan)


def make_verdict(walker: State, by_objective: Clean, by_reward: Clean) -> Verdict:
    """Judges a walker by its clean passes under the moves' objective and under the reward."""
    dtype = keras.config.floatx()
    if by_reward.outcomes:  # the reward is finite if any example has succeeded
        comparison = score_alone(by_reward.outcomes)
        reward = ops.cast(comparison.scores[0], dtype)
        remainder = ops.cast(comparison.remainders[0], dtype)
        outcomes = by_reward.outcomes
    else:
        reward = ops.cast(by_reward.score, dtype)
        remainder = ops.cast(by_reward.remainder, dtype)
        outcomes = ()

    # The score alone would not tell: an accuracy is finite even where the predictions are not.
    must_be_finite = [by_objective.behavior, walker.weights]
    if not by_objective.outcomes:
        must_be_finite.append(by_objective.score)
    is_sound = trees.all_finite(must_be_finite)
    is_alive = ops.logical_and(is_sound, ops.isfinite(reward))
    return Verdict(
        score=ops.cast(by_objective.score, dtype),
        reward=ops.where(is_alive, reward, np.nan),
        remainder=remainder,
        behavior=by_objective.behavior,
        is_sound=is_sound,
        outcomes=outcomes,
    )


def compare_walkers(verdicts: Verdict) -> Verdict:
    """Recomputes a stack's rewards, so that a failed example counts alike for all walkers."""
    outcomes = verdicts.outcomes
    if not outcomes:
        return verdicts
    alive = ops.isfinite(verdicts.reward)
    values_of_living = ops.where(alive[:, None], outcomes.values, np.nan)
    comparison = compare(outcomes._replace(values=values_of_living))
    return verdicts._replace(
        reward=ops.where(alive, ops.cast(comparison.scores, verdicts.reward.dtype), np.nan),
        remainder=ops.cast(comparison.remainders, verdicts.remainder.dtype),
    )
