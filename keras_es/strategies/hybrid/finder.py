"""Finds a network's hard parts on the first batch.

A trace shows where a weight acts on the predictions across an operation with steps. Where a
derivative runs beside those steps, a trial on random numbers shows whether it is of any use.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es import layers
from keras_es.backends import backend
from keras_es.backends.paths import Paths, join_paths
from keras_es.core import Batch, Tensor, Tree, compat, trees
from keras_es.core.compat import Scope
from keras_es.graph.analysis import is_concrete
from keras_es.graph.network import PureNetwork
from keras_es.graph.tape import Call, Tape
from keras_es.graph.trials import Trials, draw_weights
from keras_es.sampling import noise
from keras_es.smoothing.blocks import Draw, choose_draw, draw_at_scales, find_blocks
from keras_es.smoothing.floats import is_float_tensor, list_floats, replace_floats, to_float32_array
from keras_es.smoothing.function import NoiseStreams
from keras_es.smoothing.jacobian import WEIGHT_WIDTH_FACTOR, Probing
from keras_es.strategies.hybrid.own_code import (
    Activation,
    HardCode,
    HardPart,
    HardParts,
    Operation,
    OwnCode,
    Sink,
    Values,
    ranks_of,
)

# A derivative is kept if it explains this share of a wide difference. That of a ReLU explains
# nearly all, and that of a rounded kernel, which only its scale has, next to nothing.
_LEAST_EXPLAINED = 0.15
_TRIAL_WIDTH = 0.5
_TRIALS = 3
_MOST_NUMBERS = 2**23  # in the probes that run side by side


class _Recorded(NamedTuple):
    """One call of some own code, on the first batch."""

    code: OwnCode
    values: Values
    inner_calls: list[Operation]  # in their order


class HardPartFinder:
    """`width` and `pairs` are the strategy's. Under `runs_eagerly`, no probes are vectorised."""

    def __init__(
        self, pure: PureNetwork, batch: Batch, width: float, pairs: int, runs_eagerly: bool
    ) -> None:
        self._pure = pure
        self._batch = batch
        self._width = width
        self._pairs = pairs
        self._runs_eagerly = runs_eagerly
        self._trials = Trials(pure, batch)
        self._rng = np.random.default_rng(0)
        network_and_layers = compat.layers_of(pure.network)
        self._activations = _list_activations(network_and_layers)
        self._operations: list[Operation] = [*network_and_layers, *self._activations]
        self._found = HardParts(self._activations)

        # What `_trace_network` finds out.
        self._in_own_loop: set[Operation] = set()  # called in a loop of the layer around them
        self._moved_arguments: dict[Operation, set[int]] = collections.defaultdict(set)
        self._has_moved_results: set[Operation] = set()

    def find(self) -> HardParts:
        """Looks at the inner layers first. The gradients that they get then count for the outer."""
        self._trace_network()
        tape = Tape(self._pure, self._operations)
        with self._trials.scope(), self._found.installing_activations():
            tape.run(self._batch.x)
        seen = set()
        for call in tape.calls:
            ranks = ranks_of(call.arguments)
            if (call.operation, ranks) in seen or _is_known_to_be_smooth(call.operation):
                continue
            seen.add((call.operation, ranks))
            # A shared layer is examined as it is, without the gradients of its other calls.
            by_ranks = self._found.by_operation.pop(call.operation, {})
            with self._trials.scope(), self._found.smoothing(NoiseStreams(noise.key_of(0))):
                hard_code = self._examine(call, tape)
            if hard_code.parts:
                by_ranks[ranks] = hard_code
            if by_ranks:
                self._found.by_operation[call.operation] = by_ranks
        return self._found

    def _trace_network(self) -> None:
        """Notes which calls are in loops, and which tensors depend on a trainable weight."""
        traced_calls: list[Call] = []

        def list_tensors(weights: list[Tensor]) -> list[Tensor]:
            tape = Tape(self._pure, self._operations)
            scope = self._pure.scope(list(weights), buffers, self._trials.random_state)
            with scope, self._found.installing_activations():
                tape.run(self._batch.x)
            traced_calls[:] = tape.calls
            tensors = []
            for call in tape.calls:
                if not call.is_looped:
                    tensors += list_floats([call.arguments, call.outputs])
            return tensors

        weights, buffers = backend.read((self._pure.weights, self._pure.buffers))
        paths = iter(backend.trace_paths(list_tensors, weights))
        looped = {call.operation for call in traced_calls if call.is_looped}
        for call in traced_calls:
            # No value can leave a loop, so all within one is taken to depend on the weights.
            for index, _ in enumerate(list_floats(call.arguments)):
                if call.is_looped or next(paths).connected:
                    self._moved_arguments[call.operation].add(index)
            for _ in list_floats(call.outputs):
                if call.is_looped or next(paths).connected:
                    self._has_moved_results.add(call.operation)
            if call.is_looped and call.within[-1] not in looped:
                self._in_own_loop.add(call.operation)

    def _examine(self, call: Call, tape: Tape) -> HardCode:
        """Cuts the code at its inner calls, but for those that hand a choice on as integers."""
        inner = []
        for other in tape.calls:
            is_direct = other.within[-1:] == (call.operation,)
            is_cut = other.operation not in self._in_own_loop and list_floats(other.outputs)
            if is_direct and is_cut and other.operation not in inner:
                inner.append(other.operation)
        arguments = keras.tree.map_structure(_with_value, call.arguments)
        while True:
            recorded = self._record(call.operation, arguments, inner)
            paths_by_sink, taking_choices = self._trace_code(recorded)
            if not taking_choices:
                return self._find_parts(recorded, paths_by_sink)
            inner = [operation for operation in inner if operation not in taking_choices]

    def _record(self, operation: Operation, arguments: Tree, inner: list[Operation]) -> _Recorded:
        results = []
        inner_calls = []
        read: dict[int, keras.Variable] = {}
        is_within_call = False

        def run_inner(operation: Operation, call: Callable[..., Tree], arguments: Tree) -> Tree:
            nonlocal is_within_call
            is_within_call = True
            results.append(call(*arguments[0], **arguments[1]))
            is_within_call = False
            inner_calls.append(operation)
            return results[-1]

        def note_read(variable: keras.Variable) -> None:
            if not is_within_call:
                read[id(variable)] = variable

        with Scope(note_read):
            OwnCode(operation, inner, []).call_anew(arguments, run_inner)
        weights = [variable for variable in self._pure.weights if id(variable) in read]
        values = Values(arguments, backend.read(weights), results)
        return _Recorded(OwnCode(operation, inner, weights), values, inner_calls)

    def _trace_code(self, recorded: _Recorded) -> tuple[dict[Sink, Paths], set[Operation]]:
        """The paths to each sink, and the inner layers that are given integers across a step."""
        sinks: list[Sink] = []
        takers: list[Operation] = []

        def list_sinks(sources: list[Tensor]) -> list[Tensor]:
            reached = recorded.code.replay(replace_floats(recorded.values, sources), {})
            floats = []
            for call, tree in enumerate(reached):
                for index, tensor in enumerate(list_floats(tree)):
                    sinks.append(Sink(call, index))
                    floats.append(tensor)
            integers = []
            for operation, arguments in zip(recorded.inner_calls, reached, strict=False):
                for tensor in _list_integers(arguments):
                    takers.append(operation)
                    integers.append(tensor)
            return floats + integers

        paths = backend.trace_paths(list_sinks, list_floats(recorded.values))
        moved = self._list_moved_sources(recorded)
        taking_choices = set()
        for operation, to_integers in zip(takers, paths[len(sinks) :], strict=True):
            if not to_integers.stepped.isdisjoint(moved):
                taking_choices.add(operation)
        return dict(zip(sinks, paths, strict=False)), taking_choices

    def _list_moved_sources(self, recorded: _Recorded) -> dict[int, str]:
        """The sources that depend on trainable weights, by their indices, each with its name."""
        operation = recorded.code.operation
        moved = {index: "its input" for index in self._moved_arguments[operation]}
        index = len(list_floats(recorded.values.arguments))
        for variable in recorded.code.weights:
            moved[index] = f"its weight {variable.name!r}"
            index += 1
        for inner, results in zip(recorded.inner_calls, recorded.values.results, strict=True):
            for _ in list_floats(results):
                if inner in self._has_moved_results:
                    moved[index] = f"the output of {inner.name}"
                index += 1
        return moved

    def _find_parts(self, recorded: _Recorded, paths_by_sink: dict[Sink, Paths]) -> HardCode:
        moved = self._list_moved_sources(recorded)
        sink_names = [f"the input of {inner.name}" for inner in recorded.inner_calls]
        sink_names.append("its output")
        parts = []
        for sink, paths in paths_by_sink.items():
            for source in sorted(paths.stepped & moved.keys()):
                probing = self._plan_probes(recorded, source, sink, source in paths.differentiable)
                if probing:
                    description = f"from {moved[source]} to {sink_names[sink.call]}"
                    is_weight = _weight_at(recorded, source) is not None
                    parts.append(HardPart(source, sink, probing, description, is_weight))
        differentiable = join_paths(list(paths_by_sink.values())).differentiable
        flat_sources = frozenset(part.source for part in parts) - differentiable
        return HardCode(recorded.code, parts, len(recorded.inner_calls), flat_sources)

    def _plan_probes(
        self, recorded: _Recorded, source: int, sink: Sink, has_derivative: bool
    ) -> Probing | None:
        """How to probe the code from a source to a sink; None where its derivative will do."""
        made_up = []
        for index, real in enumerate(list_floats(recorded.values)):
            first_draw = next(self._draws(recorded, index))
            made_up.append(ops.cast(first_draw(), real.dtype))
        link = recorded.code.link(replace_floats(recorded.values, made_up), {}, source, sink)
        dtype = made_up[source].dtype

        def function(x: np.ndarray) -> np.ndarray:
            return to_float32_array(link(ops.cast(x, dtype)))

        draw = choose_draw(function, self._draws(recorded, source))
        if has_derivative and _has_useful_derivative(link, draw, dtype):
            return None
        is_weight = _weight_at(recorded, source) is not None
        blocks = find_blocks(function, draw, has_rows=not is_weight)
        width = WEIGHT_WIDTH_FACTOR * self._width if is_weight else self._width
        x = draw()
        numbers = 2 * self._pairs * max(x.size, function(x).size)
        side_by_side = not self._runs_eagerly and numbers <= _MOST_NUMBERS
        return Probing(blocks, width, self._pairs, side_by_side)

    def _draws(self, recorded: _Recorded, source: int) -> Iterator[Draw]:
        """Ways to draw values for a source. Made-up ones let a resumed run find the same parts."""
        real = list_floats(recorded.values)[source]
        variable = _weight_at(recorded, source)
        operation = recorded.code.operation
        if isinstance(operation, keras.Layer) and layers.within(operation) and variable is None:
            # A solver may take only some values, so it gets the real ones in another order.
            values = to_float32_array(real)
            yield lambda: self._rng.permutation(values.ravel()).reshape(values.shape)
        if variable is not None:
            yield lambda: draw_weights(variable, self._rng).astype("float32")
        yield from draw_at_scales(tuple(real.shape), self._rng)


