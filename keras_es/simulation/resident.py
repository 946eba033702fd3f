"""What lives in a worker, whichever engine started it."""

from typing import NamedTuple

import keras

from keras_es.core.blueprint import Blueprint
from keras_es.fitness.simulators import BlackBox, Gym
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.policy import Compiling
from keras_es.simulation.runner import Runner


class Setup(NamedTuple):
    """What a worker is sent once in its life."""

    blueprint: Blueprint
    simulator: BlackBox | Gym
    compiling: Compiling
    floatx: str


def environment() -> dict[str, str]:
    """The variables that put a worker on this process's backend, and keep it off the GPUs."""
    backend = keras.backend.backend()
    return {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class Resident:
    _runner: Runner
    _job: Job

    def __init__(self) -> None:
        self._warm: set[tuple[bool, int]] = set()

    def load(self, setup: Setup | None, job: Job, example: Task) -> None:
        """The first call brings the setup. A job with no weights has those of the last one."""
        if setup is not None:
            keras.config.set_floatx(setup.floatx)
            self._runner = Runner(setup.blueprint.build(), setup.simulator, setup.compiling)
        self._job = job if job.weights else job._replace(weights=self._job.weights)
        if (form := (job.noise is None, example.width)) not in self._warm:
            self._runner.warm_up(self._job, example)
            self._warm.add(form)

    def run(self, task: Task) -> Outcome:
        return self._runner.run(self._job, task)
