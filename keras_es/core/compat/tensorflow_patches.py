"""Every use of TensorFlow's internals. Of all in `compat`, these are the likeliest to break.

Modules are imported inside the functions, so that the package runs on JAX without TensorFlow.
"""

import contextlib
import functools
import importlib
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from keras_es.core import Tensor, Tree
from keras_es.core.compat.overrides import Context, overriding

# Graphs and functions.


@contextlib.contextmanager
def without_tf_strategy(graph: Any) -> Iterator[None]:
    """Within the block, the graph is outside the scope of any `tf.distribute` strategy."""
    strategies = graph._distribution_strategy_stack
    variable_creators = graph._variable_creator_stack
    try:
        graph._distribution_strategy_stack = []
        graph._variable_creator_stack = []
        yield
    finally:
        graph._distribution_strategy_stack = strategies
        graph._variable_creator_stack = variable_creators


def call_tf_function(concrete: Any, leaves: list[Tensor]) -> Tree:
    """Call a concrete function on its flattened arguments, without checking them.

    A public call would spend most of its time on checking the arguments again.
    """
    return concrete._call_flat(leaves, concrete.captured_inputs)


def sharing_tf_constants() -> Context:
    """Within the block, a trace makes each small constant once.

    Repeated constants would be a third of a step's graph.
    """
    framework = importlib.import_module("tensorflow.python.framework.ops")
    create_constant = framework._create_graph_constant
    constants: dict[object, Tensor] = {}

    def share_constant(
        value: Any, dtype: object, shape: object, *args: Any, **options: Any
    ) -> Tensor:
        graph = framework.get_default_graph()
        is_small = shape is None and _is_scalar_or_list_of_scalars(value)
        # A constant that is made under a control dependency or on a device is bound to it.
        if not is_small or graph._control_dependencies_stack or graph._device_function_stack:
            return create_constant(value, dtype, shape, *args, **options)
        # Unlike `==`, the bytes tell 1 from 1.0 and from `np.uint32(1)`, and 0.0 from -0.0.
        key = (graph, pickle.dumps(value), dtype)
        if key not in constants:
            constants[key] = create_constant(value, dtype, shape, *args, **options)
        return constants[key]

    return overriding(framework, _create_graph_constant=share_constant)


def tf_bodies_of(operation: Any) -> list[Any]:
    """List the graphs that a call, a loop or a branch runs, but for a loop's condition."""
    names = []
    for key, value in operation.node_def.attr.items():
        if key in ("f", "body", "then_branch", "else_branch"):
            names.append(value.func.name)
        elif key == "branches":
            names.extend(function.name for function in value.list.func)
    return [operation.graph._get_function(name).graph for name in names]


def has_tf_gradient(operation: Any) -> bool:
    """Whether TensorFlow has a gradient function for an operation."""
    framework = importlib.import_module("tensorflow.python.framework.ops")
    try:
        return framework.get_gradient_function(operation) is not None
    except LookupError:
        return False


def _is_scalar_or_list_of_scalars(value: Any) -> bool:
    items = value if type(value) in (list, tuple) else [value]
    return all(type(item) in (bool, int, float) or isinstance(item, np.generic) for item in items)


# `tf.vectorized_map`. It traces a function for one row, and its module `pfor` then converts each
# operation into one for all rows. A converter gets a "node": the operation as `node.op`, with its
# converted `node.inputs`. Each of those has a tensor `t` and a flag `is_stacked`. A stacked tensor
# has a first axis of rows, and any other is shared by all rows.

# `converter(operation, inputs, is_stacked, row_count)` returns the operation's stacked output, or
# None to leave the operation to TensorFlow. `is_stacked` has a flag for each of the inputs.
Converter: TypeAlias = Callable[[Any, list[Tensor], list[bool], int | Tensor], Tensor | None]


