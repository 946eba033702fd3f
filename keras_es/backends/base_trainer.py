"""The base of each backend's `Trainer`, from which `ESModel` inherits."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_es.backends.changes import Changes
from keras_es.core import Devices, Logs, Tensor, Tree, compat
from keras_es.core.compat import StepFunction


class StepCall(NamedTuple):
    """One call of `train_step`, in the same form on both backends."""

    data: Tree  # the batch
    make_result: Callable[[Logs], Tree]  # turns the step's logs into what `train_step` returns


class BaseTrainer(compat.Model):
    """What `ESModel` and a backend's trainer ask of each other."""

    train_function: Callable[..., Tree] | None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._changes = Changes(self._traced_code, self._refresh_untraced_code)

    def _expect_changes(self) -> None:
        self._changes.period += 1

    def _following_changes(self, make: Callable[[], StepFunction]) -> StepFunction:
        return self._changes.follow(make)

    def _compile_following_changes(self, function: StepFunction) -> StepFunction:
        """Compile `function` with `_compile_function`, and again when the objective changes."""
        return self._changes.follow(lambda: self._compile_function(function))

    # What `ESModel` defines.

    # Whether the user has left `jit_compile` at "auto".
    _jit_is_automatic: bool
    # Tells whether the step has been assembled.
    _is_prepared: Callable[[], bool]
    # Assembles the step, eagerly, on a real batch.
    _prepare: Callable[[Tree], None]
    # Sets `jit_compile`, once a run has proved long.
    _settle_xla: Callable[[], None]
    # Plays a simulator's episode for each row of a blank batch, and gives the returns, as (rows,).
    _play: Callable[[Tree], Tensor]
    # Counts the returns of some episodes in the metrics, and gives the logs.
    _count: Callable[[Tensor], Logs]
    # Lists the user's fitness, loss and metrics, if they run inside a trace.
    _traced_code: Callable[[], list[object]]
    # Brings workers and environments up to date with the values that the user's code reads.
    _refresh_untraced_code: Callable[[], None]

    @property
    def _calls_host(self) -> bool:
        """Whether a fitness or a layer calls back into Python."""
        raise NotImplementedError

    @property
    def _plays_in_python(self) -> bool:
        """Whether the fitness is a simulator that cannot be traced, so that steps run eagerly."""
        raise NotImplementedError

    # What a backend's trainer defines.

    def _stepping(self, *args: Tree) -> contextlib.AbstractContextManager[StepCall]:
        """Enter a training step, given the arguments that Keras passed to `train_step`.

        Within the block, variables may be read and assigned on either backend.
        """
        raise NotImplementedError

    def _compile_function(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Compile a function as the steps are. It may read variables, but not assign them."""
        raise NotImplementedError

    def _devices(self, jit_compile: bool) -> Devices:
        """Return the devices among which the step itself must share its passes."""
        return Devices()

    def _undistributed(self, writes: bool = True) -> compat.Context:
        """Within the block, each variable is a single one, however many devices hold a copy.

        If `writes`, what is assigned in the block then goes to all copies.
        """
        return contextlib.nullcontext()
