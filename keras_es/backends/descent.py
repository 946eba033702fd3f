"""The compiled Keras optimizer, whichever it is, as a pure function of a state."""

import contextlib
import functools

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import State, Tensor, compat
from keras_es.core.compat import unscaled, updaters


def build(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    if not optimizer.built:
        optimizer.build(weights)


def descend(
    optimizer: keras.Optimizer,
    weights: list[keras.Variable],
    state: State,
    gradients: list[Tensor],
    rate: Tensor | None,
) -> State:
    """The state after one update, with every learning rate multiplied by `rate`.

    A `LossScaleOptimizer` is passed by. Its scale guards a backward pass against underflow, and
    grows until that pass overflows. An estimate never would, so the scale itself would overflow.
    """
    inner, variables = unscaled(optimizer), State(weights, [], optimizer.variables, {})
    start = len(variables.slots) - len(inner.variables)  # the wrapper's own come first
    held, given = (whole._replace(slots=whole.slots[start:]) for whole in (variables, state))
    with contextlib.ExitStack() as stack:
        for part in updaters(optimizer) if rate is not None else []:
            stack.enter_context(compat.scaling_learning_rate(part, rate))
        moved = backend.descend(inner, held, given, gradients)
    return moved._replace(slots=state.slots[:start] + moved.slots)


def learning_rate(optimizer: keras.Optimizer) -> Tensor:
    """The present rate. For a `MultiOptimizer`, it is the largest that any weight has."""
    rates = (part.learning_rate for part in updaters(optimizer) if part.built)
    return functools.reduce(ops.maximum, map(ops.convert_to_tensor, rates))


def average_slots(optimizer: keras.Optimizer, variables: State) -> dict[int, int]:
    """By the place of each weight that has a moving average: that one's place among the slots."""
    places = {id(v): place for part in variables[:3] for place, v in enumerate(part)}
    return {
        places[id(weight)]: places[id(average)]
        for part in updaters(optimizer)
        for average, weight in zip(
            compat.averages(part), compat.updated_weights(part), strict=False
        )
        if id(average) in places and id(weight) in places
    }


def start_averages(optimizer: keras.Optimizer) -> None:
    """Give the moving averages of `use_ema` the weights, until the first update replaces them.

    Keras starts them at zero, and `fit` ends by copying them into the network. That would erase a
    network that has had no update, such as an elite that no walker has beaten.
    """
    for part in updaters(optimizer):
        pairs = zip(compat.unused_averages(part), compat.updated_weights(part), strict=False)
        for average, weight in pairs:
            if average is not None:
                average.assign(weight.value)
