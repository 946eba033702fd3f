"""The compiled Keras optimizer, whichever it is, as a pure function of a state."""

import contextlib
import functools
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import State, Tensor, compat


def build(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> None:
    """Make the optimizer's slots for these weights, unless it has slots already."""
    if not optimizer.built:
        optimizer.build(weights)


def descend(
    optimizer: keras.Optimizer,
    weights: list[keras.Variable],
    state: State,
    gradients: list[Tensor],
    rate: Tensor | None,
) -> State:
    """Return the state after one update, with every learning rate multiplied by the scalar `rate`.

    `weights` are the variables whose values `state.weights` holds. No variable changes.

    A `LossScaleOptimizer` is bypassed. Its scale guards a backward pass against underflow, and
    grows until that pass overflows. An estimate never would, so the scale itself would overflow.
    """
    inner_optimizer = compat.without_loss_scaling(optimizer)
    all_slots = optimizer.variables
    wrapper_slot_count = len(all_slots) - len(inner_optimizer.variables)  # these slots come first
    inner_variables = State(weights, buffers=[], slots=all_slots[wrapper_slot_count:], extras={})
    inner_state = state._replace(slots=state.slots[wrapper_slot_count:])
    with contextlib.ExitStack() as stack:
        if rate is not None:
            for updater in compat.updaters(optimizer):
                stack.enter_context(compat.scaling_learning_rate(updater, rate))
        updated = backend.descend(inner_optimizer, inner_variables, inner_state, gradients)
    return updated._replace(slots=state.slots[:wrapper_slot_count] + updated.slots)


def learning_rate(optimizer: keras.Optimizer) -> Tensor:
    """Return the present learning rate. Of a `MultiOptimizer`, return the largest in use."""
    updaters = [updater for updater in compat.updaters(optimizer) if updater.built]
    rates = [ops.convert_to_tensor(updater.learning_rate) for updater in updaters]
    return functools.reduce(ops.maximum, rates)


def find_average_slots(optimizer: keras.Optimizer, variables: State) -> dict[int, int]:
    """Map the index of each weight that has a moving average to that average's index in `slots`."""
    index_by_id = {}
    for group in (variables.weights, variables.buffers, variables.slots):
        for index, variable in enumerate(group):
            index_by_id[id(variable)] = index
    slot_by_weight = {}
    for updater in compat.updaters(optimizer):
        for weight, average in _list_averaged_weights(updater):
            if id(weight) in index_by_id and id(average) in index_by_id:
                slot_by_weight[index_by_id[id(weight)]] = index_by_id[id(average)]
    return slot_by_weight


def start_averages(optimizer: keras.Optimizer) -> None:
    """Set the moving averages of `use_ema` to the weights, if there has been no update yet.

    Keras starts them at zero, and `fit` ends by copying them into the network. That would erase a
    network that has had no update, such as an elite that no walker has beaten.
    """
    for updater in compat.updaters(optimizer):
        averaged_weights = _list_averaged_weights(updater)
        if averaged_weights and not compat.has_stepped(updater):
            for weight, average in averaged_weights:
                average.assign(weight.value)


class _AveragedWeight(NamedTuple):
    weight: keras.Variable
    average: keras.Variable  # the weight's moving average, which is one of the optimizer's slots


def _list_averaged_weights(updater: keras.Optimizer) -> list[_AveragedWeight]:
    """List the weights of which an unwrapped optimizer keeps a moving average."""
    pairs = zip(compat.updated_weights(updater), compat.moving_averages(updater), strict=False)
    return [_AveragedWeight(weight, average) for weight, average in pairs if average is not None]
