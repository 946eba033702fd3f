"""Counter-based noise: each number is a hash of a 64-bit key and of its place in the stream.

Everything is uint32, which wraps alike on every backend and stays on the GPU; TensorFlow keeps
int32 on the host. Constants are `np.uint32` because a Python int would turn the result into int32.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor

DISTRIBUTIONS = ("rademacher", "gaussian")
_BITS = 32
_GOLDEN = np.uint32(0x9E3779B9)
_SIGNS = (2 * (np.arange(256)[:, None] >> np.arange(8) & 1) - 1).astype("float32")  # of each octet


def key_of(seed: int) -> Key:
    words = np.random.SeedSequence(int(seed)).generate_state(2, "uint32")
    return Key(*map(ops.convert_to_tensor, words))


def as_integer(key: Key) -> int:
    """The key as a seed for NumPy or a simulator. It works outside a trace only."""
    high, low = (int(ops.convert_to_numpy(word)) for word in key)
    return high << _BITS | low


def fold_in(key: Key, value: int | Tensor) -> Key:
    """The key of sub-stream `value`; a vector of values gives a vector of keys.

    Three Feistel rounds, so two values under one key, or two keys under one value, never collide.
    """
    value = ops.cast(value, "uint32")
    high, low = key.high, key.low + value * _GOLDEN
    for round_constant in np.array([0x243F6A88, 0x85A308D3, 0x13198A2E], "uint32"):
        high, low = low, ops.bitwise_xor(high, _mix(low + round_constant))
    return Key(high, low)


def draw(keys: Key, shapes: Sequence[tuple[int, ...]], distribution: str) -> list[Tensor]:
    """For each shape, float32 noise of `(len(keys), *shape)`, with mean 0 and variance 1.

    The shapes take consecutive stretches of each key's stream. A hashed word gives one Gaussian
    number, or 32 signs.
    """
    ends = _ends(shapes, distribution)
    words = _words(keys, ends[-1])
    if distribution != "gaussian":
        words = _hashed_once(words, keys)
    spans = zip(shapes, itertools.pairwise(ends), strict=True)
    return [_decoded(words[:, start:end], shape, distribution) for shape, (start, end) in spans]


def draw_part(key: Key, shapes: Sequence[tuple[int, ...]], index: int, distribution: str) -> Tensor:
    """`draw_one(key, shapes, distribution)[index]`, without drawing the others."""
    keys, (start, end) = _as_vector(key), _ends(shapes, distribution)[index : index + 2]
    words = _words(keys, end - start, start)
    if distribution != "gaussian":
        words = _hashed_once(words, keys)
    return ops.squeeze(_decoded(words, shapes[index], distribution), 0)


def draw_one(key: Key, shapes: Sequence[tuple[int, ...]], distribution: str) -> list[Tensor]:
    """As `draw`, for a single key."""
    return [noise[0] for noise in draw(_as_vector(key), shapes, distribution)]


def added(weights: list[Tensor], key: Key, sigma: Tensor) -> list[Tensor]:
    """The weights, each moved by `+sigma` or `-sigma`."""
    signs = draw_one(key, [tuple(weight.shape) for weight in weights], "rademacher")
    return [w + ops.cast(sigma * e, w.dtype) for w, e in zip(weights, signs, strict=True)]


def uniform(key: Key, shape: tuple[int, ...]) -> Tensor:
    """float32 numbers, uniform on (0, 1)."""
    return ops.reshape(_cells(_words(_as_vector(key), math.prod(shape))), shape)


def uniform_each(keys: Key) -> Tensor:
    """One such number for each key of a vector."""
    return _cells(_words(keys, 1))[:, 0]


def _ends(shapes: Sequence[tuple[int, ...]], distribution: str) -> list[int]:
    """Of each shape's words in the stream, after a 0."""
    per_word = 1 if distribution == "gaussian" else _BITS
    return list(itertools.accumulate((-(-math.prod(s) // per_word) for s in shapes), initial=0))


def _decoded(words: Tensor, shape: tuple[int, ...], distribution: str) -> Tensor:
    numbers = _gaussian(words) if distribution == "gaussian" else _signs(words)
    if (drawn := math.prod(numbers.shape[1:])) > math.prod(shape):
        numbers = ops.reshape(numbers, (-1, drawn))[:, : math.prod(shape)]
    return ops.reshape(numbers, (-1, *shape))


def _as_vector(key: Key) -> Key:
    return Key(*(ops.reshape(word, (1,)) for word in key))


def _mix(word: Tensor) -> Tensor:
    """A bijection on uint32 in which every input bit reaches every output bit ("lowbias32")."""
    word = _xorshift(word, 16) * np.uint32(0x7FEB352D)
    word = _xorshift(word, 15) * np.uint32(0x846CA68B)
    return _xorshift(word, 16)


def _xorshift(word: Tensor, bits: int) -> Tensor:
    return ops.bitwise_xor(word, ops.right_shift(word, np.uint32(bits)))


def _words(keys: Key, count: int, start: int = 0) -> Tensor:
    # Dtype "int" is int64 on TensorFlow and int32 on JAX: the one that each keeps on the device.
    index = ops.cast(ops.arange(count, dtype="int"), "uint32")
    if start:
        index += np.uint32(start % 2**_BITS)
    high, low = keys.high[:, None], keys.low[:, None]
    # The stride depends on the key, so no stream is a shift of another.
    word = _mix(index * ops.bitwise_or(high, np.uint32(1)) + low)
    return _mix(ops.bitwise_xor(word, high))


def _hashed_once(words: Tensor, keys: Key) -> Tensor:
    """The same words, divided by a 1 that XLA cannot see through.

    XLA copies cheap operations into whatever reads them, so it would hash a word anew for each
    sign, and for each example that the sign meets. It does not copy a division.
    """
    one = np.uint32(1)
    return ops.floor_divide(words, ops.bitwise_and(ops.bitwise_or(keys.high[:, None], one), one))


def _signs(words: Tensor) -> Tensor:
    """Each bit, the lowest first, as -1 or +1. In graph mode, a cast is far slower than a table."""
    shifted = ops.right_shift(words[..., None], np.arange(0, _BITS, 8, dtype="uint32"))
    return backend.look_up(_SIGNS, ops.cast(ops.bitwise_and(shifted, np.uint32(255)), "int"))


def _cells(words: Tensor) -> Tensor:
    """The midpoints of 2^23 equal cells of (0, 1): exact in float32, and never an end point."""
    return (ops.cast(ops.right_shift(words, np.uint32(9)), "float32") + 0.5) * 2.0**-23


def _gaussian(words: Tensor) -> Tensor:
    return math.sqrt(2) * ops.erfinv(2.0 * _cells(words) - 1.0)
