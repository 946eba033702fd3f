"""Runs a simulator or a solver in other processes, on this machine or on a Ray cluster."""

import collections
import concurrent.futures
import contextlib
import copy
import functools
import importlib
import math
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from types import ModuleType
from typing import Any, NamedTuple, Protocol, TypeAlias

import keras
import numpy as np

from keras_es.backends.host import Host
from keras_es.core import checks
from keras_es.core.compat import overriding
from keras_es.fitness import MOST_WORKERS, BlackBox, Gym, OnWorkers
from keras_es.graph.network import NetworkConfig
from keras_es.simulation.messages import Failure, Job, Outcome, Solve, Task
from keras_es.simulation.players import Runner
from keras_es.simulation.policy import Compiling
from keras_es.simulation.shipping import Shipment, Shipper
from keras_es.simulation.spaces import code_of


class Setup(NamedTuple):
    """What a worker is sent at its start, and again whenever it has changed."""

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

    def code(self) -> list[object]:
        return [*code_of(self.simulator), *self.config.custom_objects.values()]

    def runner(self, earlier: "Setup | None", earlier_runner: Runner) -> Runner:
        """A network of Keras's own layers is kept if it is the same, and so is not traced again."""
        if earlier and not self.config.custom_objects and self.config == earlier.config:
            earlier_runner.player.replace(self.simulator)
            return earlier_runner
        if earlier:
            earlier_runner.player.close()
        network = self.config.build()
        for index, weight in enumerate(network.weights):
            if index in self.constraints:
                weight.constraint = self.constraints[index]
        return Runner(network, self.simulator, self.compiling)


class SolverSetup(NamedTuple):
    """The same for a `fitness.NumPy`. It is its own runner."""

    function: Callable[[Any], Any]

    def code(self) -> list[object]:
        return [self.function]

    def runner(self, earlier: object, earlier_runner: object) -> "SolverSetup":
        return self

    def run(self, job: Job, task: Solve) -> tuple[Any]:
        # Ray hands out arrays that cannot be written to.
        return (self.function(copy.deepcopy(task.arguments)),)

    def warm_up(self, job: Job, task: Solve) -> None:
        pass


AnySetup: TypeAlias = Setup | SolverSetup
AnyTask: TypeAlias = Task | Solve


