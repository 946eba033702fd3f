"""Means of walkers."""

import keras
from keras import ops
from keras.backend import is_float_dtype

from keras_es.core.types import State, Tensor, Tree


def parts_of(state: State) -> Tree:
    """All that decides what a walker predicts, as far as it can be averaged."""
    return {
        "weights": state.weights,
        "buffers": {str(i): b for i, b in enumerate(state.buffers) if is_float_dtype(b.dtype)},
        "extras": {name: part for name, part in state.extras.items() if name == "observations"},
    }


def with_parts(state: State, parts: Tree) -> State:
    buffers = [parts["buffers"].get(str(i), buffer) for i, buffer in enumerate(state.buffers)]
    return state._replace(weights=parts["weights"], buffers=buffers).with_extras(**parts["extras"])


def mean_of(stacks: Tree, members: Tensor) -> Tree:
    """Taken from one member, so that the mean of equal rows is exact."""
    first = ops.argmax(ops.cast(members, "int32"))

    def mean(stack: Tensor) -> Tensor:
        rows = ops.cast(stack, _wide(stack))
        start = ops.take(rows, first, axis=0)
        counted = ops.reshape(members, (-1,) + (1,) * len(start.shape))
        total = ops.sum(ops.where(counted, rows - start, 0.0), 0)
        return ops.cast(start + total / ops.sum(ops.cast(members, rows.dtype)), stack.dtype)

    return keras.tree.map_structure(mean, stacks)


def toward(old: Tree, new: Tree, share: Tensor) -> Tree:
    def moved(a: Tensor, b: Tensor) -> Tensor:
        start = ops.cast(a, dtype := _wide(a))
        return ops.cast(start + ops.cast(share, dtype) * (ops.cast(b, dtype) - start), a.dtype)

    return keras.tree.map_structure(moved, old, new)


def finite_rows(stacks: list[Tensor]) -> Tensor:
    rows = (ops.reshape(ops.isfinite(stack), (stack.shape[0], -1)) for stack in stacks)
    return ops.all(ops.stack([ops.all(row, 1) for row in rows]), 0)


def _wide(x: Tensor) -> str:
    return str(keras.backend.result_type(x.dtype, "float32"))
