"""Turns a network's outputs into actions. There is a class for each kind of Gymnasium space."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree


class Actions(Protocol):
    """One action space."""

    units: int  # that the network must put out

    def choose(self, outputs: np.ndarray) -> Any:
        """A sequence with an action for each row of outputs, which are (rows, units)."""

    def choose_symbolically(self, outputs: Tensor) -> Tree:
        """A batch of the actions that `choose` gives, from Keras's own operations, for export."""


class Discrete:
    """One output for each choice. The largest wins."""

    def __init__(self, space: Any) -> None:
        self.units = int(space.n)
        self._start = int(space.start)
        self._action_dtype = _narrow_integer_dtype(space)

    def choose(self, outputs: np.ndarray) -> list[int]:
        choices = outputs.argmax(axis=1)
        if self._start:
            choices = choices + self._start
        return choices.tolist()

    def choose_symbolically(self, outputs: Tensor) -> Tensor:
        choices = ops.argmax(ops.reshape(outputs, (-1, self.units)), axis=-1)
        return ops.cast(choices + self._start, self._action_dtype)


class MultiDiscrete:
    """A group of outputs for each entry of the action, one after the other."""

    def __init__(self, space: Any) -> None:
        group_sizes = space.nvec.ravel().tolist()
        self.units = sum(group_sizes)
        self._groups = make_slices(group_sizes)
        self._space = space

    def choose(self, outputs: np.ndarray) -> np.ndarray:
        space = self._space
        choices = np.stack([outputs[:, group].argmax(axis=1) for group in self._groups], axis=1)
        actions = choices.reshape(-1, *space.shape) + space.start
        return actions.astype(space.dtype)

    def choose_symbolically(self, outputs: Tensor) -> Tensor:
        space = self._space
        outputs = ops.reshape(outputs, (-1, self.units))
        choices = [ops.argmax(outputs[:, group], axis=1) for group in self._groups]
        actions = ops.reshape(ops.stack(choices, axis=1), (-1, *space.shape))
        actions = actions + space.start.astype("int32")
        return ops.cast(actions, _narrow_integer_dtype(space))


class MultiBinary:
    """One output for each bit, which is 1 above a threshold."""

    def __init__(self, space: Any, are_probabilities: bool) -> None:
        self.units = math.prod(space.shape)
        self._action_shape = space.shape
        self._threshold = 0.5 if are_probabilities else 0.0

    def choose(self, outputs: np.ndarray) -> np.ndarray:
        bits = outputs > self._threshold
        return bits.astype("int8").reshape(-1, *self._action_shape)

    def choose_symbolically(self, outputs: Tensor) -> Tensor:
        bits = ops.reshape(outputs, (-1, *self._action_shape)) > self._threshold
        return ops.cast(bits, "int8")


class Box:
    """One output for each entry, which is clipped to its bounds."""

    def __init__(self, space: Any) -> None:
        self.units = math.prod(space.shape)
        self._space = space

    def choose(self, outputs: np.ndarray) -> np.ndarray:
        space = self._space
        return outputs.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def choose_symbolically(self, outputs: Tensor) -> Tensor:
        space = self._space
        outputs = ops.reshape(ops.cast(outputs, keras.config.floatx()), (-1, *space.shape))
        # The bounds are rounded inwards. They stay arrays even where an action is one number.
        low = np.asarray(-_round_down(-space.low.astype(np.longdouble)))
        high = np.asarray(_round_down(space.high.astype(np.longdouble)))
        actions = ops.minimum(ops.maximum(outputs, low), high)
        # JAX has no 64-bit numbers by default, and the space takes narrower ones too.
        if space.dtype == "float64":
            return actions
        if space.dtype == "int64" and np.abs([low, high]).max() < 2**31:
            return ops.cast(actions, "int32")
        return ops.cast(actions, space.dtype.name)


class Composite:
    """A `Dict` or a `Tuple`. Its subspaces take their outputs one after the other."""

    def __init__(self, subspaces: list[Actions], names: list[str] | None) -> None:
        """`names` are the keys of a `Dict`, and None for a `Tuple`."""
        sizes = [subspace.units for subspace in subspaces]
        self.units = sum(sizes)
        self._names = names
        self._subspaces_with_columns = list(zip(subspaces, make_slices(sizes), strict=True))

    def choose(self, outputs: np.ndarray) -> list[Any]:
        by_subspace = []
        for subspace, columns in self._subspaces_with_columns:
            by_subspace.append(subspace.choose(outputs[:, columns]))
        by_row = zip(*by_subspace, strict=True)
        return [self._pack(values) for values in by_row]

    def choose_symbolically(self, outputs: Tensor) -> Tree:
        outputs = ops.reshape(outputs, (-1, self.units))
        by_subspace = []
        for subspace, columns in self._subspaces_with_columns:
            by_subspace.append(subspace.choose_symbolically(outputs[:, columns]))
        return self._pack(by_subspace)

    def _pack(self, values: Sequence[Any]) -> Any:
        """A value for each subspace, as the tuple or the dict that the space takes."""
        if self._names is None:
            return tuple(values)
        return dict(zip(self._names, values, strict=True))


def make_slices(sizes: Iterable[int]) -> list[slice]:
    """Consecutive slices of these sizes, from zero."""
    slices = []
    start = 0
    for size in sizes:
        slices.append(slice(start, start + size))
        start += size
    return slices


def _narrow_integer_dtype(space: Any) -> str:
    """The space's dtype in at most 32 bits, as JAX has by default. The space takes that too."""
    return str(space.dtype.name).replace("64", "32")


def _round_down(bound: np.ndarray) -> np.ndarray:
    """The largest finite number of Keras's float type that does not pass `bound`."""
    with np.errstate(over="ignore"):
        nearest = np.asarray(bound).astype(keras.config.floatx())
    rounded_down = np.where(nearest > bound, np.nextafter(nearest, -np.inf), nearest)
    return np.nan_to_num(rounded_down)
