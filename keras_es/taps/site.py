"""A tapped layer during one step: its clean input and pre-activation."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from keras import ops

from keras_es.core.types import Tensor
from keras_es.taps.tap import Tap, finite_part


class Role(NamedTuple):
    """What may be done with a layer that is called once, and whose weights nothing else reads."""

    tap: Tap
    shared_input: bool  # no trainable weight acts before it, so all candidates feed it alike
    projected: bool  # row i of its output acts on prediction i alone
    elementwise: bool  # each unit's activation depends on that unit alone


@dataclasses.dataclass(eq=False)
class LayerSite:
    """A `Site` that the clean pass fills in."""

    role: Role
    x: Tensor = None
    z: Tensor = None

    @property
    def indices(self) -> tuple[int, ...]:
        return self.role.tap.indices

    def recording_call(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        tap = self.role.tap
        self.x, self.z = tap.record(inputs), tap.pre_activation(inputs)
        return tap.activate(self.z)

    def moved_call(self, movement: Tensor, sign: float) -> Callable[..., Tensor]:
        """The layer's `call` for a shared input, so that a mirrored pair costs one product."""
        return lambda *_, **__: self._output(movement, sign)

    def input_norm(self) -> Tensor:
        return self.role.tap.input_norm(self.x)

    def spread(self) -> Tensor:
        return ops.std(finite_part(ops.cast(self.z, self.role.tap.layer.variable_dtype)))

    def blank_credit(self) -> Tensor:
        return ops.zeros_like(self.z, self.role.tap.layer.variable_dtype)

    def felt(self, movement: Tensor) -> Tensor:
        if not self.role.elementwise:
            return movement
        return ops.where(self._output(movement, 1) == self._output(movement, -1), 0.0, movement)

    def project(self, credit: Tensor) -> list[Tensor]:
        return self.role.tap.project(self.x, credit)

    def _output(self, movement: Tensor, sign: float) -> Tensor:
        movement = ops.cast(movement, self.z.dtype)
        return self.role.tap.activate(self.z + movement if sign > 0 else self.z - movement)
