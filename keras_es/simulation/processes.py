"""A worker that is a local process, and the code that runs inside it."""

import os
import threading
import time
from concurrent.futures import Future
from typing import Any

import keras

from keras_es.core.blueprint import Blueprint
from keras_es.fitness.simulators import BlackBox, Gym
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.policy import Compiling
from keras_es.simulation.runner import Runner

_held: dict[str, Any] = {}  # in a worker: its runner, and the job that it was last sent


class Process:
    """A `Worker`. loky starts it afresh, and sends it lambdas and closures by value."""

    def __init__(
        self, blueprint: Blueprint, simulator: BlackBox | Gym, compiling: Compiling
    ) -> None:
        try:
            import loky
        except ImportError as error:
            message = '`workers` and `timeout` need loky. Run: pip install "keras-es[workers]"'
            raise ImportError(message) from error
        self.death: type[Exception] = loky.BrokenProcessPool
        environment = {
            "KERAS_BACKEND": keras.backend.backend(),
            "CUDA_VISIBLE_DEVICES": "",
            "JAX_PLATFORMS": "cpu",
        }
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_watch, initargs=(os.getpid(),), env=environment
        )
        self._setup: tuple[Any, ...] | None = (
            blueprint,
            simulator,
            compiling,
            keras.config.floatx(),
        )

    def load(self, job: Job, example: Task) -> Future[None]:
        setup, self._setup = self._setup, None
        return self._executor.submit(_load, setup, job, example)

    def run(self, task: Task) -> Future[Outcome]:
        return self._executor.submit(_run, task)

    def kill(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)


def _watch(parent: int) -> None:
    """End this process if its parent is killed, and so cannot."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _load(setup: tuple[Any, ...] | None, job: Job, example: Task) -> None:
    if setup is not None:
        blueprint, simulator, compiling, floatx = setup
        keras.config.set_floatx(floatx)
        _held.update(runner=Runner(blueprint.build(), simulator, compiling), warm=set())
    _held["job"] = job
    if (form := (job.noise is None, example.width)) not in _held["warm"]:
        _held["runner"].warm_up(job, example)
        _held["warm"].add(form)


def _run(task: Task) -> Outcome:
    return _held["runner"].run(_held["job"], task)
