"""The worker's side: it unpacks what the pool sends, and runs the tasks."""

import importlib
import pickle
from collections.abc import Callable, Hashable
from typing import Any

from keras_es.workers.errors import Failure
from keras_es.workers.messages import Job, Setup, Task
from keras_es.workers.shipping import Shipment


class TaskServer:
    """Lives in one worker. Its methods return a `Failure` in place of raising an error."""

    def __init__(self, cloudpickle_name: str) -> None:
        """`cloudpickle_name` names the module with which the engine sends the user's code."""
        self._cloudpickle = importlib.import_module(cloudpickle_name)
        self._setup: Setup | None = None
        self._runner: Any = None  # a `Runner`, from the first `load` on
        self._job: Job | None = None
        self._warm_keys: set[Hashable] = set()

    def load(self, shipment: Shipment | None, job: Job, example: Task) -> Failure | None:
        """Take the job that the next tasks belong to, and warm up for tasks like `example`.

        After the first call, an unchanged shipment and the job's unchanged weights are None.
        """
        return self._call_or_fail(self._load, shipment, job, example)

    def run(self, task: Task) -> Any:
        """The result of a task of the job that was loaded last."""
        return self._call_or_fail(self._runner.run, self._job, task)

    def _load(self, shipment: Shipment | None, job: Job, example: Task) -> None:
        if self._job is not None:
            job = job.with_known_weights(self._job.weights)
        self._job = job
        if shipment is not None:
            self._unpack(shipment)
        key = example.get_warm_up_key(job)
        if key not in self._warm_keys:
            self._runner.warm_up(job, example)
            self._warm_keys.add(key)

    def _unpack(self, shipment: Shipment) -> None:
        shipment.caller.imitate()
        setup = pickle.loads(shipment.setup)
        self._runner = setup.make_runner(self._setup, self._runner)
        self._setup = setup
        shipment.assign_globals()  # last, since making the runner may import the user's modules
        self._warm_keys.clear()

    def _call_or_fail(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:  # `sys.exit` in the user's code ends the caller too
            return Failure.of(error, self._cloudpickle)
