"""The step on JAX, where a compiled function is handed every variable's value."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import multihost_utils
from jax.extend.core import get_opaque_trace_state

from keras_es.backends.base import BaseTrainer, Graph, announcing_wait
from keras_es.core import Batch, Logs, State, Tensor, Tree, compat
from keras_es.core.compat import StepFunction, overriding
from keras_es.core.trees import to_tensors

# Without XLA, JAX runs one operation at a time.
HAS_GRAPH_MODE = False
WITHOUT_TF32 = "jax.config.update('jax_default_matmul_precision', 'highest')"


def _jit(function: StepFunction, donate_argnums: object = (), **options: Any) -> StepFunction:
    """It is called only while an outer function is traced, and keeps no trace of its own."""

    @functools.wraps(function)
    def call(*args: Tree) -> Tree:
        return jax.jit(functools.partial(function), **options)(*args)

    return call


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Unchanged:
    place: int  # among the leaves of the state


def _jit_without_copies(
    step: StepFunction,
    outside: Callable[[], list[keras.Variable]],
    **options: Any,
) -> StepFunction:
    """Keras's step returns all variables, and a compiled one would copy those that are frozen.

    `outside` lists the variables that the step may read from outside its state.
    """

    def changes(state: Tree, data: Tree, outside_values: list[Tensor]) -> Tree:
        places = {id(leaf): _Unchanged(place) for place, leaf in enumerate(jax.tree.leaves(state))}
        with _storing(outside(), outside_values):
            result = step(state, data)
        return jax.tree.map(lambda leaf: places.get(id(leaf), leaf), result)

    changes.__name__ = getattr(step, "__name__", "step")  # for JAX's logs and profiles
    compiled = jax.jit(changes, **options)

    def whole(state: Tree, data: Tree) -> Tree:
        given = jax.tree.leaves(state)
        changed = compiled(state, data, read(outside()))
        leaves, form = jax.tree.flatten(changed, lambda leaf: type(leaf) is _Unchanged)
        return form.unflatten(given[x.place] if type(x) is _Unchanged else x for x in leaves)

    return whole


@contextlib.contextmanager
def _taking_any_batch() -> Iterator[None]:
    """A batch that does not divide among the devices goes whole to each, as an epoch's last may."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        yield
        return
    split = distribution.get_data_layout

    def layout(shape: tuple[int, ...]) -> keras.distribution.TensorLayout:
        if not (advice := _advice(shape[0])):
            return split(shape)
        if jax.process_count() > 1:
            raise ValueError(f"In each process, {advice} Drop a short last batch as well.")
        return keras.distribution.TensorLayout([None] * len(shape), distribution.device_mesh)

    with overriding(distribution, get_data_layout=layout):
        yield


