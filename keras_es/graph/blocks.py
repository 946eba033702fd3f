"""Cuts a network into blocks, by following the tensors of the analysed pass from call to call.

Credit runs back from a head through activations, normalisations, pooling and sums, and ends at a
kernel. A head stands on each tensor that has trainable weights behind it, and that something reads
which credit cannot pass.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.core.trees import agrees, finite_part
from keras_es.graph.analysis import Analysis
from keras_es.graph.tape import Call, Tape
from keras_es.rules import pooling
from keras_es.rules.base import LayerRule
from keras_es.rules.cells import CellRule
from keras_es.rules.normalization import BatchNormalizationRule, NormalizationRule
from keras_es.sampling import scales

_SAMPLE = 8  # examples show how large a layer's input is
_SMALL_MOVE = 2.0**-5  # which bfloat16 still tells from none
_FLAT_SHARE = 0.8  # of a step function's outputs ignore such a move, and half of ReLU's
_STEP_WIDTH = 5.0  # a step function is probed this many times as far as a smooth one

# From the credit on a call's output, and sigma, to the credit on one of its inputs.
ToInputs: TypeAlias = Callable[[Call, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """Each output depends on one unit, so one mirrored probe of all units credits each apart."""

    position: int | None  # among the call's inputs; None for the layer's own activation
    width: float = 1.0

    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor:
        return self.through(call, credit, self.response(call, sigma))

    def response(self, call: Call, sigma: Tensor) -> Tensor:
        """(f(x + s) - f(x - s)) / 2s."""
        x, function = self._function(call)
        size = sigma * self.width * scales.spread(x[:_SAMPLE])
        up, down = (ops.cast(function(x + ops.cast(s, x.dtype)), size.dtype) for s in (size, -size))
        return finite_part((up - down) * (0.5 / size))

    def through(self, call: Call, credit: Tensor, response: Tensor) -> Tensor:
        shape = self._function(call)[0].shape
        shared = [a for a in range(1, len(shape)) if shape[a] == 1 and credit.shape[a] != 1]
        credit *= response
        return ops.sum(credit, shared, keepdims=True) if shared else credit

    @classmethod
    def tried(cls, call: Call, position: int | None) -> "Elementwise | None":
        """None unless moving some units changes their outputs alone, as moving all would."""
        x, function = cls(position)._function(call)
        if ops.ndim(x) != ops.ndim(call.outputs):
            return None
        rng = np.random.default_rng(0)
        first, second = rng.standard_normal((2, *x.shape), "float32")
        moved = rng.random(x.shape, "float32") < 0.5

        def run(values: np.ndarray) -> np.ndarray:
            return _numbers(function(ops.cast(values, x.dtype)))

        with contextlib.suppress(Exception):  # it may take no such numbers
            before, after = run(first), run(second)
            mixed = run(np.where(moved, second, first))
            if np.allclose(mixed, np.where(moved, after, before), 1e-5, 1e-6, equal_nan=True):
                return cls(position, step_width(run, first))
        return None

    def _function(self, call: Call) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if (position := self.position) is None:
            return call.pre_activation, call.operation.activation
        return call.inputs[position], lambda x: call.rerun({position: x})


def _to_inputs(call: Call, position: int, rule: LayerRule | None) -> ToInputs | None:
    """The way back to one of an eager call's inputs, if any. None leads through a kernel."""
    if not ops.is_tensor(call.outputs):
        return None
    if position == 0 and isinstance(rule, NormalizationRule):
        return lambda call, credit, _: rule.holding(call.moments).to_inputs(
            ops.cast(call.x, credit.dtype), credit
        )
    if position == 0 and rule is not None:
        return None
    if position == 0 and pooling.can_unpool(call.operation):
        return lambda call, credit, _: pooling.unpooled(
            call.operation, credit, call.x, call.outputs
        )
    if position == 0 and _reshapes(call):
        return lambda call, credit, _: ops.reshape(credit, ops.shape(call.inputs[0]))
    return Elementwise.tried(call, position)


