"""`ESModel`: what Keras sees. Its `train_step` hands each batch to a `Step`."""

import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Self

import keras
from keras import ops
from keras.saving import serialize_keras_object

from keras_es import saving, strategies
from keras_es.backends import Trainer, backend, descent
from keras_es.backends.host import own_errors
from keras_es.core import Batch, Logs, Tensor, Tree, checks, compat, trees
from keras_es.core.compat import call_network, file_utils, overriding, print_msg
from keras_es.graph.network import alterations, network_config
from keras_es.layers import hosts_of
from keras_es.objectives import LossObjective
from keras_es.saving import exporting
from keras_es.saving.files import replacing_backups
from keras_es.saving.lora import Unmerged, guard_save
from keras_es.saving.upgrade import AfterLoading, fold_statistics
from keras_es.simulation.messages import Unwrapping
from keras_es.simulation.novelty import Novelty
from keras_es.sources import Choices, Compiled, Request, planning, refusals
from keras_es.sources.simulator import blank_batch, evaluate_arguments, fit_arguments, refuse_data
from keras_es.sparsity import Sparsity
from keras_es.step import labels
from keras_es.step.changes import refresh_untraced_code, traced_code
from keras_es.step.logs import ProgressBar, without_training_logs
from keras_es.step.run import LOST, Run
from keras_es.step.validation import GatheringTestFunction, TrainingData, accumulates
from keras_es.step.variables import Extras, Progress
from keras_es.strategies.base import BaseStrategy
from keras_es.swarm import Swarm


def _of_network(name: str) -> property:
    return property(lambda model: getattr(model.network, name), doc=f"The network's `{name}`.")


