"""Records the calls of one pass in their order, so that each can be run again by itself."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import Calls, Scope, is_seed


class Call(NamedTuple):
    """Of a layer, or of an operation between the layers of a Functional model."""

    operation: keras.Operation
    arguments: Tree  # the positional ones, and the keywords
    outputs: Tree
    seeds: Mapping[int, Tensor]  # the states that its random numbers came from, by their `id`
    pre_activation: Tensor | None
    moments: list[Tensor]  # the batch's mean and variance, if it is a BatchNorm that took them

    @property
    def inputs(self) -> list[Tree]:
        """All arguments, in one flat list."""
        return keras.tree.flatten(self.arguments)

    def rerun(self, inputs: Mapping[int, Tensor], weights: Mapping[int, Tensor] = {}) -> Tree:
        """The outputs with some of `inputs` replaced, and some variables, by their `id`."""
        leaves = [inputs.get(place, leaf) for place, leaf in enumerate(self.inputs)]
        args, kwargs = keras.tree.pack_sequence_as(self.arguments, leaves)
        with Scope.of({**self.seeds, **weights}):
            return self.operation(*args, **kwargs)


class Tape:
    def __init__(
        self, operations: Collection[keras.Operation], activated: Collection[keras.Layer]
    ) -> None:
        """`activated` are the layers whose pre-activation is kept too."""
        self.calls: list[Call] = []
        self._operations, self._activated, self._is_open = operations, activated, False

    def recording(self) -> Calls:
        """For the pass. A call within another is part of that one, and is not recorded."""
        return {operation: self._recorded(operation) for operation in self._operations}

    def _recorded(self, operation: keras.Operation) -> Callable[..., Tree]:
        original = getattr(operation, compat.call_name(operation))

        def call(*args: Tree, **kwargs: Tree) -> Tree:
            if self._is_open:
                return original(*args, **kwargs)
            states = filter(is_seed, getattr(operation, "variables", ()))
            seeds = {id(state): ops.convert_to_tensor(state.value) for state in states}
            seen, moments = list[Tensor](), list[Tensor]()
            with contextlib.ExitStack() as stack:
                stack.enter_context(overriding(self, _is_open=True))
                if operation in self._activated:
                    noting = _noting(operation.activation, seen)
                    stack.enter_context(overriding(operation, activation=noting))
                if isinstance(operation, keras.layers.BatchNormalization):
                    stack.enter_context(compat.noting_moments(operation, moments))
                outputs = original(*args, **kwargs)
            z = seen[0] if seen else None
            self.calls.append(Call(operation, (list(args), kwargs), outputs, seeds, z, moments))
            return outputs

        return call


def _noting(function: Callable[[Tensor], Tensor], seen: list[Tensor]) -> Callable[[Tensor], Tensor]:
    def noted(x: Tensor) -> Tensor:
        seen.append(x)
        return function(x)

    return noted
