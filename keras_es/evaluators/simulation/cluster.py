"""Workers that are Ray actors."""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from keras_es.core import checks
from keras_es.evaluators.simulation.caller import Caller
from keras_es.evaluators.simulation.messages import Job, Task
from keras_es.evaluators.simulation.server import Setup, TaskServer, environment
from keras_es.objectives.simulators import MOST_WORKERS

_ANSWER_SECONDS = 30
_PLACE_SECONDS = 300  # long enough for an autoscaler to start machines


@contextlib.contextmanager
def actors(setup: Setup) -> Iterator[Callable[[], "Actor"]]:
    """A function that starts a worker. Only a Ray that was started or joined here is left after."""
    try:
        import ray
    except ImportError as error:
        message = '`engine="ray"` needs Ray. Run: pip install ray'
        raise ImportError(message) from error
    address, workers = setup.simulator.address, int(setup.simulator.workers)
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
            runtime_env={"env_vars": environment()},
            scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                places
            ),
        )
        store, caller = _Store(ray), Caller.here(ray.cloudpickle)
        yield lambda: Actor(ray, kind.remote(caller, "ray.cloudpickle"), store, setup)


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

    def __init__(self, ray: Any, handle: Any, store: _Store, setup: Setup) -> None:
        errors = ray.exceptions
        self.deaths: tuple[type[Exception], ...] = (errors.RayActorError, errors.OutOfMemoryError)
        self._ray, self._handle, self._store = ray, handle, store
        self._setup: Setup | None = setup

    def load(self, job: Job, example: Task) -> Future[Any]:
        setup, self._setup = self._setup, None
        return self._handle.load.remote(setup, self._store.reference(job), example).future()

    def run(self, task: Task) -> Future[Any]:
        return self._handle.run.remote(task).future()

    def kill(self) -> None:
        self._ray.kill(self._handle)
