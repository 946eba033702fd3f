"""Turns a Gymnasium environment's observations into a network's inputs.

An observation becomes the inputs by way of one row of numbers. The row of a `Box` has its shape.
Any other is a vector, as `gymnasium.spaces.flatten` makes it. A leaf is a space that is not a
`Dict` or a `Tuple`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.simulation.actions import make_slices
from keras_es.simulation.recurrence import Recurrence

_BRIGHTEST = 255  # pixel of an image
IMAGE_VARIANCE = float(_BRIGHTEST**2)  # which scales an image down to 1


class SymbolicInputs(NamedTuple):
    observations: Tree  # a `keras.Input` for each leaf, in the structure of the space
    rows: Tensor  # made of those, of shape (batch, *row shape)


class RowInputs(Protocol):
    """How one network reads the observations of one simulator."""

    shape: tuple[int, ...]  # of one row
    dtype: str  # of the rows that a policy is given
    origin: str  # where the observations come from, for an error

    @property
    def advice(self) -> str:
        """A sentence for an error, on which inputs a network needs."""

    @property
    def known_variances(self) -> np.ndarray:
        """For each entry of a row, its variance if its scale is known, and else NaN."""

    def of_rows(self, rows: Tensor) -> Tree:
        """What the network is called on, for rows of shape (batch, *row shape)."""

    def check_names(self) -> None:
        """Refuse a network with several inputs that are not named as the observation's parts."""


class Inputs:
    """The `RowInputs` of a Gymnasium space."""

    def __init__(self, space: Any, spaces: Any, network: keras.Model) -> None:
        """`spaces` is the module `gymnasium.spaces`."""
        self.space = space
        self.origin = str(space)
        self._spaces = spaces
        self._leaves: list[Any] = []
        # The space's structure, with an index into `_leaves` in place of each leaf.
        self._structure = self._map_leaves(space, self._add_leaf)
        self._is_box = isinstance(space, spaces.Box)
        self.shape = space.shape if self._is_box else (spaces.flatdim(space),)
        self.dtype = choose_dtype(network)

        self._network = network
        is_nested = keras.tree.is_nested(self._structure)
        self._has_input_per_leaf = is_nested and not has_one_input(network)
        self._to_single_input = make_input_adapter(network, self.shape)

    def to_row(self, observation: Any) -> np.ndarray:
        if self._is_box:
            return np.asarray(observation)
        return self._spaces.flatten(self.space, observation)

    def stack_rows(self, observations: list[Any], dtype: str | None) -> np.ndarray:
        """The rows of these observations, of shape (observations, *row shape)."""
        if not self._is_box:  # a `Box` observation is its own row, which saves a call for each
            observations = [self._spaces.flatten(self.space, x) for x in observations]
        return np.array(observations, dtype).reshape(len(observations), *self.shape)

    def of_rows(self, rows: Tensor) -> Tree:
        """What the network is called on, for rows of shape (batch, *row shape)."""
        if not self._has_input_per_leaf:
            return self._to_single_input(rows)
        leaf_columns = make_slices(self._spaces.flatdim(leaf) for leaf in self._leaves)
        inputs = []
        for leaf, columns in zip(self._leaves, leaf_columns, strict=True):
            inputs.append(ops.reshape(rows[:, columns], (-1, *self._get_input_shape(leaf))))
        return self._pack_leaves(inputs)

    def check_names(self) -> None:
        if self._has_input_per_leaf:
            check_input_names(self._network, self._structure)

    @property
    def advice(self) -> str:
        """A sentence for an error, on which inputs a network needs."""
        advice = f"Start it with `keras.Input({self.shape})`"
        if not keras.tree.is_nested(self._structure):
            return advice
        shapes = self._map_leaves(self.space, self._get_input_shape)
        return f"{advice} to get all parts in one vector, or give it inputs of the shapes {shapes}"

    @functools.cached_property
    def known_variances(self) -> np.ndarray:
        """For each entry of a row. Images, choices and bits have a known scale; others get NaN."""
        variances = []
        for leaf in self._leaves:
            if self._is_image(leaf):
                variance = IMAGE_VARIANCE
            elif isinstance(leaf, self._spaces.Box):
                variance = np.nan
            else:
                variance = 0.0  # which leaves an entry at its scale
            variances.append(np.full(self._spaces.flatdim(leaf), variance, "float64"))
        return np.concatenate(variances).reshape(self.shape)

    def make_symbolic(self, batch_size: int | None) -> SymbolicInputs:
        """The start of an exported policy: Keras inputs for raw observations, and their rows."""
        if self._is_box:
            observation = keras.Input(self.shape, batch_size, self.dtype, name="observation")
            return SymbolicInputs(observation, rows=observation)
        names = self._name_inputs()
        inputs = []
        for index, leaf in enumerate(self._leaves):
            inputs.append(keras.Input(leaf.shape, batch_size, self.dtype, name=names[index]))
        columns = []
        for leaf, x in zip(self._leaves, inputs, strict=True):
            columns.extend(self._flatten_symbolically(leaf, x))
        return SymbolicInputs(self._pack_leaves(inputs), rows=ops.concatenate(columns, axis=1))

    def _name_inputs(self) -> dict[int, str]:
        """A name for each leaf's `keras.Input`, by the leaf's index.

        Keras wants the inputs of a dict named after their keys, and allows no slash in a name.
        """
        indices = keras.tree.flatten(self._structure)
        names = {}
        for index, path in zip(indices, _list_paths(self._structure), strict=True):
            names[index] = path.replace("/", "_") if path else "observation"
        return names

    def _flatten_symbolically(self, leaf: Any, x: Tensor) -> list[Tensor]:
        """A leaf's columns of the rows, as blocks of (batch, columns). Choices become one-hot."""
        x = ops.reshape(x, (-1, math.prod(leaf.shape)))
        if isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary):
            return [x]
        if isinstance(leaf, self._spaces.Discrete):
            sizes = [int(leaf.n)]
        else:
            sizes = leaf.nvec.ravel().tolist()
        starts = np.ravel(leaf.start).tolist()
        blocks = []
        for entry, size in enumerate(sizes):
            choice = ops.cast(x[:, entry] - starts[entry], "int32")
            blocks.append(ops.one_hot(choice, size, dtype=self.dtype))
        return blocks

    def _map_leaves(self, space: Any, function: Callable[[Any], Any]) -> Tree:
        """The space's structure, in dicts and lists, with `function(leaf)` for each leaf."""
        if isinstance(space, self._spaces.Dict):
            subspaces = space.spaces.items()
            return {name: self._map_leaves(subspace, function) for name, subspace in subspaces}
        if isinstance(space, self._spaces.Tuple):
            return [self._map_leaves(subspace, function) for subspace in space.spaces]
        return function(space)

    def _pack_leaves(self, values: list[Tensor]) -> Tree:
        """A value for each of `_leaves`, in the structure of the space."""
        return keras.tree.map_structure(lambda index: values[index], self._structure)

    def _add_leaf(self, leaf: Any) -> int:
        """Append the leaf to `_leaves` and return its index, or refuse its kind."""
        spaces = self._spaces
        supported = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
        if not isinstance(leaf, supported):
            raise ValueError(
                "`fitness.Gym` takes observations that are `Box`, `Discrete`, `MultiDiscrete` or "
                "`MultiBinary`, alone or in a `Dict` or `Tuple`. Turn this one into numbers with "
                f"`gymnasium.wrappers.TransformObservation`, or filter it out. Received: {leaf}"
            )
        self._leaves.append(leaf)
        return len(self._leaves) - 1

    def _get_input_shape(self, leaf: Any) -> tuple[int, ...]:
        """The shape of a network's input for this leaf alone."""
        if isinstance(leaf, self._spaces.Box | self._spaces.MultiBinary):
            return tuple(leaf.shape)
        return (self._spaces.flatdim(leaf),)

    def _is_image(self, leaf: Any) -> bool:
        has_pixels = isinstance(leaf, self._spaces.Box) and leaf.dtype == np.uint8
        return has_pixels and len(leaf.shape) > 1 and leaf.high.max() == _BRIGHTEST


