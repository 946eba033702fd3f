"""Runs a `fitness.BlackBox`."""

import functools
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from keras_es.core.types import Tree
from keras_es.evaluators.simulation.messages import Job, Outcome, Task, stack_behaviors
from keras_es.evaluators.simulation.observations import Moments
from keras_es.evaluators.simulation.policy import Compiling, Policies
from keras_es.objectives.simulators import BlackBox


class Policy:
    """One candidate: a function from a batch of NumPy inputs to NumPy outputs."""

    def __init__(
        self, policies: Policies, weights: list[np.ndarray], observations: Moments | None, seed: int
    ) -> None:
        self.weights = [np.array(weight) for weight in weights]  # the user's own, to keep or change
        self._bind = functools.partial(policies.single, weights, seed)
        self._observations = observations

    def __call__(self, x: Tree) -> Tree:
        if isinstance(x, dict):
            x = {name: _standard(part) for name, part in x.items()}
        elif isinstance(x, list | tuple) and all(np.ndim(part) > 1 for part in x):
            x = list(map(_standard, x))  # several inputs
        else:
            x = _standard(x)
        return self._run(x if self._observations is None else self._observations.normalize(x))

    @functools.cached_property
    def _run(self) -> Callable[[Tree], Tree]:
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
        for row in range(task.candidates):
            weights = [stacks[i][row] if i in stacks else w for i, w in enumerate(job.weights)]
            for seed in task.seeds:
                policy = Policy(self._policies, weights, job.observations, seed)
                results.append(_parsed(self._function(policy, seed)))
        scores, behaviors = zip(*results, strict=True)
        shape = (task.candidates, len(task.seeds))
        stacked = stack_behaviors(list(behaviors))
        return Outcome(
            np.reshape(scores, shape),
            None if stacked is None else stacked.reshape(*shape, -1).mean(1),
        )

    def warm_up(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> None:
        """Only the function knows the shape of its inputs."""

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
