"""The one analysis: what may be done with a network's layers, from a pass on a real batch."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Mapping

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import Scope, is_seed, overriding
from keras_es.core.trees import agrees
from keras_es.graph.network import PureNetwork, merged
from keras_es.graph.records import LayerInfo, LayerRecord
from keras_es.graph.tape import Tape
from keras_es.graph.trials import Trials, rule_holds, step_size
from keras_es.rules import FAMILIES
from keras_es.rules.base import LayerRule, is_elementwise
from keras_es.rules.cells import CellRule
from keras_es.rules.dense import MatrixRule
from keras_es.rules.pooling import Followers

NO_ROWS = "its rows are not the examples"
MIXED = "its output reaches the predictions of other examples"
_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU)


class Analysis:
    """It records every call of the pass, and notes each read and assignment of a variable.

    Attributes:
        rules: Of the layers that have one which has been seen to hold.
        prefix: The layers whose outputs no trainable weight can change, and that may be reused.
        obstacles: Why a layer cannot be credited per example, where its kind could be.
        first_read: When each weight is first read, by its position, on the tape's clock.
        assigned: The variables that the pass assigns, by their `id`, each with the layer that does.
        ends: The layers whose units are probed, if any are. They never pool in a follower's place.
    """

    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self.pure, self.batch, self.trials = pure, batch, Trials(pure, batch)
        self.positions = {id(variable): index for index, variable in enumerate(pure.weights)}
        self.first_read: dict[int, int] = {}
        self.assigned: dict[int, tuple[keras.Variable, keras.Layer]] = {}
        self.ends: tuple[keras.Layer, ...] = ()
        self._readers = collections.defaultdict[int, set[keras.Operation]](set)
        self._effects: list[int] = []  # when a variable was assigned, or a loss was added
        within = compat.layers_of(pure.network)
        rules = list(filter(None, map(self._rule, pure.layers)))
        operations = itertools.chain(within, pure.layers, *map(compat.operations_of, within))
        self.tape = Tape(pure, operations, rules)
        self.predictions = self._recorded()
        self._loops = collections.defaultdict[keras.Layer, list[keras.Layer]](list)
        for rnn in (one for one in pure.layers if isinstance(one, layers.RNN)):
            for layer in compat.layers_of(rnn.cell) if self.tape.of[rnn] else ():
                self._loops[layer].append(rnn)

        rules = [rule for rule in rules if self.assigned.keys().isdisjoint(map(id, rule.variables))]
        prefix = self._prefix()
        unusable = self._unusable(rules, prefix)
        self.rules = [rule for rule in rules if rule.layer not in unusable]
        self.prefix = [layer for layer in prefix if layer not in unusable]
        shared = (rule.layer for rule in self.rules if not self._alone_reads(rule))
        self.obstacles = dict.fromkeys(shared, "something else reads its weights too") | unusable
        outside_rnns = (rule.layer for rule in self.rules if not self._loops[rule.layer])
        hidden = (layer for layer in outside_rnns if not self.runs_outside_loops(layer))
        self.obstacles |= dict.fromkeys(hidden, "the network takes a derivative or loops over it")
        with_heads = (layer for layer in pure.layers if getattr(layer, "has_heads", False))
        self.obstacles |= dict.fromkeys(with_heads, "each example meets all of its noise")

    @functools.cached_property
    def single(self) -> list[LayerInfo]:
        """The layers with a rule that run once, outside any loop, and alone read their weights."""
        first = min(self.first_read.values(), default=math.inf)
        return [
            LayerInfo(rule, shared_input=self.tape.of[rule.layer][0].span.start <= first)
            for rule in sorted(filter(self._is_single, self.rules), key=self.start_of)
        ]

    @property
    def layers(self) -> list[LayerInfo]:
        """Those, and the ones that run many times, in the order of their first calls."""
        return sorted([*self.single, *self._repeated[0]], key=lambda info: self.start_of(info.rule))

    def record(self, info: LayerInfo) -> LayerRecord:
        """The layer's record on this batch."""
        with self.trials.scope():
            return info.record(self._repeated[1][info.layer] if info.is_repeated else self.tape)

    def start_of(self, rule: LayerRule) -> int:
        """When the layer first acts."""
        reads = [self.first_read[index] for index in rule.indices]
        return min(reads) if reads else self.tape.of[rule.layer][0].span.start

    @functools.cached_property
    def activations(self) -> int:
        """How many numbers the layers put out."""
        calls = (call for layer in self.pure.layers for call in self.tape.of[layer])
        outputs = filter(ops.is_tensor, keras.tree.flatten([call.outputs for call in calls]))
        return sum(math.prod(side or 1 for side in output.shape) for output in outputs)

    def runs_outside_loops(self, layer: keras.Layer) -> bool:
        inputs = keras.tree.flatten([call.x for call in self.tape.of[layer]])
        return all(map(_is_concrete, filter(ops.is_tensor, inputs)))

    def followers(self, rules: Iterable[LayerRule]) -> dict[keras.Layer, Followers]:
        """The activations and the pooling that alone read each layer's output, if any do."""
        found = {rule.layer: self._following(rule) for rule in rules}
        chains = {layer: own.layers for layer, own in found.items()}
        return {layer: found[layer] for layer in self.read_only_by(chains)}

    def read_only_by(self, chains: Mapping[keras.Layer, list[keras.Layer]]) -> list[keras.Layer]:
        """The layers whose output reaches the predictions only through their chain of readers."""
        calls = {
            layer: [self.tape.of[one][0] for one in (layer, *chain)]
            for layer, chain in chains.items()
            if chain
        }
        if not calls or self.trials.are_sole_readers(calls.values()):
            return list(calls)
        return [layer for layer, own in calls.items() if self.trials.are_sole_readers([own])]

    def reader_of(self, layer: keras.Layer) -> keras.Layer | None:
        """A layer that runs once, on this one's very output; or None."""
        own = self.tape.of[layer][-1]
        later = (call for call in self.tape.calls if call.span.start > own.span.stop)
        readers = (call.operation for call in later if call.x is own.outputs)
        once = (
            one for one in readers if isinstance(one, keras.Layer) and len(self.tape.of[one]) == 1
        )
        return next((one for one in once if len(compat.layers_of(one)) == 1), None)

    def quantized(self) -> dict[int, float]:
        """The weights that a user's layer reads in steps, as binary ones; each with `step_size`."""
        sizes = {}
        for layer in compat.layers_of(self.pure.network):
            own = [v for v in compat.own_weights(layer) if id(v) in self.positions]
            if not type(layer).call.__module__.startswith("keras."):
                for call, variable in itertools.product(self.tape.of[layer][:1], own):
                    if not call.is_looped and (size := step_size(call, variable, own)):
                        sizes[self.positions[id(variable)]] = size
        return sizes

    def _rule(self, layer: keras.Layer) -> LayerRule | None:
        families = (family for family in FAMILIES if family.serves(layer, self.positions))
        return next((family(layer, self.positions) for family in families), None)

    def _recorded(self) -> Tree:
        tape, random_state = self.tape, self.trials.random_state

        def read(variable: keras.Variable) -> Tensor | None:
            if id(variable) in self.positions:
                self._readers[id(variable)].update(tape.open[-1:] or [self.pure.network])
                self.first_read.setdefault(self.positions[id(variable)], tape.clock)
            return random_state(variable)

        def assign(update: tuple[keras.Variable, Tensor]) -> None:
            if not is_seed(update[0]):
                self._effects.append(tape.clock)
                self.assigned[id(update[0])] = update[0], (tape.open or [self.pure.network])[-1]
            Scope.add_update(scope, update)

        def add_loss(loss: Tensor) -> None:
            self._effects.append(tape.clock)
            Scope.add_loss(scope, loss)

        with overriding(scope := Scope(read), add_update=assign, add_loss=add_loss), scope:
            return tape.run(self.batch.x)

    def _prefix(self) -> list[keras.Layer]:
        """The outermost layers that run once, with no side effect, before any trainable weight."""
        first = min(self.first_read.values(), default=math.inf)
        calls = (self.tape.of[one][0] for one in self.pure.layers if len(self.tape.of[one]) == 1)
        fixed = {
            call.operation: call.within
            for call in calls
            if call.span.stop <= first and not any(time in call.span for time in self._effects)
        }
        return [layer for layer, within in fixed.items() if fixed.keys().isdisjoint(within[-1:])]

    def _unusable(
        self, rules: list[LayerRule], prefix: list[keras.Layer]
    ) -> dict[keras.Layer, str]:
        """The layers, among these, that must run as they are; and why."""
        calls = self.tape.of
        around = {rule.layer: (self._loops[rule.layer] or [rule.layer])[0] for rule in rules}
        around |= {layer: layer for layer in prefix}
        around = {k: v for k, v in around.items() if calls[v] and self.runs_outside_loops(v)}
        differentiated = self.trials.differentiated(list(dict.fromkeys(around.values())))
        tried = [rule for rule in rules if around.get(rule.layer) is rule.layer]
        with_positions = [
            rule.layer
            for rule in tried
            if len(calls[rule.layer]) > 1
            or (isinstance(rule, MatrixRule) and ops.ndim(calls[rule.layer][0].outputs) > 2)
        ]
        reasons = {
            "the network takes small differences between its outputs": self.trials.differenced(
                [layer for layer in with_positions if layer not in differentiated]
            ),
            "the rule for its kind does not hold with its options": [
                rule.layer for rule in tried if not rule_holds(rule, calls[rule.layer][0])
            ],
            "the network takes a derivative through it": [
                layer for layer in around if around[layer] in differentiated
            ],
        }
        return {layer: reason for reason, found in reasons.items() for layer in found}

    def _alone_reads(self, rule: LayerRule) -> bool:
        """Whether its weights are read, and by itself alone. An RNN may read them for its cell."""
        own = {rule.layer, *(self._loops[rule.layer] if isinstance(rule, CellRule) else ())}
        return all(set() < self._readers[id(variable)] <= own for variable in rule.variables)

    def _is_single(self, rule: LayerRule) -> bool:
        calls = self.tape.of[rule.layer]
        is_once = len(calls) == 1 and not (self._loops[rule.layer] or isinstance(rule, CellRule))
        return is_once and self._alone_reads(rule) and _is_concrete(calls[0].x)

    def _as_repeated(self, rule: LayerRule) -> LayerInfo | None:
        """If the layer's calls are all outside any loop, or all in the stock loop of one RNN."""
        calls, loops = self.tape.of[rule.layer], self._loops[rule.layer]
        if self._is_single(rule) or rule.is_probed_on_weights(0) or not self._alone_reads(rule):
            return None
        if not loops:
            is_plain = all(_is_concrete(call.x) for call in calls)
            return LayerInfo(rule, is_repeated=True) if is_plain else None
        is_stock = len(loops) == 1 and type(loops[0]).inner_loop.__module__.startswith("keras.")
        is_plain = is_stock and all(loops[0] in call.within for call in calls)
        return LayerInfo(rule, is_repeated=True, loop=loops[0]) if is_plain else None

    @functools.cached_property
    def _repeated(self) -> tuple[list[LayerInfo], dict[keras.Layer, Tape]]:
        """The layers that are called many times and can be rerun; and the tape that each is on."""

        def recorded(*infos: LayerInfo) -> dict[keras.Layer, Tape]:
            tape = Tape(self.pure, uses={info.layer: info.uses() for info in infos})
            with contextlib.suppress(Exception):  # calls of unlike shapes do not stack
                with self.trials.scope():
                    tape.run(self.batch.x)
                    records = [info.record(tape) for info in infos]
                calls = merged(record.rerun(ops.zeros_like(record.z)) for record in records)
                if agrees(lambda: self.trials.run(calls), self.predictions):
                    return {r.info.layer: tape for r in records if r.z.shape[0] == self.batch.size}
            return {}

        infos = list(filter(None, map(self._as_repeated, self.rules)))
        tapes = recorded(*infos) if infos else {}
        for info in () if tapes or len(infos) == 1 else infos:
            tapes |= recorded(info)
        unlike = "its calls are not all on the same examples, in one shape"
        self.obstacles |= {info.layer: unlike for info in infos if info.layer not in tapes}
        return [info for info in infos if info.layer in tapes], tapes

    def _following(self, rule: LayerRule) -> Followers:
        activations, layer = list[keras.Layer](), rule.layer
        reader = self.reader_of(layer)
        while type(reader) in _ACTIVATIONS:
            activations.append(reader)
            reader = self.reader_of(reader)
        followers = Followers(tuple(activations))

        def activate(z: Tensor) -> Tensor:
            return followers.activate(rule.activate(z))

        width = self.tape.of[layer][0].outputs.shape[-1]
        if not is_elementwise(activate, width, layer.compute_dtype):
            return Followers()
        is_penalized = any(part.activity_regularizer for part in (layer, *activations))
        if is_penalized or layer in self.ends or not Followers.can_pool(reader):
            return followers
        wide = np.sinh(np.linspace(-8, 8, 1001, dtype="float32"))[:, None] / 10
        with Scope():
            rises = np.all(np.diff(ops.convert_to_numpy(activate(ops.array(wide))), axis=0) > -1e-6)
        return followers._replace(pool=reader) if rises else followers


def _is_concrete(x: Tensor) -> bool:
    # Neither backend lets a value out of a traced loop, and each says so in its own way.
    with contextlib.suppress(TypeError, NotImplementedError, ValueError):
        return bool(ops.convert_to_numpy(x).dtype != object)
    return False
