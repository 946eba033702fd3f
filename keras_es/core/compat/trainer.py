"""Private parts of Keras's trainer: what `compile` has set, and its loops on each backend."""

import contextlib
import functools
import importlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.trainer import model_supports_jit
from keras.src.utils import python_utils

from keras_es.core import Tensor, Tree
from keras_es.core.compat.layers import without_cudnn
from keras_es.core.compat.overrides import Context, overriding
from keras_es.core.trees import map_present

# A step such as `train_step`, or the loop that runs one. The arguments depend on the backend.
StepFunction = Callable[..., Tree]

# The argument by which `fit` tells `evaluate` that it is validating.
VALIDATING = "_use_cached_eval_dataset"

_JAX_TRAINER = "keras.src.backend.jax.trainer"
# The function there that moves a batch onto the devices has one of these names, by the release.
_JAX_TRANSFER_NAMES = ("_data_to_jax_arrays_on_devices", "_distribute_data")
# The class for the batches of one execution where they cannot be stacked. Keras 3.13 lacks it.
_PARTIAL_BATCHES = getattr(data_adapter_utils, "PartialBatchList", None)


# The loss and the metrics.


def compiled_loss(model: keras.Model) -> keras.Loss | None:
    """Return the object that combines all outputs' losses, or None if no loss was compiled."""
    return model._compile_loss


def has_compiled_metrics(model: keras.Model) -> bool:
    return model._compile_metrics is not None


def compiled_metrics(model: keras.Model) -> Tree:
    """Return `[metrics, weighted_metrics]` as `compile` was given them, or [] if it had neither."""
    metrics = model._compile_metrics
    if metrics is None:
        return []
    return [metrics._user_metrics, metrics._user_weighted_metrics]


def loss_tracker(model: keras.Model) -> keras.Metric:
    """Return the metric that averages the loss for the logs."""
    return model._loss_tracker


def own_metrics(model: keras.Model) -> list[keras.Metric]:
    """List the metrics that the model itself tracks, without those of its layers."""
    return list(model._metrics)


def compute_loss(model: keras.Model, *arguments: Tree) -> Tensor:
    """Call `model.compute_loss`, whether or not that takes `training`."""
    return model._compute_loss(*arguments)


def lending_loss(lender: keras.Model, model: keras.Model) -> Context:
    """Within the block, `model` has the compiled loss and the `add_loss` terms of `lender`."""
    return overriding(
        model, _compile_loss=lender._compile_loss, _losses_override=lender._losses_override
    )


def count_losses(compiled: keras.Loss) -> int:
    """Count the outputs' losses within a `compiled_loss`."""
    return len(compiled._flat_losses)


def replacing_losses(compiled: keras.Loss, call: Callable[..., Tensor]) -> Context:
    """Within the block, replace each output's loss within a `compiled_loss`.

    The new loss is `call(loss, loss_weight, y_true, y_pred, sample_weight)`.
    """
    replacements = []
    for entry in compiled._flat_losses:
        loss = functools.partial(call, entry.loss, entry.loss_weights)
        replacements.append(entry._replace(loss=loss))
    return overriding(compiled, _flat_losses=replacements)


# XLA and the loops.


def set_jit_compile(model: keras.Model, jit_compile: bool) -> None:
    """Set `jit_compile`. Unlike the public setter, this does not count as the user's own choice."""
    model._jit_compile = jit_compile


def with_jit_compile(model: keras.Model, jit_compile: bool) -> Context:
    """Give the model another `jit_compile` within the block."""
    return overriding(model, _jit_compile=jit_compile)


def stock_jit_compile(model: keras.Model) -> bool:
    """Return what `jit_compile="auto"` would mean if the model were a plain Keras model."""
    return bool(keras.Model._resolve_auto_jit_compile(model))


def supports_xla(layer: keras.Layer) -> bool:
    """Whether Keras allows XLA for the layer and all within it, given that none uses cuDNN."""
    with without_cudnn(layer):
        return bool(model_supports_jit(layer))