class Trainer(BaseTrainer):
    """A step here never leaves the variables empty.

    Keras hands its steps the only copy of the weights, so an error or Ctrl-C can lose them.
    """

    fit = _taking_any_batch()(keras.Model.fit)
    evaluate = _taking_any_batch()(keras.Model.evaluate)
    predict = _taking_any_batch()(keras.Model.predict)
    train_on_batch = _taking_any_batch()(keras.Model.train_on_batch)
    test_on_batch = _taking_any_batch()(keras.Model.test_on_batch)
    predict_on_batch = _taking_any_batch()(keras.Model.predict_on_batch)

    def __init__(self, network: keras.Model, **options: Any) -> None:
        super().__init__(**options)

    @contextlib.contextmanager
    def _stepping(self, *args: Tree) -> Iterator[tuple[Tree, Callable[[Logs], Tree]]]:
        state, data = args
        with _holding(variables := self._step_variables, state):
            yield data, lambda logs: (logs, read(variables))

    @property
    def _step_variables(self) -> Tree:
        return (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )

    def test_step(self, state: Tree, data: Tree) -> tuple[dict[str, Tensor], Tree]:
        if self._has_data:
            return super().test_step(state, data)
        variables = (self.trainable_variables, self.non_trainable_variables, self.metrics_variables)
        returns = self._play(data)
        with _holding(variables, state):
            return self._count(returns), read(variables)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return

        if not self._has_data and keras.distribution.distribution() and jax.process_count() > 1:
            raise ValueError(
                "Every JAX process would play all of a simulator's episodes. Run one process, and "
                'give the simulator `workers` and `engine="ray"`.'
            )

        def first_step(state: Tree, iterator: Iterator[Tree]) -> Tree:
            data = next(iterator)
            first = compat.first_jax_batch(data, self.steps_per_execution)
            with announcing_wait(self, not self._has_data, HAS_GRAPH_MODE):
                self._prepare(_whole_batch(first) if self._has_data else first)
                with compat.compiling_jax_steps_with(_jit):
                    super(Trainer, self).make_train_function(force=True)
                # Preparing may have made or set variables, so `state` is out of date.
                state = compat.jax_state(self)
                batches = itertools.chain([data], iterator)
                assert self.train_function
                return jax.block_until_ready(self.train_function(state, batches))

        self.train_function = first_step

    def make_test_function(self, force: bool = False) -> None:
        with compat.compiling_jax_steps_with(_jit):
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with compat.compiling_jax_steps_with(_jit):
            super().make_predict_function(force)

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        if self.run_eagerly or not (self._has_data or options.get("concatenate_outputs")):
            step = jax.disable_jit()(step)  # else the loop over chunks would still be traced
        elif self.jit_compile:
            is_training = inspect.unwrap(step) == self.train_step
            # Keras's test step hides the network's weights from a metric, and so from a fitness.
            outside = self._outside_variables if is_training else lambda: self._changes.variables
            step = _jit_without_copies(
                step,
                functools.cache(outside),
                out_shardings=options.get("out_shardings"),
            )

        def finished_step(*args: Tree) -> Tree:
            # An error in a Python fitness must surface before its step's results replace the state.
            return jax.block_until_ready(step(*args))

        with compat.with_jit_compile(self, False):
            return stock(finished_step if self._calls_host else step)

    def _compile_function(self, function: StepFunction) -> StepFunction:
        if self.run_eagerly or not self._has_data:
            return jax.disable_jit()(function)
        if not self.jit_compile:
            return function

        @functools.cache
        def variables() -> list[keras.Variable]:
            return self.variables + self.metrics_variables + self._outside_variables()

        @jax.jit
        def pure(values: list[Tensor], *args: Tree) -> Tree:
            with _holding(variables(), values):
                return function(*args)

        return lambda *args: pure(read(variables()), *args)

    def _outside_variables(self) -> list[keras.Variable]:
        """Those that the objective reads and the model lacks. A trace would freeze their values."""
        own = set(map(id, self.variables + self.metrics_variables))
        return [variable for variable in self._changes.variables if id(variable) not in own]


def read(variables: Tree) -> Tree:
    return keras.tree.map_structure(lambda variable: variable.value, variables)


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    with _holding(variables.slots, state.slots):
        gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
    weights, slots = optimizer.stateless_apply(state.slots, gradients, state.weights)
    return state._replace(weights=list(weights), slots=list(slots))


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    return jax.grad(function, has_aux=True)(weights)


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    return jax.lax.map(function, stack)


def loop(start: int, stop: int, body: Callable[[Tensor, Tree], Tree], first: Tree) -> Tree:
    return jax.lax.fori_loop(start, stop, body, first)


