"""The engine `"ray"`: workers that are actors, on a cluster or on a local Ray."""

import contextlib
import functools
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from keras_es.core import checks
from keras_es.fitness import MOST_WORKERS, OnWorkers
from keras_es.workers.engine import Engine, make_environment_variables
from keras_es.workers.messages import Job, Task
from keras_es.workers.server import TaskServer
from keras_es.workers.shipping import Delivery, Shipper

_CONNECT_SECONDS = 30
_RESERVE_SECONDS = 300  # long enough for an autoscaler to start machines


@contextlib.contextmanager
def open_engine(settings: OnWorkers) -> Iterator[Engine]:
    """Connect to Ray, and reserve a CPU for each worker.

    Afterwards, this process leaves Ray only if it has started or joined it here.
    """
    ray = _import_ray()
    workers = int(settings.workers)
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            _connect(ray, settings.address, workers)
        elif settings.address is not None:
            raise ValueError(
                "This process is already connected to Ray. Leave `address` out to use that "
                f"cluster, or call `ray.shutdown()` first. Received: address={settings.address!r}"
            )

        placement_group = ray.util.placement_group([{"CPU": 1}] * workers)
        stack.callback(ray.util.remove_placement_group, placement_group)
        if not placement_group.wait(_RESERVE_SECONDS):
            raise TimeoutError(
                f"Ray did not find a free CPU for each worker within {_RESERVE_SECONDS} seconds. "
                f"Add machines, or lower `workers`. Received: workers={workers}"
            )

        actor_class = _make_actor_class(ray, placement_group)
        start_worker = functools.partial(Actor, ray, actor_class, _JobStore(ray))
        yield Engine(start_worker, ray.cloudpickle)


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ImportError('`engine="ray"` needs Ray. Run: pip install ray') from error
    return ray


def _connect(ray: Any, address: str | None, workers: int) -> None:
    """Join the cluster at `address`, or without one start a local Ray."""
    if address is None:
        checks.integer("workers", workers, minimum=1, maximum=MOST_WORKERS["processes"])
        ray.init("local", num_cpus=workers, include_dashboard=False)
    else:
        _check_cluster_answers(address)
        ray.init(address)


def _check_cluster_answers(address: str) -> None:
    """`ray.init` can retry for many minutes and takes no time limit, so a child tries it first."""
    command = [sys.executable, "-c", "import ray, sys; ray.init(sys.argv[1])", address]
    try:
        subprocess.run(
            command, capture_output=True, timeout=_CONNECT_SECONDS, check=True, text=True
        )
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        message = (
            f"Could not join a Ray cluster within {_CONNECT_SECONDS} seconds. Check it with `ray "
            f"status`, or leave `address` out to start a local Ray. Received: address={address!r}"
        )
        if isinstance(error.stderr, str) and error.stderr.strip():
            last_line = error.stderr.strip().splitlines()[-1]
            message += f"\nRay said: {last_line}"
        raise ConnectionError(message) from None


def _make_actor_class(ray: Any, placement_group: Any) -> Any:
    """`TaskServer` as a Ray actor that takes one of the placement group's CPUs."""
    scheduling = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(placement_group)
    return ray.remote(TaskServer).options(
        num_cpus=1,
        runtime_env={"env_vars": make_environment_variables()},
        scheduling_strategy=scheduling,
    )


class _JobStore:
    """Puts a job in Ray's object store once, from where each machine fetches it for its workers."""

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        # Jobs with their references. Two are kept: a job goes out with and without its weights.
        self._recent: deque[tuple[Job, Any]] = deque(maxlen=2)

    def put(self, job: Job) -> Any:
        """Ray's reference to the job."""
        for stored_job, reference in self._recent:
            if stored_job is job:
                return reference
        reference = self._ray.put(job)
        self._recent.append((job, reference))
        return reference


class Actor:
    """A `Worker` that is a Ray actor."""

    def __init__(self, ray: Any, actor_class: Any, store: _JobStore, shipper: Shipper) -> None:
        self.death_errors: tuple[type[Exception], ...] = (
            ray.exceptions.RayActorError,
            ray.exceptions.OutOfMemoryError,
        )
        self._ray = ray
        self._handle = actor_class.remote("ray.cloudpickle")
        self._store = store
        self._delivery = Delivery(shipper)

    def load(self, job: Job, example: Task) -> Future[Any]:
        shipment = self._delivery.take_new_shipment()
        return self._handle.load.remote(shipment, self._store.put(job), example).future()

    def run(self, task: Task) -> Future[Any]:
        return self._handle.run.remote(task).future()

    def kill(self) -> None:
        self._ray.kill(self._handle)
