"""Several devices on TensorFlow.

`MirroredStrategy.run` would split the batch, and candidates that are ranked together would meet
different data. So the step runs once, outside the strategy's scope, on the whole batch and on the
first copy of each variable. It deals its passes out to the devices, and then sets the other copies.
"""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from keras_es.core import compat
from keras_es.core.compat import updaters
from keras_es.core.devices import Devices
from keras_es.core.types import Tree


def devices_of(strategy: tf.distribute.Strategy | None) -> tuple[str, ...]:
    if strategy is None:
        return ()
    if not isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.OneDeviceStrategy):
        raise ValueError(
            "On TensorFlow, keras_es runs under `MirroredStrategy` only, on one machine: Keras's "
            "own `fit` fails under `MultiWorkerMirroredStrategy`. For several machines, use "
            "`keras.distribution.DataParallel` with KERAS_BACKEND=jax on data, or `engine='ray'` "
            f"on a simulator. Received: {type(strategy).__name__}"
        )
    return tuple(strategy.extended.worker_devices)


def dealer(names: tuple[str, ...], call: Callable[[Callable[[], Tree]], Tree]) -> Devices:
    def run(place: int, function: Callable[[], Tree]) -> Tree:
        with tf.device(names[place]):
            return call(function)

    return Devices(len(names), run) if len(names) > 1 else Devices()


def whole(data: Tree) -> Tree:
    """The batch, put together again if it comes from a distributed dataset."""
    return keras.tree.map_structure(
        lambda part: tf.concat(part.values, 0) if _is_distributed(part) else part, data
    )


@contextlib.contextmanager
def unscoped() -> Iterator[None]:
    """Leave the scope of any strategy for a while."""
    graph, is_scoped = tf.compat.v1.get_default_graph(), tf.distribute.has_strategy()
    with compat.without_tf_strategy(graph) if is_scoped else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def on_first_copies(model: keras.Model, names: tuple[str, ...], writes: bool) -> Iterator[None]:
    """Each variable stands for its first copy. If `writes`, the others then take its value."""
    optimizer = getattr(model, "optimizer", None)
    state = [*model.variables, *(optimizer.variables if optimizer else [])]
    mirrored = list(filter(_is_distributed, map(compat.stored_value, state)))
    with unscoped(), tf.device(names[0]):
        with contextlib.ExitStack() as stack:
            # A metric's copies are summed when they are read, so only the first may count.
            for variable in state + model.metrics_variables:
                if _is_distributed(copies := compat.stored_value(variable)):
                    stack.enter_context(compat.storing(variable, copies.values[0]))
            for part in updaters(optimizer) if optimizer else []:
                stack.enter_context(compat.with_tf_strategy(part, tf.distribute.get_strategy()))
            yield
        for first, *others in (variable.values for variable in mirrored if writes):
            for other in others:
                other.assign(first)


def _is_distributed(value: object) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)
