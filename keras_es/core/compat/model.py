"""The base class through which `ESModel` overrides the private hooks of Keras's trainer."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras.src.trainers.compile_utils import CompileMetrics

from keras_es.core import Logs, Tree
from keras_es.core.compat.overrides import overriding
from keras_es.core.compat.trainer import StepFunction, supports_xla, with_jit_compile


class Model(keras.Model):
    """Overrides the private hooks of Keras's trainer, and passes them on to methods of our own."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # The network converts and checks its own inputs.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True

    # Our own methods, which a subclass defines.

    def _check_compiled(self, method_name: str | None) -> None:
        """Raise an error if the model is not ready for the public method of this name."""
        raise NotImplementedError

    def _prefers_xla(self) -> bool:
        """Whether `jit_compile="auto"` means XLA, given that the layers support it."""
        raise NotImplementedError

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        """Make the function that runs `step` on an iterator's next batches.

        `stock(step)` makes Keras's own, and `options` are what Keras passed for that.
        """
        raise NotImplementedError

    def _expect_changes(self) -> None:
        """Note that the user's code has had its turn: an epoch, evaluation or lone batch begins."""
        raise NotImplementedError

    def _following_changes(self, make: Callable[[], StepFunction]) -> StepFunction:
        """Return a function that runs `make()`'s result, made anew when the objective changes."""
        raise NotImplementedError

    def _finish_logs(self, logs: Logs) -> Logs:
        """Complete the logs. Keras makes no other call between an epoch and its validation."""
        raise NotImplementedError

    def _listed_logs(self, logs: Logs) -> Logs:
        """Select the logs that `train_on_batch` and `evaluate` return as a list."""
        raise NotImplementedError

    @property
    def _has_data(self) -> bool:
        """Whether the model trains on the data passed to `fit`, and not in a simulator."""
        raise NotImplementedError

    @property
    def _has_unbuilt_fitness(self) -> bool:
        """Whether the model has a fitness whose variables are still to be made."""
        raise NotImplementedError

    # Keras's hooks.

    def _assert_compile_called(self, method_name: str | None = None) -> None:
        self._check_compiled(method_name)
        self._expect_changes()

    def reset_metrics(self) -> None:
        # Keras calls this as each epoch begins.
        super().reset_metrics()
        self._expect_changes()

    def _resolve_auto_jit_compile(self) -> bool:
        return supports_xla(self) and self._prefers_xla()

    def _make_function(self, step: StepFunction, **options: Any) -> StepFunction:
        stock = functools.partial(super()._make_function, **options)
        jit_compile = self.jit_compile  # a loop that is made anew later keeps this setting

        def make_loop() -> StepFunction:
            with with_jit_compile(self, jit_compile):
                return self._make_loop(step, stock, **options)

        return self._following_changes(make_loop)

    def _get_metrics_result_or_logs(self, logs: Logs) -> Logs:
        return super()._get_metrics_result_or_logs(self._finish_logs(logs))

    def _flatten_metrics_in_order(self, logs: Logs) -> Tree:
        return super()._flatten_metrics_in_order(self._listed_logs(logs))

    def _maybe_build(self, call_spec: object) -> None:
        """Do nothing. The network builds itself when called, from dtypes as well as shapes."""

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        metrics = self._compile_metrics
        if self._has_unbuilt_fitness and (metrics is None or metrics.built):
            # Keras calls `compute_metrics`, which builds the fitness, only for unbuilt metrics.
            metrics = CompileMetrics(None, None)
        if self._has_data:
            with overriding(self, _compile_metrics=metrics):
                super()._symbolic_build(*args, **kwargs)

    def _purge_model_variables(self, **kinds: bool) -> None:
        """On JAX, let the variables keep their values during `fit`, where Keras would empty them.

        Keras must then not put the state that it has kept from an earlier step into the variables.
        """
        self._jax_state = None
