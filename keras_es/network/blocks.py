"""A network's blocks: where their heads stand, and how credit gets from there to the weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.adapters.normalization import NormalizationAdapter
from keras_es.network.heads import Grid
from keras_es.network.passages import Elementwise, Passage
from keras_es.network.tape import Call, Tape


class Place(NamedTuple):
    """Names a tensor of a pass."""

    call: int
    output: int | None = 0  # among the call's flattened outputs; None for its pre-activation

    def within(self, calls: Sequence[Call]) -> Tensor:
        call = calls[self.call]
        if self.output is None:
            return call.pre_activation
        return keras.tree.flatten(call.outputs)[self.output]


class Link(NamedTuple):
    """Credit on `end` passes through that tensor's call to `start`."""

    start: Place
    end: Place
    passage: Passage


class Learner(NamedTuple):
    """A call with trainable weights."""

    layer: keras.Layer
    indices: tuple[int, ...]
    places: list[Place]  # whose credit it learns from
    adapter: LayerAdapter | None  # without one, its variables are perturbed whole

    def inputs(self, calls: Sequence[Call]) -> Tensor:
        assert self.adapter is not None
        return self.adapter.record(calls[self.places[0].call].inputs[0])

    def slopes(self, calls: Sequence[Call], credits: Mapping[Place, Tensor]) -> list[Tensor]:
        """Along its variables, by its adapter."""
        assert self.adapter is not None
        credit = ops.cast(credits[self.places[0]], self.layer.variable_dtype)
        x = self.inputs(calls)
        # Batch statistics spread a bad example over all, so leaving it out would be work in vain.
        if not any(call.moments for call in calls):
            x, credit = finite_part(x), finite_part(credit)
        if isinstance(self.adapter, NormalizationAdapter):
            return self.adapter.to_weights(x, credit, calls[self.places[0].call].moments)
        return self.adapter.to_weights(x, credit)


class Blocks(NamedTuple):
    operations: list[keras.Operation]  # whose calls are recorded
    activated: list[keras.Layer]  # those whose pre-activation is recorded too
    links: list[Link]  # in the order of the pass
    learners: list[Learner]
    heads: dict[Place, Grid]
    logits: Place  # what the heads stand in for
    ending: list[int]  # the calls from there to the predictions

    def tape(self) -> Tape:
        return Tape(self.operations, self.activated)

    def nearest_end(self, place: Place) -> Place:
        """The first head whose credit reaches the place; or else the `logits`."""
        while place not in self.heads and place != self.logits:
            place = next(link.end for link in self.links if link.start == place)
        return place

    def random_responses(self, calls: Sequence[Call], sigma: Tensor) -> dict[Link, Tensor]:
        """Of the calls that draw random numbers. XLA would draw others from the same seed."""
        return {
            link: link.passage.response(calls[link.end.call], sigma)
            for link in self.links
            if calls[link.end.call].seeds and isinstance(link.passage, Elementwise)
        }

    def passed_back(
        self,
        calls: Sequence[Call],
        credits: Mapping[Place, Tensor],
        sigma: Tensor,
        responses: Mapping[Link, Tensor],
    ) -> dict[Place, Tensor]:
        """The credit on every tensor of the blocks, from that on their ends."""
        credits = dict(credits)
        for link in reversed(self.links):
            call, passage, credit = calls[link.end.call], link.passage, credits[link.end]
            if link in responses and isinstance(passage, Elementwise):
                credit = passage.through(call, credit, responses[link])
            else:
                credit = passage(call, credit, sigma)
            credits[link.start] = credits[link.start] + credit if link.start in credits else credit
        return credits

    def predictions(self, calls: Sequence[Call], logits: Tensor) -> Tensor:
        """What the network's last activations make of other logits."""
        x = ops.cast(logits, self.logits.within(calls).dtype)
        if self.logits.output is None:
            x = calls[self.logits.call].operation.activation(x)
        for index in self.ending:
            x = calls[index].rerun({0: x})
        return x
