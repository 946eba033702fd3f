"""Traces one eager pass: each call of a layer, and each read or assignment of a variable."""

import collections
import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.adapters.repeated import RepeatedAdapter
from keras_es.network.passes import PureNetwork, Scope, is_seed

# A processor does about this many multiplications of a matrix product while it moves one number.
_PRODUCTS_PER_NUMBER = 24


class Call(NamedTuple):
    inputs: Tensor
    options: dict[str, Tree]  # such as `training` and `mask`


class Tracer:
    def __init__(self, pure: PureNetwork, x: Tree) -> None:
        self.positions = {id(variable): index for index, variable in enumerate(pure.weights)}
        self.layers = pure.layers
        self.calls: dict[keras.Layer, list[Call]] = collections.defaultdict(list)
        self.outputs: dict[keras.Layer, Tree] = {}  # of its last call
        self.activations = 0  # how many numbers the layers put out
        self.work = 0.0  # a rough cost, in numbers moved
        self.work_until: dict[keras.Layer, float] = {}  # up to the end of its last call
        self.work_of: dict[keras.Layer, float] = {}  # in its last call
        self.first_read: dict[int, float] = {}  # the work done before a weight, by its position
        self.early: set[keras.Layer] = set()  # called before any trainable variable was read
        self._fixed: set[keras.Layer] = set()  # and ended before one was, with no side effect
        self._readers: dict[int, set[keras.Layer | None]] = collections.defaultdict(set)
        self._callers: dict[keras.Layer, set[keras.Layer | None]] = collections.defaultdict(set)
        self._open: list[keras.Layer | None] = [None]
        # The variables that the pass assigned, by their `id`, each with the layer that did.
        self.assigned: dict[int, tuple[keras.Variable, keras.Layer]] = {}
        self._scope = scope = Scope(self._note_read)
        self._updates = 0

        def note_update(update: tuple[keras.Variable, Tensor]) -> None:
            if not is_seed(update[0]):
                self._updates += 1
                self.assigned[id(update[0])] = update[0], self._open[-1] or pure.network
            Scope.add_update(scope, update)

        with overriding(scope, add_update=note_update), scope:
            calls = {layer: self._traced(layer, pure.call_of(layer)) for layer in self.layers}
            self.predictions = pure.run(x, calls)
        self._loops: dict[keras.Layer, list[keras.Layer]] = collections.defaultdict(list)
        for rnn in (one for one in self.layers if isinstance(one, keras.layers.RNN)):
            for layer in compat.layers_of(rnn.cell) if self.calls[rnn] else ():
                self._loops[layer].append(rnn)

    @property
    def prefix(self) -> list[keras.Layer]:
        """The outermost layers that ran once, and to their end before any trainable weight."""
        once = {layer for layer in self._fixed if len(self.calls[layer]) == 1}
        return [one for one in self.layers if one in once and once.isdisjoint(self._callers[one])]

    def forget_calls(self) -> None:
        """Frees the layers' inputs and outputs."""
        self.calls.clear()
        self.outputs.clear()

    def adapters(self, families: Sequence[type[LayerAdapter]]) -> list[LayerAdapter]:
        """For the layers of a known family that do not assign their own weights."""
        served = ([f for f in families if f.serves(layer, self.positions)] for layer in self.layers)
        pairs = zip(served, self.layers, strict=True)
        found = (kinds[0](layer, self.positions) for kinds, layer in pairs if kinds)
        return [one for one in found if self.assigned.keys().isdisjoint(map(id, one.variables))]

    def sole(self, adapters: list[LayerAdapter]) -> list[LayerAdapter]:
        """Those that ran once, outside any traced loop, and alone read their weights; in order."""
        return sorted(
            filter(self._is_sole, adapters), key=lambda adapter: self.work_until[adapter.layer]
        )

    def repeated(self, adapters: list[LayerAdapter]) -> list[RepeatedAdapter]:
        """Of those that ran several times, or in one RNN's loop, and alone read their weights."""
        found = []
        for adapter in adapters:
            layer = adapter.layer
            loops = self._loops[layer]
            if adapter.variables and self.alone_reads(adapter) and not self._is_sole(adapter):
                is_plain = len(loops) == 1 and _has_stock_loop(loops[0])
                if is_plain and self._callers[layer] <= set(compat.layers_of(loops[0])):
                    found.append(RepeatedAdapter.of(adapter, loops[0]))
                elif not loops and all(_is_concrete(call.inputs) for call in self.calls[layer]):
                    found.append(RepeatedAdapter.of(adapter, None))
        return list(filter(None, found))

    def alone_reads(self, adapter: LayerAdapter) -> bool:
        """Whether its weights are read, and by itself alone. An RNN may read them for its cell."""
        own = {adapter.layer, *(self._loops[adapter.layer] if adapter.is_recurrent else ())}
        return all(set() < self._readers[id(v)] <= own for v in adapter.variables)

    def loop_around(self, layer: keras.Layer) -> keras.Layer | None:
        """The outermost RNN within whose cell it is."""
        return next(iter(self._loops[layer]), None)

    def ran_outside_loops(self, layer: keras.Layer) -> bool:
        """Whether none of its calls was within a traced loop or branch."""
        inputs = keras.tree.flatten([call.inputs for call in self.calls[layer]])
        return all(map(_is_concrete, filter(ops.is_tensor, inputs)))

    def start_of(self, adapter: LayerAdapter) -> float:
        """The work that is done before the layer first acts."""
        reads = [self.first_read[index] for index in adapter.indices]
        return min(reads) if reads else self.work_until[adapter.layer] - self.work_of[adapter.layer]

    def reader_of(self, layer: keras.Layer) -> keras.Layer | None:
        """A layer that ran once, on this one's very output; or None."""
        once = {other: calls[0].inputs for other, calls in self.calls.items() if len(calls) == 1}
        readers = (other for other, x in once.items() if x is self.outputs[layer])
        later = (other for other in readers if self.work_until[other] > self.work_until[layer])
        return next((other for other in later if len(compat.layers_of(other)) == 1), None)

    def _is_sole(self, adapter: LayerAdapter) -> bool:
        calls = self.calls[adapter.layer]
        is_once = len(calls) == 1 and not (self._loops[adapter.layer] or adapter.is_recurrent)
        return self.alone_reads(adapter) and is_once and _is_concrete(calls[0].inputs)

    def _note_read(self, variable: keras.Variable) -> None:
        if id(variable) in self.positions:
            self._readers[id(variable)].add(self._open[-1])
            self.first_read.setdefault(self.positions[id(variable)], self.work)

    def _traced(self, layer: keras.Layer, original: Callable[..., Tree]) -> Callable[..., Tree]:
        own = sum(math.prod(v.shape) for v in compat.own_parameters(layer))

        def call(*args: Any, **kwargs: Any) -> Tree:
            options = {name: v for name, v in kwargs.items() if name in ("training", "mask")}
            self.calls[layer].append(Call(args[0] if args else kwargs.get("inputs"), options))
            if not self._readers:
                self.early.add(layer)
            before, effects = self.work, (self._updates, len(self._scope.losses))
            self._callers[layer].add(self._open[-1])
            self._open.append(layer)
            outputs = original(*args, **kwargs)
            self._open.pop()
            if not self._readers and effects == (self._updates, len(self._scope.losses)):
                self._fixed.add(layer)
            self.outputs[layer] = outputs
            for output in filter(ops.is_tensor, keras.tree.flatten(outputs)):
                sides = [side or 1 for side in output.shape] or [1]
                self.activations += math.prod(sides)
                self.work += math.prod(sides) * (1 + own / sides[-1] / _PRODUCTS_PER_NUMBER)
            self.work_until[layer], self.work_of[layer] = self.work, self.work - before
            return outputs

        return call


def _is_concrete(x: Tensor) -> bool:
    # Neither backend lets a value out of a traced loop, and each says so in its own way.
    with contextlib.suppress(TypeError, NotImplementedError, ValueError):
        return bool(ops.convert_to_numpy(x).dtype != object)
    return False


def _has_stock_loop(rnn: keras.Layer) -> bool:
    return bool(type(rnn).inner_loop.__module__.startswith("keras."))


def convolves(layer: keras.Layer) -> bool:
    # Every convolution in Keras has this attribute, and there is no public base class.
    return hasattr(layer, "kernel_size")
