"""A network's blocks as a graph over the calls of a pass, and the way back along its edges."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import zero_non_finite
from keras_es.graph.blocks.activations import Elementwise
from keras_es.graph.tape import Call, Tape
from keras_es.rules.base import LayerRule

# From a call, the gradient at its output and sigma, to the gradient at one of its inputs.
WayBack: TypeAlias = Callable[[Call, Tensor, Tensor], Tensor]


class Place(NamedTuple):
    """Names a tensor of a pass, so that it can be found again in any other pass."""

    call: int  # the index among `Blocks.calls`
    output: int | None = 0  # the index among the call's flat outputs; None for its pre-activation

    def tensor_in(self, calls: Sequence[Call]) -> Tensor:
        call = calls[self.call]
        if self.output is None:
            return call.pre_activation
        return keras.tree.flatten(call.outputs)[self.output]


class Edge(NamedTuple):
    """The gradient at `end` passes back to `start`, through the call that made `end`."""

    start: Place
    end: Place
    way_back: WayBack


class Learner(NamedTuple):
    """A call of a layer with trainable weights."""

    layer: keras.Layer
    indices: tuple[int, ...]  # of those weights
    places: list[Place]  # it learns from the gradients at these
    rule: LayerRule | None  # without one, its weights are perturbed

    def inputs(self, calls: Sequence[Call]) -> Tensor:
        """The layer's input, in the form that its rule takes."""
        assert self.rule is not None
        return self.rule.record(calls[self.places[0].call].inputs[0])

    def weight_gradients(
        self, calls: Sequence[Call], gradients: Mapping[Place, Tensor]
    ) -> list[Tensor]:
        """One for each of `indices`, by the layer's rule."""
        assert self.rule is not None
        place = self.places[0]
        gradient = ops.cast(gradients[place], self.layer.variable_dtype)
        x = self.inputs(calls)
        # Batch statistics spread a bad example over all, so leaving it out would be work in vain.
        if not any(call.moments for call in calls):
            x = zero_non_finite(x)
            gradient = zero_non_finite(gradient)
        rule = self.rule.with_statistics(calls[place.call].moments)
        return rule.weight_gradients(x, gradient)


class Blocks(NamedTuple):
    """All blocks of a network, as `BlockFinder` finds them for `LocalHeads`."""

    operations: list[keras.Operation]  # a pass must record the calls of these
    rules: list[LayerRule]  # of the operations that have one
    edges: list[Edge]  # in the order of the pass
    learners: list[Learner]
    heads: list[Place]  # the tensors that the heads read
    logits: Place  # the network's own, which each head imitates
    ending: list[int]  # the indices of the calls that lead from the logits to the predictions

    def calls(self, tape: Tape) -> list[Call]:
        """The calls on the tape that a `Place` refers to."""
        return find_outermost_calls(tape, self.operations)

    def nearest_end(self, place: Place) -> Place:
        """The first head whose gradient reaches the place, or else the `logits`."""
        while place not in self.heads and place != self.logits:
            place = next(edge.end for edge in self.edges if edge.start == place)
        return place

    def probe_random_calls(self, calls: Sequence[Call], sigma: Tensor) -> dict[Edge, Tensor]:
        """The responses of the elementwise calls that draw random numbers, such as dropout.

        They are probed apart, since XLA would draw other numbers from the same seed.
        """
        responses = {}
        for edge in self.edges:
            call = calls[edge.end.call]
            if call.seeds and isinstance(edge.way_back, Elementwise):
                responses[edge] = edge.way_back.probe_response(call, sigma)
        return responses

    def pass_back(
        self,
        calls: Sequence[Call],
        gradients: Mapping[Place, Tensor],
        sigma: Tensor,
        responses: Mapping[Edge, Tensor],
    ) -> dict[Place, Tensor]:
        """From the gradients at the blocks' ends to those at every tensor of the blocks.

        `responses` is the result of `probe_random_calls`.
        """
        gradients = dict(gradients)
        for edge in reversed(self.edges):
            call = calls[edge.end.call]
            gradient = gradients[edge.end]
            if edge in responses and isinstance(edge.way_back, Elementwise):
                gradient = edge.way_back.apply_response(call, gradient, responses[edge])
            else:
                gradient = edge.way_back(call, gradient, sigma)
            if edge.start in gradients:  # several calls read this tensor
                gradient = gradients[edge.start] + gradient
            gradients[edge.start] = gradient
        return gradients

    def predict(self, calls: Sequence[Call], logits: Tensor) -> Tensor:
        """What the network's last activations make of other logits."""
        x = ops.cast(logits, self.logits.tensor_in(calls).dtype)
        if self.logits.output is None:
            x = calls[self.logits.call].operation.activation(x)
        for index in self.ending:
            x = calls[index].rerun({0: x})
        return x


def find_outermost_calls(tape: Tape, operations: Collection[keras.Operation]) -> list[Call]:
    """The calls of these operations, except those within another of them."""
    chosen = set(operations)
    return [
        call for call in tape.calls if call.operation in chosen and chosen.isdisjoint(call.within)
    ]
