"""Turns a network's outputs into actions: in NumPy to play, and in Keras's operations to export."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor, Tree


class Actions(Protocol):
    units: int  # that the network must put out

    def chosen(self, outputs: np.ndarray) -> Any:
        """An action for each row of outputs."""

    def symbolic(self, outputs: Tensor) -> Tree:
        """The same, from Keras's own layers and operations."""


class Discrete:
    def __init__(self, space: Any) -> None:
        self.units, self._start = int(space.n), int(space.start)

    def chosen(self, outputs: np.ndarray) -> list[int]:
        places = outputs.argmax(1)
        return (places + self._start if self._start else places).tolist()

    def symbolic(self, outputs: Tensor) -> Tensor:
        return ops.argmax(ops.reshape(outputs, (-1, self.units)), -1) + self._start


class MultiDiscrete:
    """A group of outputs for each choice, one after the other."""

    def __init__(self, space: Any) -> None:
        ends = list(itertools.accumulate(space.nvec.ravel().tolist(), initial=0))
        self.units, self._groups, self._space = ends[-1], list(itertools.pairwise(ends)), space

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        places = np.stack([outputs[:, a:b].argmax(1) for a, b in self._groups], 1)
        return (places.reshape(-1, *self._space.shape) + self._space.start).astype(
            self._space.dtype
        )

    def symbolic(self, outputs: Tensor) -> Tensor:
        outputs, space = ops.reshape(outputs, (-1, self.units)), self._space
        places = ops.stack([ops.argmax(outputs[:, a:b], 1) for a, b in self._groups], 1)
        actions = ops.reshape(places, (-1, *space.shape)) + space.start.astype("int32")
        return ops.cast(actions, "int32" if space.dtype == "int64" else space.dtype.name)


class MultiBinary:
    def __init__(self, space: Any, are_probabilities: bool) -> None:
        self.units, self._sides = math.prod(space.shape), space.shape
        self._threshold = 0.5 if are_probabilities else 0.0

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        return (outputs > self._threshold).astype("int8").reshape(-1, *self._sides)

    def symbolic(self, outputs: Tensor) -> Tensor:
        return ops.cast(ops.reshape(outputs, (-1, *self._sides)) > self._threshold, "int8")


class Box:
    def __init__(self, space: Any) -> None:
        self.units, self._space = math.prod(space.shape), space

    def chosen(self, outputs: np.ndarray) -> np.ndarray:
        space = self._space
        return outputs.reshape(-1, *space.shape).clip(space.low, space.high).astype(space.dtype)

    def symbolic(self, outputs: Tensor) -> Tensor:
        space = self._space
        outputs = ops.reshape(ops.cast(outputs, keras.config.floatx()), (-1, *space.shape))
        low, high = (bound.astype(np.longdouble) for bound in (space.low, space.high))
        low, high = -_at_most(-low), _at_most(high)
        low, high = np.asarray(low), np.asarray(high)  # also where an action is one number
        actions = ops.minimum(ops.maximum(outputs, low), high)
        # JAX has no 64-bit numbers by default, and the space takes narrower ones too.
        if space.dtype == "float64":
            return actions
        narrow = space.dtype == "int64" and np.abs([low, high]).max() < 2**31
        return ops.cast(actions, "int32" if narrow else space.dtype.name)


class Parts:
    """A `Dict` or a `Tuple`. Its parts take their outputs one after the other."""

    def __init__(self, parts: list[Actions], names: list[str] | None) -> None:
        ends = list(itertools.accumulate((part.units for part in parts), initial=0))
        self.units, self._names = ends[-1], names
        self._spans = list(zip(parts, itertools.pairwise(ends), strict=True))

    def chosen(self, outputs: np.ndarray) -> list[Any]:
        columns = (part.chosen(outputs[:, a:b]) for part, (a, b) in self._spans)
        return list(map(self._packed, zip(*columns, strict=True)))

    def symbolic(self, outputs: Tensor) -> Tree:
        outputs = ops.reshape(outputs, (-1, self.units))
        return self._packed([part.symbolic(outputs[:, a:b]) for part, (a, b) in self._spans])

    def _packed(self, values: Sequence[Any]) -> Any:
        return tuple(values) if self._names is None else dict(zip(self._names, values, strict=True))


def _at_most(bound: np.ndarray) -> np.ndarray:
    """The largest finite number of Keras's float type that does not pass `bound`."""
    with np.errstate(over="ignore"):
        near = np.asarray(bound).astype(keras.config.floatx())
    return np.nan_to_num(np.where(near > bound, np.nextafter(near, -np.inf), near))
