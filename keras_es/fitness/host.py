"""A fitness in plain Python, which the compiled step calls back into."""

from typing import Any

import keras
import numpy as np

from keras_es.backends import backend
from keras_es.core.types import Tensor, Tree
from keras_es.fitness.function import FunctionScorer
from keras_es.fitness.objective import NotPerExample


class HostScorer(FunctionScorer):
    """A trace must know the result's shape, so a single number is repeated for each row."""

    on_host = True
    _whole_batch = False  # known from the first call on real numbers

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        values = super().per_example(y_true, y_pred, sample_weight)
        if self._whole_batch:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def _values(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        arguments = (y_true, y_pred, sample_weight)
        return backend.call_on_host(self._on_arrays, arguments, keras.tree.flatten(y_pred)[0])

    def _on_arrays(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> np.ndarray:
        values = self._checked_call(_as_numbers, "", y_true, y_pred, sample_weight)
        self._whole_batch = values.ndim == 0
        if self._whole_batch:
            return np.full(len(keras.tree.flatten(y_pred)[0]), values)
        return values.reshape(len(values), -1).mean(1)


def _as_numbers(result: Any) -> np.ndarray:
    if result is None:  # NumPy would read it as NaN
        raise TypeError("it returned None, not a number")
    return np.asarray(result, "float32")
