"""A tapped layer during one step: its clean input and pre-activation."""

import dataclasses
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.core.scales import Extent
from keras_es.core.types import Tensor
from keras_es.taps.passes import Calls
from keras_es.taps.tail import Tail
from keras_es.taps.tap import Tap


class Role(NamedTuple):
    """What may be done with a layer that is called once, and whose weights nothing else reads."""

    tap: Tap
    shared_input: bool  # no trainable weight acts before it, so all candidates feed it alike
    projected: bool  # row i of its output acts on prediction i alone
    elementwise: bool  # each unit's activation depends on that unit alone
    tail: Tail | None  # of a convolution that can be credited on its feature maps


@dataclasses.dataclass(eq=False)
class LayerSite:
    """A `Site` that the clean pass fills in. Where its tail pools, the layer pools for it."""

    role: Role
    x: Tensor = None
    kernel: Tensor = None
    z: Tensor = None
    pooled: Tensor = None  # `z`, if it does not pool

    @property
    def indices(self) -> tuple[int, ...]:
        return self.role.tap.indices

    @property
    def _tail(self) -> Tail:
        return self.role.tail or Tail()

    @property
    def _dtype(self) -> str:
        return str(self.role.tap.layer.variable_dtype)

    def recording_calls(self) -> Calls:
        tap = self.role.tap

        def call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            self.x, self.z = tap.record(inputs), tap.pre_activation(inputs)
            self.kernel, self.pooled = tap.variables[0].value, self._tail.pooled(self.z)
            return tap.activate(self.pooled)

        return {tap.layer: call, **self._tail.calls}

    def candidate_calls(self, movement: Tensor | None, sign: float, seen: list[Tensor]) -> Calls:
        """These add the candidate's pooled pre-activation to `seen`.

        A shared input takes the `movement`, so that a mirrored pair costs one product.
        """
        tap = self.role.tap

        def call(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            z = tap.pre_activation(inputs) if movement is None else self._moved(movement, sign)
            seen.append(self._tail.pooled(z))
            return tap.activate(seen[-1])

        return {tap.layer: call, **self._tail.calls}

    def input_norm(self) -> Tensor:
        return ops.cast(self.role.tap.input_norm(self.x), keras.config.floatx())

    def extent(self) -> Extent:
        return self.role.tap.extent(self.x, self.pooled, self.kernel)

    def blank_credit(self) -> Tensor:
        return ops.zeros_like(self.pooled, self._dtype)

    def felt(self, movement: Tensor) -> Tensor:
        """A movement of the clean pre-activation, zeroed where the output stays put."""
        return self._where_felt(movement, self._moved(movement, 1), self._moved(movement, -1))

    def felt_between(self, plus: Tensor, minus: Tensor) -> Tensor:
        """The same, for half the way between two candidates' pre-activations."""
        return self._where_felt(ops.cast(plus - minus, self._dtype) / 2, plus, minus)

    def project(self, credit: Tensor) -> list[Tensor]:
        return self.role.tap.project(self.x, self._tail.unpooled(credit, self.z, self.pooled))

    def _moved(self, movement: Tensor, sign: float) -> Tensor:
        movement = ops.cast(movement, self.z.dtype)
        return self.z + movement if sign > 0 else self.z - movement

    def _where_felt(self, movement: Tensor, plus: Tensor, minus: Tensor) -> Tensor:
        if not self.role.elementwise:
            return movement
        up, down = (self._tail.activate(self.role.tap.activate(z)) for z in (plus, minus))
        return movement * ops.cast(up != down, movement.dtype)
