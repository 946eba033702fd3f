"""What a strategy knows of a layer that has a rule.

- A `LayerRule`, in `rules/`, is the layer's mathematics. It holds no data.
- A `LayerInfo` adds what is settled once, on the first batch, about the layer in its network.
- A `LayerRecord` adds one step's data: the layer's input and pre-activation in the clean pass. It
  applies the rule to those, and reruns the layer with its units moved.

Whichever way a strategy finds each example's gradient at the layer's units, it ends with
`record.weight_gradients(gradient)`. `rules/base.py` follows a Dense layer and a convolution
that far.
"""

import enum
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Calls, Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.graph.tape import Tape
from keras_es.rules.base import LayerRule
from keras_es.rules.cells import CellRule
from keras_es.rules.pooling import Followers
from keras_es.rules.uses import Use, WeightUses
from keras_es.sampling.candidates import Direction
from keras_es.sampling.scales import Extent


class Reach(enum.Enum):
    """Which of an example's tokens have scores that a layer's noise at one position can change.

    Leaving out the scores that it cannot change takes their noise out of the estimate. Each value
    is the summary's text for it, after "per".
    """

    ALL = "example"  # any of them; or the example has one score only
    LATER = "token, with those after it"  # as before causal attention
    OWN = "token"  # as after the last layer that mixes positions

    def sum_within_reach(self, by_token: Tensor) -> Tensor:
        """Sums differences of scores, (pairs, tokens, examples), over the tokens within reach.

        The result is (pairs, examples) for `ALL`, and otherwise (pairs, examples, positions).
        """
        if self is Reach.ALL:
            return ops.sum(by_token, 1)
        if self is Reach.LATER:
            by_token = ops.flip(ops.cumsum(ops.flip(by_token, 1), 1), 1)
        return ops.swapaxes(by_token, 1, 2)


class LayerInfo(NamedTuple):
    """What is settled on the first batch about a layer whose weights nothing else reads.

    The analysis sets the first four fields, and the strategy may set the others.

    Attributes:
        rule: The layer's mathematics.
        has_fixed_input: Whether no trainable weight acts before the layer, so that all passes on a
            batch give it the same input.
        is_repeated: Whether a pass calls the layer many times.
        loop: The RNN that makes those calls, if one does.
        on_weights: Whether a movement stands for noise on the weights, and so is added before the
            followers pool. Otherwise it is noise on the units, and is added after.
        followers: The activation layers and the max-pooling that alone read the layer's output.
        elementwise: Whether each unit's activation depends on that unit alone.
        reach: The tokens whose scores the layer's noise at one position can change.
    """

    rule: LayerRule
    has_fixed_input: bool = False
    is_repeated: bool = False
    loop: keras.Layer | None = None
    on_weights: bool = False
    followers: Followers = Followers()
    elementwise: bool = False
    reach: Reach = Reach.ALL

    @property
    def layer(self) -> keras.Layer:
        return self.rule.layer

    def uses(self, movement: Tensor | None = None) -> WeightUses:
        """Makes a repeated layer's `call` for one pass, which records it, or adds `movement`."""
        return WeightUses(self.rule.make_call, self.loop, movement)

    def record(self, tape: Tape) -> "LayerRecord":
        """Reads the layer's record from a tape. Call it inside the scope of that tape's pass."""
        if self.is_repeated:
            return self._record_uses(tape.uses[self.layer])
        call = tape.calls_of[self.layer][0]
        z = call.pre_activation
        if z is None:  # the layer has no activation
            z = call.outputs
        return LayerRecord(self, self.rule.record(call.x), z, call.moments)

    def _record_uses(self, uses: WeightUses) -> "RepeatedRecord":
        x = ops.concatenate([use.x for use in uses.recorded], 1)
        z = ops.concatenate([use.z for use in uses.recorded], 1)
        return RepeatedRecord(self, x, z, uses.recorded)


class PerturbedCall(NamedTuple):
    """What a layer got and computed in a perturbed pass."""

    inputs: Tensor
    mask: Tensor | None
    pooled: Tensor  # its pre-activation, after any pooling and any movement


