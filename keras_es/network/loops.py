"""Records and moves each use of a layer that one pass calls many times, even in an RNN's loop."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.overriding import overriding
from keras_es.core.types import Tensor, Tree


class Uses:
    """A layer's `call` for one pass. `movement` is for all uses, as (examples, uses, ...)."""

    def __init__(
        self,
        call_through: Callable[["Uses"], Callable[..., Tree]],
        loop: keras.Layer | None,
        movement: Tensor | None = None,
    ) -> None:
        """Without a movement, it records."""
        self._call, self.loop, self._movement = call_through(self), loop, movement
        self.seen: list[
            list[Tensor]
        ] = []  # each use's input, pre-activation and note, on that axis
        self.place: Tensor = 0  # of the next use
        self.stride: Tensor = 1

    def __call__(self, *args: Tree, **options: Tree) -> Tree:
        return self._call(*args, **options)

    @property
    def records(self) -> bool:
        return self._movement is None

    def note(self, notes: list[Tensor]) -> None:
        """Record one more tensor with each of the latest uses."""
        for seen, note in zip(self.seen[-len(notes) :], notes, strict=True):
            seen.append(ops.expand_dims(note, 1))

    def product(self, x: Tensor, z: Tensor) -> Tensor:
        """One use. From its input and pre-activation, to the pre-activation to go on with."""
        self.seen.append([ops.expand_dims(x, 1), ops.expand_dims(z, 1)])
        if self._movement is not None:
            z += ops.cast(ops.take(self._movement, self.place, axis=1), z.dtype)
        self.place += self.stride
        return z


@contextlib.contextmanager
def threaded(calls: Iterable[object], scope: Callable[[], compat.Scope]) -> Iterator[None]:
    """Meanwhile, the RNNs pass what the `Uses` among these need into their loops, and out."""
    loops: dict[keras.Layer, list[Uses]] = {}
    for call in calls:
        if isinstance(call, Uses) and call.loop:
            loops.setdefault(call.loop, []).append(call)
    with contextlib.ExitStack() as stack:
        for rnn, within in loops.items():
            loop = functools.partial(_inner_loop, rnn, within, scope)
            stack.enter_context(overriding(rnn, inner_loop=loop))
        yield


def _inner_loop(
    rnn: keras.Layer,
    within: list[Uses],
    scope: Callable[[], compat.Scope],
    sequences: Tensor,
    initial_state: Tree,
    mask: Tree,
    training: bool | None = False,
) -> Tree:
    """As `RNN.inner_loop`. The uses are ordered by their turn within a time step, then by time."""
    length, before = ops.shape(sequences)[1], [(uses.place, uses.seen) for uses in within]
    times = ops.cumsum(
        ops.ones_like(sequences, "int32")[(..., *[0] * (ops.ndim(sequences) - 2))], 1
    )

    def step(inputs: Tree, states: Tree) -> Tree:
        for uses, (place, _) in zip(within, before, strict=True):
            uses.place, uses.stride, uses.seen = place + inputs[1][0, 0] - 1, length, []
        output, states = compat.call_cell(rnn.cell, inputs[0], states, training)
        return output, states if keras.tree.is_nested(states) else [states]

    def recording_step(inputs: Tree, states: Tree) -> Tree:
        states = step(inputs, states)[1]
        parts = keras.tree.flatten([uses.seen for uses in within])
        rows = [ops.reshape(ops.cast(p, "float32"), (-1, math.prod(p.shape[1:]))) for p in parts]
        return ops.concatenate(rows, -1), states

    run = functools.partial(
        compat.run_rnn,
        sequences=(sequences, times[..., None]),
        states=initial_state,
        go_backwards=rnn.go_backwards,
        mask=keras.tree.flatten(mask)[0],
        input_length=sequences.shape[1],
    )
    table = None
    if any(uses.records for uses in within):
        with scope():  # so that the real run draws the same random numbers
            table = run(recording_step, zero_output_for_mask=True)[1]
        table = ops.flip(table, 1) if rnn.go_backwards else table
    result = run(
        step, zero_output_for_mask=rnn.zero_output_for_mask, return_all_outputs=rnn.return_sequences
    )

    start = 0

    def over_time(one: Tensor) -> Tensor:
        nonlocal start
        size = math.prod(one.shape[1:])
        start += size
        columns = ops.cast(table[..., start - size : start], one.dtype)  # type: ignore[index]
        return ops.reshape(columns, (-1, length, *one.shape[2:]))

    for uses, (place, seen) in zip(within, before, strict=True):
        uses.place = place + len(uses.seen) * length
        uses.seen = seen + ([] if table is None else keras.tree.map_structure(over_time, uses.seen))
    return result