def _weight_at(recorded: _Recorded, source: int) -> keras.Variable | None:
    """The variable that a source is the value of, if it is one's."""
    position = source - len(list_floats(recorded.values.arguments))
    if 0 <= position < len(recorded.code.weights):
        return recorded.code.weights[position]
    return None


def _has_useful_derivative(function: Callable[[Tensor], Tensor], draw: Draw, dtype: str) -> bool:
    """Compares the derivative J with wide differences d along steps s: `d . J s` with `d . d`."""
    explained = 0.0
    total = 0.0
    for _ in range(_TRIALS):
        x = draw()
        step = _TRIAL_WIDTH * (draw() - draw()) / np.sqrt(2)
        above = to_float32_array(function(ops.cast(x + step, dtype)))
        below = to_float32_array(function(ops.cast(x - step, dtype)))
        difference = np.nan_to_num((above - below) / 2, posinf=0.0, neginf=0.0)

        def project(inputs: list[Tensor], onto: np.ndarray = difference) -> tuple[Tensor, Tree]:
            return ops.sum(ops.cast(function(inputs[0]), "float32") * onto), ()

        (gradient,), _ = backend.gradient(project, [ops.cast(x, dtype)])
        explained += float(np.nansum(to_float32_array(gradient) * step))
        total += float(np.sum(np.square(difference)))
    return explained >= _LEAST_EXPLAINED * total