def step_width(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    """How many times sigma a probe should be: more, where small moves seldom change `function`."""
    moved = x + _SMALL_MOVE * np.random.default_rng(1).choice(np.array([-1, 1], x.dtype), x.shape)
    return probe_width(function(x), function(moved))


def probe_width(before: np.ndarray, after: np.ndarray) -> float:
    """The same, from a function's outputs around a small move."""
    return _STEP_WIDTH if np.mean(before == after) > _FLAT_SHARE else 1.0


def _reshapes(call: Call) -> bool:
    x = call.inputs[0]
    if x.shape == call.outputs.shape or np.prod(x.shape) != np.prod(call.outputs.shape):
        return False
    values = ops.cast(np.random.default_rng(0).standard_normal(x.shape, "float32"), x.dtype)
    return agrees(lambda: ops.ravel(call.rerun({0: values})), ops.ravel(values))


def _numbers(x: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(x, keras.config.floatx()))


class Place(NamedTuple):
    """Names a tensor of a pass."""

    call: int
    output: int | None = 0  # among the call's flattened outputs; None for its pre-activation

    def within(self, calls: Sequence[Call]) -> Tensor:
        call = calls[self.call]
        if self.output is None:
            return call.pre_activation
        return keras.tree.flatten(call.outputs)[self.output]


class Edge(NamedTuple):
    """Credit on `end` passes through that tensor's call to `start`."""

    start: Place
    end: Place
    to_inputs: ToInputs


class Learner(NamedTuple):
    """A call with trainable weights."""

    layer: keras.Layer
    indices: tuple[int, ...]
    places: list[Place]  # whose credit it learns from
    rule: LayerRule | None  # without one, its variables are perturbed whole

    def inputs(self, calls: Sequence[Call]) -> Tensor:
        assert self.rule is not None
        return self.rule.record(calls[self.places[0].call].inputs[0])

    def slopes(self, calls: Sequence[Call], credits: Mapping[Place, Tensor]) -> list[Tensor]:
        """Along its variables, by its rule."""
        assert self.rule is not None
        credit = ops.cast(credits[self.places[0]], self.layer.variable_dtype)
        x = self.inputs(calls)
        # Batch statistics spread a bad example over all, so leaving it out would be work in vain.
        if not any(call.moments for call in calls):
            x, credit = finite_part(x), finite_part(credit)
        return self.rule.holding(calls[self.places[0].call].moments).to_weights(x, credit)


class Blocks(NamedTuple):
    operations: list[keras.Operation]  # whose calls are recorded
    rules: list[LayerRule]  # of those that have one
    edges: list[Edge]  # in the order of the pass
    learners: list[Learner]
    heads: list[Place]
    logits: Place  # what the heads stand in for
    ending: list[int]  # the calls from there to the predictions

    def calls(self, tape: Tape) -> list[Call]:
        """Those that the places are in."""
        return _outermost(tape, self.operations)

    def nearest_end(self, place: Place) -> Place:
        """The first head whose credit reaches the place; or else the `logits`."""
        while place not in self.heads and place != self.logits:
            place = next(edge.end for edge in self.edges if edge.start == place)
        return place

    def random_responses(self, calls: Sequence[Call], sigma: Tensor) -> dict[Edge, Tensor]:
        """Of the calls that draw random numbers. XLA would draw others from the same seed."""
        return {
            edge: edge.to_inputs.response(calls[edge.end.call], sigma)
            for edge in self.edges
            if calls[edge.end.call].seeds and isinstance(edge.to_inputs, Elementwise)
        }

    def passed_back(
        self,
        calls: Sequence[Call],
        credits: Mapping[Place, Tensor],
        sigma: Tensor,
        responses: Mapping[Edge, Tensor],
    ) -> dict[Place, Tensor]:
        """The credit on every tensor of the blocks, from that on their ends."""
        credits = dict(credits)
        for edge in reversed(self.edges):
            call, to_inputs, credit = calls[edge.end.call], edge.to_inputs, credits[edge.end]
            if edge in responses and isinstance(to_inputs, Elementwise):
                credit = to_inputs.through(call, credit, responses[edge])
            else:
                credit = to_inputs(call, credit, sigma)
            credits[edge.start] = credits[edge.start] + credit if edge.start in credits else credit
        return credits

    def predictions(self, calls: Sequence[Call], logits: Tensor) -> Tensor:
        """What the network's last activations make of other logits."""
        x = ops.cast(logits, self.logits.within(calls).dtype)
        if self.logits.output is None:
            x = calls[self.logits.call].operation.activation(x)
        for index in self.ending:
            x = calls[index].rerun({0: x})
        return x


class NoBlocks(Exception):
    """The message says why the network has none."""


class BlockFinder:
    def __init__(self, analysis: Analysis) -> None:
        self._analysis, self._predictions = analysis, analysis.predictions
        self._operations = list(dict.fromkeys(self._within(analysis.pure.network)))
        self._rules = {
            rule.layer: rule
            for rule in analysis.rules
            if rule.layer in self._operations and not isinstance(rule, CellRule)
        }
        self.calls = [
            call if call.operation in self._rules else call._replace(pre_activation=None)
            for call in _outermost(analysis.tape, self._operations)
        ]
        self._made = [
            (Place(index, at), x)
            for index, call in enumerate(self.calls)
            for at, x in enumerate(keras.tree.flatten(call.outputs))
            if _is_float(x)
        ]
        self._edges: list[Edge] = []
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
        ends = self._stopped | (self._trained - {logits, *(edge.start for edge in self._edges)})
        if not (places := [place for place, _ in self._made if place in ends]):
            raise NoBlocks("no layer with trainable weights comes before its last")
        for place in places:
            if place.within(self.calls).shape[:1] != self._predictions.shape[:1]:
                name = self.calls[place.call].operation.name
                raise NoBlocks(f"the rows that {name} puts out are not the examples")
        rules = list(self._rules.values())
        return Blocks(self._operations, rules, self._edges, self._learners, places, logits, ending)

    def _within(self, model: keras.Layer) -> Iterator[keras.Operation]:
        """Its layers and operations. A layer that only groups others gives way to those."""
        for part in compat.operations_of(model):
            is_group = isinstance(part, keras.Model) or (
                isinstance(part, keras.Layer)
                and not type(part).__module__.startswith("keras.")
                and bool(part.trainable_variables)
                and not compat.own_weights(part)
                and all(map(self._analysis.runs_outside_loops, compat.operations_of(part)))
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
        rule, made = self._rule(call), [p for p, _ in self._made if p.call == index]
        for position, x in enumerate(call.inputs):
            if (start := self._place_of(x, index)) and start in self._trained:
                if made and (to_inputs := _to_inputs(call, position, rule)):
                    self._edge(start, Place(index), to_inputs)
                else:
                    self._stopped.add(start)
        if not (variables := getattr(call.operation, "trainable_variables", None)) or not made:
            return
        if (within := Place(index, None)) == logits:
            made = [within]
        elif call.pre_activation is not None:
            if to_inputs := Elementwise.tried(call, None):
                self._edge(within, Place(index), to_inputs)
                made = [within]
            else:
                rule = None
        indices = tuple(self._analysis.positions[id(variable)] for variable in variables)
        self._learners.append(
            Learner(call.operation, rule.indices if rule else indices, made, rule)
        )
        self._trained.update(made)

    def _edge(self, start: Place, end: Place, to_inputs: ToInputs) -> None:
        self._edges.append(Edge(start, end, to_inputs))
        self._trained.add(end)

    def _rule(self, call: Call) -> LayerRule | None:
        rule = self._rules.get(call.operation)
        if isinstance(rule, BatchNormalizationRule) and not call.moments:
            return None  # it runs on its moving averages
        return rule

    def _place_of(self, x: Tree, before: int) -> Place | None:
        """Keras casts a layer's input, so a tensor may arrive as a copy in another dtype."""
        latest = [pair for pair in reversed(self._made) if _is_float(x) and pair[0].call < before]
        same = (place for place, made in latest if made is x)
        copied = (place for place, made in latest if _is_cast(made, x))
        return next(same, None) or next(copied, None)

    def _check_weights(self) -> None:
        learnt = {index for learner in self._learners for index in learner.indices}
        for index in sorted(self._analysis.first_read.keys() - learnt):
            raise NoBlocks(
                f"{self._analysis.pure.weights[index].path} belongs to none of its layers"
            )


def _outermost(tape: Tape, operations: Collection[keras.Operation]) -> list[Call]:
    """A call within another is part of that one."""
    chosen = set(operations)
    return [
        call for call in tape.calls if call.operation in chosen and chosen.isdisjoint(call.within)
    ]


def _is_float(x: Tree) -> bool:
    return bool(ops.is_tensor(x) and keras.backend.is_float_dtype(x.dtype))


def _is_cast(original: Tensor, x: Tensor) -> bool:
    if original.dtype == x.dtype or original.shape != x.shape:
        return False
    a, b = (ops.convert_to_numpy(ops.cast(v, "float32")) for v in (ops.cast(original, x.dtype), x))
    return np.array_equal(a, b, equal_nan=True)
