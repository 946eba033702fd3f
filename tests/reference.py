"""The noise, a two-layer network and decorrelation, written again in plain Python and NumPy."""

import math

import numpy as np
from scipy.stats import norm

MASK = 0xFFFFFFFF


def mix(word):
    word = (word ^ word >> 16) * 0x7FEB352D & MASK
    word = (word ^ word >> 15) * 0x846CA68B & MASK
    return word ^ word >> 16


def fold_in(key, *values):
    high, low = key
    for value in values:
        low = low + value * 0x9E3779B9 & MASK
        for constant in (0x243F6A88, 0x85A308D3, 0x13198A2E):
            high, low = low, high ^ mix(low + constant & MASK)
    return high, low


def draw(key, shapes, distribution):
    high, low = key
    words = (mix(mix(i * (high | 1) + low & MASK) ^ high) for i in range(2**32))
    arrays = []
    for shape in shapes:
        values = []
        while len(values) < math.prod(shape):
            word = next(words)
            if distribution == "gaussian":
                values.append(norm.ppf(((word >> 9) + 0.5) / 2**23))
            else:
                values += [2.0 * (word >> bit & 1) - 1 for bit in range(32)]
        arrays.append(np.reshape(values[: math.prod(shape)], shape))
    return arrays


def direction(seed, step, number, weights, distribution="rademacher", rank=None):
    """The noise that a model with this seed puts on `weights`; matrices count as Dense kernels."""
    key = fold_in(np.random.SeedSequence(seed).generate_state(2).tolist(), 0, step, 1, number)
    shapes = [[(rank, n) for n in w.shape] if rank and w.ndim == 2 else [w.shape] for w in weights]
    drawn = iter(draw(key, [shape for parts in shapes for shape in parts], distribution))
    return [
        next(drawn).T @ next(drawn) / rank**0.5 if len(parts) == 2 else next(drawn)
        for parts in shapes
    ]


def squared_errors(weights, x, y, activation=np.tanh):
    """Each example's mean squared error under `helpers.small_network`."""
    first, first_bias, second, second_bias = (np.float64(w) for w in weights)
    return np.mean((activation(x @ first + first_bias) @ second + second_bias - y) ** 2, 1)


def decorrelated(rows, kernel, bias=None):
    """A layer's estimate, damped along the rows of its input by a direct solve."""
    whole = kernel.reshape(-1, kernel.shape[-1])
    if bias is not None:
        rows, whole = np.c_[rows, np.ones(len(rows))], np.vstack([whole, bias])
    sample = np.float64(rows) / np.linalg.norm(rows)
    solved = np.linalg.solve(np.eye(len(whole)) + sample.T @ sample / 0.01, whole)
    if bias is None:
        return [solved.reshape(kernel.shape)]
    return [solved[:-1].reshape(kernel.shape), solved[-1]]
