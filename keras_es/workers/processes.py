"""The engine `"processes"`: workers on this machine, which loky starts."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from keras_es.workers.engine import Engine, make_environment_variables
from keras_es.workers.messages import Job, Task
from keras_es.workers.server import TaskServer
from keras_es.workers.shipping import Delivery, Shipper


@contextlib.contextmanager
def open_engine() -> Iterator[Engine]:
    try:
        import cloudpickle
        import loky  # noqa: F401
    except ImportError as error:
        message = "`workers` and `timeout` need loky. Run: pip install loky"
        raise ImportError(message) from error
    yield Engine(Process, cloudpickle)


class Process:
    """A `Worker`. loky starts it afresh, and sends it lambdas and closures by value."""

    def __init__(self, shipper: Shipper) -> None:
        import loky

        self.death_errors: tuple[type[Exception], ...] = (loky.BrokenProcessPool,)
        variables = make_environment_variables()
        # loky would quietly restart a worker that grows by 300 MB, without its setup and job.
        variables["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"
        self._executor = loky.ProcessPoolExecutor(
            max_workers=1, initializer=_start_server, initargs=(os.getpid(),), env=variables
        )
        self._delivery = Delivery(shipper)

    def load(self, job: Job, example: Task) -> Future[Any]:
        shipment = self._delivery.take_new_shipment()
        return self._executor.submit(_call_server, TaskServer.load, shipment, job, example)

    def run(self, task: Task) -> Future[Any]:
        return self._executor.submit(_call_server, TaskServer.run, task)

    def kill(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)


# The rest of this file runs in the worker's process.

_server: TaskServer


def _start_server(parent_pid: int) -> None:
    global _server
    threading.Thread(target=_exit_with_parent, args=(parent_pid,), daemon=True).start()
    _server = TaskServer("cloudpickle")


def _exit_with_parent(parent_pid: int) -> None:
    """End this process once its parent is gone. A parent that is killed cannot end its workers."""
    while os.getppid() == parent_pid:
        time.sleep(0.5)
    os._exit(1)


def _call_server(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_server, *arguments)
