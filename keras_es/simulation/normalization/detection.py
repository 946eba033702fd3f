"""Finds the layers that read entries of an observation unchanged, and which entries those are.

The network is run on a few made-up observations. An entry's values in them are the digits of its
fingerprint, which is then looked for in each layer's inputs.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Container

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.simulation.normalization.folding import FirstLayer
from keras_es.simulation.recurrence import Recurrence

_CELLS = (layers.SimpleRNNCell, layers.GRUCell, layers.LSTMCell)
_FOLDABLE = (layers.Dense, layers.Conv1D, layers.Conv2D, layers.Conv3D, *_CELLS)

_DIGITS = 8  # the number of made-up observations
_BASE = 128  # every dtype holds the whole numbers below this exactly


def find_first_layers(
    network: keras.Model, of_rows: Callable[[Tensor], Tree], shape: tuple[int, ...]
) -> list[FirstLayer]:
    """The layers into which the statistics of observations of this shape can be folded.

    `of_rows` turns observations, as (rows, *shape), into the network's inputs.
    """
    indices = {}  # of the trainable weights without a constraint
    for index, variable in enumerate(network.trainable_variables):
        if variable.constraint is None:
            indices[id(variable)] = index
    foldable = [layer for layer in compat.layers_of(network) if _is_foldable(layer, indices)]

    rows = np.random.default_rng(0).integers(1, _BASE, (_DIGITS, math.prod(shape)))
    entry_fingerprints = _fingerprints(rows)
    layer_inputs = _record_inputs(network, foldable, of_rows, rows.reshape(-1, *shape))

    result = []
    for layer, inputs in layer_inputs.items():
        sources = _look_up(_fingerprints(inputs), entry_fingerprints)
        if (sources >= 0).any():
            owner = _kernel_owner(layer)
            kernel = indices[id(owner.kernel)]
            bias = indices.get(id(owner.bias))
            result.append(FirstLayer(kernel, bias, sources, _rounding_error(owner.compute_dtype)))
    return result


def _kernel_owner(layer: keras.Layer) -> keras.Layer:
    return layer.cell if isinstance(layer, layers.RNN) else layer


def _is_foldable(layer: keras.Layer, free_weight_ids: Container[int]) -> bool:
    if isinstance(layer, _CELLS):  # its RNN stands for it
        return False
    owner = _kernel_owner(layer)
    if not isinstance(owner, _FOLDABLE) or not owner.built:
        return False
    return getattr(owner, "groups", 1) == 1 and id(owner.kernel) in free_weight_ids


def _rounding_error(dtype: str) -> float:
    if dtype == "bfloat16":
        return 2.0**-7
    return float(np.finfo(dtype).eps)


def _record_inputs(
    network: keras.Model,
    watched: list[keras.Layer],
    of_rows: Callable[[Tensor], Tree],
    rows: np.ndarray,
) -> dict[keras.Layer, np.ndarray]:
    """What each watched layer reads in all its calls, as (rows, positions, channels)."""
    recurrence = Recurrence(network)
    recorded: dict[keras.Layer, list[np.ndarray]] = {}

    def record(layer: keras.Layer, call: Callable[..., Tree], *args: Tree, **options: Tree) -> Tree:
        with contextlib.suppress(Exception):  # no value leaves a traced loop
            inputs = ops.convert_to_numpy(args[0]).astype("float64")
            if getattr(layer, "data_format", "") == "channels_first":
                inputs = np.moveaxis(inputs, 1, -1)
            inputs = inputs.reshape(len(rows), -1, inputs.shape[-1])
            recorded.setdefault(layer, []).append(inputs)
        return call(*args, **options)

    # What a network cannot do with made-up observations, it does after its first layers.
    with Scope(), contextlib.suppress(Exception), contextlib.ExitStack() as stack:
        stack.enter_context(recurrence.carrying(recurrence.first_states(len(rows))))
        for layer in watched:
            recording_call = functools.partial(record, layer, layer.call)
            stack.enter_context(overriding(layer, call=recording_call))
        compat.call_network(network, of_rows(ops.cast(rows, keras.config.floatx())), False)
    return {layer: np.concatenate(calls, 1) for layer, calls in recorded.items()}


def _fingerprints(rows: np.ndarray) -> np.ndarray:
    """From (digits, ...) to one integer for each column, and 0 for a column that is not digits."""
    are_digits = np.isin(rows, np.arange(1, _BASE)).all(0)
    digits = np.where(are_digits, rows, 0).astype("int64")
    return np.tensordot(_BASE ** np.arange(_DIGITS), digits, 1)


def _look_up(fingerprints: np.ndarray, entry_fingerprints: np.ndarray) -> np.ndarray:
    """The index of each fingerprint among those of the entries, or -1 where it is not there."""
    order = np.argsort(entry_fingerprints)
    ranks = np.searchsorted(entry_fingerprints, fingerprints, sorter=order)
    nearest = order[ranks % len(order)]
    return np.where(entry_fingerprints[nearest] == fingerprints, nearest, -1)
