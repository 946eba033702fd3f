"""Plays candidates in a `Gym`. Episodes run side by side, and share each call of the policy.

The policy reads a table of (candidates * width) rows of observations, and gives a row of outputs
for each. A candidate has `task.width` consecutive rows, one for each of its episodes.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.fitness import Gym
from keras_es.simulation.environments import Environments
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.normalization import Tally
from keras_es.simulation.player import EpisodeResult, average_penalties, combine_rollouts
from keras_es.simulation.policy import Compiling, Policies, PolicyResult, Stacks, count_candidates
from keras_es.simulation.recurrence import Recurrence
from keras_es.simulation.spaces import Spaces


class _PlannedEpisode(NamedTuple):
    row: int  # in the policy's table
    seed: int


class _Episode:
    """One environment, from its reset.

    Attributes:
        row: The episode's row in the policy's table.
        observation: The latest, as the environment gave it.
        penalties: Those of each action, if the network adds losses.
        observations: All so far, as rows. They are kept only if there is a `to_row`.
        actions: All so far. They are kept only if there is a `to_row`.
    """

    def __init__(
        self, environment: Any, plan: _PlannedEpisode, to_row: Callable[[Any], np.ndarray] | None
    ) -> None:
        self.row = plan.row
        self.observation, _ = environment.reset(seed=plan.seed)
        self.rewards: list[float] = []
        self.penalties: list[float] = []
        self.observations: list[np.ndarray] = []
        self.actions: list[Any] = []
        self._step = environment.step
        self._to_row = to_row
        if to_row is not None:
            self.observations.append(np.array(to_row(self.observation)))

    def advance(self, action: Any) -> bool:
        """Take one step, and return whether the episode goes on."""
        self.observation, reward, terminated, truncated, _ = self._step(action)
        if type(reward) is not float:
            reward = np.asarray(reward).item()
        self.rewards.append(reward)
        if self._to_row is not None:
            self.observations.append(np.array(self._to_row(self.observation)))
            self.actions.append(action)
        return not (terminated or truncated)


class GymPlayer:
    """The `Player` of a `fitness.Gym`."""

    block_size = 32  # a task's candidates share their policy calls, so there are many
    counts_steps = True

    def __init__(self, gym: Gym, network: keras.Model, compiling: Compiling) -> None:
        self._gym = gym
        self._spaces = Spaces(gym, network)
        self.inputs = self._spaces.inputs
        self.episodes = gym.episodes
        self._policies = Policies(network, compiling, self.inputs.of_rows)
        self._environments = Environments(gym)

    def export(self, network: keras.Model) -> keras.Model:
        """A model from raw observations to actions, made of Keras's own layers and operations."""
        states = keras.tree.flatten([layer.states for layer in Recurrence(network).layers])
        batch_size = states[0].shape[0] if states else None
        observations, rows = self.inputs.make_symbolic(batch_size)
        outputs = self._spaces.order_outputs(network(self.inputs.of_rows(rows)))
        if len(outputs) == 1:
            joined = outputs[0]
        else:
            flattened = [ops.reshape(x, (-1, math.prod(x.shape[1:]))) for x in outputs]
            joined = ops.concatenate(flattened, axis=1)
        actions = self._spaces.actions.choose_symbolically(joined)
        policy = keras.Model(observations, actions, name="policy")
        compat.list_as_state(policy, states)
        return policy

    def play(self, job: Job, task: Task, stacks: Stacks) -> Outcome:
        """Play the task's episodes, as many at a time as can run side by side."""
        # Only a user's function of the behaviour needs an episode's whole path.
        to_row = self.inputs.to_row if callable(self._gym.behavior) else None
        start_episode = functools.partial(_Episode, to_row=to_row)
        tally = Tally(self.inputs.shape)
        rollouts = []
        steps = 0
        waiting = _plan_episodes(task)
        while waiting:
            plans = waiting[: task.most_environments]
            episodes = self._environments.start_episodes(plans, start_episode)
            waiting = waiting[len(episodes) :]
            self._play_to_end(episodes, job, task, stacks, tally)
            for episode in episodes:
                rollouts.append(self._summarize(episode))
                steps += len(episode.rewards)
        outcome = combine_rollouts(task, rollouts)
        return outcome._replace(steps=steps, observations=tally.total()._replace(size=steps))

    def warm_up(self, job: Job, task: Task, stacks: Stacks) -> None:
        environments = task.most_environments
        if environments is None:
            environments = task.candidates * len(task.seeds)
        with contextlib.suppress(Exception):  # it comes again in `play`, which knows what to do
            self._environments.open(environments)
        policy = self._make_policy(job, task, stacks)
        policy(self._make_blank_table(task, stacks))

    def replace(self, simulator: Gym) -> None:
        self.close()
        self._gym = simulator
        self._environments = Environments(simulator)

    def close(self) -> None:
        self._environments.close()

    def _play_to_end(
        self, episodes: list[_Episode], job: Job, task: Task, stacks: Stacks, tally: Tally
    ) -> None:
        """Step the episodes until all have ended, and tell the tally what they see.

        This is the hot loop of a simulation.
        """
        policy = self._make_policy(job, task, stacks)
        table = self._make_blank_table(task, stacks)
        action_noise = 0 if job.noise is None else self._gym.action_noise
        rng = np.random.default_rng(task.seeds)  # so all candidates meet the same noise
        needs_statistics = self._gym.normalize and np.isnan(self.inputs.known_variances).any()
        dtype = "float64" if needs_statistics else None

        live = episodes
        live_rows = np.array([episode.row for episode in live])
        for _ in self._count_time_steps():
            observations = self.inputs.stack_rows([episode.observation for episode in live], dtype)
            table[live_rows] = observations
            if needs_statistics:
                tally.add(observations)

            outputs, penalties = policy(table)
            if penalties is not None:
                for episode in live:
                    episode.penalties.append(float(penalties.flat[episode.row]))
            if action_noise:
                noise = rng.normal(0, action_noise, (task.width, outputs.shape[1]))
                outputs = outputs + np.tile(noise, (len(outputs) // task.width, 1))
            if not np.isfinite(outputs).all():
                live = _end_episodes_with_nan(live, outputs)
                outputs = np.nan_to_num(outputs)  # an infinity masks an action, or asks for a bound

            actions = self._spaces.actions.choose(outputs)
            live = [episode for episode in live if episode.advance(actions[episode.row])]
            if not live:
                break
            if len(live) < len(live_rows):
                live_rows = np.array([episode.row for episode in live])

    def _count_time_steps(self) -> Iterable[int]:
        if self._spaces.horizon is None:
            return itertools.count()
        return range(self._spaces.horizon)

    def _make_blank_table(self, task: Task, stacks: Stacks) -> np.ndarray:
        """Zeros of shape (candidates * width, *row shape)."""
        rows = count_candidates(stacks) * task.width
        return np.zeros((rows, *self.inputs.shape), self.inputs.dtype)

    def _make_policy(
        self, job: Job, task: Task, stacks: Stacks
    ) -> Callable[[np.ndarray], PolicyResult]:
        """A function from the table of observations to outputs of shape (rows, units)."""
        run_candidates = self._policies.bind_stacked(job.weights, stacks, task.seeds[0], task.width)
        stacked_shape = (count_candidates(stacks), task.width, *self.inputs.shape)

        def policy(table: np.ndarray) -> PolicyResult:
            outputs, penalties = run_candidates(table.reshape(stacked_shape))
            if isinstance(outputs, np.ndarray):
                return PolicyResult(outputs.reshape(len(table), -1), penalties)
            flattened = [x.reshape(len(table), -1) for x in self._spaces.order_outputs(outputs)]
            return PolicyResult(np.hstack(flattened), penalties)

        return policy

    def _summarize(self, episode: _Episode) -> EpisodeResult:
        return EpisodeResult(
            score=np.sum(episode.rewards, dtype="float64"),
            behavior=self._compute_behavior(episode),
            penalty=average_penalties(episode.penalties),
        )

    def _compute_behavior(self, episode: _Episode) -> np.ndarray:
        """The vector that the `Gym`'s `behavior` asks for."""
        behavior = self._gym.behavior
        rewards = np.ravel(episode.rewards)
        if callable(behavior):
            observations = np.array(episode.observations)
            vector = behavior(observations, _stack_actions(episode.actions), rewards)
        elif behavior == "reward_to_go":
            assert self._spaces.horizon is not None  # `Spaces` refuses this behaviour without one
            vector = np.zeros(self._spaces.horizon)
            vector[: len(rewards)] = np.cumsum(rewards[::-1])[::-1]
        else:
            vector = self.inputs.to_row(episode.observation)
        return np.array(vector, "float32").ravel()


def _plan_episodes(task: Task) -> list[_PlannedEpisode]:
    plans = []
    for candidate in range(task.candidates):
        for episode, seed in enumerate(task.seeds):
            plans.append(_PlannedEpisode(row=candidate * task.width + episode, seed=seed))
    return plans


def _end_episodes_with_nan(live: list[_Episode], outputs: np.ndarray) -> list[_Episode]:
    """Give a return of NaN to each episode whose row of outputs has a NaN. Return the others."""
    has_nan = np.isnan(outputs).any(axis=1)
    remaining = []
    for episode in live:
        if has_nan[episode.row]:
            episode.rewards.append(np.nan)
        else:
            remaining.append(episode)
    return remaining


def _stack_actions(actions: list[Any]) -> Any:
    """An episode's actions in the structure of one, with a first axis for time in each array."""
    if not actions:
        return np.zeros(0)
    return keras.tree.map_structure(lambda *steps: np.array(steps), *actions)
