"""The floating-point tensors in a call's arguments or results: the ones that can have gradients."""

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, trees


def is_float_tensor(leaf: Tree) -> bool:
    return trees.is_dense(leaf) and bool(keras.backend.is_float_dtype(leaf.dtype))


def list_floats(tree: Tree) -> list[Tensor]:
    return [leaf for leaf in keras.tree.flatten(tree) if is_float_tensor(leaf)]


def replace_floats(tree: Tree, floats: Sequence[Tensor]) -> Tree:
    """The tree with other tensors in the places that `list_floats` lists."""
    remaining = iter(floats)
    leaves = []
    for leaf in keras.tree.flatten(tree):
        leaves.append(next(remaining) if is_float_tensor(leaf) else leaf)
    return keras.tree.pack_sequence_as(tree, leaves)


def to_float32_array(tensor: Tensor) -> np.ndarray:
    return np.asarray(ops.convert_to_numpy(ops.cast(tensor, "float32")))
