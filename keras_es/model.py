"""`ESModel`: what Keras sees. Its `train_step` hands each batch to a `Step`."""

import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import keras
from keras import ops

from keras_es import saving
from keras_es.backends import Trainer, backend, descent
from keras_es.backends.host import raising_original_errors
from keras_es.core import Batch, Logs, Tensor, Tree, checks, compat, trees
from keras_es.core.compat import call_network, file_utils, overriding, print_msg
from keras_es.fitness import Limit
from keras_es.layers import hosts_of
from keras_es.objectives import LossObjective
from keras_es.saving import exporting, upgrade
from keras_es.saving.files import replacing_backups
from keras_es.saving.lora import guard_save
from keras_es.saving.unmerged import Unmerged
from keras_es.simulation.errors import Unwrapping
from keras_es.simulation.novelty import Novelty
from keras_es.sources import Choices, Compiled, Request, planning, refusals
from keras_es.sources.simulator import blank_batch, evaluate_arguments, fit_arguments, refuse_data
from keras_es.sparsity import Sparsity
from keras_es.step import labels
from keras_es.step.changes import refresh_untraced_code, traced_code
from keras_es.step.limit_checks import LimitChecker
from keras_es.step.logs import list_callbacks, with_progress_bar, without_training_logs
from keras_es.step.run import Run, unless_lost
from keras_es.step.validation import GatheringTestFunction, TrainingData, choose_gathering
from keras_es.step.variables import Extras, Progress
from keras_es.strategies.base import BaseStrategy
from keras_es.strategies.choice import identify_strategy
from keras_es.swarm import Swarm


def _network_property(name: str) -> property:
    return property(lambda model: getattr(model.network, name), doc=f"The network's `{name}`.")


