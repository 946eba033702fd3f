"""Every private name of Keras and TensorFlow that this package uses, and what differs by version.

No other module may use one: tests/test_layout.py checks that. To support another release of either,
this is the file to read against its source.
"""

import contextlib
import functools
import importlib
import pickle
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.callbacks import monitor_callback
from keras.src.saving import saving_lib
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.trainers import trainer
from keras.src.trainers.compile_utils import (
    CompileMetrics,
    MetricsList,
    is_binary_or_sparse_categorical,
)
from keras.src.trainers.data_adapters import data_adapter_utils, get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays
from keras.src.trainers.data_adapters.array_slicing import train_validation_split
from keras.src.utils import file_utils
from keras.src.utils.io_utils import ask_to_proceed_with_overwrite, print_msg

from keras_es.core import Logs, Tensor, Tree

__all__ = [
    "MetricsList",
    "ask_to_proceed_with_overwrite",
    "can_convert_arrays",
    "file_utils",
    "get_data_adapter",
    "get_keras_mask",
    "get_stateless_scope",
    "is_binary_or_sparse_categorical",
    "print_msg",
    "set_keras_mask",
    "train_validation_split",
]

Context = contextlib.AbstractContextManager[None]
StepFunction = Callable[..., Tree]

VALIDATING = "_use_cached_eval_dataset"  # the argument that `fit` passes to `evaluate`
BACKUP_PATHS = ("_training_metadata_path", "_weights_path")  # of `BackupAndRestore`
BACKUP_METHOD = "_save_model"

# Keras 3.13 has neither.
_MULTI_OPTIMIZER = getattr(keras.optimizers, "MultiOptimizer", ())
_PARTIAL_BATCHES = getattr(data_adapter_utils, "PartialBatchList", None)


