"""The loops of `fit`, `evaluate` and `predict` on TensorFlow."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from keras_es.backends.base_trainer import BaseTrainer, StepCall
from keras_es.backends.tensorflow.distribution import (
    gather_batch,
    make_devices,
    on_first_copies,
    outside_strategy,
)
from keras_es.backends.tensorflow.functions import HAS_GRAPH_MODE, _devices_of
from keras_es.backends.tensorflow.tracing import TracedStep, make_tf_function
from keras_es.backends.waiting import announcing_wait
from keras_es.core import Devices, Logs, Tree, compat
from keras_es.core.compat import StepFunction
from keras_es.core.trees import to_tensors


class Trainer(BaseTrainer):
    """The base of `ESModel` on TensorFlow."""

    # Keras's own methods, each run outside the scope of any `tf.distribute` strategy.
    fit = outside_strategy()(keras.Model.fit)
    evaluate = outside_strategy()(keras.Model.evaluate)
    predict = outside_strategy()(keras.Model.predict)
    train_on_batch = outside_strategy()(keras.Model.train_on_batch)
    test_on_batch = outside_strategy()(keras.Model.test_on_batch)
    predict_on_batch = outside_strategy()(keras.Model.predict_on_batch)

    def __init__(self, network: keras.Model, **options: Any) -> None:
        super().__init__(**options)
        strategy = compat.take_tf_strategy(self, network)
        object.__setattr__(self, "_device_names", _devices_of(strategy))  # hidden from Keras

    @contextlib.contextmanager
    def _stepping(self, *args: Tree) -> Iterator[StepCall]:
        data = gather_batch(*args)
        if tf.executing_eagerly():
            data = to_tensors(data)
            self._prepare(data)
        with self._undistributed():
            yield StepCall(data, make_result=lambda logs: logs)

    def test_step(self, data: Tree) -> Logs:
        data = gather_batch(data)
        if self._has_data:
            with self._undistributed(writes=False):
                return super().test_step(data)
        returns = self._play(data)
        with self._undistributed(writes=False):
            return self._count(returns)

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is not None and not force and self._is_prepared():
            return

        def run_first_step(iterator: Iterator[Tree]) -> Logs:
            """Assemble the step on the first batch, make the real function, and run that."""
            # The batch is taken and handed on, not peeked at: a generator could not give it twice.
            data = next(iterator)
            with announcing_wait(self, self._plays_in_python, HAS_GRAPH_MODE):
                self._prepare(self._batch_to_tensors(data))
                super(Trainer, self).make_train_function(force=True)
                assert self.train_function
                return self.train_function(iterator, data)

        self.train_function = run_first_step

    def make_test_function(self, force: bool = False) -> None:
        with self._with_stock_jit_compile():
            super().make_test_function(force)

    def make_predict_function(self, force: bool = False) -> None:
        with self._with_stock_jit_compile():
            super().make_predict_function(force)

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        """Make a loop over `steps_per_execution` in Python, so that all batches share one trace.

        Keras's own loop is a second graph, with a second compilation.
        """
        with compat.with_jit_compile(self, self._compiles_whole_steps):
            stock_loop = stock(step)
        is_eager = self.run_eagerly or self._plays_in_python
        traces_train_step = step == self.train_step and not is_eager
        traced_step = TracedStep(step, self._uses_xla)

        def run_steps(iterator: Iterator[Tree], first_batch: Tree = None) -> Tree:
            later_batches = itertools.islice(iterator, self.steps_per_execution - 1)
            if first_batch is None:
                first_batch = next(iterator)
            for data in itertools.chain([first_batch], later_batches):
                if traces_train_step:
                    logs = traced_step(self._batch_to_tensors(data), iterator)
                elif self._has_data:
                    logs = stock_loop([data])
                else:  # whatever a simulator can compile, it compiles itself
                    logs = step(data)
            return logs

        return run_steps

    def _batch_to_tensors(self, data: Tree) -> Tree:
        convert = compat.taking_tf_optionals(self, to_tensors)
        return convert(gather_batch(data))

    def _uses_xla(self) -> bool:
        """Whether XLA is to compile the next training step. A long run may switch to it."""
        self._settle_xla()
        return self._compiles_whole_steps

    @property
    def _compiles_whole_steps(self) -> bool:
        """Whether XLA gets a step as a whole.

        XLA would put a whole step on one device. With several, it gets each device's share apart.
        """
        return bool(self.jit_compile) and len(self._device_names) < 2

    def _compile_function(self, function: StepFunction) -> StepFunction:
        if not (self.run_eagerly or self._plays_in_python):
            function = make_tf_function(function, self._compiles_whole_steps, reduce_retracing=True)

        def call(*args: Tree) -> Tree:
            with self._undistributed(writes=False):
                return function(*args)

        return call

    def _devices(self, jit_compile: bool) -> Devices:
        return make_devices(self._device_names, jit_compile)

    def _undistributed(self, writes: bool = True) -> compat.Context:
        if not self._device_names:
            return outside_strategy()
        return on_first_copies(self, self._device_names[0], writes)

    def _with_stock_jit_compile(self) -> compat.Context:
        """Within the block, `jit_compile="auto"` means XLA only where Keras would choose it too.

        Our automatic choice is about training. Evaluating and predicting are plain passes.
        """
        if not self._jit_is_automatic:
            return contextlib.nullcontext()
        jit_compile = compat.stock_jit_compile(self) and self.jit_compile
        return compat.with_jit_compile(self, jit_compile)
