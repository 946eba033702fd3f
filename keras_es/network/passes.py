"""A Keras network as a pure function: a pass reads given values and changes nothing."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.core import compat, noise
from keras_es.core.compat import call_network
from keras_es.core.overriding import overriding
from keras_es.core.types import Key, Tensor, Tree
from keras_es.network import loops
from keras_es.network.lora import Factored

# Replacements for the `call` of some layers.
Calls: TypeAlias = Mapping[keras.Layer, Callable[..., Tensor]]


class Scope(keras.StatelessScope):
    """Variables read as `lookup` says, or else as they do outside. Assignments stay inside."""

    def __init__(self, lookup: Callable[[keras.Variable], Tensor | None] = lambda _: None) -> None:
        super().__init__(collect_losses=True)
        self._lookup = lookup

    @classmethod
    def of(cls, values: Mapping[int, Tensor]) -> "Scope":
        """`values` has those of some variables, by their `id`."""
        return cls(lambda variable: values.get(id(variable)))

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None:
            value = self._lookup(variable)
        if value is None and self.original_scope is not None:
            value = self.original_scope.get_current_value(variable)
        return (
            compat.stored_value(variable) if value is None else value
        )  # regularisers take no None


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


class PureNetwork:
    """A built network, with its variables in a fixed order."""

    def __init__(self, network: keras.Model, first_rules: bool = False) -> None:
        """Under `first_rules`, layers with LoRA or quantisation run as in the first release."""
        self.network, self._first_rules = network, first_rules
        self.weights = list(network.trainable_variables)
        self.untrained = [v for v in network.non_trainable_variables if not is_seed(v)]
        within = compat.layers_of(network)
        frozen = {id(variable) for one in within for variable in compat.own_parameters(one)}
        # A pass reads frozen weights where they are, so only the rest is part of a step's state.
        self.buffers = [v for v in self.untrained if id(v) not in frozen]
        served = [] if first_rules else filter(Factored.serves, within)
        self.factored = {layer: Factored(layer) for layer in served}
        self.layers = within[1:] + [f for one in self.factored.values() for f in one.factors]
        # Layers that were given one seed, to crop an image and its mask alike, share a stream.
        seeds = {id(v): int(v.numpy()[0]) for v in network.variables if is_seed(v)}
        distinct = list(dict.fromkeys(seeds.values()))
        self._streams = {name: 1 + distinct.index(seed) for name, seed in seeds.items()}

    @property
    def frozen(self) -> list[keras.Variable]:
        changing = set(map(id, self.buffers))
        return [variable for variable in self.untrained if id(variable) not in changing]

    def call_of(self, operation: keras.Operation) -> Callable[..., Tree]:
        """What a pass runs for it, unless that is replaced."""
        return self.factored.get(operation) or getattr(operation, self._call_name(operation))

    def _call_name(self, operation: keras.Operation) -> str:
        return "call" if self._first_rules else compat.call_name(operation)

    def random_state(self, key: Key) -> Callable[[keras.Variable], Tensor | None]:
        """The state of each `SeedGenerator` under `key`, and None for other variables.

        So the passes of a step share their dropout masks, and there is no state to save.
        """

        def state(variable: keras.Variable) -> Tensor | None:
            if not is_seed(variable):
                return None
            words = ops.stack(noise.fold_in(key, self._streams.get(id(variable), 0)))
            # 30 bits leave room to count up, in a dtype that may be signed.
            return ops.cast(ops.right_shift(words, np.uint32(2)), variable.dtype)

        return state

    def scope(
        self, weights: Sequence[Tensor | Callable[[], Tensor]], buffers: list[Tensor], key: Key
    ) -> Scope:
        """A scope for one pass. A weight given as a function is formed only if it is read."""
        values = dict(zip(map(id, self.weights + self.buffers), [*weights, *buffers], strict=True))
        random_state = self.random_state(key)

        def lookup(variable: keras.Variable) -> Tensor | None:
            value = values.get(id(variable))
            if value is None:
                return random_state(variable)
            return value() if callable(value) else value

        return Scope(lookup)

    def constrain(self, weights: list[Tensor]) -> list[Tensor]:
        return constrained(self.weights, weights)

    def run(self, x: Tree, calls: Calls) -> Tree:
        """The predictions in training mode. Call it inside a scope."""
        with contextlib.ExitStack() as stack:
            for layer, call in {**self.factored, **calls}.items():
                stack.enter_context(overriding(layer, **{self._call_name(layer): call}))
            stack.enter_context(loops.threaded(calls.values(), Scope))
            return call_network(self.network, x, training=True)


def merged(parts: Iterable[Calls]) -> dict[keras.Layer, Callable[..., Tensor]]:
    return {layer: call for calls in parts for layer, call in calls.items()}


def constrained(variables: list[keras.Variable], weights: list[Tensor]) -> list[Tensor]:
    pairs = zip(variables, weights, strict=True)
    return [w if v.constraint is None else v.constraint(w) for v, w in pairs]