def converting_tf_operations(converters: Mapping[str, Converter]) -> Context:
    """Within the block, `tf.vectorized_map` tries these converters first, by an operation's type.

    Where TensorFlow would fall back on a loop over the rows, `NotImplementedError` is raised.
    """
    pfor = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")
    stock_registry = pfor._pfor_converter_registry

    def convert_operation(node: Any) -> object:
        inputs = [x.t for x in node.inputs]
        is_stacked = [x.is_stacked for x in node.inputs]
        row_count = inputs[is_stacked.index(True)].shape[0]
        if not row_count:  # the trace does not know it
            row_count = node.pfor.loop_len_vector[0]
        output = converters[node.op_type](node.op, inputs, is_stacked, row_count)
        if output is None:
            stock_converter = stock_registry.get(node.op_type, _refuse)
            return stock_converter(node)
        return pfor.wrap(output, True)

    def convert_branch(node: Any) -> object:
        condition = node.inputs[0]
        if condition.is_stacked:  # the rows may take different branches
            _refuse(node)
        return stock_registry[node.op_type](node)

    registry = dict(stock_registry)
    for operation_type in converters:
        registry[operation_type] = convert_operation
    for operation_type in ("If", "StatelessIf"):
        registry[operation_type] = convert_branch
    for operation_type in ("While", "StatelessWhile"):
        registry[operation_type] = functools.partial(_convert_loop, pfor)
    return overriding(pfor, _pfor_converter_registry=registry, _fallback_converter=_refuse)


def _refuse(node: Any, *args: object, **options: object) -> None:
    raise NotImplementedError(node.op_type)


def _convert_loop(pfor: Any, node: Any) -> list[object]:
    """Convert a loop, such as an RNN's, into one loop in which all rows take each turn together.

    TensorFlow's own converter lets each row end at its own time, which XLA cannot compile.
    """
    condition = node.op.graph._get_function(node.get_attr("cond").name)
    body = node.op.graph._get_function(node.get_attr("body").name)
    stacked = _find_stacked_loop_variables(node, body.graph)
    node.stack_inputs(stack_indices=stacked, tile_variants=True)
    initial = [x.t for x in node.inputs]
    # The new loop carries only the variables that a turn changes. These are their indices.
    carried = [
        i for i, output in enumerate(body.graph.outputs) if output is not body.graph.inputs[i]
    ]

    def wrap_loop_variables(carried_values: Sequence[Tensor]) -> list[Any]:
        values = list(initial)
        for index, value in zip(carried, carried_values, strict=True):
            values[index] = value
        return [pfor.wrap(value, index in stacked) for index, value in enumerate(values)]

    def should_continue(*carried_values: Tensor) -> Tensor:
        outputs = _convert_call(pfor, node, condition, wrap_loop_variables(carried_values))
        return outputs[0].t

    def take_turn(*carried_values: Tensor) -> list[Tensor]:
        outputs = _convert_call(pfor, node, body, wrap_loop_variables(carried_values))
        if _find_dependent_outputs(condition.graph, stacked):  # rows may end at different times
            _refuse(node)
        if any(outputs[index].is_stacked and index not in stacked for index in carried):
            _refuse(node)
        next_values = []
        for index in carried:
            output = outputs[index]
            if index in stacked and not output.is_stacked:
                output = pfor._stack(output.t, node.pfor.loop_len_vector)
            output.t.set_shape(initial[index].shape)
            next_values.append(output.t)
        return next_values

    first_values = [initial[index] for index in carried]
    last_values = pfor.while_loop.while_loop(should_continue, take_turn, first_values)
    return wrap_loop_variables(last_values)


def _convert_call(pfor: Any, node: Any, function: Any, inputs: list[Any]) -> list[Any]:
    """Call a traced function of the node for all rows. Inputs and outputs are `pfor.wrap`ped."""
    outer = node.pfor
    inner = pfor.PFor(
        loop_var=outer.loop_var,
        loop_len=outer.loop_len_vector[0],
        pfor_ops=function.graph.get_operations(),
        fallback_to_while_loop=False,
        all_indices=outer.all_indices,
        pfor_config=outer.pfor_config,
    )
    return pfor._convert_function_call(function, inner, inputs)


def _find_stacked_loop_variables(node: Any, body_graph: Any) -> set[int]:
    """Find the indices of the variables that differ by row, at the start or after any turn."""
    stacked = {index for index, x in enumerate(node.inputs) if x.is_stacked}
    while True:
        dependent = _find_dependent_outputs(body_graph, stacked)
        if dependent.issubset(stacked):
            return stacked
        stacked |= dependent


def _find_dependent_outputs(graph: Any, input_indices: set[int]) -> set[int]:
    """Find the indices of the outputs that depend on these inputs' values, and not only shapes."""
    dependent = {graph.inputs[index].op for index in input_indices}
    for operation in graph.get_operations():
        if operation.type in ("Shape", "Size"):
            continue
        if any(x.op in dependent for x in operation.inputs):
            dependent.add(operation)
    return {index for index, output in enumerate(graph.outputs) if output.op in dependent}
