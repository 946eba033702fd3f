"""Small operations on trees of tensors.

A stack is a tree whose leaves share a first axis, of rows.
"""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree

# The share of a leaf's largest entry by which `differ` lets an entry be off. `SwapEMAWeights` swaps
# by adding and subtracting, so the weights that it puts back are off by rounding.
_SWAP_ROUNDING = 1e-5
# The default tolerance of `agrees`, which is wide enough for bfloat16. A result's dtype does not
# tell its precision: float32 may come from a layer in half precision, or from TF32 on a GPU.
_HALF_PRECISION_ROUNDING = 0.05


# Rearranging trees.


def map_present(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply `function` to each leaf. A None, such as an optional input, stays None."""
    return keras.tree.map_structure(lambda leaf: None if leaf is None else function(leaf), tree)


def copied(tree: Tree) -> Tree:
    """Return the same leaves in new containers."""
    return keras.tree.map_structure(lambda leaf: leaf, tree)


def to_numpy(tree: Tree) -> Tree:
    return map_present(ops.convert_to_numpy, tree)


def to_tensors(tree: Tree) -> Tree:
    return map_present(ops.convert_to_tensor, tree)


def select(condition: Tensor, chosen: Tree, other: Tree) -> Tree:
    """Return `chosen` if the scalar tensor `condition` holds, and else `other`."""

    def select_leaf(chosen_leaf: Tensor, other_leaf: Tensor) -> Tensor:
        if chosen_leaf is other_leaf:
            return chosen_leaf
        return ops.where(condition, chosen_leaf, other_leaf)

    return keras.tree.map_structure(select_leaf, chosen, other)


def repeat(tree: Tree, count: int) -> Tree:
    """Return a stack of `count` copies of the tree: each leaf gets the shape (count, ...)."""
    return keras.tree.map_structure(lambda leaf: ops.broadcast_to(leaf, (count, *leaf.shape)), tree)


def take(stack: Tree, rows: Tensor) -> Tree:
    """Return the rows of a stack at the indices `rows`. A scalar index drops the first axis."""
    return map_present(lambda leaf: ops.take(leaf, rows, axis=0), stack)


def append(stack: Tree, row: Tree) -> Tree:
    """Return the stack with one more row at its end. The leaves of `row` lack the first axis."""

    def append_leaf(rows: Tensor, last_row: Tensor) -> Tensor:
        return ops.concatenate([rows, ops.expand_dims(last_row, 0)])

    return keras.tree.map_structure(append_leaf, stack, row)


def named_leaves(tree: Tree, path: str = "") -> dict[str, Tree]:
    """Return the leaves by their paths, such as "swarm.sizes", in `keras.tree.flatten`'s order.

    `path` is that of `tree` itself, with a dot before each name.
    """
    if isinstance(tree, dict):
        children = sorted(tree.items())
    elif isinstance(tree, list | tuple):
        names = getattr(tree, "_fields", range(len(tree)))  # a NamedTuple's fields, or indices
        children = list(zip(names, tree, strict=True))
    else:
        return {path[1:]: tree}
    leaves = {}
    for name, child in children:
        leaves.update(named_leaves(child, f"{path}.{name}"))
    return leaves


# Looking at values, inside a step.


def is_dense(x: Tree) -> bool:
    """Whether `x` is a tensor, and neither sparse nor ragged."""
    return bool(ops.is_tensor(x)) and not hasattr(x, "indices") and not hasattr(x, "row_splits")


def zero_non_finite(x: Tensor) -> Tensor:
    """Replace NaN and infinity with zero, so that one bad example does not spoil the rest."""
    if not _is_float(x):
        return x
    if ops.ndim(x) > 3:  # graph mode is ten times as slow on images as on a vector
        return ops.reshape(zero_non_finite(ops.ravel(x)), ops.shape(x))
    return ops.where(ops.isfinite(x), x, 0.0)


def all_finite(tree: Tree) -> Tensor:
    """Whether no leaf holds NaN or infinity, as a boolean scalar."""
    floats = [leaf for leaf in keras.tree.flatten(tree) if _is_float(leaf)]
    return _all_hold([ops.all(ops.isfinite(leaf)) for leaf in floats])


def has_equal_rows(tree: Tree) -> Tensor:
    """Whether all rows of a stack are the same, as a boolean scalar. Only dense leaves count."""
    leaves = [leaf for leaf in keras.tree.flatten(tree) if is_dense(leaf) and len(leaf.shape) > 0]
    return _all_hold([ops.all(leaf == leaf[:1]) for leaf in leaves])


def differ(tree: Tree, reference: Tree) -> Tensor:
    """Whether any leaf is further from the reference's than rounding explains, as a scalar."""
    pairs = zip(keras.tree.flatten(tree), keras.tree.flatten(reference), strict=False)
    matches = [_is_same_but_for_rounding(leaf, reference_leaf) for leaf, reference_leaf in pairs]
    return ops.logical_not(_all_hold(matches))


def _is_same_but_for_rounding(x: Tensor, reference: Tensor) -> Tensor:
    if not _is_float(reference):
        return ops.all(x == reference)
    is_close = ops.abs(x - reference) <= _SWAP_ROUNDING * ops.max(ops.abs(reference))
    return ops.all(ops.logical_or(x == reference, is_close))  # infinities are equal, never close


def _all_hold(flags: list[Tensor]) -> Tensor:
    """Whether all of these boolean scalars are true.

    XLA would copy a bare chain of `and` into each operation that reads it. With one reader for each
    leaf, as in `select`, the program would grow with the square of the number of variables. XLA
    never copies an integer division, so the result goes through one: 1 // 1 is 1, and 0 // 2 is 0.
    """
    conjunction = ops.array(True)
    for flag in flags:
        conjunction = ops.logical_and(conjunction, flag)
    bit = ops.cast(conjunction, "uint32")
    return ops.cast(ops.floor_divide(bit, np.uint32(2) - bit), "bool")


def _is_float(leaf: Tensor) -> bool:
    return bool(keras.backend.is_float_dtype(leaf.dtype))


# Checking a shortcut, eagerly.


def agrees(
    shortcut: Callable[[], Tree], plain: Tree, tolerance: float = _HALF_PRECISION_ROUNDING
) -> bool:
    """Whether `shortcut()` gives the tensors in `plain`, each to `tolerance` times its norm.

    Every shortcut must pass this before it is used. A shortcut that raises an error does not agree.
    Entries at which the plain result is not finite are not compared.
    """
    expected = [_to_float64(leaf) for leaf in keras.tree.flatten(plain)]
    try:
        actual = [_to_float64(leaf) for leaf in keras.tree.flatten(shortcut())]
    except Exception:  # the plain computation has run, so the fault is the shortcut's
        return False
    if [array.shape for array in actual] != [array.shape for array in expected]:
        return False
    pairs = zip(actual, expected, strict=True)
    return all(_is_close_in_norm(array, reference, tolerance) for array, reference in pairs)


def _is_close_in_norm(array: np.ndarray, reference: np.ndarray, tolerance: float) -> bool:
    is_compared = np.isfinite(reference)
    distance = np.linalg.norm(array[is_compared] - reference[is_compared])
    return bool(distance <= tolerance * np.linalg.norm(reference[is_compared]))


def _to_float64(x: Tensor | None) -> np.ndarray:
    """Convert a tensor to a NumPy array of float64, and None to a scalar NaN."""
    if x is None:
        return np.array(np.nan)
    return np.asarray(ops.convert_to_numpy(x)).astype("float64")
