"""The ways to perturb one layer differently for each example, which is what a probe does."""

import abc
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from keras import ops

from keras_es.core import scales
from keras_es.core.shortcuts import agrees
from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor, Tree
from keras_es.network.loops import Uses
from keras_es.network.passes import Calls
from keras_es.network.records import LayerRecord

if TYPE_CHECKING:
    from keras_es.network.adapters.base import NodeAdapter, WeightAdapter
    from keras_es.network.adapters.repeated import RepeatedAdapter

# A kernel's noise moves every place in a feature map, so each may move less than a unit does.
_KERNEL_SHARE = 0.2


class Perturbation(LayerRecord, abc.ABC):
    on_weights: bool  # else its noise is on the units
    has_statistics = False  # whether it normalises by the batch's, which probes hold still

    @property
    @abc.abstractmethod
    def noise_shape(self) -> tuple[Tensor, ...]:
        """It starts with the examples. Only its last side is sure to be known in a trace."""

    @abc.abstractmethod
    def movement(self, noise: Tensor) -> Tensor:
        """How far a noise, flattened to one row for each example, moves the `target`."""

    @abc.abstractmethod
    def active_credit(self, credit: Tensor, size: Tensor) -> Tensor:
        """Of the slopes along the entries of a noise of that size, those that can be real."""

    @abc.abstractmethod
    def to_weights(self, credit: Tensor) -> list[Tensor]:
        """From those, to slopes along its variables."""

    def agrees(self, x: Tensor, options: dict[str, Tree]) -> bool:
        """Whether it describes what the layer does when its weights really are perturbed."""
        return True

    def unit(self) -> Tensor:
        """The size of its noise where sigma is 1."""
        return scales.of_units(self.extent())

    def statistics_slopes(self, slopes: Tensor) -> Tensor:
        """How the score falls as the statistics rise, given its slopes along the noise."""
        raise NotImplementedError

    def probing(
        self, movement: Tensor | None, is_first: bool, notes: dict["Perturbation", Tensor]
    ) -> Calls:
        return self.calls(self.probe_call(movement, is_first, notes))

    @property
    def target(self) -> Tensor:
        return self.z if self.on_weights else self.pooled

    def probe_call(
        self, movement: Tensor | None, is_first: bool, notes: dict["Perturbation", Tensor]
    ) -> Callable[..., Tensor]:
        """The layer's `call` in a probe. The first that a probe moves has its clean input."""

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            z = self.z if is_first else self._pre_activation(inputs, options, notes)
            if movement is None:
                z = self.followers.pooled(z)
            elif self.on_weights:
                z = self.followers.pooled(z + ops.cast(movement, z.dtype))
            else:
                z = self.pooled if is_first else self.followers.pooled(z)
                z += ops.cast(movement, z.dtype)
            return self.adapter.activate(z)

        return call

    def _pre_activation(
        self, inputs: Tensor, options: dict[str, Tree], notes: dict["Perturbation", Tensor]
    ) -> Tensor:
        return self.adapter.pre_activation(inputs, **options)


class NodePerturbation(Perturbation):
    """Noise on the pre-activation: the part of a kernel's noise that an example can see."""

    adapter: "NodeAdapter"
    on_weights = False

    @property
    def noise_shape(self) -> tuple[Tensor, ...]:
        return tuple(ops.shape(self.pooled))

    def movement(self, noise: Tensor) -> Tensor:
        return ops.reshape(noise, self.noise_shape)

    def active_credit(self, credit: Tensor, size: Tensor) -> Tensor:
        ends = (self.pooled + ops.cast(step, self.z.dtype) for step in (size, -size))
        credit = self._where_active(ops.reshape(credit, self.noise_shape), *ends)
        return self.followers.unpooled(credit, self.z, self.pooled)

    def to_weights(self, credit: Tensor) -> list[Tensor]:
        return self.adapter.to_weights(self.x, ops.cast(credit, self.adapter.layer.variable_dtype))


class RepeatedPerturbation(NodePerturbation):
    """The same for a layer that is called many times, with other noise for each call."""

    adapter: "RepeatedAdapter"

    def recording(self) -> Calls:
        self._uses = Uses(self.adapter.call_through, self.adapter.loop)
        self.kernel = self.adapter.variables[0].value
        return self.calls(self._uses)

    def finish(self) -> None:
        seen = zip(*self._uses.seen, strict=True)
        x, z, *notes = (ops.concatenate(list(parts), 1) for parts in seen)
        self.notes = finite_part(notes[0]) if notes else None
        self.x, self.z, self.pooled = finite_part(x), z, z

    def replaying(self) -> Calls:
        return {}  # its later calls may follow a layer that has moved

    def probing(
        self, movement: Tensor | None, is_first: bool, notes: dict[Perturbation, Tensor]
    ) -> Calls:
        if movement is None:
            return {}
        return self.calls(Uses(self.adapter.call_through, self.adapter.loop, movement))


class WeightPerturbation(Perturbation):
    """Noise on the layer's own weights, another for each example."""

    adapter: "WeightAdapter"
    on_weights = True

    @property
    def noise_shape(self) -> tuple[Tensor, ...]:
        return ops.shape(self.z)[0], sum(map(math.prod, self.adapter.noise_shapes(self.x)))

    def unit(self) -> Tensor:
        return _KERNEL_SHARE * super().unit() / self.adapter.input_norm(self.x)

    def movement(self, noise: Tensor) -> Tensor:
        return self.adapter.example_response(self.x, self.split(ops.cast(noise, self.x.dtype)))

    def active_credit(self, credit: Tensor, size: Tensor) -> Tensor:
        return ops.sum(credit, 0, keepdims=True)

    def to_weights(self, credit: Tensor) -> list[Tensor]:
        return self.adapter.for_variables([part[0] for part in self.split(credit)])

    def agrees(self, x: Tensor, options: dict[str, Tree]) -> bool:
        drawn = self.adapter.drawn(self.adapter.noise_shapes(self.x))
        noises = self.adapter.for_variables(drawn)
        row = np.concatenate([e.ravel() * any(e is used for used in noises) for e in drawn])
        rows = ops.convert_to_tensor(np.tile(row, (x.shape[0], 1)))
        return agrees(lambda: self.movement(rows), self.adapter.real_change(x, options, noises))

    def split(self, rows: Tensor) -> list[Tensor]:
        parts, start = [], 0
        for shape in self.adapter.noise_shapes(self.x):
            end = start + math.prod(shape)
            parts.append(ops.reshape(rows[:, start:end], (-1, *shape)))
            start = end
        return parts