def _list_activations(all_layers: Sequence[keras.Layer]) -> list[Activation]:
    """The users' own activations, and any activation of the users' own layers."""
    activations = []
    for layer in all_layers:
        for attribute in ("activation", "recurrent_activation"):
            function = vars(layer).get(attribute)
            if not callable(function) or isinstance(function, keras.Layer):
                continue
            if not (_is_known_to_be_smooth(layer) and _is_keras_activation(function)):
                activations.append(Activation(layer, attribute))
    return activations


def _is_keras_activation(function: Callable[..., Tensor]) -> bool:
    return function is getattr(keras.activations, getattr(function, "__name__", ""), None)


def _is_known_to_be_smooth(operation: Operation) -> bool:
    """Whether its own code is Keras's, and runs neither a user's function nor a user's graph."""
    if isinstance(operation, Activation):
        return _is_keras_activation(operation.function)
    module = type(operation).call.__module__
    if not module.startswith("keras.") or "preprocessing" in module:  # as `Discretization` is
        return False
    return not isinstance(operation, keras.layers.Lambda | keras.Model)


def _list_integers(arguments: Tree) -> list[Tensor]:
    """The tensors of integers or booleans among a call's arguments, but for its masks."""
    args, kwargs = arguments
    keywords = [value for name, value in kwargs.items() if not name.endswith("mask")]
    leaves = keras.tree.flatten([args, keywords])
    return [leaf for leaf in leaves if trees.is_dense(leaf) and not is_float_tensor(leaf)]


def _with_value(leaf: Tree) -> Tree:
    """The leaf; or a tensor like it, if it was in a traced loop and so has no value."""
    if ops.is_tensor(leaf) and not is_concrete(leaf):
        return ops.full(leaf.shape, leaf.dtype == "bool", leaf.dtype)
    return leaf
