"""The analysis: what may be done with a network's layers, from a pass on a real batch."""

import collections
import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Tensor, compat
from keras_es.core.compat import Scope
from keras_es.graph.accesses import AccessLog
from keras_es.graph.network import PureNetwork
from keras_es.graph.quantized import find_quantized_weights
from keras_es.graph.records import LayerInfo, LayerRecord
from keras_es.graph.repeated import record_repeated_layers
from keras_es.graph.tape import Tape
from keras_es.graph.trials import Trials, rule_holds
from keras_es.rules.base import LayerRule, is_elementwise
from keras_es.rules.cells import CellRule
from keras_es.rules.dense import MatrixRule
from keras_es.rules.families import find_rule
from keras_es.rules.pooling import Followers

# Two obstacles that the strategies find for themselves.
ROWS_ARE_NOT_EXAMPLES = "its rows are not the examples"
MIXES_EXAMPLES = "its output reaches the predictions of other examples"

_ACTIVATIONS = (
    keras.layers.Activation,
    keras.layers.ReLU,
    keras.layers.LeakyReLU,
    keras.layers.ELU,
)


class _RepeatedLayer(NamedTuple):
    """A layer that a pass calls many times, and that can be rerun."""

    info: LayerInfo
    tape: Tape  # it has the layer's uses on the first batch


