"""Counter-based noise: each number is a hash of a 64-bit key and of its index in the stream.

Everything is uint32, which wraps alike on every backend and stays on the GPU; TensorFlow keeps
int32 on the host. Constants are `np.uint32` because a Python int would turn the result into int32.
"""

import math
from collections.abc import Sequence

import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor

DISTRIBUTIONS = ("rademacher", "gaussian")
_WORD_BITS = 32
_GOLDEN_RATIO = np.uint32(0x9E3779B9)
_ROUND_CONSTANTS = np.array([0x243F6A88, 0x85A308D3, 0x13198A2E], "uint32")
# Row b has the 8 bits of the byte b, the lowest first.
_BITS_OF_BYTE = (np.arange(256)[:, None] >> np.arange(8)) & 1
_SIGNS_OF_BYTE = (2 * _BITS_OF_BYTE - 1).astype("float32")


def key_of(seed: int) -> Key:
    """The key that a user's seed stands for."""
    high, low = np.random.SeedSequence(int(seed)).generate_state(2, "uint32")
    return Key(ops.convert_to_tensor(high), ops.convert_to_tensor(low))


def as_integer(key: Key) -> int:
    """The key as a seed for NumPy or a simulator. It works outside a trace only."""
    high = int(ops.convert_to_numpy(key.high))
    low = int(ops.convert_to_numpy(key.low))
    return (high << _WORD_BITS) | low


def fold_in(key: Key, value: int | Tensor) -> Key:
    """The key of sub-stream `value`; a vector of values gives a vector of keys.

    Three Feistel rounds, so two values under one key, or two keys under one value, never collide.
    """
    key = Key(key.high, key.low + ops.cast(value, "uint32") * _GOLDEN_RATIO)
    for round_constant in _ROUND_CONSTANTS:
        mixed = _mix(key.low + round_constant)
        key = Key(high=key.low, low=ops.bitwise_xor(key.high, mixed))
    return key


def draw(keys: Key, shapes: Sequence[tuple[int, ...]], distribution: str) -> list[Tensor]:
    """For each shape, float32 noise of `(len(keys), *shape)`, with mean 0 and variance 1.

    The shapes take consecutive stretches of each key's stream. A hashed word gives one Gaussian
    number, or 32 signs.
    """
    offsets = _word_offsets(shapes, distribution)
    words = _hash_words(keys, offsets[-1])
    draws = []
    for index, shape in enumerate(shapes):
        stretch = words[:, offsets[index] : offsets[index + 1]]
        draws.append(_decode(stretch, shape, distribution))
    return draws


def draw_one(key: Key, shapes: Sequence[tuple[int, ...]], distribution: str) -> list[Tensor]:
    """For each shape, float32 noise of that shape: what `draw` gives for this single key."""
    return [drawn[0] for drawn in draw(_as_vector(key), shapes, distribution)]


def draw_part(key: Key, shapes: Sequence[tuple[int, ...]], index: int, distribution: str) -> Tensor:
    """`draw_one(key, shapes, distribution)[index]`, without drawing the others."""
    keys = _as_vector(key)
    start, end = _word_offsets(shapes, distribution)[index : index + 2]
    words = _hash_words(keys, end - start, start)
    return ops.squeeze(_decode(words, shapes[index], distribution), 0)


def draw_row_signs(key: Key, rows: int | Tensor, width: int) -> Tensor:
    """Random float32 signs of (rows, width). Each row has its own stream, so `rows` may be traced.

    Keys of shape (n, 1) give (n * rows, width), with the rows of each key together.
    """
    row_keys = fold_in(key, ops.arange(rows, dtype="int"))
    row_keys = Key(ops.ravel(row_keys.high), ops.ravel(row_keys.low))
    return draw(row_keys, [(width,)], "rademacher")[0]


def added(weights: list[Tensor], key: Key, sigma: Tensor) -> list[Tensor]:
    """The weights, each moved by `+sigma` or `-sigma`."""
    shapes = [tuple(weight.shape) for weight in weights]
    moved = []
    for weight, signs in zip(weights, draw_one(key, shapes, "rademacher"), strict=True):
        moved.append(weight + ops.cast(sigma * signs, weight.dtype))
    return moved


