"""Runs a step on several devices, under `tf.distribute.MirroredStrategy`.

`MirroredStrategy.run` would split the batch, and candidates that are ranked together would meet
different data. So the step runs once, outside the strategy's scope, on the whole batch and on the
first copy of each variable. It deals its passes out to the devices, and then sets the other copies.
"""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from keras_es.backends.tensorflow.functions import fused
from keras_es.core import Devices, Tree, compat


@contextlib.contextmanager
def outside_strategy() -> Iterator[None]:
    """Leave the scope of any `tf.distribute` strategy within the block."""
    if not tf.distribute.has_strategy():
        yield
        return
    with compat.without_tf_strategy(tf.compat.v1.get_default_graph()):
        yield


def make_devices(device_names: tuple[str, ...], jit_compile: bool) -> Devices:
    """Make the `Devices` of these names. With `jit_compile`, XLA compiles each one's share."""
    if len(device_names) < 2:
        return Devices()

    def run(device_index: int, function: Callable[[], Tree]) -> Tree:
        with tf.device(device_names[device_index]):
            if jit_compile:
                return fused(function)
            return function()

    return Devices(len(device_names), run)


def gather_batch(data: Tree) -> Tree:
    """Put a batch together again if it comes from a distributed dataset."""

    def gather(leaf: Tree) -> Tree:
        if _is_distributed(leaf):
            return tf.concat(leaf.values, axis=0)
        return leaf

    return keras.tree.map_structure(gather, data)


@contextlib.contextmanager
def on_first_copies(model: keras.Model, first_device: str, writes: bool) -> Iterator[None]:
    """Within the block, each variable of the model and its optimizer stands for its first copy.

    If `writes`, the other copies then take the first one's value.
    """
    variables = list(model.variables)
    updaters = []
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None:
        variables.extend(optimizer.variables)
        updaters = compat.updaters(optimizer)
    stored_values = [compat.stored_value(variable) for variable in variables]
    mirrored_variables = [value for value in stored_values if _is_distributed(value)]

    with outside_strategy(), tf.device(first_device):
        with contextlib.ExitStack() as stack:
            # A metric's copies are summed when they are read. So only the first may count, and the
            # others are not set from it afterwards.
            for variable in variables + model.metrics_variables:
                stored = compat.stored_value(variable)
                if _is_distributed(stored):
                    stack.enter_context(compat.storing(variable, stored.values[0]))
            for updater in updaters:
                stack.enter_context(compat.with_tf_strategy(updater, tf.distribute.get_strategy()))
            yield
        if writes:
            for mirrored in mirrored_variables:
                first_copy, *other_copies = mirrored.values
                for copy in other_copies:
                    copy.assign(first_copy)


def _is_distributed(value: object) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)
