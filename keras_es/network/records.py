"""One adapted layer during one step: what the clean pass saw there, and how to rerun it."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import keras
from keras import ops

from keras_es.core.scales import Extent
from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor, Tree
from keras_es.network.followers import Followers
from keras_es.network.passes import Calls

if TYPE_CHECKING:
    from keras_es.network.adapters.base import LayerAdapter


class LayerRecord:
    """The clean pass fills it in. Where the layer's followers pool, the layer pools for them."""

    x: Tensor
    kernel: Tensor
    z: Tensor  # the pre-activation
    pooled: Tensor  # `z`, if nothing pools it
    notes: Tensor | None = None  # for the adapter's `filtered`

    def __init__(self, adapter: "LayerAdapter", followers: Followers, elementwise: bool) -> None:
        """`elementwise` says that each unit's activation depends on that unit alone."""
        self.adapter, self.followers, self.elementwise = adapter, followers, elementwise
        self.indices = adapter.indices  # where its variables stand among the weights

    def calls(self, call: Callable[..., Tensor]) -> Calls:
        """What a pass needs in order to run `call` in the layer's place."""
        return {self.adapter.layer: call, **self.followers.calls}

    def recording(self) -> Calls:
        """For the clean pass. Call `finish` after it."""
        return self.calls(self.recording_call)

    def finish(self) -> None:
        pass

    def replaying(self) -> Calls:
        """For a pass in which nothing before the layer has moved."""
        return self.calls(self.clean_call)

    def recording_call(self, inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
        self.x = finite_part(self.adapter.record(inputs))
        self.z = self.adapter.pre_activation(inputs, **options)
        self.kernel = next((v.value for v in self.adapter.variables), ops.ones(()))
        self.pooled = self.followers.pooled(self.z)
        return self.clean_call()

    def clean_call(self, *args: Tree, **options: Tree) -> Tensor:
        return self.adapter.activate(self.pooled)

    def candidate_call(
        self, movement: Tensor | None, sign: float, seen: list[Tensor]
    ) -> Callable[..., Tensor]:
        """It adds the candidate's pooled pre-activation to `seen`.

        A layer with the clean input takes the `movement`, so a mirrored pair costs one product.
        """

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            z = self._candidate(inputs) if movement is None else self._moved(movement, sign)
            seen.append(self.followers.pooled(z))
            return self.adapter.activate(seen[-1])

        return call

    def input_norm(self) -> Tensor:
        """How far noise of sigma 1 moves a unit: the root mean square of |x|, bias included."""
        return ops.cast(self.adapter.input_norm(self.x), keras.config.floatx())

    def extent(self) -> Extent:
        return self.adapter.extent(self.x, self.pooled, self.kernel)

    def active_movement(self, movement: Tensor) -> Tensor:
        """A movement of the clean pre-activation, zeroed where the output stays put."""
        return self._where_active(movement, self._moved(movement, 1), self._moved(movement, -1))

    def active_difference(self, plus: Tensor, minus: Tensor) -> Tensor:
        """The same, for half the way between two candidates' pre-activations."""
        half = ops.cast(plus - minus, self.adapter.layer.variable_dtype) / 2
        return self._where_active(half, plus, minus)

    def _candidate(self, inputs: Tensor) -> Tensor:
        return self.adapter.pre_activation(inputs)

    def _moved(self, movement: Tensor, sign: float) -> Tensor:
        movement = ops.cast(movement, self.z.dtype)
        return self.z + movement if sign > 0 else self.z - movement

    def _where_active(self, values: Tensor, plus: Tensor, minus: Tensor) -> Tensor:
        """A unit is active if its output differs between these two pre-activations."""
        if not self.elementwise:
            return values
        up, down = (self.followers.activate(self.adapter.activate(z)) for z in (plus, minus))
        return ops.where(up == down, 0.0, values)
