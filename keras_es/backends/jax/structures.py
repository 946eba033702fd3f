"""`flatten` on JAX, which knows further containers than Keras does, such as Flax's dataclasses."""

from collections.abc import Callable

import jax

from keras_es.core import Tensor, Tree


def flatten(tree: Tree) -> tuple[dict[str, Tensor], Callable[[list[Tensor]], Tree]]:
    """The leaves by their paths, and the inverse. A random key becomes its integers."""
    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves = {}
    generators = {}  # of the random keys, by their index among the leaves
    for index, (path, leaf) in enumerate(pairs):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            generators[index] = jax.random.key_impl(leaf)
            leaf = jax.random.key_data(leaf)
        leaves[jax.tree_util.keystr(path)] = leaf

    def rebuild(values: list[Tensor]) -> Tree:
        values = list(values)
        for index, generator in generators.items():
            values[index] = jax.random.wrap_key_data(values[index], impl=generator)
        return structure.unflatten(values)

    return leaves, rebuild