def check_input_names(network: keras.Model, structure: Tree) -> None:
    """Keras would hand the parts of a dict to inputs of other names, in some order."""
    inputs = getattr(network, "input", None)
    if inputs is None:
        return
    if isinstance(structure, dict) and not isinstance(inputs, dict):
        inputs = {tensor.name: tensor for tensor in keras.tree.flatten(inputs)}
    if _list_paths(inputs) != _list_paths(structure):
        raise ValueError(f"its inputs are {_list_paths(inputs)}")


def has_one_input(network: keras.Model) -> bool:
    inputs = getattr(network, "input", None)
    return isinstance(network, keras.Sequential) or isinstance(inputs, keras.KerasTensor)


def make_input_adapter(network: keras.Model, shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """A function from rows of (batch, *shape) to the network's one input.

    A network with a stateful RNN may take (batch, 1, *shape), with an axis for time.
    """
    inputs = getattr(network, "inputs", None) or []
    has_time_axis = len(inputs) == 1 and len(inputs[0].shape) == len(shape) + 2
    if has_time_axis and Recurrence(network).layers:
        return functools.partial(ops.expand_dims, axis=1)
    return lambda rows: rows


def choose_dtype(network: keras.Model) -> str:
    """float64 if any layer computes in it, and otherwise Keras's float type."""
    for layer in compat.layers_of(network):
        if layer.dtype_policy.compute_dtype == "float64":
            return "float64"
    return keras.config.floatx()


def _list_paths(tree: Tree) -> list[str]:
    """The path of each leaf, such as "arm/0", in the order of `keras.tree.flatten`."""
    paths = []
    for keys, _ in keras.tree.flatten_with_path(tree):
        paths.append("/".join(str(key) for key in keys))
    return paths
