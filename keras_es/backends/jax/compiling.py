"""How JAX compiles a step: it donates no variable's memory, and copies no frozen weight."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from keras_es.backends.jax.functions import read
from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import StepFunction

# Options with which XLA compiles a step sooner, by platform.
_QUICK_OPTIONS = {
    # A step has hundreds of small loops, which the older emitters compile a third sooner.
    "cpu": {"xla_cpu_use_fusion_emitters": False},
    # It also has dozens of small products, for each of which XLA would try many Triton kernels.
    "gpu": {"xla_gpu_enable_triton_gemm": False},
}


def jit_without_donation(
    function: StepFunction, donate_argnums: object = (), **options: Any
) -> StepFunction:
    """Stand in for `jax.jit` in Keras's trainer, and ignore the `donate_argnums` that it passes.

    The result is called only while an outer function is traced, and keeps no trace of its own.
    """

    @functools.wraps(function)
    def call(*args: Tree) -> Tree:
        fresh_function = functools.partial(function)  # JAX has cached no trace for a new object
        return jax.jit(fresh_function, **options)(*args)

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    """Stands in a compiled step's result for an array that the step has returned as it got it."""

    index: int  # the array's index among the leaves of the state


def _is_unchanged(leaf: object) -> bool:
    return type(leaf) is _Unchanged


def jit_without_copies(
    step: StepFunction,
    list_outside_variables: Callable[[], list[keras.Variable]],
    **options: Any,
) -> StepFunction:
    """Compile `step(state, data)`, so that the arrays that it does not change are not copied.

    Keras's step returns all variables, and a compiled one would copy those that are frozen.
    `list_outside_variables` gives the variables that the step may read from outside its state.
    They become arguments, because a trace would freeze their values.
    """

    def step_with_markers(state: Tree, data: Tree, outside_values: list[Tensor]) -> Tree:
        state_leaves = jax.tree.leaves(state)
        marker_by_id = {id(leaf): _Unchanged(index) for index, leaf in enumerate(state_leaves)}
        with _storing_values(list_outside_variables(), outside_values):
            result = step(state, data)
        return jax.tree.map(lambda leaf: marker_by_id.get(id(leaf), leaf), result)

    step_with_markers.__name__ = getattr(step, "__name__", "step")  # for JAX's logs and profiles
    compiled = jax.jit(step_with_markers, compiler_options=_choose_compiler_options(), **options)

    def run_step(state: Tree, data: Tree) -> Tree:
        state_leaves = jax.tree.leaves(state)
        result = compiled(state, data, read(list_outside_variables()))
        leaves, structure = jax.tree.flatten(result, is_leaf=_is_unchanged)
        for position, leaf in enumerate(leaves):
            if _is_unchanged(leaf):
                leaves[position] = state_leaves[leaf.index]
        return structure.unflatten(leaves)

    return run_step


@functools.cache
def _choose_compiler_options() -> dict[str, bool] | None:
    options = _QUICK_OPTIONS.get(jax.default_backend())
    with contextlib.suppress(Exception):  # XLA refuses an option that its release does not have
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
        return options
    return None


@contextlib.contextmanager
def _storing_values(variables: list[keras.Variable], values: list[Tensor]) -> Iterator[None]:
    """Make the variables themselves hold these values within the block.

    Unlike a scope, this also holds inside Keras's own scopes, which inherit nothing.
    """
    with contextlib.ExitStack() as stack:
        for variable, value in zip(variables, values, strict=True):
            stack.enter_context(compat.storing(variable, value))
        yield