@contextlib.contextmanager
def overriding(target: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes for a while, behind the back of Keras's tracking."""
    own = vars(target)
    before = {name: own[name] for name in attributes if name in own}
    try:
        own.update(attributes)
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


class Scope(keras.StatelessScope):
    """Variables read as `lookup` says, or else as they do outside. Assignments stay inside."""

    def __init__(self, lookup: Callable[[keras.Variable], Tensor | None] = lambda _: None) -> None:
        super().__init__(collect_losses=True)
        self._lookup = lookup

    @classmethod
    def of(cls, values: Mapping[int, Tensor]) -> "Scope":
        """`values` has those of some variables, by their `id`."""
        return cls(lambda variable: values.get(id(variable)))

    def get_current_value(self, variable: keras.Variable) -> Tensor | None:
        value = super().get_current_value(variable)
        if value is None:
            value = self._lookup(variable)
        if value is None and self.original_scope is not None:
            value = self.original_scope.get_current_value(variable)
        return stored_value(variable) if value is None else value  # regularisers take no None


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


class Model(keras.Model):
    """Turns the private hooks of Keras's trainer into the methods that come first here."""

    _distribute_strategy: Any

    def _check_compiled(self, method_name: str | None) -> None:
        raise NotImplementedError

    def _prefers_xla(self) -> bool:
        """What `jit_compile="auto"` means, where the layers support XLA."""
        raise NotImplementedError

    def _make_loop(
        self, step: StepFunction, stock: Callable[[StepFunction], StepFunction], **options: Any
    ) -> StepFunction:
        """The function that runs `step` on an iterator's next batches, as `stock(step)` would."""
        raise NotImplementedError

    def _expect_changes(self) -> None:
        """The user's code has had its turn: an epoch, an evaluation or a single batch begins."""
        raise NotImplementedError

    def _following_changes(self, make: Callable[[], StepFunction]) -> StepFunction:
        """The function that `make` gives, made anew when the objective has changed."""
        raise NotImplementedError

    def _finish_logs(self, logs: Logs) -> Logs:
        """The one call that Keras makes between an epoch's last step and its validation."""
        raise NotImplementedError

    def _listed_logs(self, logs: Logs) -> Logs:
        """Those that `train_on_batch` and `evaluate` return as a list."""
        raise NotImplementedError

    @property
    def _has_data(self) -> bool:
        """False where a simulator brings its own."""
        raise NotImplementedError

    @property
    def _has_unbuilt_fitness(self) -> bool:
        raise NotImplementedError

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # The network converts and checks its own inputs.
        self._convert_input_args, self._allow_non_tensor_positional_args = False, True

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
        jit_compile = self.jit_compile

        def make() -> StepFunction:
            with with_jit_compile(self, jit_compile):
                return self._make_loop(step, stock, **options)

        return self._following_changes(make)

    def _get_metrics_result_or_logs(self, logs: Logs) -> Logs:
        return super()._get_metrics_result_or_logs(self._finish_logs(logs))

    def _flatten_metrics_in_order(self, logs: Logs) -> Tree:
        return super()._flatten_metrics_in_order(self._listed_logs(logs))

    def _maybe_build(self, call_spec: object) -> None:
        """The network builds itself when it is called, knowing the dtypes as well as the shapes."""

    def _symbolic_build(self, *args: Any, **kwargs: Any) -> None:
        metrics = self._compile_metrics
        if self._has_unbuilt_fitness and (metrics is None or metrics.built):
            metrics = CompileMetrics(None, None)  # so Keras calls `compute_metrics`, to build these
        if self._has_data:
            with overriding(self, _compile_metrics=metrics):
                super()._symbolic_build(*args, **kwargs)

    def _purge_model_variables(self, **kinds: bool) -> None:
        """On JAX, the variables keep their values during `fit`. Nothing older may replace them."""
        forget_jax_state(self)


# A model's trainer.


def compiled_loss(model: keras.Model) -> keras.Loss | None:
    return model._compile_loss


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def compiled_metrics(model: keras.Model) -> Tree:
    """As they were given to `compile`."""
    metrics = model._compile_metrics
    return [] if metrics is None else [metrics._user_metrics, metrics._user_weighted_metrics]


def loss_tracker(model: keras.Model) -> keras.Metric:
    return model._loss_tracker


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    return list(model._metrics)


def compute_loss(model: keras.Model, *arguments: Tree) -> Tensor:
    """`model.compute_loss`, whether or not that takes `training`."""
    return model._compute_loss(*arguments)


def lending_loss(lender: keras.Model, model: keras.Model) -> Context:
    names = ("_compile_loss", "_losses_override")
    return overriding(model, **{name: getattr(lender, name) for name in names})


def count_losses(compiled: keras.Loss) -> int:
    return len(compiled._flat_losses)


def replacing_losses(compiled: keras.Loss, call: Callable[..., Tensor]) -> Context:
    """Each output's loss becomes `call(loss, its weight, y_true, y_pred, sample_weight)`."""
    parts = compiled._flat_losses
    parts = [p._replace(loss=functools.partial(call, p.loss, p.loss_weights)) for p in parts]
    return overriding(compiled, _flat_losses=parts)


def set_jit_compile(model: keras.Model, jit_compile: bool) -> None:
    """Unlike the public setter, this does not count as the user's own choice."""
    model._jit_compile = jit_compile


def with_jit_compile(model: keras.Model, jit_compile: bool) -> Context:
    return overriding(model, _jit_compile=jit_compile)


def stock_jit_compile(model: keras.Model) -> bool:
    return bool(keras.Model._resolve_auto_jit_compile(model))


def supports_xla(layer: keras.Layer) -> bool:
    with without_cudnn(layer):
        return bool(trainer.model_supports_jit(layer))


def validate_step_by_step(model: keras.Model) -> None:
    if (iterator := getattr(model, "_eval_epoch_iterator", None)) is not None:
        iterator.steps_per_execution = 1


# On JAX.


def jax_state(model: keras.Model) -> Tree:
    return model._get_jax_state(True, True, True, True)


def forget_jax_state(model: keras.Model) -> None:
    """So that Keras does not put what it has kept from an earlier step into the variables."""
    model._jax_state = None


def compiling_jax_steps_with(jit: Callable[..., StepFunction]) -> Context:
    """Keras 3.13 compiles a step before `_make_function` sees it."""
    return overriding(importlib.import_module("keras.src.backend.jax.trainer"), jit=jit)


def changing_jax_batches(change: Callable[[Tree], Tree]) -> Context:
    """Meanwhile, each batch goes through `change` while it is still in NumPy."""
    module = importlib.import_module("keras.src.backend.jax.trainer")
    names = ("_data_to_jax_arrays_on_devices", "_distribute_data")  # by the release
    name = next(name for name in names if hasattr(module, name))
    stock = getattr(module, name)

    def transfer(data: Tree, *args: Any, **options: Any) -> Tree:
        return stock(change(data), *args, **options)

    return overriding(module, **{name: transfer})


def first_jax_batch(data: Tree, steps_per_execution: int) -> Tree:
    """The later releases stack the batches of one execution."""
    if _PARTIAL_BATCHES is None or steps_per_execution == 1:
        return data
    if isinstance(data, _PARTIAL_BATCHES):
        return data[0]
    return keras.tree.map_structure(lambda stack: stack if stack is None else stack[0], data)


# On TensorFlow.


def take_tf_strategy(model: Model, network: keras.Model) -> object:
    """The `tf.distribute` strategy that either was made under. Keras no longer sees it."""
    strategy = model._distribute_strategy or network._distribute_strategy
    model._distribute_strategy = None
    return strategy


def with_tf_strategy(optimizer: keras.Optimizer, strategy: object) -> Context:
    return overriding(optimizer, _distribution_strategy=strategy)


@contextlib.contextmanager
def without_tf_strategy(graph: Any) -> Iterator[None]:
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    try:
        graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


def taking_tf_optionals(model: keras.Model, function: StepFunction) -> StepFunction:
    return model._autoconvert_optionals(function)


def call_tf_function(concrete: Any, leaves: list[Tensor]) -> Tree:
    """A public call would spend most of its time on checking the arguments again."""
    return concrete._call_flat(leaves, concrete.captured_inputs)


def without_autotuning(adapter: Any) -> object:
    """The adapter of some arrays, which need no tuning.

    The tuner of tf.data sleeps longer as an epoch goes on, and the epoch's end waits for it. After
    a slow first step, that takes about as long again.
    """
    stock = type(adapter).get_tf_dataset

    def dataset() -> object:
        options = type((batches := stock(held())).options())()
        options.autotune.enabled = False
        return batches.with_options(options)

    held, adapter.get_tf_dataset = weakref.ref(adapter), dataset  # no cycle keeps the arrays
    return adapter


def sharing_tf_constants() -> Context:
    """Meanwhile, a trace makes each small constant once. They are a third of a step's graph."""
    module = importlib.import_module("tensorflow.python.framework.ops")
    create, made = module._create_graph_constant, dict[object, Tensor]()

    def constant(value: Any, dtype: object, shape: object, *rest: Any, **flags: Any) -> Tensor:
        graph, parts = (
            module.get_default_graph(),
            value if type(value) in (list, tuple) else [value],
        )
        is_small = shape is None and all(
            type(part) in (bool, int, float) or isinstance(part, np.generic) for part in parts
        )
        if not is_small or graph._control_dependencies_stack or graph._device_function_stack:
            return create(value, dtype, shape, *rest, **flags)
        # Unlike `==`, the bytes tell 1 from 1.0 and from `np.uint32(1)`, and 0.0 from -0.0.
        if (key := (graph, pickle.dumps(value), dtype)) not in made:
            made[key] = create(value, dtype, shape, *rest, **flags)
        return made[key]

    return overriding(module, _create_graph_constant=constant)


def converting_tf_operations(converters: Mapping[str, Callable[..., Tensor | None]]) -> Context:
    """Meanwhile, `vectorized_map` tries these first, and raises where it would loop over its rows.

    Each gets an operation, its inputs, which of them are stacks, and the number of rows. It gives
    the stacked output, or None.
    """
    pfor = importlib.import_module("tensorflow.python.ops.parallel_for.pfor")
    stock = pfor._pfor_converter_registry

    def refuse(given: Any, *args: object, **options: object) -> None:
        raise NotImplementedError(given.op_type)

    def convert(given: Any) -> object:
        inputs, stacked = [x.t for x in given.inputs], [x.is_stacked for x in given.inputs]
        count = inputs[stacked.index(True)].shape[0] or given.pfor.loop_len_vector[0]
        if (result := converters[given.op_type](given.op, inputs, stacked, count)) is None:
            return stock.get(given.op_type, refuse)(given)
        return pfor.wrap(result, True)

    def branch(given: Any) -> object:
        return (refuse if given.inputs[0].is_stacked else stock[given.op_type])(given)

    own = dict.fromkeys(converters, convert) | dict.fromkeys(("If", "StatelessIf"), branch)
    own |= dict.fromkeys(("While", "StatelessWhile"), functools.partial(_stacked_loop, pfor))
    return overriding(pfor, _pfor_converter_registry=stock | own, _fallback_converter=refuse)


def _stacked_loop(pfor: Any, given: Any) -> list[object]:
    """One loop for all rows, as of an RNN. TensorFlow's own lets each row end at its own time,
    which XLA cannot compile.
    """
    outer, graph = given.pfor, given.op.graph
    test, body = (graph._get_function(given.get_attr(name).name) for name in ("cond", "body"))
    stacked = {place for place, x in enumerate(given.inputs) if x.is_stacked}
    while more := _reached(body.graph, stacked) - stacked:
        stacked |= more
    given.stack_inputs(stack_indices=stacked, tile_variants=True)
    first = [x.t for x in given.inputs]
    changing = [i for i, x in enumerate(body.graph.outputs) if x is not body.graph.inputs[i]]

    def converted(function: Any, values: Sequence[Tensor]) -> list[Any]:
        known, operations = (
            dict(zip(changing, values, strict=True)),
            function.graph.get_operations(),
        )
        inner = pfor.PFor(
            outer.loop_var,
            outer.loop_len_vector[0],
            operations,
            False,
            outer.all_indices,
            pfor_config=outer.pfor_config,
        )
        inputs = [pfor.wrap(known.get(i, x), i in stacked) for i, x in enumerate(first)]
        return pfor._convert_function_call(function, inner, inputs)

    def turn(*values: Tensor) -> list[Tensor]:
        outputs = converted(body, values)
        if _reached(test.graph, stacked) or any(
            outputs[i].is_stacked > (i in stacked) for i in changing
        ):
            raise NotImplementedError(given.op_type)
        for i in changing:
            if i in stacked and not outputs[i].is_stacked:
                outputs[i] = pfor._stack(outputs[i].t, outer.loop_len_vector)
            outputs[i].t.set_shape(first[i].shape)
        return [outputs[i].t for i in changing]

    last = pfor.while_loop.while_loop(
        lambda *values: converted(test, values)[0].t, turn, [first[i] for i in changing]
    )
    known = dict(zip(changing, last, strict=True))
    return [pfor.wrap(known.get(i, x), i in stacked) for i, x in enumerate(first)]


def _reached(graph: Any, inputs: set[int]) -> set[int]:
    """The outputs that depend on the values of these inputs."""
    found = {graph.inputs[place].op for place in inputs}
    for op in graph.get_operations():
        if op.type not in ("Shape", "Size") and any(x.op in found for x in op.inputs):
            found.add(op)
    return {place for place, x in enumerate(graph.outputs) if x.op in found}


# Layers and variables.


def layers_of(layer: keras.Layer) -> list[keras.Layer]:
    """The layer itself, then those within it at any depth."""
    return layer._flatten_layers()


def operations_of(layer: keras.Layer) -> list[keras.Operation]:
    """The layers directly within it; for a Functional model, with the operations between them."""
    return getattr(layer, "operations", None) or layer._flatten_layers(False, recursive=False)


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Those that were created as trainable, without the sublayers'."""
    return layer._trainable_variables


def own_buffers(layer: keras.Layer) -> list[keras.Variable]:
    """The others, in the very list that the layer keeps."""
    return layer._non_trainable_variables


def own_variables(layer: keras.Layer) -> list[keras.Variable]:
    return [*own_weights(layer), *own_buffers(layer)]


def list_as_state(layer: keras.Layer, variables: list[keras.Variable]) -> None:
    """As a seed's state is: Keras's loops on JAX then carry these along, and no file holds them."""
    layer._seed_generators.extend(types.SimpleNamespace(state=variable) for variable in variables)


def is_quantized(operation: keras.Operation) -> bool:
    return getattr(operation, "quantization_mode", None) is not None


def detach_policy(layer: keras.Layer) -> None:
    """Keras 3.15 cannot save a quantised layer that shares a `DTypePolicyMap` with others."""
    if isinstance(layer.dtype_policy, keras.dtype_policies.DTypePolicyMap):
        layer._dtype_policy = layer.dtype_policy[layer.path]


@contextlib.contextmanager
def unquantized(layer: keras.Layer, network: keras.Model) -> Iterator[None]:
    """Meanwhile, the network's config describes this quantised layer as one of floats."""
    dtypes = layer.compute_dtype, layer.variable_dtype
    plain = keras.DTypePolicy(dtypes[0] if len(set(dtypes)) == 1 else f"mixed_{dtypes[0]}")
    with contextlib.ExitStack() as stack:
        for policy in {
            id(one.dtype_policy): one.dtype_policy for one in layers_of(network)
        }.values():
            if isinstance(policy, keras.dtype_policies.DTypePolicyMap):
                others = {path: p for path, p in policy._policy_map.items() if path != layer.path}
                stack.enter_context(overriding(policy, _policy_map=others))
        stack.enter_context(overriding(layer, _dtype_policy=plain, quantization_config=None))
        yield


def own_parameters(layer: keras.Layer) -> list[keras.Variable]:
    """Its `own_weights`; and once it is quantised, also what has replaced its kernel."""
    return own_variables(layer) if is_quantized(layer) else own_weights(layer)


def is_stock(layer: keras.Layer, bases: Iterable[type], methods: Sequence[str]) -> bool:
    """Whether it is of one of these classes, and has replaced none of these methods."""
    return "call" not in vars(layer) and any(
        isinstance(layer, base)
        and all(getattr(type(layer), m, None) is getattr(base, m, None) for m in methods)
        for base in bases
    )


def call_name(operation: keras.Operation) -> str:
    """The name of the method that Keras runs for it."""
    return "quantized_call" if is_quantized(operation) else "call"


def adopt_variables(
    layer: keras.layers.EinsumDense, kernel: keras.Variable, bias: keras.Variable | None
) -> None:
    """Builds the layer on variables that exist already."""
    layer._kernel, layer.bias, layer.built = kernel, bias, True


def added_loss_ids(layer: keras.Layer) -> set[int]:
    """The very set by which a layer knows its own `add_loss` terms."""
    return layer._loss_ids


def call_network(network: keras.Model, x: Tree, training: bool | None) -> Tree:
    with without_cudnn(network):
        return network(x, training=training) if network._call_has_training_arg else network(x)


@contextlib.contextmanager
def without_cudnn(operation: keras.Operation) -> Iterator[None]:
    """cuDNN would bypass the cells of an LSTM or a GRU, and runs neither under XLA nor on a CPU."""
    with contextlib.ExitStack() as stack:
        for layer in layers_of(operation) if isinstance(operation, keras.Layer) else ():
            if isinstance(layer, keras.layers.LSTM | keras.layers.GRU):
                stack.enter_context(overriding(layer, use_cudnn=False, supports_jit=True))
        yield


def call_cell(cell: keras.Layer, x: Tree, states: Tree, training: bool | None) -> Tree:
    return cell(x, states, training=training) if cell._call_has_training_arg else cell(x, states)


def run_rnn(step: StepFunction, sequences: Tree, states: Tree, **options: Tree) -> Tree:
    """The loop inside an `RNN`. It gives the last output, all outputs and the last states."""
    loop = importlib.import_module(f"keras.src.backend.{keras.backend.backend()}.rnn").rnn
    return loop(step, sequences, states, **options)


def renormalizes(layer: keras.layers.BatchNormalization) -> bool:
    return bool(getattr(layer, "renorm", False))  # Keras 3.13 cannot


def noting_moments(layer: keras.layers.BatchNormalization, noted: list[Tensor]) -> Context:
    """Puts the batch's mean and variance in `noted`, if the layer takes them."""

    def moments(x: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        noted[:] = type(layer)._moments(layer, x, mask)
        return tuple(noted)

    return overriding(layer, _moments=moments)


def computed_dtypes(network: keras.Model) -> dict[int, str]:
    """By each variable's `id`, the dtype in which its layer reads it. A mixed policy narrows it."""
    return {
        id(variable): layer.compute_dtype if variable._autocast else variable.dtype
        for layer in layers_of(network)
        for variable in own_variables(layer)
    }


def stored_value(variable: keras.Variable) -> Tensor:
    """Whatever a scope says."""
    return variable._value


def storing(variable: keras.Variable, value: Tensor) -> Context:
    return overriding(variable, _value=value)


def notes_of_this_save() -> dict[Any, Any]:
    """A dict that lasts while Keras writes one model's config to a file; otherwise a new one."""
    notes = global_state.get_global_attribute("shared_objects/id_to_config_map")
    return {} if notes is None else notes.setdefault("keras_es", {})


class Saveable(KerasSaveable):
    """Keras calls its `save_own_variables` and `load_own_variables`, and tracks nothing in it."""

    def _obj_type(self) -> str:
        return "Operation"


def wrap_saving(around_model: Callable[..., Any], around_weights: Callable[..., Any]) -> None:
    """From now on, Keras writes a model's file, or a file of weights, by way of these.

    Each is given Keras's own function, and then its arguments, of which the first is the model.
    """
    saving_lib.save_model = functools.partial(around_model, saving_lib.save_model)
    saving_lib.save_weights_only = functools.partial(around_weights, saving_lib.save_weights_only)


# Optimizers.


class Optimizer(keras.optimizers.Optimizer):
    """One that updates all weights at once. Keras's public hook sees one variable at a time."""

    def _update(
        self, gradients: list[Tensor], weights: list[Tensor], places: list[int], rate: Tensor
    ) -> None:
        """`places` are those of the weights among the ones that it was built on."""
        raise NotImplementedError

    def _backend_update_step(
        self, grads: list[Tensor], trainable_variables: list[Tensor], learning_rate: Tensor
    ) -> None:
        places = list(map(self._get_variable_index, trainable_variables))
        self._update(grads, trainable_variables, places, learning_rate)


def unscaled(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer without its `LossScaleOptimizer`, if it has one."""
    is_scaled = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return optimizer.inner_optimizer if is_scaled else optimizer


def updaters(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """The optimizers within it that have the learning rates and update the weights."""
    optimizer = unscaled(optimizer)
    return list(optimizer.optimizers) if isinstance(optimizer, _MULTI_OPTIMIZER) else [optimizer]


def updated_weights(optimizer: keras.Optimizer) -> list[keras.Variable]:
    return optimizer._trainable_variables if optimizer.built else []


def averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """The moving average of each of `updated_weights`, under `use_ema`."""
    return (
        optimizer._model_variables_moving_average if optimizer.built and optimizer.use_ema else []
    )


def unused_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """Those, if there has been no update yet."""
    return [] if averages(optimizer) and optimizer._iterations.numpy() else averages(optimizer)


def scaling_learning_rate(optimizer: keras.Optimizer, factor: Tensor) -> Context:
    """A rate cannot be assigned where it is a schedule."""
    own = optimizer._get_current_learning_rate
    return overriding(
        optimizer, _get_current_learning_rate=lambda: keras.ops.multiply(own(), factor)
    )


# Metrics and callbacks.


def wrapped_function(metric: object) -> Callable[..., Tensor] | None:
    """The function that a `MeanMetricWrapper` averages."""
    return getattr(metric, "_fn", None)


def call_wrapped(metric: keras.metrics.MeanMetricWrapper, y_true: Tree, y_pred: Tree) -> Tensor:
    return metric._fn(y_true, y_pred, **metric._fn_kwargs)


def measures_error(score: object) -> bool:
    """Whether Keras marks a metric as better when it is lower, or keeps it among its losses."""
    if (direction := getattr(score, "_direction", None)) is not None:
        return bool(direction == "down")
    return getattr(wrapped_function(score) or score, "__module__", "") == "keras.src.losses.losses"


def mark_as_maximized(metric: keras.Metric) -> None:
    metric._direction = "up"


class MonitorCallback(monitor_callback.MonitorCallback):
    def _choose_comparison(self) -> None:
        if self.monitor_op is None:
            self._set_monitor_op()

    def _improves(self, value: float) -> bool:
        return bool(self._is_improvement(value, self.best))
