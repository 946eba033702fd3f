"""What the players of all simulators have in common, and what those that run in Python add."""

from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_es.simulation.messages import Job, Outcome, Task, stack_behaviors
from keras_es.simulation.observations import RowInputs
from keras_es.simulation.policy import Stacks


class Player(Protocol):
    """Runs one kind of simulator."""

    episodes: int  # for each candidate
    counts_steps: bool  # whether its outcomes tell the number of environment steps

    def export(self, network: keras.Model) -> keras.Model:
        """A model that does to raw inputs what the network does in this simulator."""

    def close(self) -> None:
        """Close any environments. The next `play` opens new ones."""

    @property
    def inputs(self) -> RowInputs | None:
        """How the network reads observations, if the simulator has any."""


class HostPlayer(Player, Protocol):
    """Runs a simulator in Python."""

    block_size: int  # the candidates in a task, unless the strategy has a `chunk_size`

    def play(self, job: Job, task: Task, stacks: Stacks) -> Outcome:
        """`stacks` holds the candidates' versions of those weights that differ from the job's."""

    def warm_up(self, job: Job, task: Task, stacks: Stacks) -> None:
        """Compile what can be compiled, so that a time limit does not count it."""

    def replace(self, simulator: Any) -> None:
        """Play this simulator in place of the present one. It must have the same spaces."""


class EpisodeResult(NamedTuple):
    """The result of one candidate on one seed."""

    score: float
    behavior: np.ndarray | None  # a vector
    penalty: float  # the network's `add_loss` terms, averaged over the calls of the policy


def average_penalties(penalties: list[float]) -> float:
    """The mean, or zero if there are none."""
    return sum(penalties) / max(len(penalties), 1)


def combine_rollouts(task: Task, rollouts: list[EpisodeResult]) -> Outcome:
    """The rollouts are those of the first candidate for each seed, then the second's, and so on."""
    shape = (task.candidates, len(task.seeds))
    scores = np.reshape([rollout.score for rollout in rollouts], shape)
    penalties = np.reshape([rollout.penalty for rollout in rollouts], shape)
    behaviors = stack_behaviors([rollout.behavior for rollout in rollouts])
    if behaviors is not None:
        behaviors = behaviors.reshape(*shape, -1).mean(axis=1)
    return Outcome(scores, behaviors, penalties.mean(axis=1))