def vectorized_map(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    # An error that is the user's own comes again in the loop.
    with contextlib.suppress(Exception), _without_flash_attention():
        return jax.vmap(function)(stack)
    return map_rows(function, stack)


def _without_flash_attention() -> compat.Context:
    """Meanwhile, XLA computes attention, and cuDNN does not.

    cuDNN needs a GPU. Under `vmap` it also gets a mask that the rows share in the wrong shape.
    """
    stock = jax.nn.dot_product_attention

    def attend(*args: Tensor, **options: Any) -> Tensor:
        return stock(*args, **options | {"implementation": "xla"})

    return overriding(jax.nn, dot_product_attention=attend)


def look_up(table: np.ndarray, places: Tensor) -> Tensor:
    return jax.numpy.take(table, places, axis=0, mode="clip")


def fused(function: Callable[[], Tree]) -> Tree:
    return function()


def compile_pure(function: Callable[..., Tree]) -> Callable[..., Tree]:
    jitted = jax.jit(function)

    def call(*args: Tree) -> Tree:
        with jax.disable_jit(False):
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
        return lambda x: jax.tree.map(np.array, compiled(constants, x))

    return bind


def call_on_host(
    function: Callable[[list[np.ndarray]], np.ndarray],
    stacks: list[Tensor],
    shape: tuple[int, ...],
    dtype: str,
) -> Tensor:
    shapes = [stack.shape[1:] for stack in stacks]

    def on_arrays(arrays: list[Tensor]) -> np.ndarray:
        copies = arrays[0].shape[: arrays[0].ndim - len(shapes[0])]  # `vmap` adds axes to these
        pairs = zip(map(np.array, arrays), shapes, strict=True)
        result = function([array.reshape(math.prod(copies), *own) for array, own in pairs])
        return result.reshape(*copies, *result.shape[1:])

    if not any(isinstance(stack, jax.core.Tracer) for stack in stacks):
        return jax.numpy.asarray(on_arrays(stacks))
    result = jax.ShapeDtypeStruct((*stacks[0].shape[:2], *shape), dtype)
    return jax.pure_callback(
        on_arrays, result, jax.lax.stop_gradient(stacks), vmap_method="broadcast_all"
    )


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Graph:
    graph = jax.make_jaxpr(function)(arguments).jaxpr
    operations = [(list(map(id, one.invars)), list(map(id, one.outvars))) for one in graph.eqns]
    return Graph(list(map(id, graph.invars)), operations, list(map(id, graph.outvars)))


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    return jax.numpy.matmul(a, b, precision="highest")


def rounds_products() -> bool:
    is_exact = jax.config.jax_default_matmul_precision in ("highest", "float32", "F32_F32_F32")
    return on_accelerator() and all(map(_has_tf32, jax.devices())) and not is_exact


def _has_tf32(device: Any) -> bool:
    """NVIDIA's GPUs have it from "8.0" on, and AMD's in the family "gfx94". A TPU rounds more."""
    capability = str(getattr(device, "compute_capability", "8.0"))
    major = capability.partition(".")[0]
    return int(major) >= 8 if major.isdigit() else capability.startswith("gfx94")


def correlate(x: Tensor, maps: Tensor, layer: keras.Layer) -> Tensor | None:
    return None


def row_by_row(rows: np.ndarray) -> object:
    return rows


def current_trace() -> object:
    return get_opaque_trace_state()


def lacks_values(error: BaseException) -> bool:
    kinds = jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError
    return isinstance(error, kinds)


def on_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def can_use_xla(function: Callable[[Tree], Tree], arguments: Tree) -> bool:
    return True


def _holding(variables: Tree, values: Tree) -> keras.StatelessScope:
    pairs = zip(keras.tree.flatten(variables), keras.tree.flatten(values), strict=True)
    return keras.StatelessScope(list(pairs))


@contextlib.contextmanager
def _storing(variables: list[keras.Variable], values: list[Tensor]) -> Iterator[None]:
    """Unlike a scope, this holds within Keras's own scopes too, which inherit nothing."""
    with contextlib.ExitStack() as stack:
        for variable, value in zip(variables, values, strict=True):
            stack.enter_context(compat.storing(variable, value))
        yield


# Several devices. Under `keras.distribution`, the step is one program on the global batch, and XLA
# splits it. What is left to do is for batches that do not divide, and for the first batch.


def _whole_batch(data: Tree) -> Tree:
    """The global batch, where this process can read all of it."""
    if keras.distribution.distribution() is None:
        return data
    data = to_tensors(multihost_utils.process_allgather(data, tiled=True))
    if jax.process_count() == 1 and (advice := _advice(Batch(data).size)):
        warnings.warn(f"Every device repeats the whole step, because {advice}", stacklevel=2)
    return data


def _advice(size: int) -> str | None:
    distribution = keras.distribution.distribution()
    mesh = distribution.device_mesh
    shares = mesh.shape[mesh.axis_names.index(distribution.batch_dim_name)]
    count = max(shares // jax.process_count(), 1)
    if size % count == 0:
        return None
    nearest = filter(None, (size - size % count, size + -size % count))
    return (
        f"a batch of {size} does not divide among {count} devices. "
        f"Use {' or '.join(map(str, nearest))}."
    )
