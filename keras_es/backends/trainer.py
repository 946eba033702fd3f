"""What `ESModel` and a backend's trainer ask of each other."""

import contextlib
from collections.abc import Callable

from keras_es.core import compat
from keras_es.core.devices import Devices
from keras_es.core.types import Logs, Tensor, Tree


class BaseTrainer(compat.Model):
    train_function: Callable[..., Tree] | None

    # From the model.

    _jit_is_automatic: bool
    _is_prepared: Callable[[], bool]
    _prepare: Callable[[Tree], None]  # assembles the step, eagerly, on a real batch
    _advance: Callable[[Tree], Logs]  # one training step, on the variables
    _play: Callable[[Tree], Tensor]  # a simulator's return, for each row of a blank batch
    _count: Callable[[Tensor], Logs]  # counts those returns in the metrics

    @property
    def _calls_host(self) -> bool:
        """Whether a fitness calls back into Python."""
        raise NotImplementedError

    @property
    def _saves_memory(self) -> bool:
        """Whether the step has been assembled to hold no second copy of the weights."""
        raise NotImplementedError

    # From the backend.

    def _compile_function(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """`function`, compiled as the steps are. It may read variables, but not assign them."""
        raise NotImplementedError

    def _devices(self, jit_compile: bool) -> Devices:
        return Devices()

    def _undistributed(self, writes: bool = True) -> compat.Scope:
        """Within this, each variable is one, however many devices hold a copy."""
        return contextlib.nullcontext()
