"""Carries integer labels of 64 bits to a NumPy fitness through JAX, whose integers have 32."""

from typing import Any, NamedTuple

import keras
import numpy as np

from keras_es.core import Tensor, Tree


class WideIntegers(NamedTuple):
    """An array of int64 as its upper and lower 32 bits, each of the array's shape."""

    high: Tensor
    low: Tensor


def split_wide_integers(labels: Tree) -> Tree:
    """The labels, with `WideIntegers` for each NumPy array whose values 32 bits cannot hold."""

    def split(leaf: Any) -> Any:
        if not is_wide(leaf):
            return leaf
        kind = leaf.dtype.kind
        return WideIntegers((leaf >> 32).astype(f"{kind}4"), leaf.astype("uint32"))

    return keras.tree.map_structure(split, labels)


def is_wide(leaf: Any) -> bool:
    """Whether it is a NumPy array of integers that would wrap round in 32 bits."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "iu":
        return False
    return bool(np.any(leaf != leaf.astype(f"{leaf.dtype.kind}4")))


def join_wide_integers(labels: Tree) -> Tree:
    """The reverse of `split_wide_integers`. All integers come as int64, or uint64 if they were."""

    def join(part: Any) -> Any:
        if isinstance(part, WideIntegers):
            dtype = f"{part.high.dtype.kind}8"
            return part.high.astype(dtype) << 32 | part.low.astype(dtype)
        if isinstance(part, np.ndarray) and part.dtype.kind in "iu" and part.dtype.itemsize < 8:
            return part.astype("int64")
        return None  # look further within it

    return keras.tree.traverse(join, labels)
