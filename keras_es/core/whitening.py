"""Makes the rows that an example feeds a kernel orthonormal, so that each is credited apart.

Rows come as (examples, rows, fan-in).
"""

from keras import ops

from keras_es.core.decorrelation import Matmul, damped_inverse
from keras_es.core.types import Tensor

MOST_ROWS = 512  # the cost grows with their cube
_ROUNDING = 1e-5  # of the rows' energy: below this, float32 cannot tell a direction from none
_DAMPING = 0.1  # a direction that holds this share of it is halved


def whitened(rows: Tensor, values: Tensor, matmul: Matmul) -> Tensor:
    """`values`, one for each row, mixed in the way that makes the rows orthonormal.

    Each is mixed with earlier ones only, so the first t new rows span the first t old ones.
    """
    norms = _norm(rows, (2,))
    norms *= _norm(rows / norms, (1, 2))
    gram = _gram(rows / norms, matmul)
    lower = ops.cholesky(gram + _ROUNDING * _identity(gram))
    return ops.solve_triangular(lower, values / norms, lower=True)


def in_rows(rows: Tensor, products: Tensor, matmul: Matmul) -> Tensor:
    """From `rows G`, the U for which `rows^T U` is G along the rows' main directions."""
    norm = _norm(rows, (1, 2))
    gram = _gram(rows / norm, matmul)
    inverse = damped_inverse(gram, _identity(gram), _DAMPING, matmul)
    return ops.matmul(inverse, products / norm) / norm


def _gram(rows: Tensor, matmul: Matmul) -> Tensor:
    return matmul(rows, ops.swapaxes(rows, 1, 2))


def _identity(gram: Tensor) -> Tensor:
    places = ops.arange(ops.shape(gram)[1], dtype="int")
    return ops.cast(places[:, None] == places, gram.dtype)


def _norm(rows: Tensor, axes: tuple[int, ...]) -> Tensor:
    """1 for zeros. The largest entry is taken out first, so that the squares stay in range."""
    most = ops.max(ops.abs(rows), axes, keepdims=True)
    squares = ops.sum(ops.square(ops.divide_no_nan(rows, most)), axes, keepdims=True)
    return ops.where(most > 0, most * ops.sqrt(squares), 1.0)
