"""What a `Pool` sends to its workers. Simulators and solvers each implement these protocols.

A worker gets a `Setup` at its start, a `Job` for each call of `Pool.run`, and then some of that
call's `Task`s, one at a time.
"""

from collections.abc import Hashable
from typing import Any, Protocol, Self

import numpy as np


class Job(Protocol):
    """What all tasks of one call have in common. Weights are sent only if they have changed."""

    @property
    def weights(self) -> list[np.ndarray]: ...

    def without_known_weights(self, known_weights: list[np.ndarray]) -> Self:
        """This job, with None in place of each weight that equals the known one."""

    def with_known_weights(self, known_weights: list[np.ndarray]) -> Self:
        """This job, with the known weight in place of each None."""


class Task(Protocol):
    """The work that one worker takes at once."""

    def count_timed_units(self, job: Any) -> int:
        """How many units of work the task holds. The pool's time limit is for one unit."""

    def get_warm_up_key(self, job: Any) -> Hashable:
        """A value that is equal for tasks which run the same compiled code."""


class Runner(Protocol):
    """Does the tasks, inside a worker."""

    def run(self, job: Any, task: Any) -> Any:
        """The task's result, which goes back to the pool."""

    def warm_up(self, job: Any, task: Any) -> None:
        """Compile what such a task needs, so that the time limit does not count it."""


class Setup(Protocol):
    """The user's code. It is sent at a worker's start, and again whenever it has changed."""

    def list_user_code(self) -> list[object]:
        """The user's functions and classes in the setup. The globals that they read go along."""

    def make_runner(self, previous_setup: Any, previous_runner: Any) -> Runner:
        """A runner for this setup. Both arguments are None at a worker's start."""
