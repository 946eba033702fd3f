"""Records and moves a layer that uses its weights many times in one pass."""

from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Tensor, Tree


class Use(NamedTuple):
    """One product of a layer's weights with an input, or one for each time step of an RNN.

    Each tensor is (examples, 1, ...) or (examples, time steps, ...), so that all of a layer's uses
    can be joined along the second axis.
    """

    x: Tensor  # the input
    z: Tensor  # the pre-activation
    # Only in a recurrent cell's last use of a time step: its states before that step, and a column
    # that is 1, or 0 where a mask skips the step.
    states: tuple[Tensor, ...] = ()
    is_active: Tensor | None = None


class WeightUses:
    """Stands in, for one pass, for the `call` of a shared layer or of a layer in an RNN's loop.

    A use is one product of the layer's weights with an input. Most layers make one in each call,
    and a recurrent cell may make several. A clean pass records the uses. A perturbed pass adds a
    different movement to the pre-activation of each.

    Args:
        make_call: The `make_call` of the layer's rule.
        loop: The RNN that calls the layer, if one does.
        movement: What to add to the pre-activations, as (examples, uses, ...). None, to record.

    Attributes:
        recorded: The uses so far.
        next_index: Where the next use stands on the second axis of `movement`.
        stride: How far a use advances `next_index`. In an RNN it is the number of time steps.
    """

    def __init__(
        self,
        make_call: Callable[["WeightUses"], Callable[..., Tree]],
        loop: keras.Layer | None,
        movement: Tensor | None = None,
    ) -> None:
        self._call = make_call(self)
        self.loop = loop
        self._movement = movement
        self.recorded: list[Use] = []
        self.next_index: Tensor = 0
        self.stride: Tensor = 1

    def __call__(self, *args: Tree, **options: Tree) -> Tree:
        return self._call(*args, **options)

    @property
    def is_recording(self) -> bool:
        return self._movement is None

    def record_and_move(self, x: Tensor, z: Tensor) -> Tensor:
        """Counts one use, with input `x` and pre-activation `z`. Returns `z` plus its movement."""
        self.recorded.append(Use(ops.expand_dims(x, 1), ops.expand_dims(z, 1)))
        if self._movement is not None:
            z += ops.cast(ops.take(self._movement, self.next_index, axis=1), z.dtype)
        self.next_index += self.stride
        return z

    def end_time_step(self, old_states: list[Tensor]) -> None:
        """Adds a recurrent cell's states, each of (examples, units), to its latest use."""
        use = self.recorded[-1]
        states = tuple(ops.expand_dims(state, 1) for state in old_states)
        self.recorded[-1] = use._replace(states=states, is_active=ops.ones_like(use.z[..., :1]))
