"""Turns a `Rollout`'s observations into a network's inputs, by way of one row of numbers each."""

import math

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.simulation.actions import make_slices
from keras_es.simulation.observations import (
    IMAGE_VARIANCE,
    check_input_names,
    choose_dtype,
    has_one_input,
    make_input_adapter,
)
from keras_es.simulation.rollout.functions import Leaves, join_columns


class TensorInputs:
    """The `RowInputs` of a `Rollout`. One tensor is its own row, and several form a vector."""

    origin = "`reset`"

    def __init__(self, observation: Leaves, network: keras.Model) -> None:
        self._network = network
        self._rebuild = observation.rebuild
        self._leaf_shapes = [tuple(tensor.shape[1:]) for tensor in observation.tensors]
        self._leaf_sizes = [math.prod(shape) for shape in self._leaf_shapes]
        self._is_one_tensor = observation.paths == [""]
        self.shape: tuple[int, ...] = (sum(self._leaf_sizes),)
        if self._is_one_tensor and self._leaf_shapes[0]:
            self.shape = self._leaf_shapes[0]
        self.dtype = choose_dtype(network)
        self._has_input_per_leaf = not self._is_one_tensor and not has_one_input(network)
        self._to_single_input = make_input_adapter(network, self.shape)

        variances = [_find_known_variance(tensor) for tensor in observation.tensors]
        self.known_variances = np.repeat(variances, self._leaf_sizes).reshape(self.shape)

    @property
    def advice(self) -> str:
        advice = f"Start it with `keras.Input({self.shape})`"
        if self._is_one_tensor:
            return advice
        return f"{advice} to get all parts in one vector, or give it an input for each part"

    def check_names(self) -> None:
        if self._has_input_per_leaf:
            check_input_names(self._network, self._rebuild(self._leaf_sizes))

    def to_rows(self, observation: list[Tensor]) -> Tensor:
        """The rows of a batch of observations, of shape (episodes, *row shape)."""
        return ops.reshape(join_columns(observation, self.dtype), (-1, *self.shape))

    def of_rows(self, rows: Tensor) -> Tree:
        if not self._has_input_per_leaf:
            return self._to_single_input(rows)
        inputs = []
        for shape, columns in zip(self._leaf_shapes, make_slices(self._leaf_sizes), strict=True):
            inputs.append(ops.reshape(rows[:, columns], (-1, *shape)))
        return self._rebuild(inputs)


def _find_known_variance(tensor: Tensor) -> float:
    """As in a `Gym`, images and bits have a known scale, and all else gets NaN."""
    dtype = keras.backend.standardize_dtype(tensor.dtype)
    if dtype == "uint8" and len(tensor.shape) > 2:
        return IMAGE_VARIANCE
    return 0.0 if dtype == "bool" else np.nan
