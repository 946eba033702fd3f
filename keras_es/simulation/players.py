"""Turns seeds into candidates, and plays them in a `Gym` or a `BlackBox`."""

import contextlib
import functools
import itertools
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree, compat, trees
from keras_es.fitness import BlackBox, Gym
from keras_es.sampling.candidates import Candidates, Layout, NoiseSpec
from keras_es.simulation.messages import Job, Outcome, Player, Task, stack_behaviors
from keras_es.simulation.normalization import Moments, Tally, folded
from keras_es.simulation.policy import Action, Compiling, Policies, Recurrence
from keras_es.simulation.spaces import Environments, Spaces

_Row = Callable[[Any], np.ndarray]


class _Episode:
    """One environment, from its reset. It keeps the whole path only where that is wanted."""

    def __init__(self, environment: Any, seed: int, path_row: _Row | None) -> None:
        self.observation, _ = environment.reset(seed=seed)
        self.rewards: list[float] = []
        self.penalties: list[float] = []  # of each action, if the network adds losses
        self.path = [(np.array(path_row(self.observation)), None)] if path_row else []
        self._step, self._path_row = environment.step, path_row

    def advance(self, action: Any) -> bool:
        """Returns whether the episode goes on."""
        self.observation, reward, terminated, truncated, _ = self._step(action)
        self.rewards.append(reward if type(reward) is float else np.asarray(reward).item())
        if self._path_row:
            self.path.append((np.array(self._path_row(self.observation)), action))
        return not (terminated or truncated)


