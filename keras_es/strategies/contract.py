"""Checks what a `Strategy` holds and returns, and says what is wrong by its name."""

import contextlib
import json
import warnings
from collections.abc import Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core.settings import argument_names
from keras_es.core.types import Tensor, Tree
from keras_es.runtime.extras import named_leaves


@contextlib.contextmanager
def calling(strategy: object, method: str) -> Iterator[str]:
    """Gives the method's full name, and adds it to whatever the method raises."""
    name, before = f"`{type(strategy).__name__}.{method}`", repr(vars(strategy))
    try:
        yield name
    except Exception as error:
        error.add_note(f"{name} raised this. It is compiled, so it must be written in `keras.ops`.")
        raise
    if repr(vars(strategy)) != before:
        raise ValueError(
            f"{name} changes the strategy's own attributes, which are neither saved nor cloned, "
            "and which a compiled step would not notice. Keep what changes in the state."
        )


def check_arguments(strategy: object) -> None:
    """A schedule for sigma is Keras's own business."""
    kind = type(strategy).__name__
    for name in argument_names(type(strategy)):
        if not hasattr(strategy, name):
            raise ValueError(
                f"`{kind}` could not be saved, because it does not keep its argument `{name}`. "
                f"Store it as `self.{name}`, or override `get_config`."
            )
        if isinstance(
            value := getattr(strategy, name), keras.optimizers.schedules.LearningRateSchedule
        ):
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                json.dumps(keras.saving.serialize_keras_object(value))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise ValueError(
                f"`{kind}` could not be saved with its argument `{name}`. Pass numbers, text, "
                f"arrays or Keras objects, or override `get_config`. Received: {name}={value!r}"
            ) from error


def as_state(name: str, state: Tree, path: str = "state") -> Tree:
    """The state, as tensors in plain dicts, lists and tuples."""
    if isinstance(state, dict):
        for key in state:
            if not (isinstance(key, str) and key.isidentifier()):
                raise ValueError(
                    f"{name} returned a state that cannot be saved: the keys of its dicts must be "
                    f"names, such as 'path_1'. Received: the key {key!r} in {path}"
                )
        return {key: as_state(name, part, f"{path}[{key!r}]") for key, part in state.items()}
    if isinstance(state, list | tuple):
        parts = [as_state(name, part, f"{path}[{index}]") for index, part in enumerate(state)]
        return getattr(state, "_make", type(state))(parts)
    if not _is_numeric(state):
        raise ValueError(
            f"{name} returned a state that cannot be saved. Use only tensors, arrays and numbers, "
            f"in dicts, lists and tuples. Received: {path}={state!r:.200}"
        )
    if not ops.is_tensor(state) and np.asarray(state).dtype == np.float64:
        return ops.convert_to_tensor(state, keras.config.floatx())
    return ops.convert_to_tensor(state)


def like_state(name: str, state: Tree, before: Tree) -> Tree:
    """The new state, in the form and dtypes of the one `before`."""
    new, old = named_leaves(as_state(name, state), ".state"), named_leaves(before, ".state")
    for path in sorted(new.keys() | old.keys()):
        shapes = [tuple(part[path].shape) if path in part else "nothing" for part in (old, new)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"{name} must return a state with the entries and shapes that `init` gave. "
                f"Received: {shapes[1]} for `{path}`, in place of {shapes[0]}"
            )
    return keras.tree.pack_sequence_as(before, [ops.cast(new[p], v.dtype) for p, v in old.items()])


def like_weights(
    name: str, what: str, values: Tree, weights: list[Tensor], or_numbers: bool = False
) -> list[Tensor]:
    """`values` as a tensor for each of the weights, of its shape and dtype."""
    wanted = [tuple(weight.shape) for weight in weights]
    given: object = type(values).__name__
    if isinstance(values, list | tuple):
        given = [
            tuple(np.shape(v) if np.isscalar(v) else v.shape) if _is_numeric(v) else v
            for v in values
        ]
        pairs = list(zip(given, wanted, strict=False))
        if len(values) == len(weights) and all(
            a == b or (or_numbers and a == ()) for a, b in pairs
        ):
            cast = (ops.cast(v, w.dtype) for v, w in zip(values, weights, strict=True))
            return [
                v if a == b else ops.broadcast_to(v, b)
                for v, (a, b) in zip(cast, pairs, strict=True)
            ]
    raise ValueError(
        f"{name} must return {what} as a list with a tensor for each trainable variable, of the "
        f"shapes {wanted}. Received: {given}"
    )


def _is_numeric(value: object) -> bool:
    if isinstance(value, int | float | np.generic | np.ndarray):
        return np.asarray(value).dtype.kind in "biuf"
    return bool(ops.is_tensor(value)) and "str" not in keras.backend.standardize_dtype(value.dtype)  # type: ignore[attr-defined]