class Analysis:
    """Records every call of one pass and each use of a variable, and runs trials on that batch.

    Attributes:
        positions: The index of each trainable variable among the network's weights, by its `id`.
        trials: Runs further passes on the batch.
        tape: The calls of all layers, and of the operations between them.
        predictions: The network's outputs in that pass.
        first_read: When each weight is first read, on the tape's clock, by the weight's index.
        assigned: By its `id`, each variable that the pass assigns, with the layer that does.
        rules: The layers' rules, where one has been seen to hold.
        prefix: The layers whose outputs no trainable weight can change, and that may be reused.
        obstacles: Why a layer gets no gradient for each example, although its kind could.
        ends: The layers at whose units the score is probed, which the source sets. They never pool
            in a follower's place.
    """

    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self.pure = pure
        self.batch = batch
        self.trials = Trials(pure, batch)
        self.positions = {id(variable): index for index, variable in enumerate(pure.weights)}
        self.ends: tuple[keras.Layer, ...] = ()

        rules = self._find_rules()
        self.tape = Tape(pure, _list_operations(pure), rules)
        self._accesses = AccessLog(pure.network, self.tape, self.positions)
        self.predictions = self._accesses.run(batch.x, self.trials.random_state)
        self.first_read = self._accesses.first_read
        self.assigned = self._accesses.assigned
        self._rnns_around = self._find_rnns_around_layers()

        rules = [rule for rule in rules if not self._has_assigned_weights(rule)]
        prefix = self._find_prefix()
        unusable = self._find_unusable_layers(rules, prefix)
        self.rules = [rule for rule in rules if rule.layer not in unusable]
        self.prefix = [layer for layer in prefix if layer not in unusable]
        self.obstacles = self._find_obstacles(unusable)

    # The layers that a strategy can estimate by their rules.

    @functools.cached_property
    def single(self) -> list[LayerInfo]:
        """The layers with a rule that run once, outside any loop, and alone read their weights."""
        rules = [rule for rule in self.rules if self._is_single(rule)]
        infos = []
        for rule in sorted(rules, key=self.start_of):
            call = self.tape.calls_of[rule.layer][0]
            infos.append(
                LayerInfo(rule, has_fixed_input=call.span.start <= self._first_weight_time)
            )
        return infos

    @property
    def layers(self) -> list[LayerInfo]:
        """The `single` layers and the repeated ones, in the order in which they first act."""
        infos = self.single + [repeated.info for repeated in self._repeated.values()]
        return sorted(infos, key=lambda info: self.start_of(info.rule))

    def record(self, info: LayerInfo) -> LayerRecord:
        """The layer's record on the first batch."""
        with self.trials.scope():
            if info.is_repeated:
                return info.record(self._repeated[info.layer].tape)
            return info.record(self.tape)

    def start_of(self, rule: LayerRule) -> int:
        """When the layer first acts, on the tape's clock."""
        if not rule.indices:  # a BatchNorm without weights
            return self.tape.calls_of[rule.layer][0].span.start
        return min(self.first_read[index] for index in rule.indices)

    def runs_outside_loops(self, layer: keras.Layer) -> bool:
        """Whether the layer's inputs all had values, which they lack in a traced loop."""
        inputs = keras.tree.flatten([call.x for call in self.tape.calls_of[layer]])
        return all(is_concrete(x) for x in inputs if ops.is_tensor(x))

    # Who reads a layer's output.

    def reader_of(self, layer: keras.Layer) -> keras.Layer | None:
        """The first layer without sublayers that runs once, on this very output; or None."""
        source = self.tape.calls_of[layer][-1]
        for call in self.tape.calls:
            reader = call.operation
            if call.span.start <= source.span.stop or call.x is not source.outputs:
                continue
            runs_once = isinstance(reader, keras.Layer) and len(self.tape.calls_of[reader]) == 1
            if runs_once and len(compat.layers_of(reader)) == 1:
                return reader
        return None

    def find_layers_read_only_by(
        self, chains: Mapping[keras.Layer, list[keras.Layer]]
    ) -> list[keras.Layer]:
        """The layers whose output reaches the predictions only through their chain of readers.

        A layer with an empty chain is left out.
        """
        calls_by_layer = {}
        for layer, readers in chains.items():
            if readers:
                calls_by_layer[layer] = [self.tape.calls_of[link][0] for link in (layer, *readers)]
        if not calls_by_layer or self.trials.are_sole_readers(calls_by_layer.values()):
            return list(calls_by_layer)
        return [
            layer
            for layer, calls in calls_by_layer.items()
            if self.trials.are_sole_readers([calls])
        ]

    def find_followers(self, rules: Iterable[LayerRule]) -> dict[keras.Layer, Followers]:
        """The activations and the pooling that alone read each layer's output, where any do."""
        proposed = {rule.layer: self._propose_followers(rule) for rule in rules}
        chains = {layer: followers.layers for layer, followers in proposed.items()}
        return {layer: proposed[layer] for layer in self.find_layers_read_only_by(chains)}

    def _propose_followers(self, rule: LayerRule) -> Followers:
        """The activations and the pooling after a layer. Other layers may read its output too."""
        layer = rule.layer
        activations: list[keras.Layer] = []
        reader = self.reader_of(layer)
        while type(reader) in _ACTIVATIONS:
            activations.append(reader)
            reader = self.reader_of(reader)
        without_pool = Followers(tuple(activations))

        def activate(z: Tensor) -> Tensor:
            return without_pool.activate(rule.activate(z))

        width = self.tape.calls_of[layer][0].outputs.shape[-1]
        if not is_elementwise(activate, width, layer.compute_dtype):
            return Followers()
        # An activity regulariser must see all units, and not only each window's winner.
        is_penalized = any(link.activity_regularizer for link in (layer, *activations))
        if is_penalized or layer in self.ends or not Followers.can_pool(reader):
            return without_pool
        if not _never_falls(activate):
            return without_pool
        return Followers(tuple(activations), pool=reader)

    # What sizes the step and its noise.

    @functools.cached_property
    def activations(self) -> int:
        """How many numbers the layers put out on the first batch. An unknown side counts as 1."""
        count = 0
        for layer in self.pure.layers:
            for output in keras.tree.flatten([call.outputs for call in self.tape.calls_of[layer]]):
                if ops.is_tensor(output):
                    count += math.prod(side or 1 for side in output.shape)
        return count

    def find_quantized_weights(self) -> dict[int, float]:
        """The size of noise for each weight that a user's layer reads in steps, by its index."""
        return find_quantized_weights(self.pure, self.tape, self.positions)

    # The stages of `__init__`.

    def _find_rules(self) -> list[LayerRule]:
        rules = [find_rule(layer, self.positions) for layer in self.pure.layers]
        return [rule for rule in rules if rule is not None]

    def _find_rnns_around_layers(self) -> dict[keras.Layer, list[keras.Layer]]:
        """For any layer, the RNNs that have run, and whose cell it is or is part of."""
        rnns_around = collections.defaultdict(list)
        for rnn in self.pure.layers:
            if isinstance(rnn, keras.layers.RNN) and self.tape.calls_of[rnn]:
                for layer in compat.layers_of(rnn.cell):
                    rnns_around[layer].append(rnn)
        return rnns_around

    def _has_assigned_weights(self, rule: LayerRule) -> bool:
        """Whether the pass assigns any of the layer's weights, as spectral normalisation does."""
        return any(id(weight) in self.assigned for weight in rule.variables)

    @property
    def _first_weight_time(self) -> float:
        """When a trainable weight is first read, on the tape's clock."""
        return min(self.first_read.values(), default=math.inf)

    def _find_prefix(self) -> list[keras.Layer]:
        """The outermost layers that run once, with no side effect, before any trainable weight."""
        first_weight_time = self._first_weight_time
        fixed_calls = {}
        for layer in self.pure.layers:
            if len(self.tape.calls_of[layer]) != 1:
                continue
            (call,) = self.tape.calls_of[layer]
            has_side_effect = any(time in call.span for time in self._accesses.side_effect_times)
            if call.span.stop <= first_weight_time and not has_side_effect:
                fixed_calls[layer] = call
        outermost = []
        for layer, call in fixed_calls.items():
            if not call.within or call.within[-1] not in fixed_calls:
                outermost.append(layer)
        return outermost

    def _find_unusable_layers(
        self, rules: list[LayerRule], prefix: list[keras.Layer]
    ) -> dict[keras.Layer, str]:
        """The layers of `rules` and of `prefix` that must run as they are, each with the reason."""
        tried_as = self._choose_layers_to_try(rules, prefix)
        distinct = list(dict.fromkeys(tried_as.values()))
        differentiated = self.trials.find_differentiated_layers(distinct)
        direct_rules = [rule for rule in rules if tried_as.get(rule.layer) is rule.layer]
        with_positions = [
            rule.layer
            for rule in direct_rules
            if self._has_many_positions(rule) and rule.layer not in differentiated
        ]

        reasons = {}  # where several apply, the last is given
        for layer in self.trials.find_finite_differences(with_positions):
            reasons[layer] = "the network takes small differences between its outputs"
        for rule in direct_rules:
            if not rule_holds(rule, self.tape.calls_of[rule.layer][0]):
                reasons[rule.layer] = "the rule for its kind does not hold with its options"
        for layer, tried in tried_as.items():
            if tried in differentiated:
                reasons[layer] = "the network takes a derivative through it"
        return reasons

    def _choose_layers_to_try(
        self, rules: list[LayerRule], prefix: list[keras.Layer]
    ) -> dict[keras.Layer, keras.Layer]:
        """For each layer, the one whose calls a trial replays: the RNN around it, or else itself.

        A layer is left out if that one never ran, or ran in a traced loop.
        """
        tried_as = {}
        for rule in rules:
            rnns = self._rnns_around[rule.layer]
            tried_as[rule.layer] = rnns[0] if rnns else rule.layer
        for layer in prefix:
            tried_as[layer] = layer
        return {
            layer: tried
            for layer, tried in tried_as.items()
            if self.tape.calls_of[tried] and self.runs_outside_loops(tried)
        }

    def _has_many_positions(self, rule: LayerRule) -> bool:
        """Whether the layer is called many times, or is a matrix that is applied to a sequence."""
        calls = self.tape.calls_of[rule.layer]
        return len(calls) > 1 or (isinstance(rule, MatrixRule) and ops.ndim(calls[0].outputs) > 2)

    def _find_obstacles(self, unusable: dict[keras.Layer, str]) -> dict[keras.Layer, str]:
        obstacles = dict(unusable)  # where several apply, the last is given
        for rule in self.rules:
            if not self._is_sole_reader(rule):
                obstacles[rule.layer] = "something else reads its weights too"
            if not self._rnns_around[rule.layer] and not self.runs_outside_loops(rule.layer):
                obstacles[rule.layer] = "the network takes a derivative or loops over it"
        for layer in self.pure.layers:
            if getattr(layer, "has_heads", False):  # a second factor of LoRA
                obstacles[layer] = "each example meets all of its noise"
        return obstacles

    # Single and repeated layers.

    def _is_sole_reader(self, rule: LayerRule) -> bool:
        """Whether each of the layer's weights is read, and by no other layer. Tied weights fail."""
        allowed = {rule.layer}
        if isinstance(rule, CellRule):
            allowed.update(self._rnns_around[rule.layer])  # an RNN reads its cell's weights
        readers_by_weight = [self._accesses.readers[id(weight)] for weight in rule.variables]
        return all(readers and readers.issubset(allowed) for readers in readers_by_weight)

    def _is_single(self, rule: LayerRule) -> bool:
        calls = self.tape.calls_of[rule.layer]
        if len(calls) != 1 or self._rnns_around[rule.layer] or isinstance(rule, CellRule):
            return False
        return self._is_sole_reader(rule) and is_concrete(calls[0].x)

    def _describe_as_repeated(self, rule: LayerRule) -> LayerInfo | None:
        """None, unless the layer's calls are all outside loops, or all in one RNN's stock loop."""
        has_no_probes_on_units = rule.is_probed_on_weights(units=0)
        if self._is_single(rule) or has_no_probes_on_units or not self._is_sole_reader(rule):
            return None
        calls = self.tape.calls_of[rule.layer]
        rnns = self._rnns_around[rule.layer]
        if not rnns and all(is_concrete(call.x) for call in calls):
            return LayerInfo(rule, is_repeated=True)
        if len(rnns) == 1:
            (rnn,) = rnns
            has_stock_loop = type(rnn).inner_loop.__module__.startswith("keras.")
            if has_stock_loop and all(rnn in call.within for call in calls):
                return LayerInfo(rule, is_repeated=True, loop=rnn)
        return None

    @functools.cached_property
    def _repeated(self) -> dict[keras.Layer, _RepeatedLayer]:
        """The layers that are called many times and can be rerun. The others get an obstacle."""
        described = [self._describe_as_repeated(rule) for rule in self.rules]
        infos = [info for info in described if info is not None]
        tapes = record_repeated_layers(infos, self.pure, self.batch, self.trials, self.predictions)
        repeated = {}
        for info in infos:
            if info.layer in tapes:
                repeated[info.layer] = _RepeatedLayer(info, tapes[info.layer])
            else:
                reason = "its calls are not all on the same examples, in one shape"
                self.obstacles[info.layer] = reason
        return repeated


def _list_operations(pure: PureNetwork) -> list[keras.Operation]:
    """The network, its layers at any depth, and the operations between them. Some come twice."""
    layers = compat.layers_of(pure.network)
    operations = [*layers, *pure.layers]
    for layer in layers:
        operations.extend(compat.operations_of(layer))
    return operations


def _never_falls(activate: Callable[[Tensor], Tensor]) -> bool:
    """Whether an activation is monotonic, on points from -149 to 149 that are densest near zero."""
    z = np.sinh(np.linspace(-8, 8, 1001, dtype="float32"))[:, None] / 10
    with Scope():
        outputs = ops.convert_to_numpy(activate(ops.array(z)))
    return bool(np.all(np.diff(outputs, axis=0) > -1e-6))


def is_concrete(x: Tensor) -> bool:
    """Whether the tensor has a value, and is not just a node of a trace."""
    # Neither backend lets a value out of a traced loop, and each says so in its own way.
    with contextlib.suppress(TypeError, NotImplementedError, ValueError):
        return bool(ops.convert_to_numpy(x).dtype != object)
    return False
