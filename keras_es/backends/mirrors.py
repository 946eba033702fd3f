"""Several devices on TensorFlow.

`MirroredStrategy.run` would split the batch, and candidates that are ranked together would meet
different data. So the step runs once, outside the strategy's scope, on the whole batch and on the
first copy of each variable. It deals its passes out to the devices, and then sets the other copies.
"""

import contextlib
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from keras_es.core.devices import Devices
from keras_es.core.overriding import overriding
from keras_es.core.types import Tree
from keras_es.core.updaters import updaters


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
        lambda part: tf.concat(part.values, 0) if _is_spread(part) else part, data
    )


@contextlib.contextmanager
def unscoped() -> Iterator[None]:
    """Leave the scope of any strategy for a while. TensorFlow has no public way to."""
    if not tf.distribute.has_strategy():
        yield
        return
    graph = tf.compat.v1.get_default_graph()
    stacks = graph._distribution_strategy_stack, graph._variable_creator_stack
    try:
        graph._distribution_strategy_stack, graph._variable_creator_stack = [], []
        yield
    finally:
        graph._distribution_strategy_stack, graph._variable_creator_stack = stacks


@contextlib.contextmanager
def on_first_copies(model: keras.Model, names: tuple[str, ...], writes: bool) -> Iterator[None]:
    """Each variable stands for its first copy. If `writes`, the others then take its value."""
    optimizer = getattr(model, "optimizer", None)
    state = [*model.variables, *(optimizer.variables if optimizer else [])]
    mirrored = [variable._value for variable in state if _is_spread(variable._value)]
    with unscoped(), tf.device(names[0]):
        with contextlib.ExitStack() as stack:
            # A metric's copies are summed when they are read, so only the first may count.
            for variable in state + model.metrics_variables:
                if _is_spread(variable._value):
                    stack.enter_context(overriding(variable, _value=variable._value.values[0]))
            for part in updaters(optimizer) if optimizer else []:
                plain = tf.distribute.get_strategy()
                stack.enter_context(overriding(part, _distribution_strategy=plain))
            yield
        for first, *others in (variable.values for variable in mirrored if writes):
            for other in others:
                other.assign(first)


def _is_spread(value: object) -> bool:
    return isinstance(value, tf.distribute.DistributedValues)
