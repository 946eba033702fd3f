"""The compiled Keras optimizer, whichever it is, as a pure function of a state."""

import contextlib
import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core.overriding import overriding
from keras_es.core.types import State, Tensor
from keras_es.core.updaters import unscaled, updaters


def descend(
    optimizer: keras.Optimizer,
    variables: State,
    state: State,
    gradients: list[Tensor],
    rate: Tensor | None,
) -> State:
    """The state after one update, with every learning rate multiplied by `rate`.

    A `LossScaleOptimizer` is passed by. Its scale guards a backward pass against underflow, and
    grows until that pass overflows. An estimate never would, so the scale itself would overflow.
    """
    inner = unscaled(optimizer)
    start = len(variables.slots) - len(inner.variables)  # the wrapper's own come first
    held, given = (whole._replace(slots=whole.slots[start:]) for whole in (variables, state))
    with contextlib.ExitStack() as stack:
        for part in updaters(optimizer) if rate is not None else []:
            # A rate cannot be assigned where it is a schedule.
            scaled = functools.partial(_times, part._get_current_learning_rate, rate)
            stack.enter_context(overriding(part, _get_current_learning_rate=scaled))
        moved = backend.descend(inner, held, given, gradients)
    return moved._replace(slots=state.slots[:start] + moved.slots)


def learning_rate(optimizer: keras.Optimizer) -> Tensor:
    """The present rate. For a `MultiOptimizer`, it is the largest that any weight has."""
    rates = (part.learning_rate for part in updaters(optimizer) if part.built)
    return functools.reduce(ops.maximum, map(ops.convert_to_tensor, rates))


def start_averages(optimizer: keras.Optimizer) -> None:
    """Give the moving averages of `use_ema` the weights, until the first update replaces them.

    Keras starts them at zero, and `fit` ends by copying them into the network. That would erase a
    network that has had no update, such as an elite that no walker has beaten.
    """
    for part in updaters(optimizer):
        if part.built and part.use_ema and not part._iterations.numpy():
            pairs = zip(
                part._model_variables_moving_average, part._trainable_variables, strict=True
            )
            for average, weight in pairs:
                if average is not None:
                    average.assign(weight.value)


def _times(own: Callable[[], Tensor], rate: Tensor) -> Tensor:
    return ops.multiply(own(), rate)
