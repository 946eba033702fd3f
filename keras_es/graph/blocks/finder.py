"""Finds a network's blocks, by following the tensors of the analysed pass from call to call."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import NOTHING, Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees
from keras_es.graph.analysis import Analysis
from keras_es.graph.blocks.activations import Elementwise
from keras_es.graph.blocks.backward import (
    Blocks,
    Edge,
    Learner,
    Place,
    WayBack,
    find_outermost_calls,
)
from keras_es.graph.records import LayerRecord
from keras_es.graph.tape import Call
from keras_es.rules import pooling
from keras_es.rules.base import LayerRule
from keras_es.rules.cells import CellRule
from keras_es.rules.normalization import BatchNormalizationRule, NormalizationRule
from keras_es.rules.pooling import Followers


def find_normalizations(
    analysis: Analysis,
    records: Iterable[LayerRecord],
    normalizations: Iterable[LayerRecord],
    followers: Mapping[keras.Layer, Followers] = NOTHING,
) -> dict[LayerRecord, LayerRecord]:
    """For each of the `records` whose output only one of the `normalizations` reads, that one.

    A layer's `followers`, which are activations and pooling, may stand between the two.
    """
    candidates = {record.info.layer: record for record in normalizations}
    records_by_layer = {record.info.layer: record for record in records}
    chains = {}
    for layer in records_by_layer:
        between = followers.get(layer, Followers()).layers
        reader = analysis.reader_of([layer, *between][-1])
        if reader in candidates:
            chains[layer] = [*between, reader]
    found = {}
    for layer in analysis.find_layers_read_only_by(chains):
        found[records_by_layer[layer]] = candidates[chains[layer][-1]]
    return found


class NoBlocks(Exception):
    """The message says why the network cannot be cut into blocks."""


class _Ending(NamedTuple):
    logits: Place
    calls: list[int]  # the indices of the calls from there to the predictions


class BlockFinder:
    """Cuts a whole network into blocks.

    A gradient passes back through activations, normalisations, pooling and sums, and ends at a
    kernel. So a head stands on each tensor that has trainable weights behind it, and that is read
    by something which a gradient cannot pass.

    Attributes:
        calls: Those of the analysed pass that the blocks' places refer to.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis
        self._predictions = analysis.predictions
        self._operations = list(dict.fromkeys(self._list_operations(analysis.pure.network)))
        self._rules = {}
        for rule in analysis.rules:
            if rule.layer in self._operations and not isinstance(rule, CellRule):
                self._rules[rule.layer] = rule

        self.calls = []
        for call in find_outermost_calls(analysis.tape, self._operations):
            if call.operation not in self._rules:
                call = call._replace(pre_activation=None)
            self.calls.append(call)

        self._outputs: dict[Place, Tensor] = {}  # every float tensor that a call puts out
        for call_index, call in enumerate(self.calls):
            for output_index, output in enumerate(keras.tree.flatten(call.outputs)):
                if _is_float(output):
                    self._outputs[Place(call_index, output_index)] = output

        self._edges: list[Edge] = []
        self._learners: list[Learner] = []
        self._trained: set[Place] = set()  # a gradient at these would reach some weights
        self._stopped: set[Place] = set()  # these are read by a call that passes no gradient back

    def find(self) -> Blocks:
        """Raises `NoBlocks` where the network's form rules heads out."""
        if not ops.is_tensor(self._predictions) or ops.ndim(self._predictions) > 2:
            raise NoBlocks("a head gives one vector for each example, and the network does not")
        ending = self._find_ending()
        with Scope():
            for index in range(len(self.calls)):
                if index not in ending.calls:
                    self._add_edges(index)
                    self._add_learner(index, ending.logits)
        self._check_weights()
        if ending.logits not in self._trained:
            raise NoBlocks(
                "its last layers are frozen, or of a kind that passes no credit, so they could not "
                "follow what the heads teach the others"
            )
        return Blocks(
            operations=self._operations,
            rules=list(self._rules.values()),
            edges=self._edges,
            learners=self._learners,
            heads=self._place_heads(ending.logits),
            logits=ending.logits,
            ending=ending.calls,
        )

    def _list_operations(self, model: keras.Layer) -> Iterator[keras.Operation]:
        """The model's layers and operations. A layer that only groups others gives way to those."""
        for operation in compat.operations_of(model):
            if self._is_group(operation):
                yield from self._list_operations(operation)
            else:
                yield operation

    def _is_group(self, operation: keras.Operation) -> bool:
        """Whether it is a model, or a user's layer whose weights all belong to layers within it."""
        if isinstance(operation, keras.Model):
            return True
        if not isinstance(operation, keras.Layer):
            return False
        if type(operation).__module__.startswith("keras."):
            return False
        if not operation.trainable_variables or compat.own_weights(operation):
            return False
        parts = compat.operations_of(operation)
        return all(self._analysis.runs_outside_loops(part) for part in parts)

    def _find_ending(self) -> _Ending:
        """Goes back from the predictions, past all that has no variables and keeps their number."""
        place = self._find_place(self._predictions, before=len(self.calls))
        if place is None:
            raise NoBlocks("its predictions are not the output of one of its layers")
        passed: list[int] = []
        while True:
            call = self.calls[place.call]
            if getattr(call.operation, "variables", None):
                break
            start = self._find_place(call.inputs[0], before=place.call)
            if start is None or not _maps_one_tensor_to_as_many_numbers(call):
                break
            passed.insert(0, place.call)
            place = start
        if call.pre_activation is not None:
            place = Place(place.call, None)
        return _Ending(place, passed)

    def _add_edges(self, index: int) -> None:
        """Joins a call to each input that has trainable weights behind it, or notes a stop."""
        call = self.calls[index]
        has_outputs = bool(self._places_made_by(index))
        for position, x in enumerate(call.inputs):
            start = self._find_place(x, before=index)
            if start is None or start not in self._trained:
                continue
            way_back = None
            if has_outputs:
                way_back = _find_way_back(call, position, self._rule_of(call))
            if way_back:
                self._add_edge(start, Place(index), way_back)
            else:
                self._stopped.add(start)

    def _add_learner(self, index: int, logits: Place) -> None:
        """Notes a call that has trainable weights, with the places that it learns from."""
        call = self.calls[index]
        variables = getattr(call.operation, "trainable_variables", None)
        places = self._places_made_by(index)
        if not variables or not places:
            return
        rule = self._rule_of(call)
        pre_activation = Place(index, None)
        if pre_activation == logits:
            places = [pre_activation]
        elif call.pre_activation is not None:
            activation = Elementwise.find(call, None)
            if activation:
                self._add_edge(pre_activation, Place(index), activation)
                places = [pre_activation]
            else:
                rule = None
        if rule:
            indices = rule.indices
        else:
            indices = tuple(self._analysis.positions[id(variable)] for variable in variables)
        self._learners.append(Learner(call.operation, indices, places, rule))
        self._trained.update(places)

    def _add_edge(self, start: Place, end: Place, way_back: WayBack) -> None:
        self._edges.append(Edge(start, end, way_back))
        self._trained.add(end)

    def _place_heads(self, logits: Place) -> list[Place]:
        """The tensors that need a gradient, and would get none or only a part of it."""
        supplied = {edge.start for edge in self._edges} | {logits}
        ends = self._stopped | (self._trained - supplied)
        heads = [place for place in self._outputs if place in ends]
        if not heads:
            raise NoBlocks("no layer with trainable weights comes before its last")
        for place in heads:
            if place.tensor_in(self.calls).shape[:1] != self._predictions.shape[:1]:
                name = self.calls[place.call].operation.name
                raise NoBlocks(f"the rows that {name} puts out are not the examples")
        return heads

    def _rule_of(self, call: Call) -> LayerRule | None:
        rule = self._rules.get(call.operation)
        if isinstance(rule, BatchNormalizationRule) and not call.moments:
            return None  # it runs on its moving averages
        return rule

    def _places_made_by(self, index: int) -> list[Place]:
        return [place for place in self._outputs if place.call == index]

    def _find_place(self, x: Tree, before: int) -> Place | None:
        """Where `x` was made, among the calls whose index is below `before`."""
        if not _is_float(x):
            return None
        latest_first = [place for place in reversed(self._outputs) if place.call < before]
        for place in latest_first:
            if self._outputs[place] is x:
                return place
        # Keras casts a layer's input, so a tensor may arrive as a copy in another dtype.
        for place in latest_first:
            if _is_cast(self._outputs[place], x):
                return place
        return None

    def _check_weights(self) -> None:
        unlearnt = set(self._analysis.first_read)
        for learner in self._learners:
            unlearnt -= set(learner.indices)
        if unlearnt:
            path = self._analysis.pure.weights[min(unlearnt)].path
            raise NoBlocks(f"{path} belongs to none of its layers")


