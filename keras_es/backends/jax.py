"""The step on JAX, where a compiled function is handed every variable's value."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
import numpy as np
from keras.src.trainers.data_adapters.data_adapter_utils import PartialBatchList

from keras_es.backends import meshes, waiting
from keras_es.core.devices import Devices
from keras_es.core.graphs import Graph
from keras_es.core.overriding import overriding
from keras_es.core.types import Batch, State, Tensor, Tree

# Without XLA, JAX runs one operation at a time.
HAS_GRAPH_MODE = False


class Trainer(keras.Model):
    """Puts a subclass's `_prepare`, `_advance`, `_play` and `_count` under Keras's loops.

    Keras hands its steps the only copy of the weights, so an error or Ctrl-C can lose them. Here a
    step neither empties the variables nor donates their buffers.
    """

    train_function: Any

    fit = meshes.taking_any_batch()(keras.Model.fit)
    evaluate = meshes.taking_any_batch()(keras.Model.evaluate)
    predict = meshes.taking_any_batch()(keras.Model.predict)
    train_on_batch = meshes.taking_any_batch()(keras.Model.train_on_batch)
    test_on_batch = meshes.taking_any_batch()(keras.Model.test_on_batch)
    predict_on_batch = meshes.taking_any_batch()(keras.Model.predict_on_batch)

    def __init__(self, network: keras.Model, **options: Any) -> None:
        super().__init__(**options)

    def train_step(self, state: Tree, data: Tree) -> tuple[dict[str, Tensor], Tree]:
        variables = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        with _holding(variables, state):
            return self._advance(data), read(variables)

    def test_step(self, state: Tree, data: Tree) -> tuple[dict[str, Tensor], Tree]:
        if not self._simulates:
            return super().test_step(state, data)
        variables = (self.trainable_variables, self.non_trainable_variables, self.metrics_variables)
        returns = self._play(data)
        with _holding(variables, state):
            return self._count(returns), read(variables)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return

        if self._simulates and keras.distribution.distribution() and jax.process_count() > 1:
            raise ValueError(
                "Every JAX process would play all of a simulator's episodes. Run one process, and "
                'give the simulator `workers` and `engine="ray"`.'
            )

        def first_step(state: Tree, iterator: Iterator[Tree]) -> Tree:
            data = first = next(iterator)
            if isinstance(data, PartialBatchList):
                first = data[0]
            elif self.steps_per_execution > 1:
                first = jax.tree.map(lambda stack: stack[0], data)
            with waiting.first_step(self, HAS_GRAPH_MODE):
                self._prepare(first if self._simulates else meshes.whole(first))
                super(Trainer, self).make_train_function(force=True)
                # Preparing may have made or set variables, so `state` is out of date.
                state = self._get_jax_state(True, True, True, True)
                batches = itertools.chain([data], iterator)
                return jax.block_until_ready(self.train_function(state, batches))

        self.train_function = first_step

    def _make_function(self, step: Callable[..., Tree], **options: Any) -> Callable[..., Tree]:
        if self.run_eagerly or (self._simulates and not options.get("concatenate_outputs")):
            step = jax.disable_jit()(step)  # else the loop over chunks would still be traced
        elif self.jit_compile:
            step = jax.jit(step, out_shardings=options.get("out_shardings"))

        def finished_step(*args: Tree) -> Tree:
            # An error in a Python fitness must surface before its step's results replace the state.
            return jax.block_until_ready(step(*args))

        with overriding(self, _jit_compile=False):
            return super()._make_function(finished_step if self._calls_host else step, **options)

    def _devices(self) -> Devices:
        return Devices()  # XLA splits the step itself

    def _undistributed(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _purge_model_variables(self, **kinds: bool) -> None:
        self._jax_state = None  # the variables are current, so nothing older may overwrite them

    def _get_unbuilt_components(self) -> tuple[bool, bool, bool, bool]:
        model, metrics, loss, optimizer = super()._get_unbuilt_components()
        if self._simulates:  # there is no data to build on
            return False, False, False, False
        return model, metrics or self._has_unbuilt_fitness, loss, optimizer


def read(variables: Tree) -> Tree:
    """The variables' present values."""
    return keras.tree.map_structure(lambda variable: variable.value, variables)


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    """The state after one update."""
    with _holding(variables.slots, state.slots):
        gradients = [optimizer.scale_loss(gradient) for gradient in gradients]
    weights, slots = optimizer.stateless_apply(state.slots, gradients, state.weights)
    return state._replace(weights=list(weights), slots=list(slots))


