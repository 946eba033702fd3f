"""`ESModel`: the shell that Keras sees. The mathematics is elsewhere."""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es import assembly, planning, summary
from keras_es.backends import backend
from keras_es.core import checks
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.progress import PopulationLog, Progress
from keras_es.strategies import PerExampleES
from keras_es.strategies.base import Strategy
from keras_es.taps.passes import Scope, call_network

_TRAINING_LOGS = ("sigma", "evaluations", *PopulationLog.KEYS)


class _Run:
    """What a model keeps out of sight of Keras, which would track and save its attributes."""

    def __init__(self, model: keras.Model, strategy: Strategy | None, seed: int | None) -> None:
        self.asked = strategy
        self.progress = Progress(model, seed)
        self.log = PopulationLog()
        self.training: assembly.Training | None = None
        self.estimate: Callable[..., list[Tensor]] | None = None


@keras.saving.register_keras_serializable("keras_es")
class ESModel(backend.Trainer):
    """Trains a Keras model in place, from forward passes alone.

    Compile it and fit it as you would the network itself:

    ```python
    model = keras_es.ESModel(network)
    model.compile(optimizer="adam", loss="mse")
    model.fit(x, y, epochs=5)
    network.save("network.keras")
    ```

    Args:
        network: Any `keras.Model`.
        strategy: An object from `keras_es.strategies`, or its name: `"open_es"` or
            `"per_example_es"`. Defaults to `"auto"`: `PerExampleES` where each example's score
            depends on its own prediction alone, else `OpenES`.
        seed: The integer that all noise comes from. Defaults to `None`, which follows
            `keras.utils.set_random_seed`.
        name: The model's name.
    """

    def __init__(
        self,
        network: keras.Model,
        strategy: Strategy | str = "auto",
        *,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(network, keras.Model) or isinstance(network, ESModel):
            raise TypeError(
                "`network` must be a plain `keras.Model`. Put layers in a `keras.Sequential`; for "
                f"an `ESModel`, pass its `.network`. Received: network={network!r}"
            )
        super().__init__(name=name, dtype=network.dtype_policy, autocast=False)
        # The network converts and checks its own inputs, and sets its own masks.
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.supports_masking = True
        self._network = network
        self._run = _Run(self, assembly.get_strategy(strategy), seed)
        self._jit_is_automatic = True
        self.built = network.built

    @property
    def network(self) -> keras.Model:
        """The wrapped model, which holds the trained weights."""
        return self._network

    @property
    def strategy(self) -> Strategy:
        """The strategy in use. `"auto"` reads as `PerExampleES` until the first batch decides."""
        run = self._run
        return run.training.strategy if run.training else run.asked or PerExampleES()

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.network, "output_names", None)

    def call(self, inputs: Tree, training: bool | None = None) -> Tree:
        return call_network(self.network, inputs, training)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`. `jit_compile="auto"` picks the faster of XLA and graph mode."""
        self._jit_is_automatic = False
        self._run.training = self._run.estimate = None
        super().compile(*args, **kwargs)

    def estimate_gradient(
        self, x: Tree = None, y: Tree = None, sample_weight: Tree = None, *, step: int | None = None
    ) -> list[Tensor]:
        """One estimate of the loss's gradient, for a training loop of your own.

        It changes no weight and no optimizer state.

        Args:
            x: One batch of inputs.
            y: Its targets.
            sample_weight: Its weights.
            step: If given, the noise and sigma are those of that training step, so the call is
                repeatable. Defaults to `None`: fresh noise at each call.

        Returns:
            A tensor for each of `network.trainable_variables`, signed for a descending optimizer.
        """
        self._assert_compile_called("estimate_gradient")
        if x is None:
            raise ValueError("`estimate_gradient` needs a batch of inputs. Received: x=None")
        data = backend.as_tensors((x, y, sample_weight))
        self._prepare(data)
        run, progress = self._run, self._run.progress
        if step is None:
            count = ops.copy(progress.draws.value)
            progress.draws.assign(count + np.uint32(1))
        else:
            count = ops.cast(checks.integer("step", step, minimum=0), "uint32")
        if run.estimate is None:
            run.estimate = backend.compile_function(self, self._estimate)
        return run.estimate(Batch(*data), count, ops.convert_to_tensor(step is None))

    def train_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.train_on_batch`. The population's logs need `return_dict=True`."""
        result = super().train_on_batch(*args, **kwargs)
        self._finish_steps()
        return result

    def summary(
        self,
        line_length: int | None = None,
        positions: list[float] | None = None,
        print_fn: Callable[[str], None] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Prints the network's summary, then the strategy and how each layer is perturbed."""
        self.network.summary(line_length, positions, print_fn, *args, **kwargs)
        for line in summary.describe(self.network, self.strategy, self._run.training):
            (print_fn or keras.src.utils.io_utils.print_msg)(line)

    @property
    def metrics(self) -> list[keras.Metric]:
        return [*super().metrics, self._run.log] if self.compiled else super().metrics

    def get_metrics_result(self) -> dict[str, Tensor]:
        results = super().get_metrics_result()
        return {name: value for name, value in results.items() if name not in PopulationLog.KEYS}

    def _prepare(self, data: Tree) -> None:
        """Build everything and make the automatic choices, on the first batch after `compile`."""
        if self._is_prepared():
            return
        batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
        self._build_on(batch)
        self._run.training = assembly.assemble(self, self._run.asked, batch)
        self._run.estimate = self.train_function = None

    def _build_on(self, batch: Batch) -> None:
        if not self.built:
            self(batch.x, training=False)
        with Scope(lambda variable: None):  # the loss and the metrics build when first called
            self._update_metrics(batch, self(batch.x, training=True))
        if self.optimizer is None:
            raise ValueError("Training needs an optimizer. Pass one to `compile`. Received: None")
        if self.trainable_variables and not self.optimizer.built:
            self.optimizer.build(self.trainable_variables)

    def _is_prepared(self) -> bool:
        training = self._run.training
        weights = list(map(id, self.network.trainable_variables))
        return training is not None and list(map(id, training.variables.weights)) == weights

    @property
    def _training(self) -> assembly.Training:
        if self._run.training is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self._run.training

    def _advance(self, data: Tree) -> dict[str, Tensor]:
        """One training step, on the variables. Returns its logs."""
        training, progress = self._training, self._run.progress
        batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
        step = backend.read(progress.step)
        sigma = training.strategy._sigma_at(step)
        before = backend.read(training.state)
        after, report = training.stepper.step(before, batch, progress.step_key(step), sigma)
        _assign(training.state, after, before)
        _assign(self.metrics_variables, report.metrics)
        self._run.log.update_state(report, training.problem.objective.sign, batch.size)
        evaluations = progress.advance(
            ops.cast(batch.size, "uint32") * np.uint32(report.scores.shape[0])
        )
        logs = {"sigma": sigma, "evaluations": evaluations, **self._run.log.result()}
        return {**self.get_metrics_result(), **logs}

    def _estimate(self, batch: Batch, count: Tensor, fresh: Tensor) -> list[Tensor]:
        training, progress = self._training, self._run.progress
        key, step = ops.cond(
            fresh,
            lambda: (progress.draw_key(count), backend.read(progress.step)),
            lambda: (progress.step_key(count), count),
        )
        sigma = training.strategy._sigma_at(step)
        state = backend.read(training.variables)
        return training.stepper.estimate(state, batch, key, sigma)[0].gradients

    def _update_metrics(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        loss = self._compute_loss(batch.x, batch.y, predictions, batch.sample_weight)
        self._loss_tracker.update_state(loss, sample_weight=batch.size)
        self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
        return backend.read(self.metrics_variables)

    def _finish_steps(self) -> None:
        """Show the user the outcome of some steps: the weights, and what went wrong."""
        training = self._run.training
        if training is None:
            return
        state = backend.read(training.state)
        _assign(training.variables, training.stepper.publish(state))
        if skipped := int(self._run.log.skipped_steps.numpy()):
            warnings.warn(
                f"Skipped {skipped} step(s), up to step {int(self._run.progress.step.numpy())}: no "
                "candidate had a finite score, or the update was not finite. They left the weights "
                "and the optimizer as they were. Look for NaN or infinity in the data and the "
                "loss, lower the learning rate, and keep `sigma` small but above 0.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _get_metrics_result_or_logs(self, logs: dict[str, Tensor]) -> dict[str, Tensor]:
        # The one call that Keras makes between an epoch's last step and its validation.
        if "sigma" in logs:
            self._finish_steps()
        return super()._get_metrics_result_or_logs(logs)

    def _flatten_metrics_in_order(self, logs: dict[str, Any]) -> Any:
        usual = {name: value for name, value in logs.items() if name not in _TRAINING_LOGS}
        return super()._flatten_metrics_in_order(usual)

    def _resolve_auto_jit_compile(self) -> bool:
        self._jit_is_automatic = True
        supported = keras.src.trainers.trainer.model_supports_jit(self)
        return bool(supported) and planning.prefers_xla(self.network)

    def _assert_compile_called(self, method_name: str | None = None) -> None:
        if not self.compiled:
            raise ValueError(
                f"The `ESModel` is not compiled. Call `model.compile(optimizer=..., loss=...)` "
                f"before `{method_name}`; compiling the network inside it is not enough."
            )


def _assign(variables: Tree, values: Tree, unchanged: Tree = ()) -> None:
    """Assign all `values`, but for those that are the very tensors in `unchanged`."""
    skip = set(map(id, keras.tree.flatten(unchanged)))
    for variable, value in zip(*map(keras.tree.flatten, (variables, values)), strict=True):
        if id(value) not in skip:
            variable.assign(value)
