"""Has workers call the function of a `fitness.NumPy`, each on some of a step's rows."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_es.backends.host import Host
from keras_es.core.compat import overriding
from keras_es.fitness import OnWorkers
from keras_es.workers.pool import Pool, open_pool

_TASKS_PER_WORKER = 8  # a step's rows are cut finely, since some take longer than others


@contextlib.contextmanager
def use_solver_workers(host: Host, settings: OnWorkers) -> Iterator[None]:
    """Meanwhile, workers call the host's function, if the settings ask for any."""
    make_setup = functools.partial(_Solver, host.function)
    with open_pool(settings, make_setup) as pool:
        workers = None if pool is None else _SolverPool(pool, settings)
        with overriding(host, workers=workers):
            yield


def refresh_solvers(host: Host) -> None:
    """Have the host's workers, if it has any, take over what has changed in its function."""
    if isinstance(host.workers, _SolverPool):
        host.workers.pool.refresh()


class _SolverPool(NamedTuple):
    """The `Workers` of a `Host`."""

    pool: Pool
    settings: OnWorkers

    def pieces(self, rows: int) -> int:
        """Into how many tasks to cut that many rows."""
        if self.settings.timeout is not None:
            return rows  # a time limit is for one row, which must not take others with it
        return min(rows, _TASKS_PER_WORKER * int(self.settings.workers))

    def map(self, batches: list[Any]) -> list[tuple[Any] | None]:
        """The function's result for each batch, in a tuple; or None where it ran out of time."""
        try:
            tasks = [_SolverTask(batch) for batch in batches]
            return self.pool.run(_EmptyJob(), tasks, retry_late=False)
        except BaseException:
            self.pool.close()  # other workers may still be busy, and the caller may go on
            raise


class _EmptyJob:
    """A `Job` for tasks that have nothing in common."""

    @property
    def weights(self) -> list[np.ndarray]:
        return []

    def without_known_weights(self, known_weights: list[np.ndarray]) -> "_EmptyJob":
        return self

    def with_known_weights(self, known_weights: list[np.ndarray]) -> "_EmptyJob":
        return self


class _SolverTask(NamedTuple):
    """A `Task`: one call of the function."""

    arguments: Any  # a tree of arrays, each of shape (rows, ...)

    def count_timed_units(self, job: _EmptyJob) -> int:
        first_array = keras.tree.flatten(self.arguments)[0]
        return len(first_array)

    def get_warm_up_key(self, job: _EmptyJob) -> None:
        """Nothing is compiled for a solver."""


class _Solver(NamedTuple):
    """The user's function, as a `Setup` that is its own `Runner`."""

    function: Callable[[Any], Any]

    def list_user_code(self) -> list[object]:
        return [self.function]

    def make_runner(self, previous_setup: object, previous_runner: object) -> "_Solver":
        return self

    def run(self, job: _EmptyJob, task: _SolverTask) -> tuple[Any]:
        """The result is in a tuple, so that a function's None is not taken for a late task's."""
        arguments = copy.deepcopy(task.arguments)  # Ray hands out arrays that cannot be written to
        return (self.function(arguments),)

    def warm_up(self, job: _EmptyJob, task: _SolverTask) -> None:
        """Nothing is compiled for a solver."""
