"""The loops of `fit`, `evaluate` and `predict` on JAX."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras

from keras_es.backends.base_trainer import BaseTrainer, StepCall
from keras_es.backends.jax.compiling import jit_without_copies, jit_without_donation
from keras_es.backends.jax.distribution import (
    accepting_uneven_batches,
    gather_batch,
    refuse_simulator_on_several_processes,
)
from keras_es.backends.jax.functions import HAS_GRAPH_MODE, read, scope_with_values
from keras_es.backends.waiting import announcing_wait
from keras_es.core import Logs, Tensor, Tree, compat
from keras_es.core.compat import StepFunction


def _fetch_logs(logs: Logs | None) -> Logs | None:
    """Wait for the step, and copy its logs from the device."""

    def fetch(value: object) -> object:
        return jax.device_get(value) if isinstance(value, jax.Array) else value

    return jax.tree.map(fetch, logs)


@contextlib.contextmanager
def _running_keras() -> Iterator[None]:
    """Make Keras's loops heed Ctrl-C, and take a batch that does not divide among the devices."""
    with compat.fetching_jax_logs(_fetch_logs), accepting_uneven_batches():
        yield


class Trainer(BaseTrainer):
    """The base of `ESModel` on JAX. A step here never leaves the variables empty.

    Keras's own trainer hands its steps the only copy of the weights, so an error or Ctrl-C can lose
    them.
    """

    fit = _running_keras()(keras.Model.fit)
    evaluate = _running_keras()(keras.Model.evaluate)
    predict = _running_keras()(keras.Model.predict)
    train_on_batch = _running_keras()(keras.Model.train_on_batch)
    test_on_batch = _running_keras()(keras.Model.test_on_batch)
    predict_on_batch = _running_keras()(keras.Model.predict_on_batch)

    def __init__(self, network: keras.Model, **options: Any) -> None:
        super().__init__(**options)  # only TensorFlow's trainer needs the network

    @contextlib.contextmanager
    def _stepping(self, *args: Tree) -> Iterator[StepCall]:
        state, data = args
        variables = self._step_variables
        with scope_with_values(variables, state):
            yield StepCall(data, make_result=lambda logs: (logs, read(variables)))

    @property
    def _step_variables(self) -> Tree:
        """The variables whose values Keras passes to `train_step`, in the order of its state."""
        return (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )

    def test_step(self, state: Tree, data: Tree) -> tuple[Logs, Tree]:
        if self._has_data:
            return super().test_step(state, data)
        variables = (self.trainable_variables, self.non_trainable_variables, self.metrics_variables)
        returns = self._play(data)
        with scope_with_values(variables, state):
            logs = self._count(returns)
            return logs, read(variables)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return
        if not self._has_data:
            refuse_simulator_on_several_processes()

        def run_first_step(state: Tree, iterator: Iterator[Tree]) -> Tree:
            """Assemble the step on the first batch, make the real function, and run that."""
            data = next(iterator)
            first_batch = compat.first_jax_batch(data, self.steps_per_execution)
            with announcing_wait(self, self._plays_in_python, HAS_GRAPH_MODE):
                if self._has_data:
                    first_batch = gather_batch(first_batch)
                self._prepare(first_batch)
                with compat.compiling_jax_steps_with(jit_without_donation):
                    super(Trainer, self).make_train_function(force=True)
                # Preparing may have made or set variables, so `state` is out of date.
                state = compat.jax_state(self)
                batches = itertools.chain([data], iterator)
                assert self.train_function
                return jax.block_until_ready(self.train_function(state, batches))

        self.train_function = run_first_step

    def make_test_function(self, force: bool = False) -> None:
        with compat.compiling_jax_steps_with(jit_without_donation):
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with compat.compiling_jax_steps_with(jit_without_donation):
            super().make_predict_function(force)

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        """Compile the step here, and have Keras loop over it without compiling."""
        is_predicting = options.get("concatenate_outputs", False)
        plays_episodes = not self._has_data and not is_predicting
        # An evaluation counts its draws outside the state. A `Rollout` compiles its own episodes.
        evaluates_episodes = plays_episodes and inspect.unwrap(step) != self.train_step
        if self.run_eagerly or (plays_episodes and self._plays_in_python):
            step = jax.disable_jit()(step)  # else the loop over chunks would still be traced
        elif self.jit_compile and not evaluates_episodes:
            step = self._jit_step(step, options.get("out_shardings"))

        def step_and_wait(*args: Tree) -> Tree:
            return jax.block_until_ready(step(*args))

        with compat.with_jit_compile(self, False):
            if self._calls_host:
                # An error in Python must surface before its step's results replace the state.
                return stock(step_and_wait)
            return stock(step)

    def _jit_step(self, step: StepFunction, out_shardings: Tree) -> StepFunction:
        is_training = inspect.unwrap(step) == self.train_step

        @functools.cache
        def list_outside_variables() -> list[keras.Variable]:
            if is_training:
                return self._list_foreign_variables()
            # Keras's test step hides the network's weights from a metric, and so from a fitness.
            return self._changes.variables

        return jit_without_copies(step, list_outside_variables, out_shardings=out_shardings)

    def _compile_function(self, function: StepFunction) -> StepFunction:
        if self.run_eagerly or self._plays_in_python:
            return jax.disable_jit()(function)
        if not self.jit_compile:
            return function

        @functools.cache
        def list_variables() -> list[keras.Variable]:
            return self.variables + self.metrics_variables + self._list_foreign_variables()

        @jax.jit
        def pure(values: list[Tensor], *args: Tree) -> Tree:
            with scope_with_values(list_variables(), values):
                return function(*args)

        def call(*args: Tree) -> Tree:
            return pure(read(list_variables()), *args)

        return call

    def _list_foreign_variables(self) -> list[keras.Variable]:
        """List the variables that the objective reads, and that are not the model's.

        A trace would freeze their values unless they are passed to it as arguments.
        """
        model_ids = {id(variable) for variable in self.variables + self.metrics_variables}
        return [variable for variable in self._changes.variables if id(variable) not in model_ids]
