"""Reads from a function's trace which of its results depend on which of its arguments."""

from collections.abc import Callable

import keras

from keras_es.core.types import Tensor, Tree


def dependencies(
    function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
) -> list[set[int]]:
    """For each result, the positions of the arguments that it is computed from."""
    inputs, steps, outputs = trace(function, arguments)
    sources = {name: {position} for position, name in enumerate(inputs)}
    for reads, writes in steps:
        sources |= dict.fromkeys(writes, set().union(*(sources.get(name, ()) for name in reads)))
    return [sources.get(name, set()) for name in outputs]


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Tree:
    if keras.backend.backend() == "jax":
        import jax

        graph = jax.make_jaxpr(function)(arguments).jaxpr
        steps = [(list(map(id, one.invars)), list(map(id, one.outvars))) for one in graph.eqns]
        return list(map(id, graph.invars)), steps, list(map(id, graph.outvars))
    import tensorflow as tf

    graph = tf.function(function, autograph=False).get_concrete_function(arguments).graph
    steps = [
        ([x.op.name for x in op.inputs], [op.name]) for op in graph.get_operations() if op.inputs
    ]
    inputs = [x.op.name for x in graph.inputs[: len(arguments)]]
    return inputs, steps, [x.op.name for x in graph.outputs]


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    from keras_es.backends import backend

    if keras.backend.backend() == "jax":
        import jax

        return jax.numpy.matmul(a, b, precision="highest")
    import tensorflow as tf

    if not backend.on_accelerator():
        return tf.matmul(a, b)
    return tf.cast(tf.matmul(tf.cast(a, "float64"), tf.cast(b, "float64")), a.dtype)
