"""The one check that every shortcut must pass before it is used: does it give the plain result?"""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Tensor, Tree

_HALF_PRECISION = 0.05  # wide enough for bfloat16


def agrees(shortcut: Callable[[], Tree], plain: Tree, tolerance: float = _HALF_PRECISION) -> bool:
    """Whether each tensor that `shortcut` gives is the plain one, to this share of its norm.

    A shortcut that fails does not agree. Where the plain result is not finite, anything will do.
    """
    wanted = list(map(_numbers, keras.tree.flatten(plain)))
    try:
        given = list(map(_numbers, keras.tree.flatten(shortcut())))
    except Exception:  # the plain computation has run, so the fault is the shortcut's
        return False
    if [a.shape for a in given] != [b.shape for b in wanted]:
        return False
    pairs = ((a[np.isfinite(b)], b[np.isfinite(b)]) for a, b in zip(given, wanted, strict=True))
    return all(np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b) for a, b in pairs)


def _numbers(x: Tensor | None) -> np.ndarray:
    return np.asarray(np.nan if x is None else ops.convert_to_numpy(x)).astype("float64")
