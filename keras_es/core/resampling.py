"""Spends probes on the examples that have most to teach, without biasing the estimate."""

import keras
from keras import ops

from keras_es.core import noise
from keras_es.core.types import Key, Tensor

_EVEN_SHARE = 0.1  # of the draws ignore importance, so that no example's weight exceeds 10
_LEAST_DRAWS = 32


def resample(importance: Tensor, key: Key) -> tuple[Tensor, Tensor]:
    """Rows for half as many examples, and weights that make their mean an estimate of the whole's.

    It is systematic resampling: a row with chance p is drawn `count * p` times, rounded up or
    down, and weighs `1 / (size * p)`.
    """
    dtype, size = keras.config.floatx(), ops.shape(importance)[0]
    count = _draws(size)
    importance = ops.divide_no_nan(importance, ops.mean(importance))
    relative = _EVEN_SHARE + (1 - _EVEN_SHARE) * ops.where(ops.isfinite(importance), importance, 0)
    relative /= ops.mean(relative)
    edges = ops.cumsum(relative) / ops.cast(size, dtype)
    # Draw j falls at (j + offset) / count, and its row is the number of edges up to there. They are
    # counted, since under XLA `searchsorted` compares every draw with every edge.
    offset = ops.cast(noise.uniform(key, (1,)), dtype)
    firsts = ops.cast(ops.ceil(edges[:-1] * ops.cast(count, dtype) - offset), "int")
    passed = ops.segment_sum(ops.ones_like(firsts), ops.minimum(firsts, count), count + 1)
    rows = ops.cumsum(passed[:-1])
    return rows, 1 / ops.take(relative, rows)


def _draws(size: int | Tensor) -> int | Tensor:
    lower, higher = (min, max) if isinstance(size, int) else (ops.minimum, ops.maximum)
    return higher(lower(size, _LEAST_DRAWS), (size + 1) // 2)