@keras.saving.register_keras_serializable("keras_es")
class ESModel(Trainer):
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
        strategy: An object from `keras_es.strategies`, one of your own, or a name such as
            `"layerwise"`. Defaults to `"auto"`: `PerExampleES` wherever examples can be credited
            apart, else `OpenES`.
        fitness: A score to maximise in place of the loss: a `keras.ops` function
            `(y_true, y_pred)`, a Keras metric or its name, or a wrapper from `keras_es.fitness`.
            Defaults to `None`, which minimises the compiled loss.
        swarm: A `Swarm`, to train several networks that clone each other. Defaults to `None`.
        novelty: A `Novelty`, to reward new behaviour in a simulator. Defaults to `None`.
        sparsity: A `Sparsity`, to keep a fraction of the weights at zero. Defaults to `None`.
        seed: The integer that all noise comes from. Defaults to `None`, which follows
            `keras.utils.set_random_seed`.
        memory_budget: The bytes that a step on data may hold on one device. Chunks are sized to
            fit, and a run that cannot is refused before its first step. Defaults to `None`.
        name: The model's name.
    """

    test_function: Any
    _gathering: GatheringTestFunction | None = None  # during an evaluation that needs it

    input, inputs, input_shape = map(_of_network, ("input", "inputs", "input_shape"))
    output, outputs, output_shape = map(_of_network, ("output", "outputs", "output_shape"))

    def __init__(
        self,
        network: keras.Model,
        strategy: BaseStrategy | str = "auto",
        *,
        fitness: Any = None,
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
        self._unmerged = Unmerged(network)
        guard_save(network)
        self._when_loaded = AfterLoading(self._upgrade)
        self._jit_is_automatic = True
        request = Request(novelty=novelty, sparsity=sparsity, memory_budget=memory_budget)
        progress, extras = Progress(self.add_weight, seed), Extras(compat.own_buffers(self))
        self._run = Run(network, strategies.identified(strategy), request, progress, extras)
        self._run.configure(fitness=fitness, swarm=swarm)

    def train_step(self, *args: Tree) -> Tree:
        """One step. Keras passes the batch, and on JAX the variables' values before it."""
        with self._stepping(*args) as (data, result):
            batch = Batch(*keras.utils.unpack_x_y_sample_weight(data))
            before, info = self._run.read()
            after, report = self._run.prepared(before, batch, info)  # see `Step.update`
            logs = self._run.write(before, after, report, batch, info)
            return result({**self.get_metrics_result(), **logs})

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
        return None if self._run.given["fitness"] is LOST else self._run.given["fitness"]

    @fitness.setter
    def fitness(self, fitness: Any) -> None:
        self._configure(fitness=fitness)

    @property
    def swarm(self) -> Swarm | None:
        """The swarm's settings, or None. Setting another starts its walkers from the network."""
        return self._run.request.swarm

    @swarm.setter
    def swarm(self, swarm: Swarm | None) -> None:
        self._configure(swarm=swarm)

    def _configure(self, **changes: Any) -> None:
        if self._run.data is not None:
            raise ValueError(
                f"`{next(iter(changes))}` cannot be replaced during `fit`. Set it between two "
                "calls, or let the callback change a value that the function reads."
            )
        self._run.configure(**changes)
        self._upgrade()
        self.train_function = self.test_function = None
        if self.compiled and self._jit_is_automatic and not self.run_eagerly:
            compat.set_jit_compile(self, compat.supports_xla(self) and self._prefers_xla())

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "fitness":  # Keras would take a metric for a new part of the model
            object.__setattr__(self, name, value)
            return
        if name == "jit_compile":
            self._jit_is_automatic = False
        super().__setattr__(name, value)

    @property
    def weights(self) -> list[keras.Variable]:
        """The network's weights, then the state of the training run, such as its seed and step."""
        optional = set(map(id, self._run.extras.optional)) if "_run" in vars(self) else ()
        return [weight for weight in super().weights if id(weight) not in optional]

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
        """As `keras.Model.compile`. `jit_compile="auto"` uses XLA if that repays its wait."""
        given = inspect.signature(super().compile).bind(*args, **kwargs).arguments
        if not self.strategy._uses_optimizer:
            given["optimizer"] = "sgd"  # Keras's trainer needs one, and this one has no slots
        self._run.forget(Choices())
        self._run.doubt_sigma()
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
        listed = getattr(given.get("callbacks"), "callbacks", None)  # of a `CallbackList`
        callbacks = keras.tree.flatten(listed or given.get("callbacks") or [])
        has_bar = any(isinstance(one, keras.callbacks.ProgbarLogger) for one in callbacks)
        if given.get("verbose", "auto") and listed is None and not has_bar:
            given["callbacks"] = [*callbacks, ProgressBar()]
        with self._own_errors(), replacing_backups(callbacks), ExitStack() as stack:
            stack.enter_context(self._carrying_labels())
            if not self._has_data:
                given = fit_arguments(given)
            stack.enter_context(self._run.counting_apart())
            stack.enter_context(self._session())
            data = TrainingData(given)
            stack.enter_context(overriding(self._run, data=data))
            return super().fit(**data.arguments)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.evaluate`. A simulator takes no data: `steps` counts fresh episodes."""
        if self._has_data or compat.VALIDATING in kwargs:
            with self._evaluating(one_batch=False), self._run.session():
                return super().evaluate(*args, **kwargs)
        given = inspect.signature(super().evaluate).bind(*args, **kwargs).arguments
        given = evaluate_arguments(given.pop("kwargs", {}) | given)
        self._check_compiled("evaluate")
        with self._session():
            return super().evaluate(**given)

    def test_on_batch(self, *args: Any, **kwargs: Any) -> Any:
        """As `keras.Model.test_on_batch`."""
        with self._evaluating(one_batch=True):
            result = super().test_on_batch(*args, **kwargs)
            self._finish_gathering({})
            counts = self._run.count_solves()
        return result | counts if isinstance(result, dict) else result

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
        data = self._one_batch("estimate_gradient", x, y, sample_weight)
        data = trees.to_tensors(self._keep_labels_whole(data))
        with self._own_errors():
            self._prepare(data)
            self._settle_xla()
            return self._run.estimate(Batch(*data), step)

    def train_on_batch(
        self, x: Tree = None, y: Tree = None, sample_weight: Tree = None, *args: Any, **kwargs: Any
    ) -> Any:
        """As `keras.Model.train_on_batch`. The population's logs need `return_dict=True`."""
        data = self._one_batch("train_on_batch", x, y, sample_weight)
        with self._own_errors(), self._run.counting_apart(), self._carrying_labels():
            result = super().train_on_batch(*data, *args, **kwargs)
            counts = self._run.count_solves()
        self._run.finish_steps()
        return result | counts if isinstance(result, dict) else result

    def export_walker(self, index: int) -> keras.Model:
        """A copy of the network that holds one walker. The last, `swarm.walkers`, is the elite."""
        return exporting.walker(self._run, index)

    def export_policy(self) -> keras.Model:
        """A plain Keras model from a batch of raw observations to their actions.

        For a `Gym` it holds a copy of the network, the encoding of choices as one-hot vectors, and
        the choice or clipping of the action. For a `BlackBox` it is a copy of the network.
        """
        return exporting.policy(self._run)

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
        for line in self._run.summary_lines():
            (print_fn or print_msg)(line)

    # The loss and the logs.

    @property
    def output_names(self) -> list[str] | None:
        return getattr(self.network, "output_names", None)

    @property
    def metrics(self) -> list[keras.Metric]:
        metrics = [
            m for m in super().metrics if m is not compat.loss_tracker(self) or self._has_loss
        ]
        return [
            *metrics,
            *compat.own_metrics(self.network),
            *(self._run.logs if self.compiled else []),
        ]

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
        if self._gathering:
            logs = super().compute_metrics(x, y, y_pred, sample_weight)
            return logs | self._gathering.arguments(y, y_pred, sample_weight)
        if scorer := self._run.request.scorer:
            scorer.update_state(y, y_pred, sample_weight)
        return super().compute_metrics(x, y, y_pred, sample_weight)

    def get_metrics_result(self) -> Logs:
        return without_training_logs(super().get_metrics_result())

    def make_test_function(self, force: bool = False) -> None:
        super().make_test_function(force)
        if self._gathering and self.test_function is not self._gathering:
            self._gathering.function, self.test_function = self.test_function, self._gathering

    @contextmanager
    def _evaluating(self, one_batch: bool) -> Iterator[None]:
        """Where the fitness may score whole batches, each test step hands its predictions out."""
        scorer: Any = self._run.request.scorer
        gathering = self.test_function
        check = getattr(self._run.step and self._run.step.source, "check", None)
        with self._own_errors(), self._run.counting_apart(), ExitStack() as stack:
            stack.enter_context(self._carrying_labels())
            if gathering is None and scorer and not accumulates(scorer, check):
                gathering = GatheringTestFunction(scorer)
            if isinstance(gathering, GatheringTestFunction):
                gathering.reset(one_batch)
                stack.enter_context(overriding(self, _gathering=gathering, steps_per_execution=1))
                compat.validate_step_by_step(self)
            yield

    def _finish_gathering(self, logs: Logs) -> Logs:
        if not self._gathering:
            return logs
        with self._undistributed():
            self._gathering.finish()
        return logs | {"fitness": self.get_metrics_result()["fitness"]}

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        with refusals.naming_untraceable_layers(self.network), own_errors(self._run.hosts):
            yield

    def _carrying_labels(self) -> compat.Context:
        if keras.backend.backend() != "jax":
            return nullcontext()
        return compat.changing_jax_batches(self._keep_labels_whole)

    def _keep_labels_whole(self, data: Tree) -> Tree:
        request = self._run.request
        return labels.keep_whole(data, request, self._has_loss or compat.has_compiled_metrics(self))

    # Saving.

    def save(
        self, filepath: Any, overwrite: bool = True, zipped: bool | None = None, **kwargs: Any
    ) -> None:
        """As `keras.Model.save`. An earlier file is replaced only when the new one is whole."""
        if zipped is False and not file_utils.is_remote_path(filepath):
            Path(filepath).parent.mkdir(parents=True, exist_ok=True)
        saving.write(functools.partial(super().save, zipped=zipped, **kwargs), filepath, overwrite)

    def save_weights(
        self, filepath: Any, overwrite: bool = True, max_shard_size: float | None = None
    ) -> None:
        """As `keras.Model.save_weights`. It replaces an earlier file as `save` does."""
        save = functools.partial(super().save_weights, max_shard_size=max_shard_size)
        saving.write(save, filepath, overwrite)

    def get_config(self) -> dict[str, Any]:
        run = self._run
        return {
            "format_version": saving.FORMAT_VERSION,
            "name": self.name,
            "network": network_config(self.network),
            "alterations": alterations(self.network),
            "strategy": serialize_keras_object(run.given_strategy or "auto"),
            "novelty": serialize_keras_object(run.request.novelty),
            "sparsity": serialize_keras_object(run.request.sparsity),
            **{name: saving.to_config(given) for name, given in run.given.items()},
            "seed": run.progress.given_seed,
            "memory_budget": run.request.memory_budget,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**saving.model_arguments(config, custom_objects))

    def get_compile_config(self) -> dict[str, Any]:
        config = super().get_compile_config()
        if not config:
            return config
        jit_compile = "auto" if self._jit_is_automatic else config["jit_compile"]
        ours = saving.compile_entries(self._run.choices, self.network)
        return {**config, "jit_compile": jit_compile, **ours}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        arguments, choices = saving.compile_arguments(config, self.network)
        self.compile(**arguments)
        self._run.forget(choices)
        self._build_optimizer()

    def save_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.save_state(self._run, store)

    def load_own_variables(self, store: MutableMapping[str, Any]) -> None:
        saving.load_state(self._run, store)

    def _upgrade(self) -> None:
        guard_save(self.network)  # a loaded network may not have had its LoRA when it was wrapped
        fold_statistics(self._run, getattr(self, "optimizer", None))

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
            self._run.prepare(self._as_compiled(), batch)
        if self._has_data:
            compat.set_jit_compile(self, bool(self._run.choices.jit_compile))
        self.train_function = None

    def _settle_xla(self) -> None:
        if self._has_data and self._run.choices.jit_compile is None:
            history = getattr(self, "history", None) if self._run.data else None
            plan = getattr(history, "params", None) or {}
            with self._undistributed(writes=False):
                self._run.settle_xla((plan.get("epochs") or 0) * (plan.get("steps") or 0))
            compat.set_jit_compile(self, bool(self._run.choices.jit_compile))

    def _as_compiled(self) -> Compiled:
        loss, compute = compat.compiled_loss(self), functools.partial(compat.compute_loss, self)
        return Compiled(
            network=self.network,
            optimizer=self.optimizer,
            loss=LossObjective(compute, loss, self._overrides_loss),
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
        loss = compat.compute_loss(self, batch.x, batch.y, predictions, batch.sample_weight)
        compat.loss_tracker(self).update_state(loss, sample_weight=batch.size)
        self.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
        return backend.read(self.metrics_variables)

    def _traced_code(self) -> list[object]:
        if self.run_eagerly or not self._has_data:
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
        return self._run.play(len(keras.tree.flatten(data)[0]))

    def _count(self, returns: Tensor) -> Logs:
        return self.compute_metrics(None, None, returns)

    @property
    def _has_data(self) -> bool:
        return not self._run.request.simulates

    @property
    def _calls_host(self) -> bool:
        return self._run.request.calls_host or bool(hosts_of(self.network))

    @property
    def _has_unbuilt_fitness(self) -> bool:
        scorer = self._run.request.scorer
        return scorer is not None and not scorer.built

    def _finish_logs(self, logs: Logs) -> Logs:
        if "evaluations" in logs:
            self._run.finish_steps()
        logs = self._finish_gathering(logs)
        return logs | self._run.count_solves()

    def _listed_logs(self, logs: Logs) -> Logs:
        return without_training_logs(logs)

    def _prefers_xla(self) -> bool:
        return planning.prefers_xla(self.network, self._run.request)

    def _check_compiled(self, method_name: str | None) -> None:
        if not self.compiled:
            raise ValueError(
                "The `ESModel` is not compiled. Call `model.compile(optimizer=..., loss=...)` "
                f"before `{method_name}`; compiling the network inside it is not enough."
            )
        lost = [name for name, given in self._run.given.items() if given is LOST]
        if method_name == "evaluate":
            lost = [
                name for name in lost if name == "fitness" and compat.compiled_loss(self) is None
            ]
        for name in lost:
            raise ValueError(
                f"This model was trained with a {name} that its file could not hold, such as one "
                f"with a lambda or a cluster's address. Set `model.{name} = ...` to go on, or to "
                "None to do without."
            )

    def _require_data(self, method_name: str, x: Tree) -> None:
        self._check_compiled(method_name)
        if x is None and self._has_data:
            raise ValueError(
                f"`{method_name}` needs inputs, unless the fitness is a `Gym` or a `BlackBox`. "
                "Received: x=None"
            )
        refusals.check_preprocessed(self.network, x)

    def _one_batch(self, method_name: str, x: Tree, y: Tree, sample_weight: Tree) -> Tree:
        self._require_data(method_name, x)
        if self._has_data:
            return x, y, sample_weight
        refuse_data({"x": x, "y": y, "sample_weight": sample_weight})
        return blank_batch(), None, None

    def _session(self) -> ExitStack:
        if not self._has_data:
            self._prepare(trees.to_tensors((blank_batch(),)))
        with ExitStack() as stack:
            stack.enter_context(Unwrapping())
            stack.enter_context(self._run.session())
            return stack.pop_all()

    @property
    def _has_loss(self) -> bool:
        """With a fitness, the loss is optional."""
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
    """For this package's callbacks and files. It is not public."""
    return model._run


def _has_own_loss(network: keras.Model) -> bool:
    return type(network).compute_loss is not keras.Model.compute_loss
