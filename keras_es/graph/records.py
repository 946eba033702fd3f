"""A layer that has a rule, during one step: what the clean pass saw there, and how to rerun it."""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Calls, Tensor, Tree
from keras_es.core.trees import finite_part
from keras_es.graph.tape import Tape
from keras_es.rules.base import LayerRule, Uses
from keras_es.rules.pooling import Followers
from keras_es.sampling.candidates import Direction
from keras_es.sampling.scales import Extent


class Reach(enum.Enum):
    """Which tokens' scores a layer's noise at one position can change."""

    ALL = "example"
    LATER = "token, with those after it"
    OWN = "token"

    def gains(self, by_token: Tensor) -> Tensor:
        """From (pairs, tokens, examples) to (pairs, examples), or (pairs, examples, positions)."""
        if self is Reach.ALL:
            return ops.sum(by_token, 1)
        if self is Reach.LATER:
            by_token = ops.flip(ops.cumsum(ops.flip(by_token, 1), 1), 1)
        return ops.swapaxes(by_token, 1, 2)


class LayerInfo(NamedTuple):
    """What is settled on the first batch about a layer whose weights nothing else reads."""

    rule: LayerRule
    shared_input: bool = False  # no trainable weight acts before it, so all passes feed it alike
    is_repeated: bool = False  # whether a pass calls it many times
    loop: keras.Layer | None = None  # the RNN that makes those calls, if one does
    on_weights: bool = False  # whether it is moved before its followers pool, as its weights would
    followers: Followers = Followers()
    elementwise: bool = False  # whether each unit's activation depends on that unit alone
    reach: Reach = Reach.ALL

    @property
    def layer(self) -> keras.Layer:
        return self.rule.layer

    def uses(self, movement: Tensor | None = None) -> Uses:
        return Uses(self.rule.call_through, self.loop, movement)

    def record(self, tape: Tape) -> "LayerRecord":
        """Call it inside the scope of the pass that is on the tape."""
        if self.is_repeated:
            seen = zip(*tape.uses[self.layer].seen, strict=True)
            x, z, *notes = (ops.concatenate(list(parts), 1) for parts in seen)
            return RepeatedRecord(self, x, z, notes=finite_part(notes[0]) if notes else None)
        call = tape.of[self.layer][0]
        z = call.outputs if call.pre_activation is None else call.pre_activation
        return LayerRecord(self, self.rule.record(call.x), z, call.moments)


class Seen(NamedTuple):
    """One call of a layer, in a perturbed pass."""

    inputs: Tensor
    mask: Tensor | None
    pooled: Tensor  # its pre-activation, after any pooling


class LayerRecord:
    """In a perturbed pass the layer pools in its followers' place, before its activation."""

    def __init__(
        self,
        info: LayerInfo,
        x: Tensor,
        z: Tensor,
        moments: Sequence[Tensor] = (),
        notes: Tensor | None = None,
    ) -> None:
        """`z` is the pre-activation. A recurrent cell has `notes`, for its rule's `filtered`."""
        self.info, self.rule, self.indices = info, info.rule.holding(moments), info.rule.indices
        self.x, self.z, self.pooled = finite_part(x), z, info.followers.pooled(z)
        self.has_statistics, self.notes = bool(moments), notes
        self._kernel = next((variable.value for variable in self.rule.variables), ops.ones(()))

    @property
    def target(self) -> Tensor:
        """What a movement is added to."""
        return self.z if self.info.on_weights else self.pooled

    def rerun(
        self,
        movement: Tensor | None = None,
        z: Tensor | Callable[[Tensor], Tensor] | None = None,
        seen: list[Seen] | None = None,
    ) -> Calls:
        """For a pass in which the `target` is moved. The layer then adds its call to `seen`.

        `z` stands in for the layer's product: the pre-activation, or a function of the inputs.
        """
        followers, on_weights = self.info.followers, self.info.on_weights

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            own = self.rule.pre_activation(inputs, **options) if z is None else z
            own = own(inputs) if callable(own) else own
            if movement is not None and on_weights:
                own = own + ops.cast(movement, own.dtype)
            own = self.pooled if own is self.z else followers.pooled(own)
            if movement is not None and not on_weights:
                own = own + ops.cast(movement, own.dtype)
            if seen is not None:
                seen.append(Seen(inputs, options.get("mask"), own))
            return self.rule.activate(own)

        return {self.info.layer: call, **followers.calls}

    def response(self, direction: Direction, sigma: Tensor) -> Tensor:
        return self._parted(self.rule.response(self._merged(self.x), direction, sigma))

    def project(self, credit: Tensor) -> Tensor:
        return self._parted(self.rule.project(self._merged(self.x), self._merged(credit)))

    def to_weights(self, credit: Tensor) -> list[Tensor]:
        credit = ops.cast(credit, self.info.layer.variable_dtype)
        return self.rule.to_weights(self._merged(self.x), self._merged(credit))

    def some_inputs(self, count: int) -> Tensor:
        return self.rule.some_inputs(self._merged(self.x), count)

    def input_norm(self) -> Tensor:
        return ops.cast(self.rule.input_norm(self._merged(self.x)), keras.config.floatx())

    def extent(self) -> Extent:
        return self.rule.extent(self._merged(self.x), self.pooled, self._kernel)

    def unpooled(self, credit: Tensor) -> Tensor:
        return self.info.followers.unpooled(credit, self.z, self.pooled)

    def activate(self, z: Tensor) -> Tensor:
        """By the layer's own activation and by its followers', if each unit has one of its own."""
        return self.info.followers.activate(self.rule.activate(z)) if self.info.elementwise else z

    def where_active(self, values: Tensor, plus: Tensor, minus: Tensor) -> Tensor:
        """Zero for the units whose output is the same at both of these pre-activations."""
        if not self.info.elementwise:
            return values
        return ops.where(self.activate(plus) == self.activate(minus), 0.0, values)

    def _merged(self, values: Tensor) -> Tensor:
        return values

    def _parted(self, values: Tensor) -> Tensor:
        return values


class RepeatedRecord(LayerRecord):
    """Of a layer that is called many times. Its tensors are stacked as (examples, calls, ...)."""

    def rerun(
        self,
        movement: Tensor | None = None,
        z: Tensor | Callable[[Tensor], Tensor] | None = None,
        seen: list[Seen] | None = None,
    ) -> Calls:
        """It always computes its products, since a later call may follow a layer that has moved."""
        return {} if movement is None else {self.info.layer: self.info.uses(movement)}

    def _merged(self, values: Tensor) -> Tensor:
        """With the calls as further examples, where the layer cannot take them as they are."""
        if self.rule.takes_any_rank:
            return values
        return ops.reshape(values, (-1, *ops.shape(values)[2:]))

    def _parted(self, values: Tensor) -> Tensor:
        if self.rule.takes_any_rank:
            return values
        return ops.reshape(values, (*ops.shape(self.x)[:2], *ops.shape(values)[1:]))
