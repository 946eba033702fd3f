"""What a `Pool` needs of an engine. There are two: `processes.py` and `ray_actors.py`."""

from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import keras

from keras_es.workers.errors import Failure
from keras_es.workers.messages import Job, Task
from keras_es.workers.shipping import Shipper


class Worker(Protocol):
    """The caller's handle on a `TaskServer` in another process, which runs one task at a time."""

    death_errors: tuple[type[Exception], ...]  # what its futures raise if the process has died

    def load(self, job: Job, example: Task) -> Future[Failure | None]:
        """Send the job that the next tasks belong to, and one of them to warm up for."""

    def run(self, task: Task) -> Future[Any]:
        """Send a task. The future gives its result, or a `Failure`."""

    def kill(self) -> None: ...


class Engine(NamedTuple):
    """A way to start workers."""

    start_worker: Callable[[Shipper], Worker]
    cloudpickle: ModuleType  # the module with which the engine sends the user's code


def make_environment_variables() -> dict[str, str]:
    """The variables that put a worker on this process's backend, and keep it off the GPUs."""
    backend = keras.backend.backend()
    return {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
