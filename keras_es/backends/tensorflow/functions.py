"""The functions of `interface.Backend` on TensorFlow. Their docstrings are there."""

import contextlib
import re
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from keras_es.backends.interface import Graph, GraphOperation
from keras_es.backends.tensorflow import derivatives
from keras_es.backends.tensorflow.tracing import ConcreteFunction, make_tf_function
from keras_es.backends.tensorflow.vectorizing import (
    HOST_CALL_NAME,
    using_our_converters,
    without_logged_errors,
)
from keras_es.core import State, Tensor, Tree, compat
from keras_es.core.trees import to_tensors

# Without XLA, TensorFlow still runs a graph, and that is the faster for convolutions on a CPU.
HAS_GRAPH_MODE = True
WITHOUT_TF32 = "tf.config.experimental.enable_tensor_float_32_execution(False)"

# The bits of a float32 that TF32 keeps: the sign, the exponent and ten bits of the mantissa.
_TF32_BITS = np.uint32(0xFFFFE000)


# Variables and derivatives.


def read(variables: Tree) -> Tree:
    return keras.tree.map_structure(
        lambda variable: tf.convert_to_tensor(variable.value), variables
    )


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    # TensorFlow's optimizers work only in their own variables. So put the state in those, update
    # them, read them, and put back what they held.
    borrowed = variables.weights + variables.slots
    original_values = read(borrowed)
    try:
        # Weight decay needs no gradient, so it could run even in a step whose fitness then raises.
        with tf.control_dependencies([tf.group(gradients)]):
            _assign(borrowed, state.weights + state.slots)
        scaled_gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
        optimizer.apply(scaled_gradients, variables.weights)
        return state._replace(weights=read(variables.weights), slots=read(variables.slots))
    finally:
        _assign(borrowed, original_values)


def _assign(variables: list[keras.Variable], values: list[Tensor]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        value, auxiliary = function(weights)
    gradients = tape.gradient(value, weights, unconnected_gradients="zero")
    # An embedding's gradient comes as `tf.IndexedSlices`.
    dense_gradients = []
    for found, weight in zip(gradients, weights, strict=True):
        dense = tf.convert_to_tensor(found)
        dense.set_shape(weight.shape)  # which a trace may have lost on the way back
        dense_gradients.append(dense)
    return dense_gradients, auxiliary


# Loops.


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    leaves = tf.nest.flatten(stack)

    def run_row(index: Tensor) -> Tree:
        row = tf.nest.pack_sequence_as(stack, [leaf[index] for leaf in leaves])
        return function(row)

    if tf.executing_eagerly():
        results = [run_row(index) for index in range(len(leaves[0]))]
        return tf.nest.map_structure(lambda *rows: tf.stack(rows), *results)
    index_spec = tf.TensorSpec((), tf.int32)
    body = make_tf_function(run_row, jit_compile=None).get_concrete_function(index_spec)
    output_specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, body.structured_outputs)
    indices = tf.range(leaves[0].shape[0])
    return tf.map_fn(body, indices, parallel_iterations=1, fn_output_signature=output_specs)


