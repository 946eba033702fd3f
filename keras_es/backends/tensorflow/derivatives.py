"""`trace_paths` of `interface.Backend`, on TensorFlow."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from keras_es.backends.paths import Edge, Paths, edge_of_body, follow_paths
from keras_es.backends.tensorflow.tracing import make_tf_function
from keras_es.core import Tensor, compat

# The results of these do not depend on the values of their inputs, or are not meant to.
_STOPPING = frozenset({"StopGradient", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# TensorFlow has a gradient for these, but it is zero.
_FLAT = frozenset({"Sign", "Round", "Rint", "Floor", "Ceil", "FloorDiv"})
# `tf.py_function` has a derivative only as far as the Python code keeps to tensors.
_PYTHON_CALL = "EagerPyFunc"


def trace_paths(
    function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]
) -> list[Paths]:
    graph = make_tf_function(function, jit_compile=False).get_concrete_function(arguments).graph
    return _follow_graph(graph, graph.inputs[: len(arguments)])  # captured tensors follow these


def _follow_graph(graph: tf.Graph, inputs: list[Tensor]) -> list[Paths]:
    edges: list[Edge] = []
    for operation in graph.get_operations():
        if operation.inputs and operation.type not in _STOPPING:
            edges.extend(_list_edges(operation))
    return follow_paths([x.name for x in inputs], edges, [x.name for x in graph.outputs])


def _list_edges(operation: tf.Operation) -> Iterator[Edge]:
    inputs = list(operation.inputs)
    if "_gradient_op_type" in operation.node_def.attr and operation.type == "IdentityN":
        # `tf.custom_gradient` passes the function's results and its arguments through this. Only
        # the results are read afterwards, and their derivative is by the arguments.
        pairs = zip(inputs, operation.outputs, strict=True)
        inputs = [x for x, passed_on in pairs if not passed_on.consumers()]
    reads = [x.name for x in inputs]

    bodies = compat.tf_bodies_of(operation)
    inner_paths = []
    for body in bodies:
        inner_paths += _follow_graph(body, body.inputs)
    takes_floats = any(x.dtype.is_floating for x in inputs)
    is_flat = takes_floats and (operation.type in _FLAT or not compat.has_tf_gradient(operation))

    for result in operation.outputs:
        is_discrete = result.dtype.is_integer or result.dtype.is_bool
        if bodies:
            yield edge_of_body(reads, result.name, inner_paths)
        elif is_flat or (takes_floats and is_discrete):
            yield Edge(reads, result.name, has_derivative=False, has_steps=True)
        else:
            has_steps = operation.type == _PYTHON_CALL
            yield Edge(reads, result.name, has_derivative=True, has_steps=has_steps)
