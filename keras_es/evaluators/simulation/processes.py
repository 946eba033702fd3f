"""Workers that are local processes."""

import os
import threading
import time
from concurrent.futures import Future
from typing import Any

from keras_es.evaluators.simulation.caller import Caller
from keras_es.evaluators.simulation.messages import Job, Task
from keras_es.evaluators.simulation.server import Setup, TaskServer, environment

_server: TaskServer  # a worker's one and only


class Process:
    """A `Worker`. loky starts it afresh, and sends it lambdas and closures by value."""

    def __init__(self, setup: Setup) -> None:
        try:
            import cloudpickle
            import loky
        except ImportError as error:
            message = "`workers` and `timeout` need loky. Run: pip install loky"
            raise ImportError(message) from error
        self.deaths: tuple[type[Exception], ...] = (loky.BrokenProcessPool,)
        # loky would quietly restart a worker that grows by 300 MB, without its network and job.
        variables = environment() | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(), Caller.here(cloudpickle)), env=variables
        )
        self._setup: Setup | None = setup

    def load(self, job: Job, example: Task) -> Future[Any]:
        setup, self._setup = self._setup, None
        return self._executor.submit(_call, TaskServer.load, setup, job, example)

    def run(self, task: Task) -> Future[Any]:
        return self._executor.submit(_call, TaskServer.run, task)

    def kill(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)


def _start(parent: int, caller: Caller) -> None:
    global _server
    _watch(parent)
    _server = TaskServer(caller, "cloudpickle")


def _watch(parent: int) -> None:
    """End this process if its parent is killed, and so cannot."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _call(method: Any, *arguments: Any) -> Any:
    return method(_server, *arguments)
