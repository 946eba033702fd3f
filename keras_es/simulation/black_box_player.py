"""Plays candidates in a `BlackBox`: the user's function is called with each as a `Policy`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.core import Tree
from keras_es.fitness import BlackBox
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.player import EpisodeResult, average_penalties, combine_rollouts
from keras_es.simulation.policy import Compiling, Policies, PolicyResult, Stacks


class Policy:
    """One candidate: a function from a batch of NumPy inputs to NumPy outputs."""

    def __init__(
        self,
        policies: Policies,
        weights: list[np.ndarray],
        seed: int,
        penalties: list[float],
    ) -> None:
        """Each call appends the sum of the network's `add_loss` terms to `penalties`."""
        self.weights = [np.array(weight) for weight in weights]  # the user's own, to keep or change
        self._bind = functools.partial(policies.bind_single, weights, seed)
        self._penalties = penalties

    def __call__(self, x: Tree) -> Tree:
        x = _convert_inputs(x)
        outputs, penalty = self._bound_network(x)
        if penalty is not None:
            self._penalties.append(float(penalty))
        return outputs

    @functools.cached_property
    def _bound_network(self) -> Callable[[Tree], PolicyResult]:
        """Made at the first call, since a function may only read `weights`."""
        return self._bind()


class BlackBoxPlayer:
    """The `Player` of a `fitness.BlackBox`."""

    block_size = 4
    episodes = 1
    counts_steps = False
    inputs = None

    def __init__(self, black_box: BlackBox, network: keras.Model, compiling: Compiling) -> None:
        if not network.built:
            raise ValueError(
                "A `BlackBox` brings no data to build the network on. Start the network with a "
                "`keras.Input`, or call it once before `fit`."
            )
        self._function = black_box.fn
        self._policies = Policies(network, compiling)

    def export(self, network: keras.Model) -> keras.Model:
        return network

    def play(self, job: Job, task: Task, stacks: Stacks) -> Outcome:
        rollouts = []
        for candidate in range(task.candidates):
            weights = list(job.weights)
            for index, stack in stacks.items():
                weights[index] = stack[candidate]
            for seed in task.seeds:
                penalties: list[float] = []
                policy = Policy(self._policies, weights, seed, penalties)
                result = self._function(policy, seed)
                rollouts.append(_parse_result(result, penalties))
        return combine_rollouts(task, rollouts)

    def warm_up(self, job: Job, task: Task, stacks: Stacks) -> None:
        """Nothing can be compiled: only the user's function knows the shape of its inputs."""

    def replace(self, simulator: BlackBox) -> None:
        self._function = simulator.fn

    def close(self) -> None:
        pass


def _parse_result(result: Any, penalties: list[float]) -> EpisodeResult:
    """A rollout from what the user's function has returned, and the penalties of its calls."""
    score = result
    behavior = None
    if isinstance(result, tuple | list) and len(result) == 2:
        score, behavior = result
    if not _is_one_number(score):
        raise ValueError(
            "A `BlackBox` function must return one number, or a pair of a number and a behaviour "
            f"vector. Received: {result!r}"
        )
    if behavior is not None:
        behavior = np.asarray(behavior, "float32").ravel()
    return EpisodeResult(float(np.asarray(score).item()), behavior, average_penalties(penalties))


def _is_one_number(value: Any) -> bool:
    if isinstance(value, tuple | list) or np.size(value) != 1:
        return False
    return isinstance(value, numbers.Real) or np.asarray(value).dtype.kind in "biuf"


def _convert_inputs(x: Tree) -> Tree:
    """What the user passes to a policy, as an array or as a dict or list of arrays."""
    if isinstance(x, dict):
        return {name: _convert_input(value) for name, value in x.items()}
    # A list of batches is several inputs. A list of rows is one batch.
    if isinstance(x, list | tuple) and all(np.ndim(item) > 1 for item in x):
        return [_convert_input(item) for item in x]
    return _convert_input(x)


def _convert_input(value: Any) -> np.ndarray:
    """An array. Floats get Keras's float type, and other dtypes stay."""
    array = np.asarray(value)
    if array.dtype.kind == "f":
        return array.astype(keras.config.floatx(), copy=False)
    return array
