"""The recorder: it notes the calls of a pass, in the analysis and in every step."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, is_seed, overriding
from keras_es.graph.network import PureNetwork
from keras_es.rules.base import LayerRule
from keras_es.rules.cells import CellRule
from keras_es.rules.uses import WeightUses


class Call(NamedTuple):
    """One call of a layer, or of an operation between the layers of a Functional model."""

    operation: keras.Operation
    arguments: Tree  # a list of the positional arguments, and a dict of the keywords
    outputs: Tree
    within: tuple[keras.Operation, ...]  # the recorded operations around it, the outermost first
    span: range  # from its start to its end, on the tape's clock
    is_looped: bool  # whether it is in a traced loop or branch, which no value may leave
    seeds: Mapping[int, Tensor]  # the states of its random generators before it, by their `id`
    assigned: Mapping[int, Tensor]  # the values that it gave to variables, by their `id`
    pre_activation: Tensor | None  # if the layer has a rule and an activation
    moments: list[Tensor]  # the batch's mean and variance, if it is a BatchNorm that took them

    @property
    def x(self) -> Tree:
        """The first argument."""
        args, keywords = self.arguments
        return args[0] if args else keywords.get("inputs")

    @property
    def options(self) -> dict[str, Tree]:
        """The keywords `training` and `mask`, where they were given."""
        _, keywords = self.arguments
        return {name: value for name, value in keywords.items() if name in ("training", "mask")}

    @property
    def inputs(self) -> list[Tree]:
        """All arguments, in one flat list."""
        return keras.tree.flatten(self.arguments)

    def rerun(self, inputs: Mapping[int, Tensor], weights: Mapping[int, Tensor] = {}) -> Tree:
        """Calls the operation again, with the same random numbers, and returns its outputs.

        Args:
            inputs: Replacements for some arguments, by their index in `self.inputs`.
            weights: Values for some variables, by their `id`.
        """
        leaves = [inputs.get(index, leaf) for index, leaf in enumerate(self.inputs)]
        args, kwargs = keras.tree.pack_sequence_as(self.arguments, leaves)
        with Scope.of({**self.seeds, **weights}), compat.without_cudnn(self.operation):
            return self.operation(*args, **kwargs)

    def replay(self, *args: Tree, **options: Tree) -> Tree:
        """Stands in for the layer's `call`, in a later pass that gives it the same inputs."""
        # A later layer may share a generator, and must draw what it drew in the recorded pass.
        compat.get_stateless_scope().state_mapping.update(self.assigned)
        return trees.copied(self.outputs)  # a caller may change the containers


class _Internals(NamedTuple):
    """Lists that a layer's call fills with values that it does not return."""

    pre_activations: list[Tensor]
    moments: list[Tensor]


class Tape:
    """Records the calls of some operations in one pass.

    Args:
        pure: The network.
        operations: The operations to record.
        rules: The layers of these rules are recorded too, each with its pre-activation.
        uses: For each layer that is called many times, what gathers its calls, even in a loop.

    Attributes:
        calls: All recorded calls, in the order in which they end.
        calls_of: The same calls, by their operation.
        open: The recorded operations that are running at the moment, the outermost first.
        clock: A count that goes up as a recorded call starts, and as it ends.
    """

    def __init__(
        self,
        pure: PureNetwork,
        operations: Iterable[keras.Operation] = (),
        rules: Iterable[LayerRule] = (),
        uses: Mapping[keras.Layer, WeightUses] = {},
    ) -> None:
        self.calls: list[Call] = []
        self.calls_of: dict[keras.Operation, list[Call]] = collections.defaultdict(list)
        self.open: list[keras.Operation] = []
        self.clock = 0
        self.uses = uses
        self._pure = pure
        self._trace = backend.current_trace()
        with_rules = [rule.layer for rule in rules if not isinstance(rule, CellRule)]
        self._with_rules = set(with_rules)
        self._operations = list(dict.fromkeys([*operations, *with_rules]))

    def run(self, x: Tree) -> Tree:
        """Runs the network, and returns its predictions. Call it inside a scope."""
        calls = {}
        for operation in self._operations:
            original = self._pure.call_of(operation)
            calls[operation] = functools.partial(self._record_call, operation, original)
        return self._pure.run(x, {**calls, **self.uses})

    def _record_call(
        self,
        operation: keras.Operation,
        original: Callable[..., Tree],
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> Tree:
        seeds = read_seeds(operation)
        values = compat.get_stateless_scope().state_mapping
        values_before = dict(values)
        start = self._tick()
        with self._watching(operation) as internals:
            outputs = original(*args, **kwargs)
        call = Call(
            operation=operation,
            arguments=(list(args), kwargs),
            outputs=trees.copied(outputs),
            within=tuple(self.open),
            span=range(start, self._tick()),
            is_looped=backend.current_trace() != self._trace,
            seeds=seeds,
            assigned={key: new for key, new in values.items() if new is not values_before.get(key)},
            pre_activation=internals.pre_activations[0] if internals.pre_activations else None,
            moments=internals.moments,
        )
        self.calls.append(call)
        self.calls_of[operation].append(call)
        return outputs

    @contextlib.contextmanager
    def _watching(self, operation: keras.Operation) -> Iterator[_Internals]:
        """Lists the operation as `open`, and catches its pre-activation and its statistics."""
        internals = _Internals(pre_activations=[], moments=[])
        activation: Any = getattr(operation, "activation", None)

        def note_and_activate(z: Tensor) -> Tensor:
            internals.pre_activations.append(z)
            return activation(z)

        with contextlib.ExitStack() as stack:
            self.open.append(operation)
            stack.callback(self.open.pop)
            if operation in self._with_rules and activation not in (None, keras.activations.linear):
                stack.enter_context(overriding(operation, activation=note_and_activate))
            if isinstance(operation, keras.layers.BatchNormalization):
                stack.enter_context(compat.recording_moments(operation, internals.moments))
            yield internals

    def _tick(self) -> int:
        self.clock += 1
        return self.clock


def read_seeds(operation: keras.Operation) -> dict[int, Tensor]:
    """The current state of each of the operation's random generators, by the state's `id`."""
    states = [variable for variable in getattr(operation, "variables", ()) if is_seed(variable)]
    return {id(state): ops.convert_to_tensor(state.value) for state in states}
