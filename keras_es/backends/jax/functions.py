"""The functions of `interface.Backend` on JAX. Their docstrings are there."""

import contextlib
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import keras
import numpy as np
from jax.extend.core import get_opaque_trace_state

from keras_es.backends.interface import Graph, GraphOperation
from keras_es.backends.jax import derivatives
from keras_es.core import State, Tensor, Tree, compat

# Without XLA, JAX runs one operation at a time.
HAS_GRAPH_MODE = False
WITHOUT_TF32 = "jax.config.update('jax_default_matmul_precision', 'highest')"


# Variables and derivatives.


def read(variables: Tree) -> Tree:
    return keras.tree.map_structure(lambda variable: variable.value, variables)


def scope_with_values(variables: Tree, values: Tree) -> keras.StatelessScope:
    """Make a scope in which a tree of variables reads as a matching tree of values."""
    pairs = zip(keras.tree.flatten(variables), keras.tree.flatten(values), strict=True)
    return keras.StatelessScope(list(pairs))


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    with scope_with_values(variables.slots, state.slots):
        scaled_gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
    weights, slots = optimizer.stateless_apply(state.slots, scaled_gradients, state.weights)
    return state._replace(weights=list(weights), slots=list(slots))


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    return jax.grad(function, has_aux=True)(weights)


# Loops.


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    return jax.lax.map(function, stack)


def vectorized_map(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    # An error that is the user's own comes again in `map_rows`.
    with contextlib.suppress(Exception), _without_flash_attention():
        return jax.vmap(function)(stack)
    return map_rows(function, stack)


def _without_flash_attention() -> compat.Context:
    """Within the block, XLA computes attention, and cuDNN does not.

    cuDNN needs a GPU. Under `vmap` it also gets a mask that the rows share in the wrong shape.
    """
    stock_attention = jax.nn.dot_product_attention

    def attend_with_xla(*args: Tensor, **options: Any) -> Tensor:
        options["implementation"] = "xla"
        return stock_attention(*args, **options)

    return compat.overriding(jax.nn, dot_product_attention=attend_with_xla)


def loop(start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree) -> Tree:
    return jax.lax.fori_loop(start, stop, body, first)


# Compiling and tracing.


def fused(function: Callable[[], Tree]) -> Tree:
    return function()  # JAX has no graph mode: a step that is traced is compiled by XLA as a whole


def compile_pure(function: Callable[..., Tree]) -> Callable[..., Tree]:
    jitted = jax.jit(function)

    def call(*args: Tree) -> Tree:
        with jax.disable_jit(False):  # an eager step runs under `disable_jit`
            return jitted(*args)

    return call


def compile_policy(
    function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
) -> Callable[[Tree], Callable[[Tree], Tree]]:
    def on_cpu(constants: Tree, x: Tree) -> Tree:
        with _without_flash_attention():
            return function(constants, x)

    compiled = on_cpu if jit_compile is False else compile_pure(on_cpu)

    def bind(constants: Tree) -> Callable[[Tree], Tree]:
        constants = jax.device_put(constants, jax.devices("cpu")[0])

        def run_policy(x: Tree) -> Tree:
            return jax.tree.map(np.array, compiled(constants, x))

        return run_policy

    return bind


def can_use_xla(function: Callable[[Tree], Tree], arguments: Tree) -> bool:
    return True


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Graph:
    # Each value goes by the `id` of its variable in the jaxpr.
    jaxpr = jax.make_jaxpr(function)(arguments).jaxpr
    operations = [
        GraphOperation(reads=_list_ids(equation.invars), writes=_list_ids(equation.outvars))
        for equation in jaxpr.eqns
    ]
    return Graph(_list_ids(jaxpr.invars), operations, _list_ids(jaxpr.outvars))


def _list_ids(values: Iterable[object]) -> list[int]:
    return [id(value) for value in values]


trace_paths = derivatives.trace_paths


def eagerly() -> compat.Context:
    return jax.core.eval_context()


def current_trace() -> object:
    return get_opaque_trace_state()


def lacks_values(error: BaseException) -> bool:
    error_types = (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError)
    return isinstance(error, error_types)


# NumPy.


def call_on_host(
    function: Callable[[list[np.ndarray]], np.ndarray],
    stacks: list[Tensor],
    shape: tuple[int, ...],
    dtype: str,
) -> Tensor:
    copy_shapes = [stack.shape[1:] for stack in stacks]  # the shape of one copy of each argument

    def on_arrays(arrays: list[Tensor]) -> np.ndarray:
        # `vmap` adds axes in front of the axis of copies. The function gets them all as one axis.
        leading_rank = arrays[0].ndim - len(copy_shapes[0])
        leading_shape = arrays[0].shape[:leading_rank]
        copy_count = math.prod(leading_shape)
        arguments = []
        for array, copy_shape in zip(arrays, copy_shapes, strict=True):
            arguments.append(np.array(array).reshape(copy_count, *copy_shape))
        result = function(arguments)
        return result.reshape(*leading_shape, *result.shape[1:])

    is_traced = any(isinstance(stack, jax.core.Tracer) for stack in stacks)
    if not is_traced:
        return jax.numpy.asarray(on_arrays(stacks))
    copies_and_examples = stacks[0].shape[:2]
    result_spec = jax.ShapeDtypeStruct((*copies_and_examples, *shape), dtype)
    return jax.pure_callback(
        on_arrays, result_spec, jax.lax.stop_gradient(stacks), vmap_method="broadcast_all"
    )


def row_by_row(rows: np.ndarray) -> object:
    return rows


# Devices and single operations.


def on_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def rounds_products() -> bool:
    is_exact = jax.config.jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")
    return on_accelerator() and all(_has_tf32(device) for device in jax.devices()) and not is_exact


def _has_tf32(device: Any) -> bool:
    """Whether an accelerator rounds the factors of a float32 product by default.

    NVIDIA's GPUs do from compute capability "8.0" on, and AMD's in the family "gfx94". A TPU has no
    such number, and rounds more.
    """
    capability = str(getattr(device, "compute_capability", "8.0"))
    major_version = capability.partition(".")[0]
    if major_version.isdigit():
        return int(major_version) >= 8
    return capability.startswith("gfx94")


def solve_cholesky_factors(matrices: Tensor, values: Tensor) -> Tensor:
    def solve(matrix: Tensor, right_side: Tensor) -> Tensor:
        lower = jax.numpy.linalg.cholesky(matrix)
        return jax.scipy.linalg.solve_triangular(lower, right_side, lower=True)

    if on_accelerator():
        return solve(matrices, values)
    # On a CPU, JAX shares a stack of matrices among the threads that also run the step, and waits
    # for them. Once as many layers do that at one time as there are cores, the step hangs.
    return jax.lax.map(lambda pair: solve(*pair), (matrices, values))


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    return jax.numpy.matmul(a, b, precision="highest")


def look_up(table: np.ndarray, indices: Tensor) -> Tensor:
    return jax.numpy.take(table, indices, axis=0, mode="clip")


def correlate(x: Tensor, output_gradients: Tensor, layer: keras.Layer) -> Tensor | None:
    return None