class GymPlayer:
    block_size, counts_steps = 32, True  # a block shares its policy calls, so it is large

    def __init__(self, gym: Gym, network: keras.Model, compiling: Compiling) -> None:
        self._gym, self._spaces = gym, Spaces(gym, network)
        self.inputs, self.episodes = self._spaces.inputs, gym.episodes
        self._policies = Policies(network, compiling, self.inputs.of_rows)
        self._environments = Environments(gym)

    def exported(self, network: keras.Model, moments: Moments | None) -> keras.Model:
        held = keras.tree.flatten([layer.states for layer in Recurrence(network).layers])
        observations, x = self.inputs.symbolic(held[0].shape[0] if held else None)
        if moments is not None:
            x = keras.layers.Normalization(
                axis=tuple(range(1, len(x.shape))) or None,
                mean=moments.mean,
                variance=moments.deviation**2,
                dtype=self.inputs.dtype,  # as in training, whatever the global dtype policy
            )(x)
        x, *others = self._spaces.in_order(network(self.inputs.of_rows(x)))
        if others:
            parts = [ops.reshape(part, (-1, math.prod(part.shape[1:]))) for part in (x, *others)]
            x = ops.concatenate(parts, 1)
        policy = keras.Model(observations, self._spaces.actions.symbolic(x), name="policy")
        compat.list_as_state(policy, held)
        return policy

    def play(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> Outcome:
        pairs = itertools.product(range(task.candidates), enumerate(task.seeds))
        slots = [(candidate * task.width + number, seed) for candidate, (number, seed) in pairs]
        path_row = self.inputs.row if callable(self._gym.behavior) else None
        tally, returns, behaviors, steps = Tally(self.inputs.shape), list[float](), [], 0
        penalties = []
        while waiting := slots[len(returns) :][: task.at_once]:
            start = functools.partial(_Episode, path_row=path_row)
            started = self._environments.started([seed for _, seed in waiting], start)
            episodes = {row: one for (row, _), one in zip(waiting, started, strict=False)}
            self._run(*self._policy(job, task, stacks), episodes, job, task, tally)
            returns += [np.sum(episode.rewards, dtype="float64") for episode in started]
            behaviors += list(map(self._behavior, started))
            penalties += [_mean_penalty(episode.penalties) for episode in started]
            steps += sum(len(episode.rewards) for episode in started)
        shape, stacked = (task.candidates, len(task.seeds)), stack_behaviors(behaviors)
        means = None if stacked is None else stacked.reshape(*shape, -1).mean(1)
        return Outcome(
            scores=np.reshape(returns, shape),
            behaviors=means,
            steps=steps,
            observations=tally.total()._replace(size=steps),
            penalties=np.reshape(penalties, shape).mean(1),
        )

    def warm_up(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> None:
        with contextlib.suppress(Exception):  # it comes again in `play`, which knows what to do
            self._environments.open(task.at_once or task.candidates * len(task.seeds))
        policy, observations = self._policy(job, task, stacks)
        policy(observations)

    def replace(self, simulator: Gym) -> None:
        self.close()
        self._gym = simulator
        self._environments = Environments(simulator)

    def close(self) -> None:
        self._environments.close()

    def _policy(
        self, job: Job, task: Task, stacks: dict[int, np.ndarray]
    ) -> tuple[Callable[[np.ndarray], Action], np.ndarray]:
        """A function from a row for each episode to a row of outputs; and a blank table of rows."""
        stacked = self._policies.stacked(job.weights, stacks, task.seeds[0], task.width)
        shape, count = self.inputs.shape, len(next(iter(stacks.values()))) if stacks else 1

        def policy(rows: np.ndarray) -> Action:
            rows = rows if job.observations is None else job.observations.normalize(rows)
            outputs, penalties = stacked(rows.reshape(count, task.width, *shape))
            if isinstance(outputs, np.ndarray):
                return Action(outputs.reshape(len(rows), -1), penalties)
            parts = [x.reshape(len(rows), -1) for x in self._spaces.in_order(outputs)]
            return Action(np.hstack(parts), penalties)

        return policy, np.zeros((count * task.width, *shape), self.inputs.dtype)

    def _run(
        self,
        policy: Callable[[np.ndarray], Action],
        observations: np.ndarray,
        episodes: dict[int, _Episode],
        job: Job,
        task: Task,
        tally: Tally,
    ) -> None:
        """Play the episodes to their ends, and tell the tally what they see."""
        noise = self._gym.action_noise if job.noise else 0
        rng = np.random.default_rng(task.seeds)  # so all candidates meet the same noise
        inputs, actions = self.inputs, self._spaces.actions
        as_row = None if inputs.row is np.asarray else inputs.row
        gathers = self._gym.normalize and np.isnan(inputs.known_variances).any()
        live, rows = list(episodes.items()), np.array(list(episodes))
        for _ in range(self._spaces.horizon) if self._spaces.horizon else itertools.count():
            raw = [episode.observation for _, episode in live]
            seen = np.array(
                list(map(as_row, raw)) if as_row else raw, "float64" if gathers else None
            )
            observations[rows] = seen = seen.reshape(len(rows), *inputs.shape)
            if gathers:
                tally.add(seen)
            outputs, penalties = policy(observations)
            if penalties is not None:
                for row, episode in live:
                    episode.penalties.append(float(penalties.flat[row]))
            if noise:
                jitter = rng.normal(0, noise, (task.width, outputs.shape[1]))
                outputs = outputs + np.tile(jitter, (len(outputs) // task.width, 1))
            if not np.isfinite(outputs).all():  # an infinity masks an action, or asks for a bound
                live, outputs = _without_broken(live, outputs), np.nan_to_num(outputs)
            chosen = actions.chosen(outputs)
            live = [pair for pair in live if pair[1].advance(chosen[pair[0]])]
            if not live:
                break
            if len(live) < len(rows):
                rows = np.array([row for row, _ in live])

    def _behavior(self, episode: _Episode) -> np.ndarray | None:
        behavior, rewards = self._gym.behavior, np.ravel(episode.rewards)
        if callable(behavior):
            observations, actions = zip(*episode.path, strict=True)
            vector = behavior(
                np.array(observations),
                keras.tree.map_structure(lambda *rows: np.array(rows), *actions[1:])
                if actions[1:]
                else np.zeros(0),
                rewards,
            )
        elif behavior == "reward_to_go":
            vector = np.zeros(self._spaces.horizon or 0)
            vector[: len(rewards)] = np.cumsum(rewards[::-1])[::-1]
        else:
            vector = self.inputs.row(episode.observation)
        return np.array(vector, "float32").ravel()


def _mean_penalty(penalties: list[float]) -> float:
    return sum(penalties) / max(len(penalties), 1)


def _without_broken(
    live: list[tuple[int, _Episode]], outputs: np.ndarray
) -> list[tuple[int, _Episode]]:
    """An episode whose policy gives NaN ends with a return of NaN."""
    sound = ~np.isnan(outputs).any(1)
    for row, episode in live:
        if not sound[row]:
            episode.rewards.append(np.nan)
    return [(row, episode) for row, episode in live if sound[row]]


class Policy:
    """One candidate: a function from a batch of NumPy inputs to NumPy outputs."""

    def __init__(
        self,
        policies: Policies,
        weights: list[np.ndarray],
        observations: Moments | None,
        seed: int,
        penalties: list[float],
    ) -> None:
        """Each call appends the sum of the network's `add_loss` terms to `penalties`."""
        self.weights = [np.array(weight) for weight in weights]  # the user's own, to keep or change
        self._bind = functools.partial(policies.single, weights, seed)
        self._observations = observations
        self._penalties = penalties

    def __call__(self, x: Tree) -> Tree:
        if isinstance(x, dict):
            x = {name: _standard(part) for name, part in x.items()}
        elif isinstance(x, list | tuple) and all(np.ndim(part) > 1 for part in x):
            x = list(map(_standard, x))  # several inputs
        else:
            x = _standard(x)
        if self._observations is not None:
            x = self._observations.normalize(x)
        outputs, penalty = self._run(x)
        if penalty is not None:
            self._penalties.append(float(penalty))
        return outputs

    @functools.cached_property
    def _run(self) -> Callable[[Tree], Action]:
        return self._bind()


class BlackBoxPlayer:
    block_size, episodes, counts_steps = 4, 1, False

    def __init__(self, black_box: BlackBox, network: keras.Model, compiling: Compiling) -> None:
        if not network.built:
            raise ValueError(
                "A `BlackBox` brings no data to build the network on. Start the network with a "
                "`keras.Input`, or call it once before `fit`."
            )
        self._function, self._policies = black_box.fn, Policies(network, compiling)

    def exported(self, network: keras.Model, moments: Moments | None) -> keras.Model:
        return network

    def play(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> Outcome:
        results = []
        penalties = []
        for row in range(task.candidates):
            weights = [stacks[i][row] if i in stacks else w for i, w in enumerate(job.weights)]
            for seed in task.seeds:
                of_calls: list[float] = []
                policy = Policy(self._policies, weights, job.observations, seed, of_calls)
                results.append(_parsed(self._function(policy, seed)))
                penalties.append(_mean_penalty(of_calls))
        scores, behaviors = zip(*results, strict=True)
        shape = (task.candidates, len(task.seeds))
        stacked = stack_behaviors(list(behaviors))
        return Outcome(
            np.reshape(scores, shape),
            None if stacked is None else stacked.reshape(*shape, -1).mean(1),
            penalties=np.reshape(penalties, shape).mean(1),
        )

    def warm_up(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> None:
        """Only the function knows the shape of its inputs."""

    def replace(self, simulator: BlackBox) -> None:
        self._function = simulator.fn

    def close(self) -> None:
        pass


def _parsed(result: Any) -> tuple[float, np.ndarray | None]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    score, behavior = result if is_pair else (result, None)
    if isinstance(score, tuple | list) or np.size(score) != 1 or not _is_numeric(score):
        raise ValueError(
            "A `BlackBox` function must return one number, or a pair of a number and a behaviour "
            f"vector. Received: {result!r}"
        )
    vector = None if behavior is None else np.asarray(behavior, "float32").ravel()
    return float(np.asarray(score).item()), vector


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Real) or np.asarray(value).dtype.kind in "biuf"


def _standard(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(keras.config.floatx(), copy=False) if array.dtype.kind == "f" else array


class Runner:
    def __init__(
        self, network: keras.Model, simulator: BlackBox | Gym, compiling: Compiling
    ) -> None:
        self._network = network
        self.player: Player = (
            GymPlayer(simulator, network, compiling)
            if isinstance(simulator, Gym)
            else BlackBoxPlayer(simulator, network, compiling)
        )

    def run(self, job: Job, task: Task) -> Outcome:
        return self.player.play(job, task, self._stacks(job, task))

    def warm_up(self, job: Job, task: Task) -> None:
        self.player.warm_up(job, task, self._stacks(job, task))

    def _stacks(self, job: Job, task: Task) -> dict[int, np.ndarray]:
        if (noise := job.noise) is None:
            return {}
        weights = [job.weights[index] for index in noise.indices]
        arguments = (weights, noise.sigmas, noise.key, noise.scales, np.int32(task.position))
        generate = compiled_with(_candidates, noise.spec, noise.layout)
        with keras.device("cpu:0"):  # as in a worker, so that both round alike
            candidates = folded(noise.folds, generate(*trees.to_tensors(arguments)), stacked=True)
            stacks = dict(zip(noise.indices, candidates, strict=True))
            for index, stack in stacks.items():
                if (constraint := self._network.weights[index].constraint) is not None:
                    stacks[index] = ops.stack([constraint(row) for row in ops.unstack(stack)])
        return trees.to_numpy(stacks)


@functools.lru_cache(16)
def compiled_with(function: Callable[..., Tree], *fixed: Hashable) -> Callable[..., Tree]:
    """A pure function of the tensors that follow its `fixed` arguments."""
    return backend.compile_pure(lambda *tensors: function(*fixed, *tensors))


def _candidates(
    spec: NoiseSpec,
    layout: Layout,
    weights: list[Tensor],
    sigmas: list[Tensor],
    key: Key,
    scales: list[Tensor] | None,
    position: Tensor,
) -> list[Tensor]:
    return Candidates(weights, sigmas, key, spec, layout, scales).stacked(position)
