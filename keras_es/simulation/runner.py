"""Forms a task's candidates from their seed, and has them played, here or in a worker."""

import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree, trees
from keras_es.fitness import BlackBox, Gym
from keras_es.graph.config import NetworkConfig
from keras_es.sampling.candidates import Candidates, Layout, NoiseSpec
from keras_es.simulation.black_box_player import BlackBoxPlayer
from keras_es.simulation.environments import list_user_code
from keras_es.simulation.gym_player import GymPlayer
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.normalization import fold_weights
from keras_es.simulation.player import HostPlayer
from keras_es.simulation.policy import Compiling, Stacks


class Runner:
    """Runs the tasks of one network in one simulator."""

    def __init__(
        self, network: keras.Model, simulator: BlackBox | Gym, compiling: Compiling
    ) -> None:
        self._network = network
        self.player: HostPlayer
        if isinstance(simulator, Gym):
            self.player = GymPlayer(simulator, network, compiling)
        else:
            self.player = BlackBoxPlayer(simulator, network, compiling)

    def run(self, job: Job, task: Task) -> Outcome:
        return self.player.play(job, task, self._form_candidates(job, task))

    def warm_up(self, job: Job, task: Task) -> None:
        self.player.warm_up(job, task, self._form_candidates(job, task))

    def _form_candidates(self, job: Job, task: Task) -> Stacks:
        """The weights of the task's candidates, for raw observations and within constraints."""
        noise = job.noise
        if noise is None:
            return {}
        weights = [job.weights[index] for index in noise.indices]
        arguments = (weights, noise.sigmas, noise.key, noise.scales, np.int32(task.chunk_index))
        perturb = bind_and_compile(_perturb_weights, noise.spec, noise.layout)
        stacks = {}
        with keras.device("cpu:0"):  # as in a worker, so that both round alike
            perturbed = perturb(*trees.to_tensors(arguments))
            perturbed = fold_weights(noise.folds, perturbed, stacked=True)
            for index, stack in zip(noise.indices, perturbed, strict=True):
                constraint = self._network.weights[index].constraint
                if constraint is not None:
                    stack = ops.stack([constraint(weight) for weight in ops.unstack(stack)])
                stacks[index] = stack
        return trees.to_numpy(stacks)


class Setup(NamedTuple):
    """What a worker makes its `Runner` from. It implements `Setup` of `workers/messages.py`."""

    config: NetworkConfig
    simulator: BlackBox | Gym
    compiling: Compiling
    # By the weight's index. One that was set on a variable is not in the network's config.
    constraints: dict[int, keras.constraints.Constraint | None]

    @classmethod
    def of(cls, network: keras.Model, simulator: BlackBox | Gym, compiling: Compiling) -> "Setup":
        constraints = {}
        for index, weight in enumerate(network.weights):
            if isinstance(weight.constraint, keras.constraints.Constraint | None):
                constraints[index] = weight.constraint
        return cls(NetworkConfig.of(network), simulator, compiling, constraints)

    def list_user_code(self) -> list[object]:
        return [*list_user_code(self.simulator), *self.config.custom_objects.values()]

    def make_runner(self, previous_setup: "Setup | None", previous_runner: Runner) -> Runner:
        """A network of Keras's own layers is kept if it is the same, and so is not traced again."""
        if previous_setup is not None:
            if not self.config.custom_objects and self.config == previous_setup.config:
                previous_runner.player.replace(self.simulator)
                return previous_runner
            previous_runner.player.close()
        network = self.config.build()
        for index, weight in enumerate(network.weights):
            if index in self.constraints:
                weight.constraint = self.constraints[index]
        return Runner(network, self.simulator, self.compiling)


@functools.lru_cache(16)
def bind_and_compile(function: Callable[..., Tree], *fixed: Hashable) -> Callable[..., Tree]:
    """Fix a pure function's first arguments, and compile it for the tensors that follow them."""
    return backend.compile_pure(lambda *tensors: function(*fixed, *tensors))


def _perturb_weights(
    spec: NoiseSpec,
    layout: Layout,
    weights: list[Tensor],
    sigmas: list[Tensor],
    key: Key,
    scales: list[Tensor] | None,
    chunk_index: Tensor,
) -> list[Tensor]:
    """Each weight in all candidates of one chunk, of shape (candidates, *weight shape)."""
    return Candidates(weights, sigmas, key, spec, layout, scales).stacked(chunk_index)
