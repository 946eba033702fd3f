"""The one recorder: it notes the calls of a pass, in the analysis and in every step."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree, compat, trees
from keras_es.core.compat import Scope, is_seed, overriding
from keras_es.graph.network import PureNetwork
from keras_es.rules.base import LayerRule, Uses
from keras_es.rules.cells import CellRule


class Call(NamedTuple):
    """Of a layer, or of an operation between the layers of a Functional model."""

    operation: keras.Operation
    arguments: Tree  # the positional ones, and the keywords
    outputs: Tree
    within: tuple[keras.Operation, ...]  # the recorded calls around it, the outermost first
    span: range  # of the tape's clock
    is_looped: bool  # whether it is in a traced loop or branch, which no value may leave
    seeds: Mapping[int, Tensor]  # the states that its random numbers came from, by their `id`
    assigned: Mapping[int, Tensor]  # the values that it gave to variables, likewise
    pre_activation: Tensor | None  # if it has a rule and an activation
    moments: list[Tensor]  # the batch's mean and variance, if it is a BatchNorm that took them

    @property
    def x(self) -> Tree:
        """Its first argument."""
        args, keywords = self.arguments
        return args[0] if args else keywords.get("inputs")

    @property
    def options(self) -> dict[str, Tree]:
        return {name: v for name, v in self.arguments[1].items() if name in ("training", "mask")}

    @property
    def inputs(self) -> list[Tree]:
        """All arguments, in one flat list."""
        return keras.tree.flatten(self.arguments)

    def rerun(self, inputs: Mapping[int, Tensor], weights: Mapping[int, Tensor] = {}) -> Tree:
        """The outputs with some of `inputs` replaced, and some variables, by their `id`."""
        leaves = [inputs.get(place, leaf) for place, leaf in enumerate(self.inputs)]
        args, kwargs = keras.tree.pack_sequence_as(self.arguments, leaves)
        with Scope.of({**self.seeds, **weights}), compat.without_cudnn(self.operation):
            return self.operation(*args, **kwargs)

    def replay(self, *args: Tree, **options: Tree) -> Tree:
        """Stands in for the layer's `call`, in a later pass that gives it the same inputs."""
        # A later layer may share a generator, and must draw what it drew in the recorded pass.
        compat.get_stateless_scope().state_mapping.update(self.assigned)
        return trees.copied(self.outputs)  # a caller may change the containers


class Tape:
    """Records the calls of some operations in one pass, in the order in which they end.

    Args:
        pure: The network.
        operations: Those to record.
        rules: Their layers are recorded too, each with its pre-activation.
        uses: For layers that are called many times. These gather those calls, even in a loop.
    """

    def __init__(
        self,
        pure: PureNetwork,
        operations: Iterable[keras.Operation] = (),
        rules: Iterable[LayerRule] = (),
        uses: Mapping[keras.Layer, Uses] = {},
    ) -> None:
        self.calls: list[Call] = []
        self.of = collections.defaultdict[keras.Operation, list[Call]](list)  # the same calls
        self.open: list[keras.Operation] = []
        self.clock = 0  # it ticks as a call starts, and as it ends
        self.uses, self._pure, self._trace = uses, pure, backend.current_trace()
        self._ruled = {rule.layer: rule for rule in rules if not isinstance(rule, CellRule)}
        self._operations = dict.fromkeys([*operations, *self._ruled])

    def run(self, x: Tree) -> Tree:
        """The predictions. Call it inside a scope."""
        calls = {
            operation: functools.partial(self._call, operation, self._pure.call_of(operation))
            for operation in self._operations
        }
        return self._pure.run(x, {**calls, **self.uses})

    def _call(
        self,
        operation: keras.Operation,
        original: Callable[..., Tree],
        /,
        *args: Tree,
        **kwargs: Tree,
    ) -> Tree:
        states = filter(is_seed, getattr(operation, "variables", ()))
        seeds = {id(state): ops.convert_to_tensor(state.value) for state in states}
        values = compat.get_stateless_scope().state_mapping
        before, start, noted, moments = dict(values), self._tick(), list[Tensor](), list[Tensor]()
        with contextlib.ExitStack() as stack:
            self.open.append(operation)
            stack.callback(self.open.pop)
            activation = getattr(operation, "activation", None)
            if operation in self._ruled and activation not in (None, keras.activations.linear):
                noting = functools.partial(_noting, activation, noted)
                stack.enter_context(overriding(operation, activation=noting))
            if isinstance(operation, keras.layers.BatchNormalization):
                stack.enter_context(compat.noting_moments(operation, moments))
            outputs = original(*args, **kwargs)
        call = Call(
            operation,
            (list(args), kwargs),
            trees.copied(outputs),
            tuple(self.open),
            range(start, self._tick()),
            backend.current_trace() != self._trace,
            seeds,
            {name: value for name, value in values.items() if value is not before.get(name)},
            noted[0] if noted else None,
            moments,
        )
        self.calls.append(call)
        self.of[operation].append(call)
        return outputs

    def _tick(self) -> int:
        self.clock += 1
        return self.clock


def _noting(activation: Callable[[Tensor], Tensor], noted: list[Tensor], z: Tensor) -> Tensor:
    noted.append(z)
    return activation(z)