def uniform(key: Key, shape: tuple[int, ...]) -> Tensor:
    """float32 numbers of this shape, uniform on (0, 1)."""
    words = _hash_words(_as_vector(key), math.prod(shape))
    return ops.reshape(_to_uniform(words), shape)


def uniform_each(keys: Key) -> Tensor:
    """One float32 number, uniform on (0, 1), for each of a vector of keys."""
    return _to_uniform(_hash_words(keys, 1))[:, 0]


def _as_vector(key: Key) -> Key:
    return Key(ops.reshape(key.high, (1,)), ops.reshape(key.low, (1,)))


def _word_offsets(shapes: Sequence[tuple[int, ...]], distribution: str) -> list[int]:
    """Where each shape's words start in the stream, and then where the last shape's end."""
    numbers_per_word = 1 if distribution == "gaussian" else _WORD_BITS
    offsets = [0]
    for shape in shapes:
        words = (math.prod(shape) + numbers_per_word - 1) // numbers_per_word
        offsets.append(offsets[-1] + words)
    return offsets


def _hash_words(keys: Key, count: int, start: int = 0) -> Tensor:
    """`count` words of each key's stream from `start` on, as uint32 of (keys, count)."""
    # Dtype "int" is int64 on TensorFlow and int32 on JAX: the one that each keeps on the device.
    index = ops.cast(ops.arange(count, dtype="int"), "uint32")
    if start:
        index += np.uint32(start % 2**_WORD_BITS)
    high = keys.high[:, None]
    low = keys.low[:, None]
    # The stride depends on the key, so no stream is a shift of another.
    stride = ops.bitwise_or(high, np.uint32(1))
    words = _mix(index * stride + low)
    words = _mix(ops.bitwise_xor(words, high))
    return _prevent_rehashing(words, keys)


def _mix(word: Tensor) -> Tensor:
    """A bijection on uint32 in which every input bit reaches every output bit ("lowbias32")."""
    word = _xorshift(word, 16) * np.uint32(0x7FEB352D)
    word = _xorshift(word, 15) * np.uint32(0x846CA68B)
    return _xorshift(word, 16)


def _xorshift(word: Tensor, bits: int) -> Tensor:
    return ops.bitwise_xor(word, ops.right_shift(word, np.uint32(bits)))


def _prevent_rehashing(words: Tensor, keys: Key) -> Tensor:
    """Divides the words by a 1 that XLA cannot see through.

    XLA copies cheap operations into whatever reads them, so it would hash a word anew for each
    sign, and for each example that the noise meets. Compiling such a loop can take it minutes.
    It does not copy a division.
    """
    odd_numbers = ops.bitwise_or(keys.high[:, None], np.uint32(1))
    hidden_ones = ops.bitwise_and(odd_numbers, np.uint32(1))
    return ops.floor_divide(words, hidden_ones)


def _decode(words: Tensor, shape: tuple[int, ...], distribution: str) -> Tensor:
    """Turns words of (keys, count) into noise of (keys, *shape)."""
    numbers = _to_gaussian(words) if distribution == "gaussian" else _to_signs(words)
    available = math.prod(numbers.shape[1:])
    needed = math.prod(shape)
    if available > needed:  # the last word has signs to spare
        numbers = ops.reshape(numbers, (-1, available))[:, :needed]
    return ops.reshape(numbers, (-1, *shape))


def _to_signs(words: Tensor) -> Tensor:
    """Each bit, the lowest first, as -1 or +1: of shape (*words.shape, 4, 8).

    The bytes are looked up in a table, since in graph mode a cast is far slower.
    """
    shifted = ops.right_shift(words[..., None], np.arange(0, _WORD_BITS, 8, dtype="uint32"))
    byte_values = ops.cast(ops.bitwise_and(shifted, np.uint32(255)), "int")
    return backend.look_up(_SIGNS_OF_BYTE, byte_values)


def _to_uniform(words: Tensor) -> Tensor:
    """The midpoints of 2^23 equal cells of (0, 1): exact in float32, and never an end point."""
    cells = ops.cast(ops.right_shift(words, np.uint32(9)), "float32")
    return (cells + 0.5) * 2.0**-23


def _to_gaussian(words: Tensor) -> Tensor:
    return math.sqrt(2) * ops.erfinv(2.0 * _to_uniform(words) - 1.0)
