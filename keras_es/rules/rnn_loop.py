"""An RNN's loop, rewritten so that the layers within it can be recorded and moved.

A loop is traced once for all time steps, and no value leaves it but through its outputs. So the
time goes in as a second sequence, which tells each `WeightUses` what movement to add. To record,
the loop runs a second time, with all that is to be recorded as its output.
"""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator

import keras
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.rules.uses import Use, WeightUses

ANY_LENGTH = 2**31 - 1  # for an unknown `input_length`, which only limits the loop's turns


@contextlib.contextmanager
def replacing_rnn_loops(calls: Iterable[object]) -> Iterator[None]:
    """Within this context, each RNN that has a `WeightUses` among `calls` runs the loop below."""
    uses_by_rnn: dict[keras.Layer, list[WeightUses]] = {}
    for call in calls:
        if isinstance(call, WeightUses) and call.loop is not None:
            uses_by_rnn.setdefault(call.loop, []).append(call)
    with contextlib.ExitStack() as stack:
        for rnn, uses_by_layer in uses_by_rnn.items():
            loop = functools.partial(_inner_loop, rnn, uses_by_layer)
            stack.enter_context(overriding(rnn, inner_loop=loop))
        yield


def _inner_loop(
    rnn: keras.Layer,
    uses_by_layer: list[WeightUses],
    sequences: Tensor,
    initial_state: Tree,
    mask: Tree,
    training: bool | None = False,
) -> Tree:
    """Stands in for `RNN.inner_loop`, on `sequences` of (examples, time steps, ...).

    A layer's uses are ordered by their turn within a time step, and then by time: the k-th use at
    time t has the index `k * time steps + t`, counted from the uses before this loop.
    """
    length = ops.shape(sequences)[1]
    first_indices = [uses.next_index for uses in uses_by_layer]
    earlier_records = [uses.recorded for uses in uses_by_layer]

    def step(inputs: Tree, states: Tree) -> Tree:
        x, times = inputs
        for uses, first_index in zip(uses_by_layer, first_indices, strict=True):
            uses.next_index = first_index + times[0, 0] - 1
            uses.stride = length
            uses.recorded = []
        output, states = compat.call_cell(rnn.cell, x, states, training)
        if not keras.tree.is_nested(states):
            states = [states]
        return output, states

    def recording_step(inputs: Tree, states: Tree) -> Tree:
        _, states = step(inputs, states)
        return _pack_uses([uses.recorded for uses in uses_by_layer]), states

    run = functools.partial(
        compat.run_rnn,
        sequences=(sequences, _count_time_steps(sequences)),
        states=initial_state,
        go_backwards=rnn.go_backwards,
        mask=keras.tree.flatten(mask)[0],
        input_length=sequences.shape[1] or ANY_LENGTH,
    )
    table = None
    if any(uses.is_recording for uses in uses_by_layer):
        with Scope():  # so that the real run draws the same random numbers
            _, table, _ = run(recording_step, zero_output_for_mask=True)
        if rnn.go_backwards:
            table = ops.flip(table, 1)
    result = run(
        step, zero_output_for_mask=rnn.zero_output_for_mask, return_all_outputs=rnn.return_sequences
    )

    # What is recorded at this point is one time step. Its values may not leave a traced loop, but
    # it tells how many uses a step makes, and their shapes.
    one_step = [uses.recorded for uses in uses_by_layer]
    for uses, first_index, earlier in zip(
        uses_by_layer, first_indices, earlier_records, strict=True
    ):
        uses.next_index = first_index + len(uses.recorded) * length
        uses.recorded = list(earlier)
    if table is not None:
        for uses, new in zip(uses_by_layer, _unpack_uses(table, one_step, length), strict=True):
            uses.recorded.extend(new)
    return result


def _count_time_steps(sequences: Tensor) -> Tensor:
    """1, 2, 3... for each example, as int32 of (examples, time steps, 1)."""
    first_feature = [0] * (ops.ndim(sequences) - 2)
    ones = ops.ones_like(sequences, "int32")[(..., *first_feature)]
    return ops.cumsum(ones, 1)[..., None]


def _pack_uses(one_step: list[list[Use]]) -> Tensor:
    """All tensors of each layer's uses in one time step, side by side: (examples, numbers)."""
    columns = []
    for tensor in keras.tree.flatten(one_step):
        if tensor is not None:
            width = math.prod(tensor.shape[1:])
            columns.append(ops.reshape(ops.cast(tensor, "float32"), (-1, width)))
    return ops.concatenate(columns, -1)


def _unpack_uses(table: Tensor, one_step: list[list[Use]], length: Tensor) -> list[list[Use]]:
    """The reverse of `_pack_uses`, for a `table` of (examples, time steps, numbers).

    The result is like `one_step`, with `length` time steps on the second axis of each tensor.
    """
    tensors: list[Tensor | None] = []
    start = 0
    for like in keras.tree.flatten(one_step):
        if like is None:
            tensors.append(None)
            continue
        end = start + math.prod(like.shape[1:])
        columns = ops.cast(table[..., start:end], like.dtype)
        tensors.append(ops.reshape(columns, (-1, length, *like.shape[2:])))
        start = end
    return keras.tree.pack_sequence_as(one_step, tensors)
