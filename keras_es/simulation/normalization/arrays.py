"""Lets one formula serve NumPy's arrays, in float64, and the tensors of a compiled step.

An eager step has numbers, and NumPy is the quicker and the more precise on them. A trace has none.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor


def is_numpy(x: Tensor) -> bool:
    return not ops.is_tensor(x)


def namespace_of(x: Tensor) -> Any:
    """`numpy` or `keras.ops`, which name their functions alike."""
    return np if is_numpy(x) else ops


def cast(x: Tensor, dtype: Any) -> Tensor:
    if is_numpy(x):
        return np.asarray(x).astype(dtype)
    return ops.cast(x, keras.backend.standardize_dtype(dtype))


def widen(x: Tensor, like: Tensor) -> Tensor:
    """`x` in float64 if `like` is of NumPy, and else as a tensor of its dtype."""
    if is_numpy(like):
        return np.asarray(x).astype("float64")
    return cast(ops.convert_to_tensor(x), like.dtype)
