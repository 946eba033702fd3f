"""Any layer that is called many times, seen as one that is called once on all of those inputs."""

from collections.abc import Callable

import keras
from keras import ops

from keras_es.core.directions import Direction
from keras_es.core.types import Tensor, Tree
from keras_es.network.adapters.base import LayerAdapter, NodeAdapter
from keras_es.network.adapters.matrix import by_position
from keras_es.network.loops import Uses
from keras_es.network.perturbations import Perturbation, RepeatedPerturbation


class RepeatedAdapter(NodeAdapter):
    """Its inputs and pre-activations are stacked as (examples, calls, ...)."""

    is_repeated = True

    def __init__(self, once: NodeAdapter, loop: keras.Layer | None) -> None:
        """`loop` is the RNN in whose loop all the calls are made, if there is one."""
        self._once, self.loop = once, loop
        self.layer, self.variables, self.indices = once.layer, once.variables, once.indices
        self.has_one_matrix, self.has_rows = once.has_one_matrix, once.has_rows
        self.is_followed_by_candidates = once.is_followed_by_candidates
        self.projects_roughly = once.projects_roughly

    @classmethod
    def of(cls, once: LayerAdapter, loop: keras.Layer | None) -> "RepeatedAdapter | None":
        return cls(once, loop) if isinstance(once, NodeAdapter) else None

    def perturbation(self, units: int) -> type[Perturbation]:
        return RepeatedPerturbation

    @property
    def is_elementwise(self) -> bool:
        return self._once.is_elementwise

    def activate(self, z: Tensor) -> Tensor:
        return self._once.activate(z)

    def call_through(self, uses: Uses) -> Callable[..., Tree]:
        return self._once.call_through(uses)

    def filtered(self, credit: Tensor, notes: Tensor) -> Tensor:
        return self._once.filtered(credit, notes)

    def weights_reached(self, units: int) -> int:
        return self._once.weights_reached(units)

    def input_norm(self, x: Tensor) -> Tensor:
        return self._once.input_norm(self._merged(x))

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        return self._once.some_inputs(self._merged(x), count)

    def rows(self, x: Tensor) -> Tensor:
        rows = self._once.rows(self._merged(x))
        return by_position(self._parted(rows, x), rows.shape[-1])

    def rows_times(self, rows: Tensor, direction: Direction) -> Tensor:
        return self._once.rows_times(rows, direction)

    def rows_to_weights(self, rows: Tensor, credit: Tensor) -> list[Tensor]:
        return self._once.rows_to_weights(rows, credit)

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        return self._parted(self._once.response(self._merged(x), direction, sigma), x)

    def can_project(self, x: Tensor) -> bool:
        return self._once.takes_any_rank and self._once.can_project(x)

    def project(self, x: Tensor, credit: Tensor) -> Tensor:
        return self._parted(self._once.project(self._merged(x), self._merged(credit)), x)

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        return self._once.to_weights(self._merged(x), self._merged(credit))

    def _merged(self, stack: Tensor) -> Tensor:
        """With the calls as further examples, where the layer cannot take them as they are."""
        if self._once.takes_any_rank:
            return stack
        return ops.reshape(stack, (-1, *ops.shape(stack)[2:]))

    def _parted(self, merged: Tensor, stack: Tensor) -> Tensor:
        if self._once.takes_any_rank:
            return merged
        return ops.reshape(merged, (*ops.shape(stack)[:2], *ops.shape(merged)[1:]))
