"""The ends of a network: the last layers with trainable weights, where a score is probed.

An end's units can take any value, and all that follows them has no trainable weights. So whatever
comes out when those units are moved is an output that the network could give.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import overriding
from keras_es.core.trees import agrees, is_dense
from keras_es.graph.network import PureNetwork
from keras_es.graph.tape import Call, Tape
from keras_es.graph.trials import Trials, nudge, rows_stay_apart

Change: TypeAlias = Callable[[Tensor], Tensor]  # from an end's units to those to go on with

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
    """A pass has one tensor of units for each call of an end, before any activation."""

    def __init__(self, layers: Sequence[keras.Layer] = ()) -> None:
        self.layers = tuple(layers)

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Tensor]]:
        """Gives a list, which the pass within fills with its units."""
        noted: list[Tensor] = []

        def note(units: Tensor) -> Tensor:
            noted.append(ops.cast(units, keras.config.floatx()))
            return units

        with self._changing(note):
            yield noted

    def replacing(self, units: Sequence[Tensor]) -> compat.Context:
        """The pass within goes on from these units."""
        waiting = iter(units)
        return self._changing(lambda own: ops.cast(next(waiting), own.dtype))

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
    call = getattr(layer, compat.call_name(layer))
    inner = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer
    activation = inner.activation if _has_activation(inner) else keras.activations.linear

    def activated(*args: Tree, **options: Tree) -> Tensor:
        with overriding(inner, activation=keras.activations.linear):
            units = call(*args, **options)
        return layer.activation(units)

    lent = {"activation": lambda units: activation(change(units))}
    with overriding(layer, **lent, **{compat.call_name(layer): activated}):
        yield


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
        """Adds layers from the last backwards, until no weight goes round them all."""
        ends = Ends()
        remaining = {id(weight) for weight in self._pure.weights}
        while remaining:
            layer = self._last_owner(remaining)
            if layer in ends.layers or not self._can_be_end(layer):
                raise NoEnds(f"the outputs of the last layer {layer.name!r} have no known range")
            ends = Ends([*ends.layers, layer])
            remaining = self._weights_going_round(ends)
        return ends

    def units_of(self, ends: Ends) -> list[Tensor]:
        with ends.noting() as units:
            self._trials.run({})
        return units

    def predict(self, ends: Ends, units: Sequence[Tensor]) -> Tree:
        with ends.replacing(units):
            return self._trials.run({})

    def keeps_rows_apart(self, ends: Ends) -> bool:
        """Whether an example's units change no other example's prediction."""
        units = self.units_of(ends)
        return rows_stay_apart(
            lambda rows: self.predict(ends, [z + nudge(z, rows) for z in units]),
            int(self._batch.size),
        )

    def _last_owner(self, weights: set[int]) -> keras.Layer:
        """The layer that ends last, of those that hold any of these weights."""
        for call in reversed(self._tape.calls):
            layer = call.operation
            is_whole = isinstance(layer, keras.layers.RNN | keras.layers.TimeDistributed)
            held = layer.weights if is_whole else compat.own_weights(layer)
            if not weights.isdisjoint(map(id, held)):
                return layer
        raise NoEnds("the network reads weights outside its layers")

    def _can_be_end(self, layer: keras.Layer) -> bool:
        calls = self._tape.of[layer]
        if isinstance(layer, keras.layers.RNN) or any(call.is_looped for call in calls):
            return False
        inner = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer
        is_free = _has_activation(inner) or isinstance(inner, _LINEAR_IN_WEIGHTS)
        if not (is_free or _is_affine(calls[0])):
            return False
        units = self.units_of(Ends([layer]))
        has_rows = all(is_dense(z) and z.shape[:1] == (self._batch.size,) for z in units)
        return has_rows and len(units) == len(calls)

    def _weights_going_round(self, ends: Ends) -> set[int]:
        """The trace tells, and not a trial: behind a step function, a change may not show."""
        pure = self._pure
        units = self.units_of(ends)
        weights, buffers = backend.read((pure.weights, pure.buffers))

        def predict(weights: list[Tensor]) -> list[Tensor]:
            scope = pure.scope(list(weights), buffers, self._trials.random_state)
            with scope, ends.replacing(units):
                return keras.tree.flatten(pure.run(self._batch.x, {}))

        sources = backend.trace(predict, weights).dependencies()
        return {id(pure.weights[index]) for found in sources for index in found}


def _is_affine(call: Call) -> bool:
    """Whether the layer's output is an affine function of its input, and so has no bounds."""
    is_float = is_dense(call.x) and keras.backend.is_float_dtype(call.x.dtype)
    if not (is_float and is_dense(call.outputs) and call.x is call.inputs[0]):
        return False
    step = 10 * nudge(call.x, ops.convert_to_numpy(ops.ones(call.x.shape[:1], "bool")))
    outputs_at = functools.partial(_outputs_at, call, step)
    middle = outputs_at(0)
    change = outputs_at(1) - middle
    is_moved = bool(ops.any(change != 0))
    return is_moved and agrees(lambda: (middle - outputs_at(-3)) / 3, change)


def _outputs_at(call: Call, step: Tensor, size: int) -> Tensor:
    return call.rerun({0: call.x + size * step})