def gradient(
    function: Callable[[list[Tensor]], tuple[Tensor, Tree]], weights: list[Tensor]
) -> tuple[list[Tensor], Tree]:
    """The derivative of `function`'s first result, and its second result."""
    return jax.grad(function, has_aux=True)(weights)


def map_rows(function: Callable[[Tree], Tree], stack: Tree) -> Tree:
    """The stacked results of `function` on each row in turn. It is traced once."""
    return jax.lax.map(function, stack)


def fused(function: Callable[[], Tree]) -> Tree:
    return function()


def compile_pure(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """A function of tensors alone, compiled even inside an eager step."""
    jitted = jax.jit(function)

    def call(*args: Tree) -> Tree:
        with jax.disable_jit(False):
            return jitted(*args)

    return call


def compile_policy(
    function: Callable[[Tree, Tree], Tree], jit_compile: bool | None
) -> Callable[[Tree], Callable[[Tree], Tree]]:
    """`function(constants, x)`, in two calls. The second takes and gives NumPy, and is quick."""
    compiled = function if jit_compile is False else compile_pure(function)

    def bind(constants: Tree) -> Callable[[Tree], Tree]:
        constants = jax.device_put(constants, jax.devices("cpu")[0])
        return lambda x: jax.tree.map(np.array, compiled(constants, x))

    return bind


def compile_function(model: keras.Model, function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, compiled as the model's steps are. It may read variables, but not assign them."""
    if model.run_eagerly or model._simulates:
        return jax.disable_jit()(function)
    if not model.jit_compile:
        return function
    variables = model.variables + model.metrics_variables

    @jax.jit
    def pure(values: list[Tensor], *args: Tree) -> Tree:
        with _holding(variables, values):
            return function(*args)

    return lambda *args: pure(read(variables), *args)


def call_on_host(function: Callable[..., np.ndarray], arguments: Tree, rows: Tensor) -> Tensor:
    """`function` of the arguments as NumPy arrays; it gives a float32 for each of `rows`."""

    def on_arrays(arguments: Tree) -> np.ndarray:
        return function(*jax.tree.map(np.array, arguments))

    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
        return on_arrays(arguments)
    result = jax.ShapeDtypeStruct(rows.shape[:1], np.float32)
    return jax.pure_callback(on_arrays, result, arguments, vmap_method="sequential")


def trace(function: Callable[[list[Tensor]], list[Tensor]], arguments: list[Tensor]) -> Graph:
    graph = jax.make_jaxpr(function)(arguments).jaxpr
    operations = [(list(map(id, one.invars)), list(map(id, one.outvars))) for one in graph.eqns]
    return Graph(list(map(id, graph.invars)), operations, list(map(id, graph.outvars)))


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """By default, a GPU rounds the factors to ten bits."""
    return jax.numpy.matmul(a, b, precision="highest")


def on_accelerator() -> bool:
    return bool(jax.default_backend() != "cpu")


def can_vectorize(function: Callable[[Batch], Tree], batch: Batch) -> bool:
    """Whether `function`, which uses `vectorized_map`, traces."""
    try:
        jax.eval_shape(function, batch)
    except Exception:  # an error that is the user's own comes again in the real trace
        return False
    return True


def can_use_xla(function: Callable[[Tree], Tree], arguments: Tree) -> bool:
    return True


def _holding(variables: Tree, values: Tree) -> keras.StatelessScope:
    pairs = zip(keras.tree.flatten(variables), keras.tree.flatten(values), strict=True)
    return keras.StatelessScope(list(pairs))
