"""The step on TensorFlow, where a compiled function reads and assigns variables itself."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_es.core.overriding import overriding
from keras_es.core.types import Batch, State, Tensor, Tree

# Without XLA, TensorFlow still runs a graph, and that is the faster for convolutions on a CPU.
HAS_GRAPH_MODE = True


class Trainer(keras.Model):
    """Puts `_prepare(data)` and `_advance(data)` of a subclass under `fit`."""

    train_function: Any

    def train_step(self, data: Tree) -> dict[str, Tensor]:
        if tf.executing_eagerly():
            data = as_tensors(data)
            self._prepare(data)
        return self._advance(data)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return
        if self.distribute_strategy.num_replicas_in_sync > 1:
            raise ValueError(
                "keras_es trains on one device. Create the model outside the scope of "
                f"`tf.distribute`. Received: {type(self.distribute_strategy).__name__}"
            )

        def first_step(iterator: Iterator[Tree]) -> dict[str, Tensor]:
            # The batch is put back, not peeked at: a generator could not give it twice.
            data = next(iterator)
            self._prepare(self._autoconvert_optionals(as_tensors)(data))
            super(Trainer, self).make_train_function(force=True)
            return self.train_function(itertools.chain([data], iterator))

        self.train_function = first_step

    def make_test_function(self, force: bool = False) -> None:
        with self._stock_jit_compile():
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with self._stock_jit_compile():
            super().make_predict_function(force)

    def _stock_jit_compile(self) -> contextlib.AbstractContextManager[None]:
        """The automatic choice is about training. Plain passes run as Keras would run them."""
        if not self._jit_is_automatic:
            return contextlib.nullcontext()
        stock = keras.Model._resolve_auto_jit_compile(self)
        return overriding(self, _jit_compile=stock and self._jit_compile is not False)


def as_tensors(tree: Tree) -> Tree:
    return keras.tree.map_structure(
        lambda v: v if v is None else keras.ops.convert_to_tensor(v), tree
    )


def read(variables: Tree) -> Tree:
    """The variables' present values, which later assignments do not change."""
    return keras.tree.map_structure(lambda v: tf.convert_to_tensor(v.value), variables)


def descend(
    optimizer: keras.Optimizer, variables: State, state: State, gradients: list[Tensor]
) -> State:
    """The state after one update. TensorFlow's optimizers work only in their own variables."""
    # Weight decay needs no gradient, so it could run even in a step whose fitness then raises.
    with tf.control_dependencies(gradients):
        held = zip(variables.weights + variables.slots, state.weights + state.slots, strict=True)
        for variable, value in held:
            variable.assign(value)
        optimizer.apply([optimizer.scale_loss(g) for g in gradients], variables.weights)
    return state._replace(weights=read(variables.weights), slots=read(variables.slots))


def compile_function(model: keras.Model, function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, compiled as the model's steps are. It may read variables, but not assign them."""
    if model.run_eagerly:
        return function
    return tf.function(
        function, jit_compile=model.jit_compile, reduce_retracing=True, autograph=False
    )


def call_on_host(function: Callable[..., np.ndarray], arguments: Tree, rows: Tensor) -> Tensor:
    """`function` of the arguments as NumPy arrays; it gives a float32 for each of `rows`."""
    leaves = keras.tree.flatten(arguments)
    tensors = [leaf for leaf in leaves if leaf is not None]

    def on_arrays(*arrays: Tensor) -> np.ndarray:
        copies = (np.array(array) for array in arrays)
        filled = [leaf if leaf is None else next(copies) for leaf in leaves]
        return function(*keras.tree.pack_sequence_as(arguments, filled))

    if tf.executing_eagerly():
        return on_arrays(*tensors)
    return tf.reshape(tf.numpy_function(on_arrays, tensors, tf.float32), keras.ops.shape(rows)[:1])


def on_accelerator() -> bool:
    return any(device.device_type != "CPU" for device in tf.config.get_visible_devices())


def can_vectorize(function: Callable[[Batch], Tree], batch: Batch) -> bool:
    """Whether `function`, which uses `vectorized_map`, traces without falling back to a loop."""
    logger = tf.get_logger()
    level = logger.level
    logger.setLevel(logging.ERROR)  # each fallback would print a warning
    try:
        graph = _traced(function, jit_compile=False).get_concrete_function(batch).graph
    except Exception:  # an error that is the user's own comes again in the real trace
        return False
    finally:
        logger.setLevel(level)
    return not any(op.type in ("While", "StatelessWhile") for op in graph.get_operations())


def can_use_xla(function: Callable[[Batch], Tree], batch: Batch) -> bool:
    """Whether XLA has a kernel for every operation in `function`."""
    try:
        _traced(function, jit_compile=True).experimental_get_compiler_ir(batch)(stage="hlo")
    except Exception:  # as above
        return False
    return True


def _traced(function: Callable[[Batch], Tree], jit_compile: bool) -> Any:
    return tf.function(function, jit_compile=jit_compile, autograph=False)
