"""Traces one eager pass: each call of a layer, and each read or assignment of a variable."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree
from keras_es.network.adapters import FAMILIES
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.passes import PureNetwork, Scope, is_seed

# A processor does about this many multiplications of a matrix product while it moves one number.
_PRODUCTS_PER_NUMBER = 24


class Call(NamedTuple):
    inputs: Tensor
    options: dict[str, Tree]  # such as `training` and `mask`


class Tracer:
    def __init__(self, pure: PureNetwork, x: Tree) -> None:
        self.positions = {id(variable): index for index, variable in enumerate(pure.weights)}
        self.layers = compat.layers_of(pure.network)[1:]
        self.calls: dict[keras.Layer, list[Call]] = collections.defaultdict(list)
        self.outputs: dict[keras.Layer, Tree] = {}  # of its last call
        self.activations = 0  # how many numbers the layers put out
        self.work = 0.0  # a rough cost, in numbers moved
        self.work_until: dict[keras.Layer, float] = {}  # up to the end of its last call
        self.work_of: dict[keras.Layer, float] = {}  # in its last call
        self.first_read: dict[int, float] = {}  # the work done before a weight, by its position
        self.early: set[keras.Layer] = set()  # called before any trainable variable was read
        self._readers: dict[int, set[keras.Layer | None]] = collections.defaultdict(set)
        self._open: list[keras.Layer | None] = [None]
        # The variables that the pass assigned, by their `id`, each with the layer that did.
        self.assigned: dict[int, tuple[keras.Variable, keras.Layer]] = {}
        scope = Scope(self._note_read)

        def note_update(update: tuple[keras.Variable, Tensor]) -> None:
            if not is_seed(update[0]):
                self.assigned[id(update[0])] = update[0], self._open[-1] or pure.network
            Scope.add_update(scope, update)

        with overriding(scope, add_update=note_update), scope:
            self.predictions = pure.run(x, {layer: self._traced(layer) for layer in self.layers})

    def adapters(self) -> list[LayerAdapter]:
        """For the layers of a known family that do not assign their own weights."""
        served = ((f, layer) for layer in self.layers for f in FAMILIES)
        found = (f(layer, self.positions) for f, layer in served if f.serves(layer, self.positions))
        return [one for one in found if self.assigned.keys().isdisjoint(map(id, one.variables))]

    def sole(self, adapters: list[LayerAdapter]) -> list[LayerAdapter]:
        """Those that ran once, outside any traced loop, and alone read their weights; in order."""
        return sorted(
            filter(self._is_sole, adapters), key=lambda adapter: self.work_until[adapter.layer]
        )

    def reader_of(self, layer: keras.Layer) -> keras.Layer | None:
        """A layer that ran once, on this one's very output; or None."""
        once = {other: calls[0].inputs for other, calls in self.calls.items() if len(calls) == 1}
        readers = (other for other, x in once.items() if x is self.outputs[layer])
        later = (other for other in readers if self.work_until[other] > self.work_until[layer])
        return next((other for other in later if len(compat.layers_of(other)) == 1), None)

    def _is_sole(self, adapter: LayerAdapter) -> bool:
        calls = self.calls[adapter.layer]
        if len(calls) != 1 or any(
            self._readers[id(v)] != {adapter.layer} for v in adapter.variables
        ):
            return False
        # Neither backend lets a value out of a traced loop, and each says so in its own way.
        with contextlib.suppress(TypeError, NotImplementedError, ValueError):
            return bool(ops.convert_to_numpy(calls[0].inputs).dtype != object)
        return False

    def _note_read(self, variable: keras.Variable) -> None:
        if id(variable) in self.positions:
            self._readers[id(variable)].add(self._open[-1])
            self.first_read.setdefault(self.positions[id(variable)], self.work)

    def _traced(self, layer: keras.Layer) -> Callable[..., Tree]:
        original = layer.call
        own = sum(math.prod(v.shape) for v in compat.own_weights(layer))

        def call(*args: Any, **kwargs: Any) -> Tree:
            options = {name: v for name, v in kwargs.items() if name in ("training", "mask")}
            self.calls[layer].append(Call(args[0] if args else kwargs.get("inputs"), options))
            if not self._readers:
                self.early.add(layer)
            before = self.work
            self._open.append(layer)
            outputs = original(*args, **kwargs)
            self._open.pop()
            self.outputs[layer] = outputs
            for output in filter(ops.is_tensor, keras.tree.flatten(outputs)):
                sides = [side or 1 for side in output.shape] or [1]
                self.activations += math.prod(sides)
                self.work += math.prod(sides) * (1 + own / sides[-1] / _PRODUCTS_PER_NUMBER)
            self.work_until[layer], self.work_of[layer] = self.work, self.work - before
            return outputs

        return call


def convolves(layer: keras.Layer) -> bool:
    # Every convolution in Keras has this attribute, and there is no public base class.
    return hasattr(layer, "kernel_size")
