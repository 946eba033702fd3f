"""Finds the weights that a user's layer rounds before it uses them, as a binary layer does.

Small noise seldom moves such a weight across a step, and so shows no gradient. All sizes of noise
here are relative to the size of a newly initialised weight.
"""

import functools

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.graph.network import PureNetwork
from keras_es.graph.tape import Call, Tape
from keras_es.graph.trials import draw_weights

_NOISE_SIZES = (0.125, 0.25, 0.5, 1.0)  # the first is about what any variable gets
_TINY_SIZE = 0.003  # any smooth layer is linear over this
_LINEAR_TOLERANCE = 0.3  # how far a linear response may bend, as a share of its size
_MOST_STEEPENING = 3.0  # of a smooth layer's response, from the tiny noise to the largest


def find_quantized_weights(
    pure: PureNetwork, tape: Tape, positions: dict[int, int]
) -> dict[int, float]:
    """For each weight that is read in steps, by its index, the size of noise that suits it.

    `tape` has the calls of all layers, and `positions` each trainable variable's index by its `id`.
    """
    sizes = {}
    for layer in compat.layers_of(pure.network):
        is_keras_code = type(layer).call.__module__.startswith("keras.")
        if is_keras_code or not tape.calls_of[layer] or tape.calls_of[layer][0].is_looped:
            continue
        weights = [weight for weight in compat.own_weights(layer) if id(weight) in positions]
        for weight in weights:
            size = _find_noise_size(tape.calls_of[layer][0], weight, weights)
            if size is not None:
                sizes[positions[id(weight)]] = size
    return sizes


def _find_noise_size(
    call: Call, variable: keras.Variable, layer_weights: list[keras.Variable]
) -> float | None:
    """The least size of noise that spans the variable's steps, or else the largest size.

    The result is None if the call does not read the variable in steps. All the layer's weights are
    drawn at random, so that a resumed run finds the same.
    """
    rng = np.random.default_rng(0)
    start = {id(weight): draw_weights(weight, rng) for weight in layer_weights}
    direction = draw_weights(variable, rng)

    @functools.cache
    def outputs_at(size: float) -> np.ndarray:
        values = start | {id(variable): start[id(variable)] + size * direction}
        weights = {
            id(weight): ops.array(values[id(weight)], weight.dtype) for weight in layer_weights
        }
        vectors = []
        for output in keras.tree.flatten(call.rerun({}, weights)):
            if ops.is_tensor(output):
                vectors.append(ops.convert_to_numpy(ops.cast(output, "float32")).ravel())
        return np.hstack(vectors)

    def is_linear(size: float) -> bool:
        half = outputs_at(size / 2) - outputs_at(0)
        whole = outputs_at(size) - outputs_at(0)
        return bool(np.linalg.norm(whole - 2 * half) < _LINEAR_TOLERANCE * np.linalg.norm(whole))

    def steepness(size: float) -> float:
        return float(np.linalg.norm(outputs_at(size) - outputs_at(0))) / size

    largest = _NOISE_SIZES[-1]
    if not np.isfinite(outputs_at(0)).all() or is_linear(_NOISE_SIZES[0]):
        return None
    # Tiny noise may cross no step, and still move a scale that is taken from the weights.
    if is_linear(_TINY_SIZE) and steepness(largest) < _MOST_STEEPENING * steepness(_TINY_SIZE):
        return None
    if np.array_equal(outputs_at(4 * largest), outputs_at(0)):  # the layer does not use it
        return None
    for size in _NOISE_SIZES:
        if is_linear(size):
            return size
    return largest
