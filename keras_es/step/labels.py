"""Gets integer labels beyond 32 bits whole to a NumPy fitness, or refuses them by name."""

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Tree, trees
from keras_es.core.wide_integers import is_wide, split_wide_integers
from keras_es.objectives.function_scorer import FunctionScorer
from keras_es.sources import Request


def keep_whole(data: Tree, request: Request, has_loss_or_metrics: bool) -> Tree:
    """A batch of NumPy arrays, in a form whose labels survive the way to the backend."""
    if request.scorer is None and request.reward is None:
        return data
    if not isinstance(data, tuple | list) or len(data) < 2:
        return data
    x, y, *rest = data
    wide = list(filter(is_wide, keras.tree.flatten(y)))
    if not wide or _backend_has_64_bits():
        return data
    scorers = filter(None, (request.scorer, request.reward))
    if has_loss_or_metrics or not all(scorer.host for scorer in scorers):
        raise ValueError(
            "The labels hold integers beyond 32 bits, which JAX would wrap round on their way to a "
            "loss, a metric or a function in `keras.ops`. Only a `fitness.NumPy` with none of "
            "those beside it gets them whole. Pass them as floats, or in a larger unit. "
            f"Received: labels up to {np.abs(wide[0]).max()}"
        )
    return (x, split_wide_integers(y), *rest)


def check_first_batch(batch: Batch, request: Request) -> None:
    """A function in `keras.ops` gets its integers as int32, the dtype of `ops.argmax`."""
    scorers = (request.scorer, request.reward)
    if not any(isinstance(one, FunctionScorer) and not one.host for one in scorers):
        return
    dense = filter(trees.is_dense, keras.tree.flatten(batch.y))
    for labels in filter(is_wide, map(ops.convert_to_numpy, dense)):
        raise ValueError(
            "The labels hold integers beyond 32 bits, and a fitness in `keras.ops` gets integers "
            "as int32. Pass them as floats, or in a larger unit, or use `keras_es.fitness.NumPy`. "
            f"Received: labels up to {np.abs(labels).max()}"
        )


def _backend_has_64_bits() -> bool:
    return bool(ops.convert_to_numpy(ops.convert_to_tensor(np.array([2**40]))).item() == 2**40)
