"""Turns seeds into candidates and plays them. Every process that runs a simulator has one."""

import functools
from collections.abc import Callable, Hashable

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import trees
from keras_es.core.candidates import Candidates, Layout, NoiseSpec
from keras_es.core.types import Key, Tensor, Tree
from keras_es.evaluators.simulation.black_box import BlackBoxPlayer
from keras_es.evaluators.simulation.episodes import GymPlayer
from keras_es.evaluators.simulation.folding import folded
from keras_es.evaluators.simulation.messages import Job, Outcome, Player, Task
from keras_es.evaluators.simulation.policy import Compiling
from keras_es.objectives.simulators import BlackBox, Gym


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
        generate = compiled(_candidates, noise.spec, noise.layout)
        with keras.device("cpu:0"):  # as in a worker, so that both round alike
            candidates = folded(noise.folds, generate(*trees.to_tensors(arguments)), stacked=True)
            stacks = dict(zip(noise.indices, candidates, strict=True))
            for index, stack in stacks.items():
                if (constraint := self._network.weights[index].constraint) is not None:
                    stacks[index] = ops.stack([constraint(row) for row in ops.unstack(stack)])
        return trees.to_numpy(stacks)


@functools.lru_cache(16)
def compiled(function: Callable[..., Tree], *fixed: Hashable) -> Callable[..., Tree]:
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
