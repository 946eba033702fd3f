"""Shares tasks among workers, and replaces a worker that dies or runs out of time."""

import collections
import concurrent.futures
import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from keras_es.fitness import OnWorkers
from keras_es.workers import processes, ray_actors
from keras_es.workers.engine import Worker
from keras_es.workers.errors import Failure
from keras_es.workers.messages import Job, Setup, Task
from keras_es.workers.shipping import Shipper

_TRIES = 3


class _Call(NamedTuple):
    """A message that a worker has been sent, and whose answer the pool has yet to read."""

    future: Future[Any]
    slot: int  # the worker's number in the pool, which its replacement takes over
    task_index: int | None  # None if the message is the job
    deadline: float  # on the clock of `time.monotonic`


class Pool:
    """Workers that start when they are first needed, and are replaced if they die.

    Attributes:
        refresh: Has the workers take over, with their next job, what has changed in the user's
            code.
    """

    def __init__(
        self,
        start_worker: Callable[[], Worker],
        size: int,
        timeout: float | None,
        refresh: Callable[[], None] = lambda: None,
    ) -> None:
        """`timeout` is in seconds, for each of a task's timed units."""
        self.refresh = refresh
        self._start_worker = start_worker
        self._size = size
        self._timeout = math.inf if timeout is None else timeout
        self._workers: dict[int, Worker] = {}  # by slot
        self._known_weights: dict[int, list[np.ndarray]] = {}  # by slot: those of its last job

    def run(self, job: Job, tasks: Sequence[Task], retry_late: bool = True) -> list[Any]:
        """The results, in the order of the tasks. The user's own error is raised as it is.

        A task whose worker dies is tried again. So is one that runs out of time, unless
        `retry_late` is false: its result is then None.
        """
        waiting = collections.deque(range(len(tasks)))
        results: dict[int, Any] = {}
        lost_workers: collections.Counter[int | None] = collections.Counter()  # by task
        calls = self._send_job_to_all(job, tasks)
        while calls:
            call = _wait_for_next(calls)
            calls.remove(call)
            is_late = not call.future.done()

            if is_late or self._has_died(call):
                if is_late and not retry_late and call.task_index is not None:
                    results[call.task_index] = None
                else:
                    lost_workers[call.task_index] += 1
                    if lost_workers[call.task_index] >= _TRIES:
                        self._give_up(call, is_late)
                    if call.task_index is not None:
                        waiting.append(call.task_index)
                self._kill_worker(call.slot)
                if waiting:
                    calls.append(self._send_job(call.slot, job, tasks[0]))
                continue

            result = call.future.result()
            if isinstance(result, Failure):
                raise result.rebuild_error()
            if call.task_index is not None:
                results[call.task_index] = result
            if waiting:
                index = waiting.popleft()
                calls.append(self._send_task(call.slot, job, tasks[index], index))
        return [results[index] for index in range(len(tasks))]

    def close(self) -> None:
        """Kill all workers. A later `run` starts new ones."""
        self._known_weights.clear()
        while self._workers:
            _, worker = self._workers.popitem()
            worker.kill()

    def _send_job_to_all(self, job: Job, tasks: Sequence[Task]) -> list[_Call]:
        """Send the job to as many workers as can have a task, without the weights they know."""
        # Workers that know the same weights get the same message, which Ray then stores once.
        messages: dict[int, Job] = {}  # by the `id` of the known weights
        calls = []
        for slot in range(min(self._size, len(tasks))):
            known_weights = self._known_weights.get(slot)
            if known_weights is None:
                calls.append(self._send_job(slot, job, tasks[0]))
                continue
            if id(known_weights) not in messages:
                messages[id(known_weights)] = job.without_known_weights(known_weights)
            calls.append(self._send_job(slot, job, tasks[0], messages[id(known_weights)]))
        return calls

    def _send_job(self, slot: int, job: Job, example: Task, message: Job | None = None) -> _Call:
        """Send the job, or a shorter `message` in its place. An empty slot gets a new worker."""
        if message is None:
            message = job
        if slot not in self._workers:
            self._workers[slot] = self._start_worker()
        worker = self._workers[slot]
        self._known_weights[slot] = job.weights
        future = _submit(worker, worker.load, message, example)
        return _Call(future, slot, task_index=None, deadline=math.inf)

    def _send_task(self, slot: int, job: Job, task: Task, task_index: int) -> _Call:
        worker = self._workers[slot]
        deadline = time.monotonic() + self._timeout * task.count_timed_units(job)
        future = _submit(worker, worker.run, task)
        return _Call(future, slot, task_index, deadline)

    def _has_died(self, finished_call: _Call) -> bool:
        worker = self._workers[finished_call.slot]
        return isinstance(finished_call.future.exception(), worker.death_errors)

    def _kill_worker(self, slot: int) -> None:
        del self._known_weights[slot]
        self._workers.pop(slot).kill()

    def _give_up(self, call: _Call, is_late: bool) -> None:
        if is_late:
            raise TimeoutError(
                f"The simulator passed its time limit {_TRIES} times on the same candidates. Raise "
                f"`timeout`, or end its episodes sooner. Received: timeout={self._timeout}"
            )
        raise RuntimeError(
            f"A worker died {_TRIES} times on the same work. Look for a crash or a lack of memory "
            "in your function; with `workers=1` and no `timeout`, it runs in this process."
        ) from call.future.exception()


@contextlib.contextmanager
def open_pool(settings: OnWorkers, make_setup: Callable[[], Setup]) -> Iterator[Pool | None]:
    """The pool that the settings ask for, or None where the work is for this process."""
    if settings.engine == "ray":
        engine_context = ray_actors.open_engine(settings)
    elif settings.workers > 1 or settings.timeout is not None:
        engine_context = processes.open_engine()
    else:
        yield None
        return
    with engine_context as engine:
        shipper = Shipper(make_setup, engine.cloudpickle)
        start_worker = functools.partial(engine.start_worker, shipper)
        pool = Pool(start_worker, int(settings.workers), settings.timeout, shipper.refresh)
        with contextlib.closing(pool):
            yield pool


def _submit(worker: Worker, method: Callable[..., Future[Any]], *arguments: Any) -> Future[Any]:
    """Call a method of the worker. If it has died while it was idle, the future tells of that."""
    try:
        return method(*arguments)
    except worker.death_errors as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def _wait_for_next(calls: list[_Call]) -> _Call:
    """A call that is done, or else one whose deadline has passed."""
    most_urgent = min(calls, key=lambda call: call.deadline)
    seconds_left = max(most_urgent.deadline - time.monotonic(), 0)
    calls_by_future = {call.future: call for call in calls}
    done, _ = concurrent.futures.wait(
        calls_by_future,
        timeout=min(seconds_left, threading.TIMEOUT_MAX),
        return_when=concurrent.futures.FIRST_COMPLETED,
    )
    if done:
        return calls_by_future[done.pop()]
    return most_urgent