def vectorized_map(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    # The attempt is traced as a function of its own, so that a failure leaves nothing in the step.
    # An error that is the user's own comes again in `map_rows`.
    vectorized = None
    with (
        contextlib.suppress(Exception),
        without_logged_errors(),
        using_our_converters(on_accelerator()),
    ):
        attempt = make_tf_function(lambda: tf.vectorized_map(function, stack), jit_compile=None)
        vectorized = attempt.get_concrete_function()
    if vectorized is None:
        return map_rows(function, stack)
    return vectorized()


def loop(start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree) -> Tree:
    _, last = tf.while_loop(
        cond=lambda index, _: index < stop,
        body=lambda index, value: (index + 1, body(index, value)),
        loop_vars=(start, first),
        parallel_iterations=1,
    )
    return last


# Compiling and tracing.


def fused(function: Callable[[], Tree]) -> Tree:
    return make_tf_function(function, jit_compile=True)()


def compile_pure(function: Callable[..., Tree]) -> Callable[..., Tree]:
    return make_tf_function(function, jit_compile=False)


def compile_policy(
    function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
) -> Callable[[Tree], Callable[[Tree], Tree]]:
    # A signature holds the shapes of the constants, and the shape and dtype of each input.
    trace_by_signature: dict[object, ConcreteFunction] = {}

    def trace_policy(constants: Tree, x: Tree) -> ConcreteFunction:
        # XLA runs a small policy on one thread. Graph mode spends longer on waking the others.
        with tf.device("CPU"):
            uses_xla = jit_compile
            if uses_xla is None:
                uses_xla = can_use_xla(lambda arguments: function(*arguments), (constants, x))
            return make_tf_function(function, uses_xla).get_concrete_function(constants, x)

    def bind(constants: Tree) -> Callable[[Tree], Tree]:
        with tf.device("CPU"):
            constants = to_tensors(constants)
        constant_leaves = tf.nest.flatten(constants)
        constant_shapes = tuple(tuple(leaf.shape) for leaf in constant_leaves)

        def run_policy(x: Tree) -> Tree:
            arrays = tf.nest.flatten(x)
            input_specs = [(array.shape, array.dtype) for array in arrays]
            signature = (constant_shapes, *input_specs)
            if signature not in trace_by_signature:
                trace_by_signature[signature] = trace_policy(constants, to_tensors(x))
            with tf.device("CPU"):
                leaves = constant_leaves + [tf.constant(array) for array in arrays]
                outputs = compat.call_tf_function(trace_by_signature[signature], leaves)
            return tf.nest.map_structure(lambda output: output.numpy(), outputs)

        return run_policy

    return bind


def can_use_xla(function: Callable[[Tree], Tree], arguments: Tree) -> bool:
    # Where a shape depends on an argument's value, XLA takes that argument for a constant, and
    # compiles again for each new value: in training, at every step. A branch comes to the same once
    # candidates are vectorised.
    compiled = make_tf_function(function, jit_compile=True)
    try:
        graph = compiled.get_concrete_function(arguments).graph
        if _has_branch(graph):
            return False
        program = compiled.experimental_get_compiler_ir(arguments)(stage="hlo")
    except Exception:  # an error that is the user's own comes again without XLA
        return False
    # An argument that XLA has taken for a constant is missing from the program's parameters.
    entry_function = program[program.index("\nENTRY ") :]
    parameters = re.findall(r" parameter\(\d+\)", entry_function)
    return len(parameters) == len(graph.inputs)


def _has_branch(graph: tf.Graph) -> bool:
    """Whether the graph has a `tf.cond`, even inside a function or a loop."""
    definition = graph.as_graph_def()
    nodes = list(definition.node)
    for function in definition.library.function:
        nodes.extend(function.node_def)
    return any(node.op in ("If", "StatelessIf") for node in nodes)


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Graph:
    # Each value goes by the name of the operation that gives it.
    graph = make_tf_function(function, jit_compile=False).get_concrete_function(arguments).graph
    operations = []
    for operation in graph.get_operations():
        if operation.inputs:
            reads = [x.op.name for x in operation.inputs]
            operations.append(GraphOperation(reads=reads, writes=[operation.name]))
    inputs = [x.op.name for x in graph.inputs[: len(arguments)]]  # captured tensors follow these
    outputs = [x.op.name for x in graph.outputs]
    return Graph(inputs, operations, outputs)


trace_paths = derivatives.trace_paths


def eagerly() -> compat.Context:
    return tf.init_scope()


def current_trace() -> object:
    return tf.compat.v1.get_default_graph()


def lacks_values(error: BaseException) -> bool:
    return bool(re.search("symbolic tf.Tensor|symbolic `tf.Tensor|SymbolicTensor", str(error)))


# NumPy.


def call_on_host(
    function: Callable[[list[np.ndarray]], np.ndarray],
    stacks: list[Tensor],
    shape: tuple[int, ...],
    dtype: str,
) -> Tensor:
    def on_arrays(*arrays: Tensor) -> np.ndarray:
        return function([np.array(array) for array in arrays])

    if tf.executing_eagerly():
        return tf.convert_to_tensor(on_arrays(*stacks))
    result = tf.numpy_function(on_arrays, stacks, dtype, stateful=False, name=HOST_CALL_NAME)
    copies_and_examples = keras.ops.shape(stacks[0])[:2]
    return tf.reshape(result, (*copies_and_examples, *shape))


def row_by_row(rows: np.ndarray) -> object:
    return tf.data.Dataset.from_tensor_slices(rows[:, None])


# Devices and single operations.


def on_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def _devices_of(strategy: tf.distribute.Strategy | None) -> tuple[str, ...]:
    """Return the names of a strategy's devices. Refuse a strategy for several machines."""
    if strategy is None:
        return ()
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        raise ValueError(
            "On TensorFlow, keras_es runs under `MirroredStrategy` only, on one machine: Keras's "
            "own `fit` fails under `MultiWorkerMirroredStrategy`. For several machines, use "
            "`keras.distribution.DataParallel` with KERAS_BACKEND=jax on data, or `engine='ray'` "
            f"on a simulator. Received: {type(strategy).__name__}"
        )
    return tuple(strategy.extended.worker_devices)


def rounds_products() -> bool:
    return (
        on_accelerator()
        and all(_has_tf32(gpu) for gpu in tf.config.get_visible_devices("GPU"))
        and tf.config.experimental.tensor_float_32_execution_enabled()
    )


def _has_tf32(gpu: tf.config.PhysicalDevice) -> bool:
    """Whether the GPU has TF32, as NVIDIA's do from compute capability 8.0 on."""
    details = tf.config.experimental.get_device_details(gpu)
    return bool(details.get("compute_capability", (0,)) >= (8,))


def solve_cholesky_factors(matrices: Tensor, values: Tensor) -> Tensor:
    return tf.linalg.triangular_solve(tf.linalg.cholesky(matrices), values, lower=True)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    if not (a.dtype == tf.float32 and rounds_products()):
        return tf.matmul(a, b)
    # Each factor is the sum of its first ten bits and of the rest, and both survive the rounding.
    a_leading = _truncate_to_tf32(a)
    b_leading = _truncate_to_tf32(b)
    leading_product = tf.matmul(a_leading, b_leading)
    correction = tf.matmul(a - a_leading, b) + tf.matmul(a_leading, b - b_leading)
    return leading_product + correction


def _truncate_to_tf32(x: Tensor) -> Tensor:
    return tf.bitcast(tf.bitcast(x, tf.uint32) & _TF32_BITS, x.dtype)


def look_up(table: np.ndarray, indices: Tensor) -> Tensor:
    return tf.gather(table, indices)


def correlate(x: Tensor, output_gradients: Tensor, layer: keras.Layer) -> Tensor | None:
    if tuple(layer.dilation_rate) != (1, 1):
        return None
    # The operation is named after its usual caller, but it is a plain correlation.
    return tf.compat.v1.nn.conv2d_backprop_filter(
        input=x,
        filter_sizes=layer.kernel.shape,
        out_backprop=output_gradients,
        strides=(1, *layer.strides, 1),
        padding=layer.padding.upper(),
    )
