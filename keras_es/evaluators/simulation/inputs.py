"""Turns observations into a network's inputs, by way of one row of numbers for each.

The row of a `Box` has its shape. Any other is a vector, as `gymnasium.spaces.flatten` makes it.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.core.types import Tensor, Tree
from keras_es.evaluators.simulation.recurrence import Recurrence

_BRIGHTEST = 255


class Inputs:
    def __init__(self, space: Any, spaces: Any, network: keras.Model) -> None:
        """`spaces` is Gymnasium's module."""
        self.space, self._spaces, self._leaves = space, spaces, list[Any]()
        self._places = self._mapped(space, self._place)
        self._is_box = isinstance(space, spaces.Box)
        self.shape = space.shape if self._is_box else (spaces.flatdim(space),)
        self.row = np.asarray if self._is_box else functools.partial(spaces.flatten, space)
        self._given = getattr(network, "input", None)
        self.are_apart = keras.tree.is_nested(self._places) and not has_one_input(network)
        self._whole = as_one_input(network, self.shape)
        policies = (layer.dtype_policy for layer in compat.layers_of(network))
        is_wide = any(policy.compute_dtype == "float64" for policy in policies)
        self.dtype = "float64" if is_wide else keras.config.floatx()

    def of_rows(self, rows: Tensor) -> Tree:
        """What the network is called on."""
        if not self.are_apart:
            return self._whole(rows)
        ends = itertools.accumulate(map(self._spaces.flatdim, self._leaves), initial=0)
        parts = [
            ops.reshape(rows[:, start:end], (-1, *self._input_shape(leaf)))
            for leaf, (start, end) in zip(self._leaves, itertools.pairwise(ends), strict=True)
        ]
        return keras.tree.map_structure(parts.__getitem__, self._places)

    def check_names(self) -> None:
        """Keras would hand the parts of a `Dict` to inputs of other names, in some order."""
        if self.are_apart and self._given is not None:
            given = self._given
            if isinstance(self._places, dict) and not isinstance(given, dict):
                given = {part.name: part for part in keras.tree.flatten(given)}
            if _paths(given) != _paths(self._places):
                raise ValueError(f"its inputs are {_paths(given)}")

    @property
    def advice(self) -> str:
        whole = f"Start it with `keras.Input({self.shape})`"
        if not keras.tree.is_nested(self._places):
            return whole
        shapes = self._mapped(self.space, self._input_shape)
        return f"{whole} to get all parts in one vector, or give it inputs of the shapes {shapes}"

    @functools.cached_property
    def known_variances(self) -> np.ndarray:
        """Images, choices and bits have a known scale. The entries that have none get NaN."""
        variances = []
        for leaf in self._leaves:
            unknown = np.nan if isinstance(leaf, self._spaces.Box) else 0
            variance = _BRIGHTEST**2 if self._is_image(leaf) else unknown
            variances.append(np.full(self._spaces.flatdim(leaf), variance, "float64"))
        return np.concatenate(variances).reshape(self.shape)

    def symbolic(self, batch_size: int | None) -> tuple[Tree, Tensor]:
        """Inputs for raw observations, and their rows."""
        if self._is_box:
            observation = keras.Input(self.shape, batch_size, self.dtype, name="observation")
            return observation, observation
        # Keras wants the inputs of a dict named after their keys, and allows no slash in a name.
        paths = zip(keras.tree.flatten(self._places), _paths(self._places), strict=True)
        names = {place: path.replace("/", "_") or "observation" for place, path in paths}
        raw = [
            keras.Input(one.shape, batch_size, self.dtype, name=names[i])
            for i, one in enumerate(self._leaves)
        ]
        rows = ops.concatenate(list(itertools.chain(*map(self._flattened, self._leaves, raw))), 1)
        return keras.tree.map_structure(raw.__getitem__, self._places), rows

    def _flattened(self, leaf: Any, x: Tensor) -> list[Tensor]:
        x = ops.reshape(x, (-1, math.prod(leaf.shape)))
        if isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary):
            return [x]
        sizes = np.ravel(leaf.n if isinstance(leaf, self._spaces.Discrete) else leaf.nvec).tolist()
        return [
            ops.one_hot(ops.cast(x[:, place] - start, "int32"), size, dtype=self.dtype)
            for place, (size, start) in enumerate(
                zip(sizes, np.ravel(leaf.start).tolist(), strict=True)
            )
        ]

    def _mapped(self, space: Any, function: Callable[[Any], Any]) -> Tree:
        if isinstance(space, self._spaces.Dict):
            return {name: self._mapped(part, function) for name, part in space.spaces.items()}
        if isinstance(space, self._spaces.Tuple):
            return [self._mapped(part, function) for part in space.spaces]
        return function(space)

    def _place(self, leaf: Any) -> int:
        spaces = self._spaces
        if not isinstance(
            leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        ):
            raise ValueError(
                "`fitness.Gym` takes observations that are `Box`, `Discrete`, `MultiDiscrete` or "
                "`MultiBinary`, alone or in a `Dict` or `Tuple`. Turn this one into numbers with "
                f"`gymnasium.wrappers.TransformObservation`, or filter it out. Received: {leaf}"
            )
        self._leaves.append(leaf)
        return len(self._leaves) - 1

    def _input_shape(self, leaf: Any) -> tuple[int, ...]:
        keeps_shape = isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary)
        return tuple(leaf.shape) if keeps_shape else (self._spaces.flatdim(leaf),)

    def _is_image(self, leaf: Any) -> bool:
        has_pixels = isinstance(leaf, self._spaces.Box) and leaf.dtype == np.uint8
        return has_pixels and len(leaf.shape) > 1 and leaf.high.max() == _BRIGHTEST


def has_one_input(network: keras.Model) -> bool:
    given = getattr(network, "input", None)
    return isinstance(network, keras.Sequential) or isinstance(given, keras.KerasTensor)


def as_one_input(network: keras.Model, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """From rows of this shape to the network's input. A recurrent one may have an axis for time."""
    ranks = [len(one.shape) for one in getattr(network, "inputs", None) or []]
    is_timed = bool(Recurrence(network).layers) and ranks == [len(shape) + 2]
    return functools.partial(ops.expand_dims, axis=1) if is_timed else lambda rows: rows


def _paths(tree: Tree) -> list[str]:
    return ["/".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(tree)]
