"""Means of walkers' states."""

import keras
from keras import ops
from keras.backend import is_float_dtype

from keras_es.core import State, Tensor, Tree

_AVERAGED_EXTRAS = ("observations", "maps")  # a simulator's statistics, and feedback matrices


def extract_averaged(state: State) -> Tree:
    """The parts of a state, or of a stack of states, that walkers average.

    They are all that decides what a walker predicts, as far as that can be averaged, and its
    feedback matrices.
    """
    float_buffers = {}
    for index, buffer in enumerate(state.buffers):
        if is_float_dtype(buffer.dtype):
            float_buffers[str(index)] = buffer
    extras = {name: value for name, value in state.extras.items() if name in _AVERAGED_EXTRAS}
    return {"weights": state.weights, "buffers": float_buffers, "extras": extras}


def replace_averaged(state: State, averaged: Tree) -> State:
    """Puts a tree like that of `extract_averaged` back into a state."""
    float_buffers = averaged["buffers"]
    buffers = [float_buffers.get(str(index), buffer) for index, buffer in enumerate(state.buffers)]
    state = state._replace(weights=averaged["weights"], buffers=buffers)
    return state.with_extras(**averaged["extras"])


def average_members(stacks: Tree, is_member: Tensor) -> Tree:
    """The mean of leaves of shape (walkers, ...) over the rows where `is_member` is true.

    It is measured from the first member, so that the mean of equal rows is exact.
    """
    first_member = ops.argmax(ops.cast(is_member, "int32"))

    def average(stack: Tensor) -> Tensor:
        rows = ops.cast(stack, _widen_dtype(stack))
        reference = ops.take(rows, first_member, axis=0)
        is_counted = ops.reshape(is_member, (-1,) + (1,) * len(reference.shape))
        total = ops.sum(ops.where(is_counted, rows - reference, 0.0), 0)
        members = ops.sum(ops.cast(is_member, rows.dtype))
        return ops.cast(reference + total / members, stack.dtype)

    return keras.tree.map_structure(average, stacks)


def interpolate(old: Tree, new: Tree, share: Tensor) -> Tree:
    """`old + share * (new - old)` for each leaf."""

    def interpolate_leaf(old_leaf: Tensor, new_leaf: Tensor) -> Tensor:
        dtype = _widen_dtype(old_leaf)
        start = ops.cast(old_leaf, dtype)
        change = ops.cast(share, dtype) * (ops.cast(new_leaf, dtype) - start)
        return ops.cast(start + change, old_leaf.dtype)

    return keras.tree.map_structure(interpolate_leaf, old, new)


def _widen_dtype(x: Tensor) -> str:
    """The dtype to compute in: that of `x`, but at least float32."""
    return str(keras.backend.result_type(x.dtype, "float32"))
