"""The ends of a network: the last layers with trainable weights, where a score is probed.

An end's units can take any value, and all that follows them has no trainable weights. So whatever
comes out when those units are moved is an output that the network could give.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import overriding
from keras_es.core.trees import agrees, is_dense
from keras_es.graph.network import PureNetwork
from keras_es.graph.tape import Call, Tape
from keras_es.graph.trials import Trials, draw_large_movement, rows_stay_apart

Change: TypeAlias = Callable[[Tensor], Tensor]  # from an end's units to those to go on with

# These have no activation, and their weights can give their outputs any value.
_LINEAR_IN_WEIGHTS = (
    keras.layers.BatchNormalization,
    keras.layers.Embedding,
    keras.layers.GroupNormalization,
    keras.layers.LayerNormalization,
    keras.layers.RMSNormalization,
)


class NoEnds(Exception):
    """The network has no units at which its score could be probed. The message says why."""


class Ends:
    """Reads or replaces the units of some layers in a pass.

    A pass has one tensor of units, (examples, ...), for each call of an end, in the order of the
    calls. The units are the layer's output before any activation.
    """

    def __init__(self, layers: Sequence[keras.Layer] = ()) -> None:
        self.layers = tuple(layers)

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Tensor]]:
        """Yields a list, which a pass in this context fills with its units."""
        noted: list[Tensor] = []

        def note(units: Tensor) -> Tensor:
            noted.append(ops.cast(units, keras.config.floatx()))
            return units

        with self._changing(note):
            yield noted

    def replacing(self, units: Sequence[Tensor]) -> compat.Context:
        """A context in which one pass goes on from these units, whatever the ends compute."""
        remaining = iter(units)
        return self._changing(lambda computed: ops.cast(next(remaining), computed.dtype))

    @contextlib.contextmanager
    def _changing(self, change: Change) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(_changing_units(layer, change))
            yield


@contextlib.contextmanager
def _changing_units(layer: keras.Layer, change: Change) -> Iterator[None]:
    """Puts `change` in front of the layer's activation. A layer without one is lent one."""
    if _has_activation(layer):
        activation = layer.activation
        with overriding(layer, activation=lambda units: activation(change(units))):
            yield
        return
    original_call = getattr(layer, compat.call_name(layer))
    inner = _unwrap(layer)
    activation = inner.activation if _has_activation(inner) else keras.activations.linear

    def call(*args: Tree, **options: Tree) -> Tensor:
        with overriding(inner, activation=keras.activations.linear):
            units = original_call(*args, **options)
        return layer.activation(units)

    # As the layer's `activation`, the change also applies where a rule replaces this call.
    attributes: dict[str, Callable[..., Tensor]] = {
        "activation": lambda units: activation(change(units)),
        compat.call_name(layer): call,
    }
    with overriding(layer, **attributes):
        yield


def _unwrap(layer: keras.Layer) -> keras.Layer:
    """The layer within a `TimeDistributed`, or else the layer itself."""
    return layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer


def _has_activation(layer: keras.Layer) -> bool:
    return callable(vars(layer).get("activation"))


class EndFinder:
    """Finds the ends on the first batch."""

    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self._pure = pure
        self._batch = batch
        self._trials = Trials(pure, batch)
        self._tape = Tape(pure, compat.layers_of(pure.network)[1:])
        with self._trials.scope():
            self._tape.run(batch.x)

    def find(self) -> Ends:
        """Adds layers from the last backwards, until no weight bypasses them. Raises `NoEnds`."""
        ends = Ends()
        remaining = {id(weight) for weight in self._pure.weights}
        while remaining:
            layer = self._find_last_owner(remaining)
            if layer in ends.layers or not self._can_be_end(layer):
                raise NoEnds(f"the outputs of the last layer {layer.name!r} have no known range")
            ends = Ends([*ends.layers, layer])
            remaining = self._find_bypassing_weights(ends)
        return ends

    def units_of(self, ends: Ends) -> list[Tensor]:
        """The ends' units on the first batch."""
        with ends.noting() as units:
            self._trials.run({})
        return units

    def predict(self, ends: Ends, units: Sequence[Tensor]) -> Tree:
        """The predictions on the first batch, if the ends had these units."""
        with ends.replacing(units):
            return self._trials.run({})

    def keeps_rows_apart(self, ends: Ends) -> bool:
        """Whether an example's units change no other example's prediction."""
        units = self.units_of(ends)

        def predict(is_nudged: np.ndarray) -> Tree:
            return self.predict(ends, [z + draw_large_movement(z, is_nudged) for z in units])

        return rows_stay_apart(predict, int(self._batch.size))

    def _find_last_owner(self, weight_ids: set[int]) -> keras.Layer:
        """The layer whose call ends last, of those that hold any of these weights."""
        for call in reversed(self._tape.calls):
            layer = call.operation
            if isinstance(layer, keras.layers.RNN | keras.layers.TimeDistributed):
                weights = layer.weights  # it stands for the layers that it loops over
            else:
                weights = compat.own_weights(layer)
            if any(id(weight) in weight_ids for weight in weights):
                return layer
        raise NoEnds("the network reads weights outside its layers")

    def _can_be_end(self, layer: keras.Layer) -> bool:
        """Whether the layer's units can take any value, and have a row for each example."""
        calls = self._tape.calls_of[layer]
        if isinstance(layer, keras.layers.RNN) or any(call.is_looped for call in calls):
            return False
        inner = _unwrap(layer)
        has_unbounded_units = _has_activation(inner) or isinstance(inner, _LINEAR_IN_WEIGHTS)
        if not (has_unbounded_units or _is_affine(calls[0])):
            return False
        units = self.units_of(Ends([layer]))
        has_rows = all(is_dense(z) and z.shape[:1] == (self._batch.size,) for z in units)
        return has_rows and len(units) == len(calls)

    def _find_bypassing_weights(self, ends: Ends) -> set[int]:
        """The `id` of each weight that reaches the predictions while the ends' units are held.

        A trace tells that, and not a trial: behind a step function, a change may not show.
        """
        pure = self._pure
        units = self.units_of(ends)
        weights, buffers = backend.read((pure.weights, pure.buffers))

        def predict(weights: list[Tensor]) -> list[Tensor]:
            scope = pure.scope(list(weights), buffers, self._trials.random_state)
            with scope, ends.replacing(units):
                return keras.tree.flatten(pure.run(self._batch.x, {}))

        indices_by_output = backend.trace(predict, weights).dependencies()
        weight_ids: set[int] = set()
        for indices in indices_by_output:
            weight_ids.update(id(pure.weights[index]) for index in indices)
        return weight_ids


def _is_affine(call: Call) -> bool:
    """Whether the layer's output is an affine function of its input, and so has no bounds."""
    is_float = is_dense(call.x) and keras.backend.is_float_dtype(call.x.dtype)
    if not (is_float and is_dense(call.outputs) and call.x is call.inputs[0]):
        return False
    all_rows = np.ones(tuple(call.x.shape[:1]), bool)
    step = 10 * draw_large_movement(call.x, all_rows)

    def outputs_at(steps: int) -> Tensor:
        return call.rerun({0: call.x + steps * step})

    middle = outputs_at(0)
    change = outputs_at(1) - middle
    is_moved = bool(ops.any(change != 0))
    return is_moved and agrees(lambda: (middle - outputs_at(-3)) / 3, change)
