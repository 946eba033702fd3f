"""Small operations on trees of tensors."""

import functools
from collections.abc import Callable, Iterable

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree

# `SwapEMAWeights` swaps by adding and subtracting, so what it puts back is off by rounding.
_ROUNDING = 1e-5


def select(condition: Tensor, chosen: Tree, other: Tree) -> Tree:
    """`chosen` if the scalar `condition` holds, else `other`."""
    return keras.tree.map_structure(
        lambda a, b: a if a is b else ops.where(condition, a, b), chosen, other
    )


def all_finite(tree: Tree) -> Tensor:
    floats = (leaf for leaf in keras.tree.flatten(tree) if _is_float(leaf))
    return _all(ops.all(ops.isfinite(leaf)) for leaf in floats)


def has_equal_rows(tree: Tree) -> Tensor:
    leaves = (leaf for leaf in keras.tree.flatten(tree) if is_dense(leaf) and len(leaf.shape))
    return _all(ops.all(leaf == leaf[:1]) for leaf in leaves)


def finite_part(x: Tensor) -> Tensor:
    """`x`, with zero for NaN and infinity, so that one bad example does not spoil the rest."""
    if not _is_float(x):
        return x
    if ops.ndim(x) > 3:  # graph mode is ten times as slow on images as on a vector
        return ops.reshape(finite_part(ops.ravel(x)), ops.shape(x))
    return ops.where(ops.isfinite(x), x, 0.0)


def is_dense(x: Tree) -> bool:
    """Whether it is a tensor, and neither sparse nor ragged."""
    return bool(ops.is_tensor(x)) and not hasattr(x, "indices") and not hasattr(x, "row_splits")


def copied(tree: Tree) -> Tree:
    """The same leaves in new containers."""
    return keras.tree.map_structure(lambda leaf: leaf, tree)


def differ(tree: Tree, reference: Tree) -> Tensor:
    """Whether any leaf is further from the reference's than rounding explains."""

    def same(a: Tensor, b: Tensor) -> Tensor:
        if not _is_float(b):
            return ops.all(a == b)
        close = ops.abs(a - b) <= _ROUNDING * ops.max(ops.abs(b))
        return ops.all(ops.logical_or(a == b, close))

    flags = map(same, keras.tree.flatten(tree), keras.tree.flatten(reference))
    return ops.logical_not(_all(flags))


def repeat(tree: Tree, count: int) -> Tree:
    """`count` copies of each leaf, on a new first axis."""
    return keras.tree.map_structure(lambda leaf: ops.broadcast_to(leaf, (count, *leaf.shape)), tree)


def take(stack: Tree, rows: Tensor) -> Tree:
    return keras.tree.map_structure(lambda v: v if v is None else ops.take(v, rows, axis=0), stack)


def append(stack: Tree, row: Tree) -> Tree:
    return keras.tree.map_structure(
        lambda rows, last: ops.concatenate([rows, ops.expand_dims(last, 0)]), stack, row
    )


def to_numpy(tree: Tree) -> Tree:
    return keras.tree.map_structure(lambda v: v if v is None else ops.convert_to_numpy(v), tree)


def to_tensors(tree: Tree) -> Tree:
    return keras.tree.map_structure(lambda v: v if v is None else ops.convert_to_tensor(v), tree)


def named_leaves(tree: Tree, path: str = "") -> dict[str, Tree]:
    """The leaves by their paths, in the order of `keras.tree.flatten`."""
    if isinstance(tree, dict):
        parts = sorted(tree.items())
    elif isinstance(tree, list | tuple):
        parts = list(zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True))
    else:
        return {path[1:]: tree}
    return {k: v for name, part in parts for k, v in named_leaves(part, f"{path}.{name}").items()}


def _all(flags: Iterable[Tensor]) -> Tensor:
    """Whether all hold, by way of an integer division, which XLA never copies.

    It would copy a bare chain of `and` into each reader. With a reader for each leaf, as in
    `select`, the program would grow with the square of the number of variables.
    """
    holds = ops.cast(functools.reduce(ops.logical_and, flags, ops.array(True)), "uint32")
    return ops.cast(ops.floor_divide(holds, np.uint32(2) - holds), "bool")


def _is_float(leaf: Tensor) -> bool:
    return bool(keras.backend.is_float_dtype(leaf.dtype))


_HALF_PRECISION = 0.05  # wide enough for bfloat16


def agrees(shortcut: Callable[[], Tree], plain: Tree, tolerance: float = _HALF_PRECISION) -> bool:
    """Whether each tensor that `shortcut` gives is the plain one, to this share of its norm.

    Every shortcut must pass this before it is used. One that fails does not agree. Where the
    plain result is not finite, anything will do.
    """
    wanted = list(map(_numbers, keras.tree.flatten(plain)))
    try:
        given = list(map(_numbers, keras.tree.flatten(shortcut())))
    except Exception:  # the plain computation has run, so the fault is the shortcut's
        return False
    if [a.shape for a in given] != [b.shape for b in wanted]:
        return False
    pairs = ((a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(given, wanted, strict=True))
    return all(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) for a, b in pairs)


def _numbers(x: Tensor | None) -> np.ndarray:
    return np.asarray(np.nan if x is None else ops.convert_to_numpy(x)).astype("float64")