class LayerRecord:
    """One layer in one step's clean pass, and its rule applied to what it saw there.

    In a perturbed pass the layer pools in its followers' place, before its activation:
    `x -> z -> pooled -> activation`.

    Attributes:
        info: What was settled about the layer on the first batch.
        rule: The layer's rule, with this batch's statistics held if it is a BatchNorm's.
        indices: The index of each of the rule's variables among the network's weights.
        x: The input, (examples, ...), with zeros for what is not finite.
        z: The pre-activation: (examples, units) in a Dense layer, a feature map in a convolution.
        pooled: `z` after the followers' max-pooling. Without such a pooling, it is `z` itself.
        has_statistics: Whether the layer is a BatchNorm that took this batch's mean and variance.
    """

    def __init__(
        self,
        info: LayerInfo,
        x: Tensor,
        z: Tensor,
        moments: Sequence[Tensor] = (),
    ) -> None:
        self.info = info
        self.rule = info.rule.with_statistics(moments)
        self.indices = info.rule.indices
        self.x = zero_non_finite(x)
        self.z = z
        self.pooled = info.followers.pooled(z)
        self.has_statistics = bool(moments)
        # The kernel is read here, while the clean pass's scope is open. A BatchNorm may have none.
        self._kernel = self.rule.variables[0].value if self.rule.variables else ops.ones(())

    @property
    def target(self) -> Tensor:
        """The clean value of the tensor that `make_calls` adds a movement to: `z` or `pooled`."""
        return self.z if self.info.on_weights else self.pooled

    @property
    def notes(self) -> Tensor | None:
        """For a recurrent cell, the effects that `CellRule.pool_gate_gradients` takes, or None."""
        return None

    def make_calls(
        self,
        movement: Tensor | None = None,
        z: Tensor | Callable[[Tensor], Tensor] | None = None,
        seen: list[PerturbedCall] | None = None,
    ) -> Calls:
        """Makes the calls that replace the layer and its pooling in a perturbed pass.

        Nothing runs until a pass is given them. Without arguments, they compute what the layer
        does, but for holding a BatchNorm's statistics.

        Args:
            movement: A tensor shaped like `target`, which is added there.
            z: Saves the layer its product: the pre-activation, or a function from the inputs to
                it. Pass `self.z` where neither the layer's input nor its weights have changed.
            seen: A list, to which the layer's call appends what it got and computed.
        """
        followers = self.info.followers
        on_weights = self.info.on_weights

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            if z is None:
                units = self.rule.pre_activation(inputs, **options)
            elif callable(z):
                units = z(inputs)
            else:
                units = z
            if movement is not None and on_weights:
                units = units + ops.cast(movement, units.dtype)
            # The clean pre-activation has been pooled already.
            pooled = self.pooled if units is self.z else followers.pooled(units)
            if movement is not None and not on_weights:
                pooled = pooled + ops.cast(movement, pooled.dtype)
            if seen is not None:
                seen.append(PerturbedCall(inputs, options.get("mask"), pooled))
            return self.rule.activate(pooled)

        return {self.info.layer: call, **followers.calls}

    def response(self, direction: Direction, sigma: Tensor) -> Tensor:
        """How far the weights' noise moves `z`, in its shape: `sigma x E`, for the clean `x`."""
        movement = self.rule.response(self._merge_uses(self.x), direction, sigma)
        return self._split_uses(movement)

    def divide_by_squared_norm(self, weighted_responses: Tensor) -> Tensor:
        """Divides a tensor shaped like `z` by each example's `|x_i|^2`, as the rule says."""
        x = self._merge_uses(self.x)
        return self._split_uses(
            self.rule.divide_by_squared_norm(x, self._merge_uses(weighted_responses))
        )

    def weight_gradients(self, gradient: Tensor) -> list[Tensor]:
        """From the gradient g of `z` to that of the weights at `indices`: `sum_i x_i^T g_i`."""
        gradient = ops.cast(gradient, self.info.layer.variable_dtype)
        return self.rule.weight_gradients(self._merge_uses(self.x), self._merge_uses(gradient))

    def sample_input_rows(self, count: int) -> Tensor:
        """A sample of the rows that the weights multiply, for preconditioning: (count, fan-in)."""
        return self.rule.sample_input_rows(self._merge_uses(self.x), count)

    def input_norm(self) -> Tensor:
        """A scalar: how far noise of sigma 1 on each weight moves a unit. About `|x_i|`."""
        return ops.cast(self.rule.input_norm(self._merge_uses(self.x)), keras.config.floatx())

    def measure_extent(self) -> Extent:
        """How large `pooled` is, in three scalars by which the layer's noise is sized."""
        return self.rule.measure_extent(self._merge_uses(self.x), self.pooled, self._kernel)

    def unpool(self, gradient: Tensor) -> Tensor:
        """From the gradient of `pooled` to that of `z`. Only each window's winners get any."""
        return self.info.followers.unpool(gradient, self.z, self.pooled)

    def activate(self, z: Tensor) -> Tensor:
        """Applies the layer's activation and its followers', but only if they act unit by unit."""
        if not self.info.elementwise:
            return z
        return self.info.followers.activate(self.rule.activate(z))

    def zero_inactive_units(self, values: Tensor, plus: Tensor, minus: Tensor) -> Tensor:
        """`values`, with zero where a unit has the same output at both of these pre-activations.

        Such a unit, as a ReLU that stays off, cannot have changed the score.
        """
        if not self.info.elementwise:
            return values
        return ops.where(self.activate(plus) == self.activate(minus), 0.0, values)

    def _merge_uses(self, values: Tensor) -> Tensor:
        """Brings a tensor to the shape that the rule takes. Only a `RepeatedRecord` needs to."""
        return values

    def _split_uses(self, values: Tensor) -> Tensor:
        """The reverse of `_merge_uses`."""
        return values


class RepeatedRecord(LayerRecord):
    """The record of a layer that is called many times. Its tensors are (examples, uses, ...).

    Attributes:
        uses: The parts of `x` and `z`. In an RNN, each has all time steps of one of a step's uses.
    """

    def __init__(self, info: LayerInfo, x: Tensor, z: Tensor, uses: list[Use]) -> None:
        super().__init__(info, x, z)
        self.uses = uses

    @property
    def notes(self) -> Tensor | None:
        if isinstance(self.rule, CellRule):
            return self.rule.measure_gate_effects(self.uses)
        return None

    def make_calls(
        self,
        movement: Tensor | None = None,
        z: Tensor | Callable[[Tensor], Tensor] | None = None,
        seen: list[PerturbedCall] | None = None,
    ) -> Calls:
        """Ignores `seen`, and `z` too, since a later call may follow a layer that has moved."""
        if movement is None:
            return {}
        return {self.info.layer: self.info.uses(movement)}

    def _merge_uses(self, values: Tensor) -> Tensor:
        """To (examples * uses, ...), where the layer cannot take the uses as a further axis."""
        if self.rule.takes_any_rank:
            return values
        return ops.reshape(values, (-1, *ops.shape(values)[2:]))

    def _split_uses(self, values: Tensor) -> Tensor:
        if self.rule.takes_any_rank:
            return values
        return ops.reshape(values, (*ops.shape(self.x)[:2], *ops.shape(values)[1:]))
