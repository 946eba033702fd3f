"""A layer's own code: what its `call` computes between the calls that it makes of other layers.

That code has sources and sinks, which are floating-point tensors:

    sources   the layer's arguments, the weights that it reads, and the results of its inner calls
    sinks     the arguments of its inner calls, and its own results

A hard part is a source and a sink with no useful derivative between them. To probe it, the code is
run again with that source moved and the inner calls replayed, as far as that sink. So in

    def call(self, x):
        return self.second(ops.sign(self.first(x)))

the probes run the sign alone. A functional model's operations are its own code, and a layer's
activation counts as an inner call.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.graph.tape import read_seeds
from keras_es.smoothing.floats import list_floats, replace_floats
from keras_es.smoothing.function import NoiseStreams
from keras_es.smoothing.jacobian import Probing, add_probed_gradient


class Activation:
    """A layer's activation as an operation, so that its calls can be recorded and replaced."""

    def __init__(self, layer: keras.Layer, attribute: str) -> None:
        self.layer = layer
        self.attribute = attribute
        self.name = f"{layer.name}'s {attribute.replace('_', ' ')}"
        self.function = getattr(layer, attribute)
        self.call = self.function

    def __call__(self, *args: Tree, **kwargs: Tree) -> Tree:
        return self.call(*args, **kwargs)

    def installed(self) -> compat.Context:
        """Within the block, the layer calls its activation through this object."""
        return overriding(self.layer, **{self.attribute: self})


Operation: TypeAlias = keras.Layer | Activation


class Values(NamedTuple):
    """All that one call's own code is given. Its sources are `list_floats(values)`."""

    arguments: Tree  # the positional arguments and the keywords
    weights: list[Tensor]
    results: list[Tree]  # of the inner calls so far


class Sink(NamedTuple):
    call: int  # the number of inner calls that have ended before it
    position: (
        int  # among the floating-point tensors of the next call's arguments, or of the results
    )


class HardPart(NamedTuple):
    source: int  # its index among the sources
    sink: Sink
    probing: Probing
    description: str
    is_weight: bool  # whether the source is


class _SinkReached(BaseException):
    """Ends a run early. Keras would wrap an `Exception`, and a layer might catch one."""


class OwnCode:
    """The own code of a layer or an activation.

    Attributes:
        inner: The operations at whose calls the code is cut. Any other is a part of the code.
        weights: The trainable variables that the code reads.
    """

    def __init__(
        self, operation: Operation, inner: Sequence[Operation], weights: Sequence[keras.Variable]
    ) -> None:
        self.operation = operation
        self.inner = inner
        self.weights = weights
        self._original_call = getattr(operation, compat.call_name(operation))

    def run(self, args: Tree, kwargs: Tree, on_call: Callable[..., Tree]) -> Tree:
        """Runs the code, with `on_call(operation, call, arguments)` in place of each inner call."""
        with self._intercepting(on_call):
            return self._original_call(*args, **kwargs)

    def call_anew(self, arguments: Tree, on_call: Callable[..., Tree]) -> Tree:
        """As `run`, but through Keras, which sets the dtypes and the masks."""
        args, kwargs = arguments
        original = {compat.call_name(self.operation): self._original_call}
        with overriding(self.operation, **original), self._intercepting(on_call):
            return self.operation(*args, **kwargs)

    def replay(
        self, values: Values, seeds: Mapping[int, Tensor], last_call: int | None = None
    ) -> list[Tree]:
        """Runs the code alone. Returns each inner call's arguments, and then its own results.

        With `last_call`, it stops at that index of the list. `seeds` has the states of the random
        generators, by their `id`.
        """
        reached: list[Tree] = []

        def replay_call(operation: Operation, call: Callable[..., Tree], arguments: Tree) -> Tree:
            reached.append(arguments)
            if len(reached) - 1 == last_call:
                raise _SinkReached
            return values.results[len(reached) - 1]

        weight_ids = [id(variable) for variable in self.weights]
        variables = dict(zip(weight_ids, values.weights, strict=True))
        with contextlib.suppress(_SinkReached), Scope.of({**seeds, **variables}):
            results = self.call_anew(values.arguments, replay_call)
            reached.append(results)
        return reached

    def link(
        self, values: Values, seeds: Mapping[int, Tensor], source: int, sink: Sink
    ) -> Callable[[Tensor], Tensor]:
        """One sink as a function of one source. The other sources keep their `values`."""
        constants = [ops.stop_gradient(x) for x in list_floats(values)]
        values = values._replace(results=list(values.results))

        def function(x: Tensor) -> Tensor:
            sources = [*constants[:source], x, *constants[source + 1 :]]
            reached = self.replay(replace_floats(values, sources), seeds, sink.call)
            return list_floats(reached[sink.call])[sink.position]

        return function

    @contextlib.contextmanager
    def _intercepting(self, on_call: Callable[..., Tree]) -> Iterator[None]:
        is_within_call = False

        def intercept(operation: Operation, call: Any, /, *args: Tree, **kwargs: Tree) -> Tree:
            nonlocal is_within_call
            if is_within_call:  # the inner layers call each other
                return call(*args, **kwargs)
            is_within_call = True
            try:
                return on_call(operation, call, (args, kwargs))
            finally:
                is_within_call = False

        with contextlib.ExitStack() as stack:
            for operation in self.inner:
                name = compat.call_name(operation)
                replacement = functools.partial(intercept, operation, getattr(operation, name))
                stack.enter_context(overriding(operation, **{name: replacement}))
            yield


