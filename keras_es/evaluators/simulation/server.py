"""What lives in a worker, whichever engine started it."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import keras

from keras_es.evaluators.simulation.caller import Caller
from keras_es.evaluators.simulation.errors import Failure
from keras_es.evaluators.simulation.messages import Job, Outcome, Task
from keras_es.evaluators.simulation.policy import Compiling
from keras_es.evaluators.simulation.runner import Runner
from keras_es.network.config import NetworkConfig
from keras_es.objectives.simulators import BlackBox, Gym


class Setup(NamedTuple):
    """What a worker is sent once in its life."""

    config: NetworkConfig
    simulator: BlackBox | Gym
    compiling: Compiling
    # By the weight's place. One that was set on a variable is not in the network's config.
    constraints: dict[int, keras.constraints.Constraint | None]

    @classmethod
    def of(cls, network: keras.Model, simulator: BlackBox | Gym, compiling: Compiling) -> "Setup":
        constraints = {
            index: weight.constraint
            for index, weight in enumerate(network.weights)
            if isinstance(weight.constraint, keras.constraints.Constraint | None)
        }
        return cls(NetworkConfig.of(network), simulator, compiling, constraints)

    def runner(self) -> Runner:
        network = self.config.build()
        for index, weight in enumerate(network.weights):
            if index in self.constraints:
                weight.constraint = self.constraints[index]
        return Runner(network, self.simulator, self.compiling)


def environment() -> dict[str, str]:
    """The variables that put a worker on this process's backend, and keep it off the GPUs."""
    backend = keras.backend.backend()
    return {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class TaskServer:
    _runner: Runner
    _job: Job

    def __init__(self, caller: Caller, cloudpickle: str) -> None:
        """`cloudpickle` names the module with which the engine sends the user's code."""
        caller.imitate()
        self._cloudpickle = importlib.import_module(cloudpickle)
        self._warm: set[tuple[bool, int]] = set()

    def load(self, setup: Setup | None, job: Job, example: Task) -> Failure | None:
        """The first call brings the setup. A later job lacks the weights that are unchanged."""
        return self._attempt(self._load, setup, job, example)

    def run(self, task: Task) -> Outcome | Failure:
        return self._attempt(self._runner.run, self._job, task)

    def _load(self, setup: Setup | None, job: Job, example: Task) -> None:
        if setup is not None:
            self._runner = setup.runner()
        self._job = job if setup else job.completed(self._job.weights)
        if (form := (job.noise is None, example.width)) not in self._warm:
            self._runner.warm_up(self._job, example)
            self._warm.add(form)

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:  # `sys.exit` in a simulator ends the caller too
            return Failure.of(error, self._cloudpickle)
