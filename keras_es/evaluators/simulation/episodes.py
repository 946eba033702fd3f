"""Runs a `fitness.Gym`: the episodes of a block advance together, one policy call a time step."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.evaluators.simulation.messages import Job, Outcome, Task, stack_behaviors
from keras_es.evaluators.simulation.observations import Moments, Sums, Tally
from keras_es.evaluators.simulation.policy import Compiling, Policies
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.evaluators.simulation.spaces import Spaces, make_environment
from keras_es.objectives.simulators import Gym

_MOST_ENVIRONMENTS = 1_000_000
_Row = Callable[[Any], np.ndarray]


class _Episode:
    """One environment, from its reset. It keeps the whole path only where that is wanted."""

    def __init__(self, environment: Any, seed: int, path_row: _Row | None) -> None:
        self.observation, _ = environment.reset(seed=seed)
        self.rewards: list[float] = []
        self.path = [(np.array(path_row(self.observation)), None)] if path_row else []
        self._step, self._path_row = environment.step, path_row

    def advance(self, action: Any) -> bool:
        """Returns whether the episode goes on."""
        self.observation, reward, terminated, truncated, _ = self._step(action)
        self.rewards.append(reward)
        if self._path_row:
            self.path.append((np.array(self._path_row(self.observation)), action))
        return not (terminated or truncated)


class GymPlayer:
    block_size, counts_steps = 32, True  # a block shares its policy calls, so it is large

    def __init__(self, gym: Gym, network: keras.Model, compiling: Compiling) -> None:
        self._gym, self._spaces = gym, Spaces(gym, network)
        self._inputs, self._first_rules = self._spaces.inputs, compiling.first_rules
        self._policies = Policies(network, compiling, self._inputs.of_rows)
        self._environments: dict[int, Any] = {}  # by their ids
        self.episodes = gym.episodes

    def check(self, network: keras.Model) -> tuple[Moments, np.ndarray] | None:
        self._spaces.check()
        if not self._gym.normalize:
            return None
        if self._first_rules:  # images were treated as any other numbers
            return Moments.of_nothing(self._inputs.shape), np.array(True)
        return self._inputs.first_moments()

    def exported(self, network: keras.Model, moments: Moments | None) -> keras.Model:
        held = [
            state
            for layer in Recurrence(network).layers
            for state in keras.tree.flatten(layer.states)
        ]
        observations, x = self._inputs.symbolic(held[0].shape[0] if held else None)
        if self._gym.normalize:
            moments = moments or self._inputs.first_moments()[0]
            x = keras.layers.Normalization(
                axis=tuple(range(1, len(x.shape))) or None,
                mean=moments.mean,
                variance=moments.deviation**2,
                dtype=keras.config.floatx(),  # as in training, whatever the global dtype policy
            )(x)
        actions = self._spaces.actions.symbolic(network(self._inputs.of_rows(x)))
        return keras.Model(observations, actions, name="policy")

    def play(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> Outcome:
        self._add_environments(task.candidates * len(task.seeds))
        policy, observations = self._policy(job, task, stacks)
        slots = itertools.product(range(task.candidates), enumerate(task.seeds))
        environments = self._environments.values()
        path_row = self._inputs.row if callable(self._gym.behavior) else None
        episodes = {
            candidate * task.width + number: _Episode(env, seed, path_row)
            for (candidate, (number, seed)), env in zip(slots, environments, strict=False)
        }
        sums = self._run(policy, observations, episodes, job, task)
        shape = (task.candidates, len(task.seeds))
        behaviors = stack_behaviors(list(map(self._behavior, episodes.values())))
        return Outcome(
            np.reshape([np.sum(e.rewards, dtype="float64") for e in episodes.values()], shape),
            None if behaviors is None else behaviors.reshape(*shape, -1).mean(1),
            int(sums.size),
            sums,
        )

    def warm_up(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> None:
        self._add_environments(task.candidates * len(task.seeds))
        policy, observations = self._policy(job, task, stacks)
        policy(observations)

    def close(self) -> None:
        while self._environments:
            self._environments.popitem()[1].close()

    def _add_environments(self, count: int) -> None:
        if count > _MOST_ENVIRONMENTS:
            raise ValueError(
                f"At most {_MOST_ENVIRONMENTS:,} environments can run side by side. Lower "
                f"`episodes`, or the strategy's `chunk_size`. Received: a product of {count:,}"
            )
        while len(self._environments) < count:
            environment = make_environment(self._gym)
            if id(environment) in self._environments:
                raise ValueError(
                    "Episodes run side by side, so `env_id` must make a new environment at each "
                    "call. It returned the same one twice. Pass `lambda: gymnasium.make(...)`."
                )
            self._environments[id(environment)] = environment

    def _policy(
        self, job: Job, task: Task, stacks: dict[int, np.ndarray]
    ) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
        """A function from a row for each episode to a row of outputs; and a blank table of rows."""
        stacked = self._policies.stacked(job.weights, stacks, task.seeds[0], task.width)
        shape = self._inputs.shape
        count = len(next(iter(stacks.values()))) if stacks else 1
        mean, deviation = np.float32(0), np.float32(1)
        if job.observations is not None:
            mean, deviation = job.observations.mean, job.observations.deviation  # type: ignore[assignment]

        def policy(rows: np.ndarray) -> np.ndarray:
            inputs = ((rows - mean) / deviation).reshape(count, task.width, *shape)
            return stacked(inputs).reshape(len(rows), -1)

        return policy, np.zeros((count * task.width, *shape), keras.config.floatx())

    def _run(
        self,
        policy: Callable[[np.ndarray], np.ndarray],
        observations: np.ndarray,
        episodes: dict[int, _Episode],
        job: Job,
        task: Task,
    ) -> Sums:
        """Play the episodes to their ends. Returns the sums of the observations that were seen."""
        noise = self._gym.action_noise if job.noise else 0
        rng = np.random.default_rng(task.seeds)  # so all candidates meet the same noise
        moments = job.observations or Moments.of_nothing(self._inputs.shape)
        tally, actions = Tally(moments.mean), self._spaces.actions
        as_row = None if self._inputs.row is np.asarray else self._inputs.row
        live, rows = list(episodes.items()), np.array(list(episodes))
        for _ in range(self._spaces.horizon) if self._spaces.horizon else itertools.count():
            raw = [episode.observation for _, episode in live]
            seen = np.array(list(map(as_row, raw)) if as_row else raw, observations.dtype)
            observations[rows] = seen
            tally.add(seen)
            outputs = policy(observations)
            if noise:
                jitter = rng.normal(0, noise, (task.width, outputs.shape[1]))
                outputs = outputs + np.tile(jitter, (len(outputs) // task.width, 1))
            if not np.isfinite(outputs).all():
                live = _without_broken(live, outputs)
            chosen = actions.chosen(outputs)
            live = [pair for pair in live if pair[1].advance(chosen[pair[0]])]
            if not live:
                break
            if len(live) < len(rows):
                rows = np.array([row for row, _ in live])
        return tally.total()

    def _behavior(self, episode: _Episode) -> np.ndarray | None:
        behavior, rewards = self._gym.behavior, np.ravel(episode.rewards)
        if callable(behavior):
            observations, actions = zip(*episode.path, strict=True)
            vector = behavior(np.array(observations), np.array(actions[1:]), rewards)
        elif behavior == "reward_to_go":
            vector = np.zeros(self._spaces.horizon or 0)
            vector[: len(rewards)] = np.cumsum(rewards[::-1])[::-1]
        else:
            vector = self._inputs.row(episode.observation)
        return np.array(vector, "float32").ravel()


def _without_broken(
    live: list[tuple[int, _Episode]], outputs: np.ndarray
) -> list[tuple[int, _Episode]]:
    """An episode whose policy gives NaN or infinity ends with a return of NaN."""
    sound = np.isfinite(outputs).all(1)
    for row, episode in live:
        if not sound[row]:
            episode.rewards.append(np.nan)
    outputs[~sound] = 0
    return [(row, episode) for row, episode in live if sound[row]]
