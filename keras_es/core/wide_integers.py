"""Carries integer labels of 64 bits to a NumPy fitness through JAX, whose integers have 32."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_es.core import Tensor, Tree


class WideIntegers(NamedTuple):
    """An array of 64-bit integers as two arrays of the same shape."""

    high: Tensor  # the upper 32 bits: int32, or uint32 if the array was unsigned
    low: Tensor  # the lower 32 bits, as uint32


def split_wide_integers(labels: Tree) -> Tree:
    """Replace each NumPy array whose values 32 bits cannot hold with `WideIntegers`."""

    def split(leaf: Any) -> Any:
        if not is_wide(leaf):
            return leaf
        high = (leaf >> 32).astype(_with_32_bits(leaf.dtype))
        return WideIntegers(high=high, low=leaf.astype("uint32"))

    return keras.tree.map_structure(split, labels)


def join_wide_integers(labels: Tree) -> Tree:
    """Undo `split_wide_integers`. All integers come back as int64, but for those of uint64."""

    def join(node: Any) -> Any:
        if isinstance(node, WideIntegers):
            dtype = _with_64_bits(node.high.dtype)
            return (node.high.astype(dtype) << 32) | node.low.astype(dtype)
        if _is_integer_array(node) and node.dtype.itemsize < 8:
            return node.astype("int64")
        return None  # `traverse` then looks inside the node

    return keras.tree.traverse(join, labels)


def is_wide(leaf: Any) -> bool:
    """Whether `leaf` is a NumPy array of integers that would wrap round in 32 bits."""
    if not _is_integer_array(leaf):
        return False
    narrowed = leaf.astype(_with_32_bits(leaf.dtype))
    return bool(np.any(leaf != narrowed))


def _is_integer_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _with_32_bits(dtype: np.dtype) -> str:
    return "uint32" if dtype.kind == "u" else "int32"


def _with_64_bits(dtype: np.dtype) -> str:
    return "uint64" if dtype.kind == "u" else "int64"