def validate_step_by_step(model: keras.Model) -> None:
    """Make the validation inside `fit` take one batch in each execution."""
    iterator = getattr(model, "_eval_epoch_iterator", None)
    if iterator is not None:
        iterator.steps_per_execution = 1


# On JAX.


def jax_state(model: keras.Model) -> Tree:
    """Return the present values of all variables, as Keras passes them to `train_step`."""
    return model._get_jax_state(
        trainable_variables=True,
        non_trainable_variables=True,
        optimizer_variables=True,
        metrics_variables=True,
    )


def compiling_jax_steps_with(jit: Callable[..., StepFunction]) -> Context:
    """Within the block, Keras's trainer calls `jit` in place of `jax.jit`.

    Keras 3.13 compiles a step before `_make_function` sees it.
    """
    return overriding(importlib.import_module(_JAX_TRAINER), jit=jit)


def changing_jax_batches(change: Callable[[Tree], Tree]) -> Context:
    """Within the block, each batch goes through `change` while it is still in NumPy."""
    module = importlib.import_module(_JAX_TRAINER)
    name = next(name for name in _JAX_TRANSFER_NAMES if hasattr(module, name))
    stock_transfer = getattr(module, name)

    def transfer(data: Tree, *args: Any, **options: Any) -> Tree:
        return stock_transfer(change(data), *args, **options)

    return overriding(module, **{name: transfer})


@contextlib.contextmanager
def fetching_jax_logs(fetch: Callable[[Tree], Tree]) -> Iterator[None]:
    """Within the block, logs go through `fetch` before Keras turns them into numbers.

    Keras does that under a bare `except`, which drops a Ctrl-C that comes while it waits.
    """
    stock_pythonify = python_utils.pythonify_logs

    def pythonify(logs: Tree) -> Tree:
        return stock_pythonify(fetch(logs))

    with (
        overriding(python_utils, pythonify_logs=pythonify),
        overriding(importlib.import_module(_JAX_TRAINER), pythonify_logs=pythonify),
    ):
        yield


def first_jax_batch(data: Tree, steps_per_execution: int) -> Tree:
    """Return the first batch in an item of Keras's iterator.

    Releases after 3.13 put all the batches of one execution in an item, as (steps, examples, ...).
    """
    if _PARTIAL_BATCHES is None or steps_per_execution == 1:
        return data
    if isinstance(data, _PARTIAL_BATCHES):
        return data[0]
    return map_present(lambda batches: batches[0], data)


# On TensorFlow.


def take_tf_strategy(model: keras.Model, network: keras.Model) -> object:
    """Return the `tf.distribute` strategy that the model or else its network was made under.

    The model forgets the strategy, so that Keras does not split its batches.
    """
    strategy = model._distribute_strategy
    if strategy is None:
        strategy = network._distribute_strategy
    model._distribute_strategy = None
    return strategy


def taking_tf_optionals(model: keras.Model, function: StepFunction) -> StepFunction:
    """Wrap a function of a batch, so that it gets None for each absent optional input."""
    return model._autoconvert_optionals(function)


def without_autotuning(adapter: Any) -> object:
    """Turn tf.data's tuner off in Keras's adapter of some arrays, and return the adapter.

    Arrays need no tuning. The tuner sleeps longer as an epoch goes on, and the epoch's end waits
    for it. After a slow first step, that wait takes about as long again.
    """
    stock_method = type(adapter).get_tf_dataset
    weak_adapter = weakref.ref(adapter)  # a cycle of references would keep the arrays alive

    def get_tf_dataset() -> object:
        dataset = stock_method(weak_adapter())
        options_class = type(dataset.options())  # `tf.data.Options`, without importing TensorFlow
        options = options_class()
        options.autotune.enabled = False
        return dataset.with_options(options)

    adapter.get_tf_dataset = get_tf_dataset
    return adapter
