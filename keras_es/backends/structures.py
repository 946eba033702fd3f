"""Takes apart a structure of the user's own, such as a simulator's state."""

from collections.abc import Callable

import keras

from keras_es.core import Tensor, Tree


def flatten(tree: Tree) -> tuple[dict[str, Tensor], Callable[[list[Tensor]], Tree]]:
    """The leaves by their paths, such as `['cart'][0]`, and a function that puts others there.

    A None is no leaf.
    """
    if keras.backend.backend() == "jax":
        from keras_es.backends.jax import structures

        return structures.flatten(tree)

    leaves = {}
    for keys, leaf in keras.tree.flatten_with_path(tree):
        if leaf is not None:
            leaves["".join(f"[{key!r}]" for key in keys)] = leaf

    def rebuild(values: list[Tensor]) -> Tree:
        remaining = iter(values)
        filled = [None if leaf is None else next(remaining) for leaf in keras.tree.flatten(tree)]
        return keras.tree.pack_sequence_as(tree, filled)

    return leaves, rebuild
