"""Checks a user's `Strategy`, and converts what its methods return.

`method` is always the full name of the method whose result is checked, for the messages.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.core.checks import argument_names
from keras_es.core.trees import named_leaves


@contextlib.contextmanager
def guard_call(strategy: object, name: str) -> Iterator[str]:
    """Surrounds a call of the strategy's method `name`, and yields that method's full name.

    It adds the full name to whatever the method raises, and refuses a change of attributes.
    """
    method = f"`{type(strategy).__name__}.{name}`"
    attributes_before = repr(vars(strategy))
    try:
        yield method
    except Exception as error:
        note = f"{method} raised this."
        if name != "init":  # which runs eagerly, and may refuse a network
            note += " It is compiled, so it must be written in `keras.ops`."
        error.add_note(note)
        raise
    if repr(vars(strategy)) != attributes_before:
        raise ValueError(
            f"{method} changes the strategy's own attributes, which are neither saved nor cloned, "
            "and which a compiled step would not notice. Keep what changes in the state."
        )


def check_arguments_can_be_saved(strategy: object) -> None:
    """Refuses a strategy whose arguments the default `get_config` could not save."""
    kind = type(strategy).__name__
    for name in argument_names(type(strategy)):
        if not hasattr(strategy, name):
            raise ValueError(
                f"`{kind}` could not be saved, because it does not keep its argument `{name}`. "
                f"Store it as `self.{name}`, or override `get_config`."
            )
        value = getattr(strategy, name)
        if isinstance(value, keras.optimizers.schedules.LearningRateSchedule):
            continue  # whether a schedule can be saved is left to Keras
        try:
            with warnings.catch_warnings(action="ignore"):
                json.dumps(keras.saving.serialize_keras_object(value))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"`{kind}` could not be saved with its argument `{name}`. Pass numbers, text, "
                f"arrays or Keras objects, or override `get_config`. Received: {name}={value!r}"
            ) from error


def convert_state(method: str, state: Tree, path: str = "state") -> Tree:
    """Converts a strategy's state to tensors in plain dicts, lists and tuples."""
    if isinstance(state, dict):
        for key in state:
            if not (isinstance(key, str) and key.isidentifier()):
                raise ValueError(
                    f"{method} returned a state that cannot be saved: the keys of its dicts must "
                    f"be names, such as 'path_1'. Received: the key {key!r} in {path}"
                )
        return {key: convert_state(method, state[key], f"{path}[{key!r}]") for key in state}

    if isinstance(state, list | tuple):
        items = [convert_state(method, item, f"{path}[{i}]") for i, item in enumerate(state)]
        if hasattr(state, "_make"):  # a NamedTuple
            return state._make(items)
        return type(state)(items)

    if not _is_numeric(state):
        raise ValueError(
            f"{method} returned a state that cannot be saved. Use only tensors, arrays and "
            f"numbers, in dicts, lists and tuples. Received: {path}={state!r:.200}"
        )
    if not ops.is_tensor(state) and np.asarray(state).dtype == np.float64:
        return ops.convert_to_tensor(state, keras.config.floatx())
    return ops.convert_to_tensor(state)


def convert_like_state(method: str, state: Tree, old_state: Tree) -> Tree:
    """Converts a new state to the structure and the dtypes of the old one."""
    new_leaves = named_leaves(convert_state(method, state), ".state")
    old_leaves = named_leaves(old_state, ".state")
    new_shapes = {path: tuple(leaf.shape) for path, leaf in new_leaves.items()}
    old_shapes = {path: tuple(leaf.shape) for path, leaf in old_leaves.items()}
    for path in sorted(new_shapes.keys() | old_shapes.keys()):
        new_shape = new_shapes.get(path, "nothing")
        old_shape = old_shapes.get(path, "nothing")
        if new_shape != old_shape:
            raise ValueError(
                f"{method} must return a state with the entries and shapes that `init` gave. "
                f"Received: {new_shape} for `{path}`, in place of {old_shape}"
            )
    leaves = [ops.cast(new_leaves[path], old.dtype) for path, old in old_leaves.items()]
    return keras.tree.pack_sequence_as(old_state, leaves)


def convert_like_weights(
    method: str, what: str, values: Tree, weights: list[Tensor], or_numbers: bool = False
) -> list[Tensor]:
    """Converts `values` to a tensor for each of the weights, of its shape and dtype.

    `what` names the values in the message. If `or_numbers`, one number may stand for a tensor.
    """
    wanted_shapes = [tuple(weight.shape) for weight in weights]

    def refusal(received: object) -> ValueError:
        return ValueError(
            f"{method} must return {what} as a list with a tensor for each trainable variable, of "
            f"the shapes {wanted_shapes}. Received: {received}"
        )

    if not isinstance(values, list | tuple):
        raise refusal(type(values).__name__)
    given_shapes = [_shape_if_numeric(value) for value in values]
    if len(values) != len(weights):
        raise refusal(given_shapes)

    tensors = []
    for index, weight in enumerate(weights):
        if given_shapes[index] == wanted_shapes[index]:
            tensors.append(ops.cast(values[index], weight.dtype))
        elif or_numbers and given_shapes[index] == ():
            number = ops.cast(values[index], weight.dtype)
            tensors.append(ops.broadcast_to(number, wanted_shapes[index]))
        else:
            raise refusal(given_shapes)
    return tensors


def convert_transform(method: str, transform: Tree, weight_count: int) -> Tensor:
    """Converts a `Sampling`'s transform to a square matrix in Keras's default float type."""
    wanted_shape = (weight_count, weight_count)
    given_shape = _shape_if_numeric(transform)
    if not _is_numeric(transform) or given_shape != wanted_shape:
        raise ValueError(
            f"{method} must return `transform` as a tensor with a row and a column for each "
            f"trainable weight, of the shape {wanted_shape}. Received: {given_shape!r:.200}"
        )
    return ops.cast(transform, keras.config.floatx())


def _shape_if_numeric(value: Tree) -> object:
    """The shape of a number, an array or a tensor. Any other value is returned as it is."""
    if not _is_numeric(value):
        return value
    if np.isscalar(value):
        return ()
    return tuple(value.shape)


def _is_numeric(value: Tree) -> bool:
    if isinstance(value, int | float | np.generic | np.ndarray):
        return np.asarray(value).dtype.kind in "biuf"
    if not ops.is_tensor(value):
        return False
    return "str" not in keras.backend.standardize_dtype(value.dtype)