class HardCode(NamedTuple):
    """Own code with its hard parts, for calls with arguments of some ranks.

    Attributes:
        inner_calls: How many the code makes.
        flat_sources: The indices of the sources from which no derivative leads to any sink.
    """

    code: OwnCode
    parts: Sequence[HardPart]
    inner_calls: int
    flat_sources: frozenset[int]

    @property
    def probes_weights(self) -> bool:
        return any(part.is_weight for part in self.parts)

    def run(self, streams: NoiseStreams, args: Tree, kwargs: Tree) -> Tree:
        """Computes what the code does, and gives each hard part a gradient."""
        seeds = read_seeds(self.code.operation)
        weights = [ops.convert_to_tensor(variable.value) for variable in self.code.weights]
        values = Values((args, kwargs), weights, [])

        def run_inner(operation: Operation, call: Callable[..., Tree], arguments: Tree) -> Tree:
            inner_args, inner_kwargs = self._add_gradients(arguments, values, seeds, streams)
            first_source = len(list_floats(values))
            values.results.append(call(*inner_args, **inner_kwargs))
            return self._stop_flat_sources(values.results[-1], first_source)

        args, kwargs = self._stop_flat_sources(values.arguments, 0)
        results = self.code.run(args, kwargs, run_inner)
        if len(values.results) != self.inner_calls:
            raise ValueError(
                f"`Hybrid` found hard parts in {self.code.operation.name!r} when it called other "
                f"layers {self.inner_calls} times, but now it has made {len(values.results)} "
                "calls. Put what has no derivative into `keras_es.smoothed`, or into its own layer."
            )
        return self._add_gradients(results, values, seeds, streams)

    def _add_gradients(
        self, tree: Tree, values: Values, seeds: Mapping[int, Tensor], streams: NoiseStreams
    ) -> Tree:
        """Adds the hard parts' gradients to the sinks that the code has just reached."""
        parts = [part for part in self.parts if part.sink.call == len(values.results)]
        if not parts:
            return tree
        sources = list_floats(values)
        sinks = list_floats(tree)
        for part in parts:
            function = self.code.link(values, seeds, part.source, part.sink)
            source = sources[part.source]
            sink = sinks[part.sink.position]
            key = streams.next_key()
            sinks[part.sink.position] = add_probed_gradient(
                function, source, sink, part.probing, key
            )
        return replace_floats(tree, sinks)

    def _stop_flat_sources(self, tree: Tree, first_source: int) -> Tree:
        """Keeps the backend from trying to differentiate what it cannot, such as a callback."""
        sources = list_floats(tree)
        for position, source in enumerate(sources):
            if first_source + position in self.flat_sources:
                sources[position] = ops.stop_gradient(source)
                compat.set_keras_mask(sources[position], compat.get_keras_mask(source))
        return replace_floats(tree, sources)


def ranks_of(arguments: Tree) -> tuple[int, ...]:
    """What tells apart the calls of a shared layer that need hard parts of their own."""
    return tuple(ops.ndim(x) for x in list_floats(arguments))


class HardParts:
    """All hard parts of a network."""

    def __init__(self, activations: Sequence[Activation] = ()) -> None:
        self._activations = activations
        self.by_operation: dict[Operation, dict[tuple[int, ...], HardCode]] = {}

    def describe(self) -> list[str]:
        """A sentence on each part, for the summary."""
        lines = []
        for operation, by_ranks in self.by_operation.items():
            for hard_code in by_ranks.values():
                for part in hard_code.parts:
                    place = f"{operation.name}, {part.description}"
                    lines.append(f"No derivative in {place}: {part.probing.describe()}.")
        return list(dict.fromkeys(lines))  # a loop in Python repeats its parts

    @contextlib.contextmanager
    def installing_activations(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for activation in self._activations:
                stack.enter_context(activation.installed())
            yield

    @contextlib.contextmanager
    def smoothing(self, streams: NoiseStreams) -> Iterator[None]:
        """Within the block, a pass of the network has a gradient across every hard part."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(streams.serving_smoothed())
            stack.enter_context(self.installing_activations())
            for operation, by_ranks in self.by_operation.items():
                name = compat.call_name(operation)
                call = functools.partial(_call, getattr(operation, name), by_ranks, streams)
                stack.enter_context(overriding(operation, **{name: call}))
            yield


def _call(
    original: Callable[..., Tree],
    by_ranks: Mapping[tuple[int, ...], HardCode],
    streams: NoiseStreams,
    /,
    *args: Tree,
    **kwargs: Tree,
) -> Tree:
    hard_code = by_ranks.get(ranks_of((args, kwargs)))
    if hard_code is None:
        return original(*args, **kwargs)
    return hard_code.run(streams, args, kwargs)
