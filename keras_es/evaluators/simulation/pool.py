"""Shares a step's tasks out among workers, and replaces those that die or hang."""

import collections
import concurrent.futures
import functools
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

import numpy as np

from keras_es.evaluators.simulation.errors import Failure
from keras_es.evaluators.simulation.messages import Job, Outcome, Task

_TRIES = 3


class Worker(Protocol):
    """Somewhere else that tasks can run, one at a time."""

    deaths: tuple[type[Exception], ...]  # what its futures raise if it has died

    def load(self, job: Job, example: Task) -> Future[Failure | None]:
        """Send the job that the next tasks belong to."""

    def run(self, task: Task) -> Future[Outcome | Failure]: ...

    def kill(self) -> None: ...


class _Call(NamedTuple):
    slot: int
    task: int | None  # None while the job is being loaded
    deadline: float


class Pool:
    def __init__(self, start: Callable[[], Worker], size: int, timeout: float | None) -> None:
        self._start, self._size, self._timeout = start, size, timeout or math.inf
        self._workers: dict[int, Worker] = {}
        self._weights: dict[Worker, list[np.ndarray]] = {}  # that each holds

    def run(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        """The outcomes, in the order of the tasks. A simulator's own error is raised as it is."""
        waiting = collections.deque(range(len(tasks)))
        outcomes: dict[int, Outcome] = {}
        failures: collections.Counter[int | None] = collections.Counter()
        # Workers that hold the same weights get the same message, which Ray then stores once.
        held = {id(weights): weights for weights in self._weights.values()}
        changes = {key: job.less(weights) for key, weights in held.items()}
        load = functools.partial(self._load, job, changes, tasks[0])
        calls = dict(map(load, range(min(self._size, len(tasks)))))
        while calls:
            future, call = _next_to_end(calls)
            del calls[future]
            worker = self._workers[call.slot]
            if not future.done() or isinstance(future.exception(), worker.deaths):
                failures[call.task] += 1
                self._give_up_after(failures[call.task], future)
                del self._workers[call.slot], self._weights[worker]
                worker.kill()
                waiting.extend([] if call.task is None else [call.task])
                calls.update([load(call.slot)])
                continue
            if isinstance(result := future.result(), Failure):
                raise result.error()
            if call.task is not None:
                outcomes[call.task] = result
            if waiting:
                task = tasks[number := waiting.popleft()]
                deadline = time.monotonic() + self._timeout * task.candidates * _repeats(job, task)
                calls[_submitted(worker, worker.run, task)] = _Call(call.slot, number, deadline)
        return [outcomes[number] for number in range(len(tasks))]

    def close(self) -> None:
        self._weights.clear()
        while self._workers:
            self._workers.popitem()[1].kill()

    def _load(
        self, job: Job, changes: dict[int, Job], example: Task, slot: int
    ) -> tuple[Future[Any], _Call]:
        if slot not in self._workers:
            self._workers[slot] = self._start()
        worker = self._workers[slot]
        sent = changes[id(self._weights[worker])] if worker in self._weights else job
        self._weights[worker] = job.weights
        return _submitted(worker, worker.load, sent, example), _Call(slot, None, math.inf)

    def _give_up_after(self, failures: int, future: Future[Any]) -> None:
        if failures < _TRIES:
            return
        if not future.done():
            raise TimeoutError(
                f"The simulator passed its time limit {_TRIES} times on the same candidates. Raise "
                f"`timeout`, or end its episodes sooner. Received: timeout={self._timeout}"
            )
        raise RuntimeError(
            f"A worker died {_TRIES} times on the same work. Look for a crash or a lack of memory "
            "in the simulator; with `workers=1` and no `timeout`, it runs in this process."
        ) from future.exception()


def _repeats(job: Job, task: Task) -> int:
    """Each episode of an evaluation is allowed as long as a candidate."""
    return 1 if job.noise else len(task.seeds)


def _submitted(worker: Worker, submit: Callable[..., Future[Any]], *arguments: Any) -> Future[Any]:
    try:
        return submit(*arguments)
    except worker.deaths as error:  # it died while it was idle
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed


def _next_to_end(calls: dict[Future[Any], _Call]) -> tuple[Future[Any], _Call]:
    """A call that is done, or else one whose deadline has passed."""
    first = min(calls, key=lambda future: calls[future].deadline)
    left = min(max(calls[first].deadline - time.monotonic(), 0), threading.TIMEOUT_MAX)
    done, _ = concurrent.futures.wait(calls, left, concurrent.futures.FIRST_COMPLETED)
    future = next(iter(done), first)
    return future, calls[future]
