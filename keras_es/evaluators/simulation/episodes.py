"""Runs a `fitness.Gym`: the episodes of a block advance together, one policy call a time step."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.evaluators.simulation.messages import Job, Outcome, Task, stack_behaviors
from keras_es.evaluators.simulation.observations import Moments, Sums
from keras_es.evaluators.simulation.policy import Policies
from keras_es.evaluators.simulation.spaces import Spaces, make_environment
from keras_es.objectives.simulators import Gym

_MOST_ENVIRONMENTS = 1_000_000


class _Episode:
    """One environment, from its reset. It keeps the whole path only where that is wanted."""

    def __init__(self, environment: Any, seed: int, keeps_path: bool) -> None:
        self.observation, _ = environment.reset(seed=seed)
        self.rewards: list[float] = []
        self.path = [(np.array(self.observation), None)] if keeps_path else None
        self._environment = environment

    def advance(self, action: Any) -> bool:
        """Returns whether the episode goes on."""
        self.observation, reward, terminated, truncated, _ = self._environment.step(action)
        self.rewards.append(reward)
        if self.path is not None:
            self.path.append((np.array(self.observation), action))
        return not (terminated or truncated)


class GymPlayer:
    block_size, counts_steps = 32, True  # a block shares its policy calls, so it is large

    def __init__(self, gym: Gym, policies: Policies) -> None:
        self._gym, self._policies, self._spaces = gym, policies, Spaces(gym)
        self._environments: dict[int, Any] = {}  # by their ids
        self.episodes = gym.episodes

    def check(self, network: keras.Model) -> Moments | None:
        self._spaces.check(network)
        return Moments.of_nothing(self._spaces.observation.shape) if self._gym.normalize else None

    def exported(self, network: keras.Model, moments: Moments | None) -> keras.Model:
        x = observation = keras.Input(self._spaces.observation.shape, name="observation")
        if self._gym.normalize and moments:
            x = keras.layers.Normalization(
                axis=tuple(range(1, len(x.shape))) or None,
                mean=moments.mean,
                variance=moments.deviation**2,
                dtype=keras.config.floatx(),  # as in training, whatever the global dtype policy
            )(x)
        return keras.Model(observation, self._spaces.symbolic_actions(network(x)), name="policy")

    def play(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> Outcome:
        self._add_environments(task.candidates * len(task.seeds))
        policy, observations = self._policy(job, task, stacks)
        slots = itertools.product(range(task.candidates), enumerate(task.seeds))
        environments = self._environments.values()
        episodes = {
            candidate * task.width + number: _Episode(env, seed, callable(self._gym.behavior))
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
        stacked = self._policies.stacked(job.weights, stacks, task.seeds[0])
        shape = self._spaces.observation.shape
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
        mean = np.float64(0 if job.observations is None else job.observations.mean)
        size, first, second = 0, *np.zeros((2, *observations.shape[1:]))
        live = list(episodes)
        for _ in range(self._spaces.horizon) if self._spaces.horizon else itertools.count():
            observations[live] = [episodes[row].observation for row in live]
            seen = observations[live] - mean
            size, first, second = size + len(live), first + seen.sum(0), second + (seen**2).sum(0)
            outputs = policy(observations)
            if noise:
                jitter = rng.normal(0, noise, (task.width, outputs.shape[1]))
                outputs = outputs + np.tile(jitter, (len(outputs) // task.width, 1))
            if not np.isfinite(outputs).all():
                live = _without_broken(live, episodes, outputs)
            actions = self._spaces.actions(outputs)
            listed = actions.tolist() if self._spaces.discrete else actions
            if not (live := [row for row in live if episodes[row].advance(listed[row])]):
                break
        return Sums(size, first, second)

    def _behavior(self, episode: _Episode) -> np.ndarray | None:
        behavior, rewards = self._gym.behavior, np.ravel(episode.rewards)
        if callable(behavior) and episode.path is not None:
            observations, actions = zip(*episode.path, strict=True)
            vector = behavior(np.array(observations), np.array(actions[1:]), rewards)
        elif behavior == "reward_to_go":
            vector = np.zeros(self._spaces.horizon or 0)
            vector[: len(rewards)] = np.cumsum(rewards[::-1])[::-1]
        else:
            vector = episode.observation
        return np.array(vector, "float32").ravel()


def _without_broken(
    live: list[int], episodes: dict[int, _Episode], outputs: np.ndarray
) -> list[int]:
    """An episode whose policy gives NaN or infinity ends with a return of NaN."""
    sound = np.isfinite(outputs).all(1)
    for row in live:
        if not sound[row]:
            episodes[row].rewards.append(np.nan)
    outputs[~sound] = 0
    return [row for row in live if sound[row]]
