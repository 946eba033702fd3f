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
    scorers = request.scorers
    has_labels = isinstance(data, tuple | list) and len(data) >= 2
    if not scorers or not has_labels:
        return data
    x, y, *rest = data
    wide_labels = [labels for labels in keras.tree.flatten(y) if is_wide(labels)]
    if not wide_labels or _backend_has_64_bits():
        return data
    if has_loss_or_metrics or not all(scorer.host for scorer in scorers):
        raise ValueError(
            "The labels hold integers beyond 32 bits, which JAX would wrap round on their way to a "
            "loss, a metric or a function in `keras.ops`. Only a `fitness.NumPy` with none of "
            "those beside it gets them whole. Pass them as floats, or in a larger unit. "
            f"Received: labels up to {np.abs(wide_labels[0]).max()}"
        )
    return (x, split_wide_integers(y), *rest)


def check_first_batch(batch: Batch, request: Request) -> None:
    """Refuse wide labels for a function in `keras.ops`, which gets int32 as `ops.argmax` gives."""
    scorers = request.scorers
    if not any(isinstance(scorer, FunctionScorer) and not scorer.host for scorer in scorers):
        return
    for tensor in keras.tree.flatten(batch.y):
        if not trees.is_dense(tensor):
            continue
        labels = ops.convert_to_numpy(tensor)
        if is_wide(labels):
            raise ValueError(
                "The labels hold integers beyond 32 bits, and a fitness in `keras.ops` gets "
                "integers as int32. Pass them as floats, or in a larger unit, or use "
                f"`keras_es.fitness.NumPy`. Received: labels up to {np.abs(labels).max()}"
            )


def _backend_has_64_bits() -> bool:
    tensor = ops.convert_to_tensor(np.array([2**40]))
    return bool(ops.convert_to_numpy(tensor).item() == 2**40)