@keras.saving.register_keras_serializable("keras_es")
class ESModel(Trainer):
    """Trains a Keras model in place, by default from forward passes alone.

    Compile it and fit it as you would the network itself:

    ```python
    model = keras_es.ESModel(network)
    model.compile(optimizer="adam", loss="mse")
    model.fit(x, y, epochs=5)
    network.save("network.keras")
    ```

    Args:
        network: Any `keras.Model`.
        strategy: An object from `keras_es.strategies`, one of your own, or a name. Defaults to
            `"auto"`, which takes no derivative: it is `PerExampleES` wherever each example can
            have a score of its own, and else `OpenES`. If only a part of the network or only the
            score lacks a derivative, try `"hybrid"` first. The other names are `"per_example_es"`,
            `"open_es"`, `"layerwise"`, `"local_heads"`, `"pgpe"`, `"snes"`, `"sep_cma"`,
            `"cma_es"`, `"ars"`, `"random_walk"` and `"noisy_backprop"`.
        fitness: A score to maximise in place of the loss: a `keras.ops` function
            `(y_true, y_pred)`, a Keras metric or its name, or a wrapper from `keras_es.fitness`.
            Defaults to `None`, which minimises the compiled loss.
        subject_to: Limits on further scores that the trained network is to meet on the training
            data: a list of `fitness.AtLeast` and `fitness.AtMost`. Defaults to `None`.
        swarm: A `Swarm`, to train several networks that clone each other. Defaults to `None`.
        novelty: A `Novelty`, to reward new behaviour in a simulator. Defaults to `None`.
        sparsity: A `Sparsity`, to keep a fraction of the weights at zero. Defaults to `None`.
        seed: The integer that all noise comes from. Defaults to `None`, which follows
            `keras.utils.set_random_seed`.
        memory_budget: The bytes that a step on data may hold on one device. Fewer candidates are
            scored at once to stay within it, and a run that still does not fit is refused before
            its first step. Defaults to `None`.
        name: The model's name.
    """

    test_function: Any
    _gathering: GatheringTestFunction | None = None  # during an evaluation that needs it

    input = _network_property("input")
    inputs = _network_property("inputs")
    input_shape = _network_property("input_shape")
    output = _network_property("output")
    outputs = _network_property("outputs")
    output_shape = _network_property("output_shape")

    def __init__(
        self,
        network: keras.Model,
        strategy: BaseStrategy | str = "auto",
        *,
        fitness: Any = None,
        subject_to: Sequence[Limit] | None = None,
        swarm: Swarm | None = None,
        novelty: Novelty | None = None,
        sparsity: Sparsity | None = None,
        seed: int | None = None,
        memory_budget: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(network, keras.Model) or isinstance(network, ESModel):
            raise TypeError(
                "`network` must be a plain `keras.Model`. Put layers in a `keras.Sequential`; for "
                f"an `ESModel`, pass its `.network`. Received: network={network!r}"
            )
        checks.instance("novelty", novelty, Novelty)
        checks.instance("sparsity", sparsity, Sparsity)
        if memory_budget is not None:
            memory_budget = checks.integer("memory_budget", memory_budget, minimum=1)
        super().__init__(network, name=name, dtype=network.dtype_policy, autocast=False)
        self.supports_masking = True  # the network sets its own masks
        self._network = network
        guard_save(network)
        # Keras saves and loads these two after the network, in the order of their names.
        self._unmerged = Unmerged(network)
        self._when_loaded = upgrade.AfterLoading(self._finish_loading)
        self._jit_is_automatic = True
        request = Request(novelty=novelty, sparsity=sparsity, memory_budget=memory_budget)
        progress = Progress(self.add_weight, seed)
        extras = Extras(compat.own_buffers(self))
        self._run = Run(network, identify_strategy(strategy), request, progress, extras)
        self._run.configure(fitness=fitness, swarm=swarm, subject_to=subject_to)

    def train_step(self, *args: Tree) -> Tree:
        """One step. Keras passes the batch, and on JAX the variables' values before it."""
        with self._stepping(*args) as (data, make_result):
            batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
            step = self._run.prepared_step
            start = self._run.start_step()
            state, report = step.run(start.state, batch, start.info)
            logs = self._run.finish_step(start, state, report, batch)
            return make_result({**self.get_metrics_result(), **logs})

    @property
    def network(self) -> keras.Model:
        """The wrapped model, which holds the trained weights."""
        return self._network

    @property
    def strategy(self) -> BaseStrategy:
        """The strategy in use. `"auto"` reads as `PerExampleES` until the first batch decides."""
        return self._run.strategy

    @property
    def fitness(self) -> Any:
        """The score that is maximised, or None. It may be set between two calls of `fit`."""
        return unless_lost(self._run.given["fitness"])

    @fitness.setter
    def fitness(self, fitness: Any) -> None:
        self._replace_setting("fitness", fitness)

    @property
    def subject_to(self) -> tuple[Limit, ...]:
        """The limits. Setting others, between two calls of `fit`, starts their multipliers at 0."""
        return unless_lost(self._run.given["subject_to"]) or ()

    @subject_to.setter
    def subject_to(self, limits: Sequence[Limit] | None) -> None:
        self._replace_setting("subject_to", limits)

    @property
    def swarm(self) -> Swarm | None:
        """The swarm's settings, or None. Setting another starts its walkers from the network."""
        return self._run.request.swarm

    @swarm.setter
    def swarm(self, swarm: Swarm | None) -> None:
        self._replace_setting("swarm", swarm)

    def _replace_setting(self, name: str, value: Any) -> None:
        """Set the "fitness", the "swarm" or "subject_to"."""
        if self._run.data is not None:
            raise ValueError(
                f"`{name}` cannot be replaced during `fit`. Set it between two "
                "calls, or let the callback change a value that the function reads."
            )
        self._run.configure(**{name: value})
        self._finish_loading()  # an old file's policy may have been waiting for its environment
        self.train_function = None
        self.test_function = None
        if self.compiled and self._jit_is_automatic and not self.run_eagerly:
            compat.set_jit_compile(self, compat.supports_xla(self) and self._prefers_xla())

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("fitness", "subject_to"):  # Keras would track a metric or a list
            object.__setattr__(self, name, value)
            return
        if name == "jit_compile":
            self._jit_is_automatic = False
        super().__setattr__(name, value)

    @property
    def weights(self) -> list[keras.Variable]:
        """The network's weights, then the state of the training run, such as its seed and step."""
        if "_run" not in vars(self):  # Keras may ask during `__init__`
            return super().weights
        optional_ids = {id(variable) for variable in self._run.extras.optional}
        return [weight for weight in super().weights if id(weight) not in optional_ids]

    @property
    def built(self) -> bool:
        return "_network" in vars(self) and bool(self.network.built)

    @built.setter
    def built(self, built: bool) -> None:
        """Keras sets this, but only the network has anything to build."""

    def build(self, input_shape: Tree) -> None:
        if not self.built:
            self.network.build_from_config({"input_shape": input_shape})

    def call(self, inputs: Tree, training: bool | None = None) -> Tree:
        return call_network(self.network, inputs, training)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.compile`.

        On TensorFlow, `jit_compile="auto"` leaves XLA out where it would be slower, as in a run
        that is too short to repay the time for compiling.
        """
        given = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        if not self.strategy._uses_optimizer:
            given["optimizer"] = "sgd"  # Keras's trainer needs one, and this one has no slots
        elif self.strategy._sizes_own_steps:
            given["optimizer"] = keras.optimizers.SGD(1.0)
        self._run.discard_step(Choices())
        self._run.restart_adaptation()
        with compat.without_cudnn(self):
            super().compile(**given)
        self._jit_is_automatic = given.get("jit_compile", "auto") == "auto"

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As `keras.Model.fit`.

        The progress bar shows the loss, the fitness and your metrics. The callbacks and the
        `History` also get the keys that describe the search, such as `sigma`.

        A simulator takes no data: `steps_per_epoch` counts the steps, 1 by default, and
        `validation_steps` the episodes that validate each epoch.
        """
        given = inspect.signature(super().fit).bind(*args, **kwargs).arguments
        self._require_data("fit", given.get("x"))
        given = with_progress_bar(given)
        if not self._has_data:
            given = fit_arguments(given)
        with self._calling_user_code(), replacing_backups(list_callbacks(given)), self._session():
            data = TrainingData(given)
            if self.subject_to:
                data.keep()
            with overriding(self._run, data=data):
                history = super().fit(**data.arguments)
                if self.subject_to and self._is_prepared():
                    LimitChecker(self._run, self.evaluate).finish_fit()
                return history

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. A simulator takes no data: `steps` counts fresh episodes."""
        if self._has_data or compat.VALIDATING in kwargs:
            with self._evaluating(one_batch=False), self._run.session():
                return super().evaluate(*args, **kwargs)
        given = inspect.signature(super().evaluate).bind(*args, **kwargs).arguments
        other_keywords = given.pop("kwargs", {})
        given = evaluate_arguments(other_keywords | given)
        self._check_compiled("evaluate")
        with self._session():
            return super().evaluate(**given)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`."""
        with self._evaluating(one_batch=True):
            result = super().test_on_batch(*args, **kwargs)
            self._finish_gathering({})
            solves = self._run.count_solves()
        return result | solves if isinstance(result, dict) else result

    def estimate_gradient(
        self, x: Tree = None, y: Tree = None, sample_weight: Tree = None, *, step: int | None = None
    ) -> list[Tensor]:
        """One estimate of the gradient, for a training loop of your own.

        It changes no weight and no optimizer state.

        Args:
            x: One batch of inputs; None for a simulator.
            y: Its targets.
            sample_weight: Its weights.
            step: If given, the noise and sigma are those of that training step, so the call is
                repeatable. Defaults to `None`: fresh noise at each call.

        Returns:
            A tensor for each of `network.trainable_variables`, signed for a descending optimizer.
        """
        data = self._check_batch("estimate_gradient", x, y, sample_weight)
        data = trees.to_tensors(self._keep_labels_whole(data))
        with self._explaining_errors():
            self._prepare(data)
            self._settle_xla()
            return self._run.estimate_gradient(Batch(*data), step)

    def train_on_batch(
        self, x: Tree = None, y: Tree = None, sample_weight: Tree = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `keras.Model.train_on_batch`. The population's logs need `return_dict=True`."""
        data = self._check_batch("train_on_batch", x, y, sample_weight)
        with self._calling_user_code():
            result = super().train_on_batch(*data, *args, **kwargs)
            solves = self._run.count_solves()
        self._run.publish()
        return result | solves if isinstance(result, dict) else result

    def export_walker(self, index: int) -> keras.Model:
        """A copy of the network that holds one walker. The last, `swarm.walkers`, is the elite."""
        return exporting.export_walker(self._run, index)

    def export_policy(self) -> keras.Model:
        """A plain Keras model from a batch of raw observations to their actions.

        For a `Gym` it holds a copy of the network, the encoding of choices as one-hot vectors, and
        the choice or clipping of the action. For a `BlackBox` or a `Rollout` it is a copy of the
        network.
        """
        return exporting.export_policy(self._run)

    def export(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.export`, of the network."""
        return self.network.export(*args, **kwargs)

    def get_layer(self, name: str | None = None, index: int | None = None) -> keras.Layer:
        """As `keras.Model.get_layer`, among the network's layers."""
        return self.network.get_layer(name, index)

    def count_params(self) -> int:
        """As `keras.Model.count_params`, of the network."""
        return int(self.network.count_params())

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
        print_line = print_msg if print_fn is None else print_fn
        for line in self._run.summary_lines():
            print_line(line)

    # The loss and the logs.

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.network, "output_names", None)

    @property
    def metrics(self) -> list[keras.Metric]:
        metrics = []
        for metric in super().metrics:
            if metric is not compat.loss_tracker(self) or self._has_loss:
                metrics.append(metric)
        metrics += compat.own_metrics(self.network)
        if self.compiled:
            metrics += self._run.logs
        return metrics

    def compute_loss(
        self,
        x: Tree = None,
        y: Tree = None,
        y_pred: Tree = None,
        sample_weight: Tree = None,
        training: bool = True,
    ) -> Tensor:
        if _has_own_loss(self.network):
            with compat.lending_loss(self, self.network):
                return compat.compute_loss(self.network, x, y, y_pred, sample_weight, training)
        if not self._has_loss:
            return ops.zeros(())
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Tree, y: Tree, y_pred: Tree, sample_weight: Tree = None) -> Logs:
        request = self._run.request
        gathered = self._gathering.names if self._gathering else []
        for score in (request.scorer, *request.limits):
            if score is not None and score.name not in gathered:
                score.update_state(y, y_pred, sample_weight)
        logs = super().compute_metrics(x, y, y_pred, sample_weight)
        if self._gathering:
            return logs | self._gathering.log_arguments(y, y_pred, sample_weight)
        return logs

    def get_metrics_result(self) -> Logs:
        return without_training_logs(super().get_metrics_result())

    def make_test_function(self, force: bool = False) -> None:
        super().make_test_function(force)
        if self._gathering and self.test_function is not self._gathering:
            self._gathering.function = self.test_function
            self.test_function = self._gathering

    @contextmanager
    def _evaluating(self, one_batch: bool) -> Iterator[None]:
        """The context of an evaluation.

        Where the fitness may score whole batches, each test step hands its predictions out.
        """
        with self._calling_user_code(), ExitStack() as stack:
            gathering = self._choose_gathering()
            if gathering is not None:
                gathering.reset(one_batch)
                stack.enter_context(overriding(self, _gathering=gathering, steps_per_execution=1))
                compat.validate_step_by_step(self)
            yield

    def _choose_gathering(self) -> GatheringTestFunction | None:
        """The test function that gathers predictions, if the fitness or a limit needs one."""
        if isinstance(self.test_function, GatheringTestFunction):
            return self.test_function
        if self.test_function is not None:
            return None
        step = self._run.step
        check = None if step is None else getattr(step.source, "check", None)
        return choose_gathering(self._run.request, check)

    def _finish_gathering(self, logs: Logs) -> Logs:
        """Score any gathered predictions, and return the logs with those scores."""
        if not self._gathering:
            return logs
        with self._undistributed():
            self._gathering.finish()
        results = self.get_metrics_result()
        return logs | {name: results[name] for name in self._gathering.names}

    @contextmanager
    def _calling_user_code(self) -> Iterator[None]:
        """The context of `fit`, of an evaluation and of a single batch."""
        with self._explaining_errors(), self._run.counting_solves_apart(), self._carrying_labels():
            yield

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        """Name a layer that cannot be traced, and raise a NumPy function's error as it was."""
        with (
            refusals.naming_untraceable_layers(self.network, self._has_data),
            raising_original_errors(self._run.hosts),
        ):
            yield

    def _carrying_labels(self) -> compat.Context:
        """Within this block, labels beyond 32 bits reach JAX's step whole, or are refused."""
        if keras.backend.backend() != "jax":
            return nullcontext()
        return compat.changing_jax_batches(self._keep_labels_whole)

    def _keep_labels_whole(self, data: Tree) -> Tree:
        has_loss_or_metrics = self._has_loss or compat.has_compiled_metrics(self)
        return labels.keep_whole(data, self._run.request, has_loss_or_metrics)

    # Saving.

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As `keras.Model.save`. An earlier file is replaced only when the new one is whole."""
        if zipped is False and not file_utils.is_remote_path(filepath):
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
        save = functools.partial(super().save, zipped=zipped, **kwargs)
        saving.write_safely(save, filepath, overwrite)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """As `keras.Model.save_weights`. It replaces an earlier file as `save` does."""
        save = functools.partial(super().save_weights, max_shard_size=max_shard_size)
        saving.write_safely(save, filepath, overwrite)

    def get_config(self) -> dict[str, Any]:
        return saving.model_config(self.name, self._run)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**saving.read_model_config(config, custom_objects))

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if not config:
            return config
        jit_compile = "auto" if self._jit_is_automatic else config["jit_compile"]
        our_entries = saving.compile_entries(self._run.choices, self.network)
        return {**config, "jit_compile": jit_compile, **our_entries}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments, choices = saving.read_compile_config(config, self.network)
        self.compile(**arguments)
        self._run.discard_step(choices)
        self._build_optimizer()

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.save_state(self._run, store)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.load_state(self._run, store)

    def _finish_loading(self) -> None:
        guard_save(self.network)  # a loaded network may not have had its LoRA when it was wrapped
        upgrade.fold_statistics(self._run, getattr(self, "optimizer", None))

    def load_weights(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """As `keras.Model.load_weights`. After `compile`, it restores the optimizer's state too."""
        self._build_optimizer()
        slots = self.optimizer.variables if self.compiled and self.optimizer else []
        variables = [*self.weights, *slots, self._run.progress.draws]
        try:
            with (
                saving.restored_on_error(variables, self._run.extras, filepath),
                overriding(self, _hidden=("network", "_network")),
            ):
                super().load_weights(filepath, *args, **kwargs)
        finally:
            if self.train_function is not None:  # a callback may load in the middle of `fit`
                self.make_train_function()

    def __dir__(self) -> list[str]:
        # Keras loads the network under `layers`. After a failure it would try its other names,
        # under which a file has nothing, and report that in place of the cause.
        return [name for name in super().__dir__() if name not in vars(self).get("_hidden", ())]

    # What the backend's trainer calls.

    def _is_prepared(self) -> bool:
        return self._run.is_prepared()

    def _prepare(self, data: Tree) -> None:
        if self._is_prepared():
            return
        batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
        labels.check_first_batch(batch, self._run.request)
        guard_save(self.network)  # LoRA may have been enabled since it was wrapped
        with self._undistributed():
            if self._has_data and not self.built:
                self(batch.x, training=False)
            network, request = upgrade.set_up_training(self._run)
            compiled = self._as_compiled()._replace(network=network)
            self._run.prepare(compiled, request, batch)
        if not self._plays_in_python:
            compat.set_jit_compile(self, bool(self._run.choices.jit_compile))
        self.train_function = None

    def _settle_xla(self) -> None:
        if self._has_data and self._run.choices.jit_compile is None:
            planned_steps = self._count_planned_steps()
            with self._undistributed(writes=False):
                self._run.settle_xla(planned_steps)
            compat.set_jit_compile(self, bool(self._run.choices.jit_compile))

    def _count_planned_steps(self) -> int:
        """The steps of the running `fit`; 0 outside one, or where its data has no known length."""
        if self._run.data is None:
            return 0
        params = getattr(getattr(self, "history", None), "params", None)
        if not params or not params.get("epochs") or not params.get("steps"):
            return 0
        return params["epochs"] * params["steps"]

    def _as_compiled(self) -> Compiled:
        loss = compat.compiled_loss(self)
        compute_loss = functools.partial(compat.compute_loss, self)
        return Compiled(
            network=self.network,
            optimizer=self.optimizer,
            loss=LossObjective(compute_loss, loss, self._overrides_loss),
            has_loss_or_metrics=loss is not None or compat.has_compiled_metrics(self),
            penalties=lambda: self.losses,
            update_metrics=self._update_metrics,
            metrics_variables=lambda: self.metrics_variables,
            run_eagerly=bool(self.run_eagerly),
            jit_compile=None if self._jit_is_automatic else bool(self.jit_compile),
            supports_xla=compat.supports_xla(self),
            devices=self._devices,
            compile_function=self._compile_following_changes,
        )

    def _update_metrics(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        """Count the predictions in the loss and the metrics. Returns their variables' values."""
        loss = compat.compute_loss(self, batch.x, batch.y, predictions, batch.sample_weight)
        compat.loss_tracker(self).update_state(loss, sample_weight=batch.size)
        self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
        return backend.read(self.metrics_variables)

    def _traced_code(self) -> list[object]:
        if self.run_eagerly or self._plays_in_python:
            return []
        code = [*traced_code(self._run), self.loss, *compat.compiled_metrics(self)]
        if _has_own_loss(self.network):
            code.append(self.network.compute_loss)
        if type(self).compute_loss is not ESModel.compute_loss:
            code.append(self.compute_loss)
        return code

    def _refresh_untraced_code(self) -> None:
        refresh_untraced_code(self._run)

    def _play(self, data: Tree) -> Tensor:
        blank_rows = keras.tree.flatten(data)[0]
        return self._run.play(episodes=len(blank_rows))

    def _count(self, returns: Tensor) -> Logs:
        return self.compute_metrics(None, None, returns)

    @property
    def _has_data(self) -> bool:
        return not self._run.request.simulates

    @property
    def _plays_in_python(self) -> bool:
        return self._run.request.plays_in_python

    @property
    def _calls_host(self) -> bool:
        return self._run.request.calls_host or bool(hosts_of(self.network))

    @property
    def _has_unbuilt_fitness(self) -> bool:
        request = self._run.request
        return any(not scorer.built for scorer in request.scorers if scorer is not request.reward)

    def _finish_logs(self, logs: Logs) -> Logs:
        is_training = "evaluations" in logs
        if is_training:
            self._run.publish()
        logs = self._finish_gathering(logs) | self._run.count_solves()
        if is_training and self.subject_to and self._run.data:
            logs |= LimitChecker(self._run, self.evaluate).finish_epoch()
        return logs

    def _listed_logs(self, logs: Logs) -> Logs:
        multipliers = [limit.multiplier_name for limit in self._run.request.limits]
        return without_training_logs({name: logs[name] for name in logs if name not in multipliers})

    def _prefers_xla(self) -> bool:
        return planning.prefers_xla(self.network, self._run.request)

    def _check_compiled(self, method_name: str | None) -> None:
        if not self.compiled:
            raise ValueError(
                "The `ESModel` is not compiled. Call `model.compile(optimizer=..., loss=...)` "
                f"before `{method_name}`; compiling the network inside it is not enough."
            )
        # An evaluation needs no swarm, and with a loss it can do without the fitness too.
        is_training = method_name != "evaluate"
        if is_training or compat.compiled_loss(self) is None:
            self._run.check_not_lost("fitness")
        if is_training:
            self._run.check_not_lost("swarm")
            self._run.check_not_lost("subject_to")

    # Steps that the methods above share.

    def _require_data(self, method_name: str, x: Tree) -> None:
        self._check_compiled(method_name)
        if x is None and self._has_data:
            raise ValueError(
                f"`{method_name}` needs inputs, unless the fitness is a `Gym`, a `BlackBox` or a "
                "`Rollout`. Received: x=None"
            )
        refusals.check_preprocessed(self.network, x)

    def _check_batch(self, method_name: str, x: Tree, y: Tree, sample_weight: Tree) -> Tree:
        """Returns the batch as Keras packs it, which for a simulator is a blank one."""
        self._require_data(method_name, x)
        if self._has_data:
            return x, y, sample_weight
        refuse_data({"x": x, "y": y, "sample_weight": sample_weight})
        return blank_batch(), None, None

    def _session(self) -> ExitStack:
        """Start any workers and environments. They live until the returned context ends."""
        if not self._has_data:
            self._prepare(trees.to_tensors((blank_batch(),)))
        with ExitStack() as stack:
            stack.enter_context(Unwrapping())
            stack.enter_context(self._run.session())
            return stack.pop_all()

    @property
    def _has_loss(self) -> bool:
        """Whether there is a loss to compute. With a fitness, it is optional."""
        return (
            self._overrides_loss
            or compat.compiled_loss(self) is not None
            or not self._run.request.scorer
        )

    @property
    def _overrides_loss(self) -> bool:
        return _has_own_loss(self.network) or type(self).compute_loss is not ESModel.compute_loss

    def _build_optimizer(self) -> None:
        if self.compiled and self.optimizer and self.built and self.trainable_variables:
            with self._undistributed():
                descent.build(self.optimizer, self.trainable_variables)


def run_of(model: ESModel) -> Run:
    """The model's run, for this package's callbacks and files. It is not public."""
    return model._run


def _has_own_loss(network: keras.Model) -> bool:
    return type(network).compute_loss is not keras.Model.compute_loss