def _find_way_back(call: Call, position: int, rule: LayerRule | None) -> WayBack | None:
    """How a gradient gets to one of an eager call's inputs. None leads through a kernel."""
    if not ops.is_tensor(call.outputs):
        return None
    if position == 0:
        if isinstance(rule, NormalizationRule):
            return functools.partial(_back_through_normalization, rule)
        if rule is not None:
            return None
        if pooling.can_unpool(call.operation):
            return _back_through_pooling
        if _only_reshapes(call):
            return _back_through_reshape
    return Elementwise.find(call, position)


def _back_through_normalization(
    rule: NormalizationRule, call: Call, gradient: Tensor, sigma: Tensor
) -> Tensor:
    x = ops.cast(call.x, gradient.dtype)
    return rule.with_statistics(call.moments).input_gradient(x, gradient)


def _back_through_pooling(call: Call, gradient: Tensor, sigma: Tensor) -> Tensor:
    return pooling.unpool(call.operation, gradient, call.x, call.outputs)


def _back_through_reshape(call: Call, gradient: Tensor, sigma: Tensor) -> Tensor:
    return ops.reshape(gradient, ops.shape(call.inputs[0]))


def _only_reshapes(call: Call) -> bool:
    x = call.inputs[0]
    if x.shape == call.outputs.shape or np.prod(x.shape) != np.prod(call.outputs.shape):
        return False
    values = ops.cast(np.random.default_rng(0).standard_normal(x.shape, "float32"), x.dtype)
    return agrees(lambda: ops.ravel(call.rerun({0: values})), ops.ravel(values))


def _maps_one_tensor_to_as_many_numbers(call: Call) -> bool:
    tensors = [value for value in (*call.inputs, call.outputs) if ops.is_tensor(value)]
    return len(tensors) == 2 and bool(ops.size(call.inputs[0]) == ops.size(call.outputs))


def _is_float(x: Tree) -> bool:
    return bool(ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype))


def _is_cast(original: Tensor, x: Tensor) -> bool:
    """Whether `x` is the `original` in another dtype."""
    if original.dtype == x.dtype or original.shape != x.shape:
        return False
    expected = ops.convert_to_numpy(ops.cast(ops.cast(original, x.dtype), "float32"))
    actual = ops.convert_to_numpy(ops.cast(x, "float32"))
    return np.array_equal(expected, actual, equal_nan=True)
