"""Cuts a network into blocks, by following the tensors of one eager pass from call to call.

Credit runs back from a head through passages, and ends at a kernel. A head stands on each tensor
that has trainable weights behind it, and that something reads which credit cannot pass.
"""

from collections.abc import Collection, Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core import compat, noise
from keras_es.core.types import Tensor, Tree
from keras_es.network import passages
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.adapters.normalization import BatchNormalizationAdapter
from keras_es.network.blocks import Blocks, Learner, Link, Place
from keras_es.network.heads import Grid
from keras_es.network.passages import Elementwise, Passage
from keras_es.network.passes import PureNetwork, Scope
from keras_es.network.tape import Call, Tape
from keras_es.network.tracer import Tracer

# A finer grid lets a block learn more. But one far finer than the network's own last pooling
# teaches it what that pooling will discard.
_UNITS, _UNITS_OVER_LAST = (512, 2048), 4


class NoBlocks(Exception):
    """The message says why the network has none."""


class Finder:
    def __init__(
        self, pure: PureNetwork, x: Tree, tracer: Tracer, adapters: Collection[LayerAdapter]
    ) -> None:
        self._pure, self._tracer = pure, tracer
        self._adapters = {a.layer: a for a in adapters if not a.is_recurrent}
        self._operations = list(dict.fromkeys(self._within(pure.network)))
        self._activated = [
            layer
            for layer in self._adapters
            if getattr(layer, "activation", None) not in (None, keras.activations.linear)
        ]
        tape = Tape(self._operations, self._activated)
        with Scope(pure.random_state(noise.key_of(0))):
            self._predictions = pure.run(x, tape.recording())
        self.calls = tape.calls
        self._made = [
            (Place(index, at), x)
            for index, call in enumerate(self.calls)
            for at, x in enumerate(keras.tree.flatten(call.outputs))
            if _is_float(x)
        ]
        self._links: list[Link] = []
        self._learners: list[Learner] = []
        self._trained: set[Place] = set()  # credit on these would reach some weights
        self._stopped: set[Place] = set()  # read by a call that passes no credit to them

    def find(self) -> Blocks:
        """Raises `NoBlocks` where the network's form rules heads out."""
        if not ops.is_tensor(self._predictions) or ops.ndim(self._predictions) > 2:
            raise NoBlocks("a head gives one vector for each example, and the network does not")
        logits, ending = self._ending()
        with Scope():
            for index, call in enumerate(self.calls):
                if index not in ending:
                    self._visit(index, call, logits)
        self._check_weights()
        if logits not in self._trained:
            raise NoBlocks(
                "its last layers are frozen, or of a kind that passes no credit, so they could not "
                "follow what the heads teach the others"
            )
        ends = self._stopped | (self._trained - {logits, *(link.start for link in self._links)})
        if not (places := [place for place, _ in self._made if place in ends]):
            raise NoBlocks("no layer with trainable weights comes before its last")
        last = self._grid(places[-1], _UNITS[1]).units
        most = int(np.clip(_UNITS_OVER_LAST * last, *_UNITS))
        heads = {place: self._grid(place, most) for place in places}
        return Blocks(
            self._operations, self._activated, self._links, self._learners, heads, logits, ending
        )

    def _within(self, model: keras.Layer) -> Iterator[keras.Operation]:
        """Its layers and operations. A layer that only groups others gives way to those."""
        for part in compat.operations_of(model):
            is_group = isinstance(part, keras.Model) or (
                isinstance(part, keras.Layer)
                and not type(part).__module__.startswith("keras.")
                and bool(part.trainable_variables)
                and not compat.own_weights(part)
                and all(map(self._tracer.ran_outside_loops, compat.operations_of(part)))
            )
            yield from self._within(part) if is_group else [part]

    def _ending(self) -> tuple[Place, list[int]]:
        """Goes back from the predictions, past all that has no variables and keeps their number."""
        ending, place = list[int](), self._place_of(self._predictions, len(self.calls))
        if place is None:
            raise NoBlocks("its predictions are not the output of one of its layers")
        while not getattr((call := self.calls[place.call]).operation, "variables", None):
            start = self._place_of(call.inputs[0], place.call)
            is_alone = sum(map(ops.is_tensor, [*call.inputs, call.outputs])) == 2
            if not (start and is_alone and ops.size(call.inputs[0]) == ops.size(call.outputs)):
                break
            ending, place = [place.call, *ending], start
        return (place if call.pre_activation is None else Place(place.call, None)), ending

    def _visit(self, index: int, call: Call, logits: Place) -> None:
        adapter, made = self._adapter(call), [p for p, _ in self._made if p.call == index]
        for position, x in enumerate(call.inputs):
            if (start := self._place_of(x, index)) and start in self._trained:
                if made and (passage := passages.find(call, position, adapter)):
                    self._link(start, Place(index), passage)
                else:
                    self._stopped.add(start)
        if not (variables := getattr(call.operation, "trainable_variables", None)) or not made:
            return
        if (within := Place(index, None)) == logits:
            made = [within]
        elif call.pre_activation is not None:
            if passage := Elementwise.tried(call, None):
                self._link(within, Place(index), passage)
                made = [within]
            else:
                adapter = None
        indices = tuple(self._tracer.positions[id(variable)] for variable in variables)
        self._learners.append(
            Learner(call.operation, adapter.indices if adapter else indices, made, adapter)
        )
        self._trained.update(made)

    def _link(self, start: Place, end: Place, passage: Passage) -> None:
        self._links.append(Link(start, end, passage))
        self._trained.add(end)

    def _adapter(self, call: Call) -> LayerAdapter | None:
        adapter = self._adapters.get(call.operation)
        if isinstance(adapter, BatchNormalizationAdapter) and not call.moments:
            return None  # it runs on its moving averages
        return adapter

    def _place_of(self, x: Tree, before: int) -> Place | None:
        """Keras casts a layer's input, so a tensor may arrive as a copy in another dtype."""
        latest = [pair for pair in reversed(self._made) if _is_float(x) and pair[0].call < before]
        same = (place for place, made in latest if made is x)
        copied = (place for place, made in latest if _is_cast(made, x))
        return next(same, None) or next(copied, None)

    def _check_weights(self) -> None:
        learnt = {index for learner in self._learners for index in learner.indices}
        for index in sorted(self._tracer.first_read.keys() - learnt):
            raise NoBlocks(f"{self._pure.weights[index].path} belongs to none of its layers")

    def _grid(self, place: Place, most: int) -> Grid:
        x, call = place.within(self.calls), self.calls[place.call]
        if x.shape[:1] != self._predictions.shape[:1]:
            raise NoBlocks(f"the rows that {call.operation.name} puts out are not the examples")
        earlier = (one.operation for one in self.calls[place.call :: -1])
        formats = (one.data_format for one in earlier if hasattr(one, "data_format"))
        return Grid.over(tuple(x.shape[1:]), next(formats, None) == "channels_first", most)


def _is_float(x: Tree) -> bool:
    return bool(ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype))


def _is_cast(original: Tensor, x: Tensor) -> bool:
    if original.dtype == x.dtype or original.shape != x.shape:
        return False
    a, b = (ops.convert_to_numpy(ops.cast(v, "float32")) for v in (ops.cast(original, x.dtype), x))
    return np.array_equal(a, b, equal_nan=True)