def _environment() -> dict[str, str]:
    """The variables that put a worker on this process's backend, and keep it off the GPUs."""
    backend = keras.backend.backend()
    return {"KERAS_BACKEND": backend, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


class TaskServer:
    def __init__(self, cloudpickle: str) -> None:
        """`cloudpickle` names the module with which the engine sends the user's code."""
        self._cloudpickle = importlib.import_module(cloudpickle)
        self._setup: Any = None
        self._runner: Any = None
        self._job: Job | None = None
        self._warm: set[tuple[bool, int]] = set()

    def load(self, shipment: Shipment | None, job: Job, example: AnyTask) -> Failure | None:
        """After the first call, an unchanged shipment and unchanged weights are None."""
        return self._attempt(self._load, shipment, job, example)

    def run(self, task: AnyTask) -> Outcome | Failure:
        return self._attempt(self._runner.run, self._job, task)

    def _load(self, shipment: Shipment | None, job: Job, example: AnyTask) -> None:
        self._job = job if self._job is None else job.completed(self._job.weights)
        if shipment is not None:
            self._unpack(shipment)
        if (form := (job.noise is None, example.width)) not in self._warm:
            self._runner.warm_up(self._job, example)
            self._warm.add(form)

    def _unpack(self, shipment: Shipment) -> None:
        shipment.caller.imitate()
        setup = pickle.loads(shipment.setup)
        self._runner = setup.runner(self._setup, self._runner)
        self._setup = setup
        shipment.assign_globals()  # only now, since making an environment may import its module
        self._warm.clear()

    def _attempt(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except BaseException as error:  # `sys.exit` in a simulator ends the caller too
            return Failure.of(error, self._cloudpickle)


_TRIES = 3
_PIECES = 8  # of a step's solves, for each worker, since some take longer than others


class Worker(Protocol):
    """Somewhere else that tasks can run, one at a time."""

    deaths: tuple[type[Exception], ...]  # what its futures raise if it has died

    def load(self, job: Job, example: AnyTask) -> Future[Failure | None]:
        """Send the job that the next tasks belong to."""

    def run(self, task: AnyTask) -> Future[Outcome | Failure]: ...

    def kill(self) -> None: ...


class _Call(NamedTuple):
    slot: int
    task: int | None  # None while the job is being loaded
    deadline: float


class Pool:
    """Workers that start when they are first needed, and are replaced if they die.

    Attributes:
        refresh: Has them take over, with their next job, what has changed in the user's code.
    """

    def __init__(
        self,
        start: Callable[[], Worker],
        size: int,
        timeout: float | None,
        refresh: Callable[[], None] = lambda: None,
    ) -> None:
        self._start = start
        self._size = size
        self._timeout = timeout or math.inf
        self.refresh = refresh
        self._workers: dict[int, Worker] = {}
        self._weights: dict[Worker, list[np.ndarray]] = {}  # that each holds

    def run(self, job: Job, tasks: Sequence[AnyTask]) -> list[Any]:
        """The outcomes, in the order of the tasks. The user's own error is raised as it is.

        A simulator's task that runs out of time is tried again. A solver's has the outcome None.
        """
        waiting = collections.deque(range(len(tasks)))
        outcomes: dict[int, Any] = {}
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
                if call.task is not None and isinstance(tasks[0], Solve) and not future.done():
                    outcomes[call.task] = None
                else:
                    failures[call.task] += 1
                    self._give_up_after(failures[call.task], future)
                    waiting.extend([] if call.task is None else [call.task])
                del self._workers[call.slot], self._weights[worker]
                worker.kill()
                calls.update([load(call.slot)] if waiting else [])
                continue
            if isinstance(result := future.result(), Failure):
                raise result.error()
            if call.task is not None:
                outcomes[call.task] = result
            if waiting:
                task = tasks[number := waiting.popleft()]
                deadline = time.monotonic() + self._timeout * task.parts(job)
                calls[_submitted(worker, worker.run, task)] = _Call(call.slot, number, deadline)
        return [outcomes[number] for number in range(len(tasks))]

    def close(self) -> None:
        self._weights.clear()
        while self._workers:
            self._workers.popitem()[1].kill()

    def _load(
        self, job: Job, changes: dict[int, Job], example: AnyTask, slot: int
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
            "in your function; with `workers=1` and no `timeout`, it runs in this process."
        ) from future.exception()


@contextlib.contextmanager
def pool_for(settings: OnWorkers, setup: Callable[[], AnySetup]) -> Iterator[Pool | None]:
    """None where the work is for this process."""
    if settings.engine != "ray" and settings.workers == 1 and not settings.timeout:
        yield None
        return
    engine = ray_actors if settings.engine == "ray" else processes
    with engine(settings) as (start, cloudpickle):
        shipper = Shipper(setup, cloudpickle)
        start_worker = functools.partial(start, shipper)
        pool = Pool(start_worker, int(settings.workers), settings.timeout, shipper.refresh)
        with contextlib.closing(pool):
            yield pool


class Engine(NamedTuple):
    start: Callable[[Shipper], Worker]
    cloudpickle: ModuleType  # the module with which it sends the user's code


class _Delivery:
    """Remembers which shipment one worker has."""

    def __init__(self, shipper: Shipper) -> None:
        self._shipper = shipper
        self._sent: Shipment | None = None

    def take(self) -> Shipment | None:
        """The latest, unless it has been taken before."""
        if self._shipper.latest is self._sent:
            return None
        self._sent = self._shipper.latest
        return self._sent


class _Solvers(NamedTuple):
    """The `Workers` of a `Host`."""

    pool: Pool
    settings: OnWorkers

    def pieces(self, rows: int) -> int:
        """A time limit is for one row, which must not take others with it."""
        return rows if self.settings.timeout else min(rows, _PIECES * int(self.settings.workers))

    def map(self, batches: list[Any]) -> list[tuple[Any] | None]:
        try:
            return self.pool.run(Job([], None, None), list(map(Solve, batches)))
        except BaseException:
            self.pool.close()  # others may still be busy, and the caller may go on
            raise


@contextlib.contextmanager
def solving(host: Host, settings: OnWorkers) -> Iterator[None]:
    """Meanwhile, workers call the function, if the settings ask for any."""
    setup = functools.partial(SolverSetup, host.function)
    with (
        pool_for(settings, setup) as pool,
        overriding(host, workers=pool and _Solvers(pool, settings)),
    ):
        yield


def refresh_solvers(host: Host) -> None:
    """Have the host's workers, if it has any, take over what has changed in its function."""
    if isinstance(host.workers, _Solvers):
        host.workers.pool.refresh()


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


_server: TaskServer  # a worker's one and only


@contextlib.contextmanager
def processes(settings: OnWorkers) -> Iterator[Engine]:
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

        self.deaths: tuple[type[Exception], ...] = (loky.BrokenProcessPool,)
        # loky would quietly restart a worker that grows by 300 MB, without its network and job.
        variables = _environment() | {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_start, initargs=(os.getpid(),), env=variables
        )
        self._delivery = _Delivery(shipper)

    def load(self, job: Job, example: AnyTask) -> Future[Any]:
        return self._executor.submit(_call, TaskServer.load, self._delivery.take(), job, example)

    def run(self, task: AnyTask) -> Future[Any]:
        return self._executor.submit(_call, TaskServer.run, task)

    def kill(self) -> None:
        self._executor.shutdown(wait=True, kill_workers=True)


def _start(parent: int) -> None:
    global _server
    _watch(parent)
    _server = TaskServer("cloudpickle")


def _watch(parent: int) -> None:
    """End this process if its parent is killed, and so cannot."""

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _call(method: Any, *arguments: Any) -> Any:
    return method(_server, *arguments)


_ANSWER_SECONDS = 30
_PLACE_SECONDS = 300  # long enough for an autoscaler to start machines


@contextlib.contextmanager
def ray_actors(settings: OnWorkers) -> Iterator[Engine]:
    """Afterwards, this process leaves Ray only if it has started or joined it here."""
    try:
        import ray
    except ImportError as error:
        message = '`engine="ray"` needs Ray. Run: pip install ray'
        raise ImportError(message) from error
    address, workers = settings.address, int(settings.workers)
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            if address is None:
                checks.integer("workers", workers, minimum=1, maximum=MOST_WORKERS["processes"])
                ray.init("local", num_cpus=workers, include_dashboard=False)
            else:
                _require_answer(address)
                ray.init(address)
        elif address is not None:
            raise ValueError(
                "This process is already connected to Ray. Leave `address` out to use that "
                f"cluster, or call `ray.shutdown()` first. Received: address={address!r}"
            )
        places = ray.util.placement_group([{"CPU": 1}] * workers)
        stack.callback(ray.util.remove_placement_group, places)
        if not places.wait(_PLACE_SECONDS):
            raise TimeoutError(
                f"Ray did not find a free CPU for each worker within {_PLACE_SECONDS} seconds. "
                f"Add machines, or lower `workers`. Received: workers={workers}"
            )
        kind = ray.remote(TaskServer).options(
            num_cpus=1,
            runtime_env={"env_vars": _environment()},
            scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                places
            ),
        )
        yield Engine(functools.partial(Actor, ray, kind, _Store(ray)), ray.cloudpickle)


def _require_answer(address: str) -> None:
    """`ray.init` can retry for many minutes and takes no time limit, so a child tries it first."""
    command = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", address]
    try:
        subprocess.run(command, capture_output=True, timeout=_ANSWER_SECONDS, check=True, text=True)
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        said = error.stderr.strip().splitlines()[-1:] if isinstance(error.stderr, str) else []
        raise ConnectionError(
            f"Could not join a Ray cluster within {_ANSWER_SECONDS} seconds. Check it with `ray "
            f"status`, or leave `address` out to start a local Ray. Received: address={address!r}"
            + "".join(f"\nRay said: {line}" for line in said)
        ) from None


class _Store:
    """Puts a job in Ray's object store once, from where each machine fetches it for its workers."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._recent: list[tuple[Job, Any]] = []  # a job goes out with and without its weights

    def reference(self, job: Job) -> Any:
        for known, reference in self._recent:
            if known is job:
                return reference
        self._recent = [*self._recent[-1:], (job, self._ray.put(job))]
        return self._recent[-1][1]


class Actor:
    """A `Worker`."""

    def __init__(self, ray: Any, kind: Any, store: _Store, shipper: Shipper) -> None:
        errors = ray.exceptions
        self.deaths: tuple[type[Exception], ...] = (errors.RayActorError, errors.OutOfMemoryError)
        self._ray = ray
        self._handle = kind.remote("ray.cloudpickle")
        self._store = store
        self._delivery = _Delivery(shipper)

    def load(self, job: Job, example: AnyTask) -> Future[Any]:
        shipment = self._delivery.take()
        return self._handle.load.remote(shipment, self._store.reference(job), example).future()

    def run(self, task: AnyTask) -> Future[Any]:
        return self._handle.run.remote(task).future()

    def kill(self) -> None:
        self._ray.kill(self._handle)
