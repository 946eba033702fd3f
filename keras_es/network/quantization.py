"""Finds the variables that a user's layer reads in steps, as it does binary or rounded weights."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import compat, noise
from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import PureNetwork, Scope

# Sizes of noise, over the variable's own size. The first is about what any variable gets.
_SIZES = (0.125, 0.25, 0.5, 1.0)
_TINY = 0.003  # any smooth layer is linear over this
_TOLERANCE = 0.3


def quantized(pure: PureNetwork, x: Tree) -> dict[int, float]:
    """By each such weight's position: the size of a noise that spans its steps, or the largest.

    Layers are tried with random weights, so that a resumed run finds the same.
    """
    positions = {id(variable): index for index, variable in enumerate(pure.weights)}
    layers = [layer for layer in compat.layers_of(pure.network) if _is_custom(layer)]
    sizes: dict[int, float | None] = {}

    def trying(layer: keras.Layer) -> Callable[..., Tree]:
        original = pure.call_of(layer)
        own = [variable for variable in compat.own_weights(layer) if id(variable) in positions]

        def call(*args: Any, **kwargs: Any) -> Tree:
            run = functools.partial(original, *args, **kwargs)
            for variable in own:
                if positions[id(variable)] not in sizes:
                    sizes[positions[id(variable)]] = None
                    # Neither backend lets a value out of a traced loop.
                    with contextlib.suppress(TypeError, NotImplementedError, ValueError):
                        sizes[positions[id(variable)]] = _size(pure, variable, own, run)
            return run()

        return call

    if layers:
        with Scope(pure.random_state(noise.key_of(0))):
            pure.run(x, {layer: trying(layer) for layer in layers})
    return {index: size for index, size in sizes.items() if size}


def _is_custom(layer: keras.Layer) -> bool:
    is_stock = type(layer).call.__module__.startswith("keras.")
    return not is_stock and any(variable.trainable for variable in compat.own_weights(layer))


def _size(
    pure: PureNetwork, variable: keras.Variable, own: list[keras.Variable], run: Callable[[], Tree]
) -> float | None:
    rng = np.random.default_rng(0)

    def drawn(like: keras.Variable) -> np.ndarray:
        return rng.normal(size=like.shape) / math.sqrt(math.prod(like.shape[:-1]))

    start, direction = {id(v): drawn(v) for v in own}, drawn(variable)
    random_state = pure.random_state(noise.key_of(0))

    @functools.cache
    def outputs(size: float) -> np.ndarray:
        values = start | {id(variable): start[id(variable)] + size * direction}

        def lookup(v: keras.Variable) -> Tensor | None:
            return ops.array(values[id(v)], v.dtype) if id(v) in values else random_state(v)

        with Scope(lookup):
            parts = filter(ops.is_tensor, keras.tree.flatten(run()))
            return np.hstack([ops.convert_to_numpy(ops.cast(p, "float32")).ravel() for p in parts])

    def is_linear(size: float) -> bool:
        half, whole = outputs(size / 2) - outputs(0), outputs(size) - outputs(0)
        return bool(np.linalg.norm(whole - 2 * half) < _TOLERANCE * np.linalg.norm(whole))

    if not np.isfinite(outputs(0)).all() or is_linear(_TINY) or is_linear(_SIZES[0]):
        return None
    if np.array_equal(outputs(4 * _SIZES[-1]), outputs(0)):  # the layer does not use it
        return None
    return next(filter(is_linear, _SIZES), _SIZES[-1])
