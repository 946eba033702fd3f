"""How a layer gets its gradient if an example meets it at many positions.

That holds for a Dense layer on a sequence, for attention and for the cell of an RNN. Example i
feeds the layer a matrix of rows `X_i`, and notices the noise E only within the span of those rows.
With `Q_i` as an orthonormal basis of that span, it is credited with `Q_i^T Q_i E`. In the formulas
of `projection.py`, `x_i` becomes `Q_i`, and `|x_i|^2` becomes 1.
"""

from typing import cast

from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.graph.records import LayerRecord, Reach
from keras_es.preconditioning import damped_inverse
from keras_es.rules.cells import CellRule
from keras_es.rules.dense import MatrixRule
from keras_es.sampling.candidates import Candidates
from keras_es.strategies.per_example.method import StepResult
from keras_es.strategies.per_example.pairs import Pair, ScoredChunk
from keras_es.strategies.per_example.projection import Projection

MOST_POSITIONS = 512  # that an example may feed a layer: the cost grows with their cube
_USUAL_POSITIONS = 16  # are assumed where a trace does not know their number
_ROUNDING = 1e-5  # below this share of the rows' energy, float32 cannot tell a direction from none
_DAMPING = 0.01  # smoothing halves a direction that holds this share of the rows' energy
# In a layer with fewer weights for each pair, the error of smoothing costs more than the noise that
# it removes: on an inventory problem, 6.95 against 6.83.
_SMOOTHED_WEIGHTS_PER_PAIR = 16


class SpanProjection(Projection):
    """For one layer whose rows of inputs, for one example, are not orthogonal."""

    def __init__(
        self, record: LayerRecord, norm: LayerRecord | None, candidates: Candidates, share: float
    ) -> None:
        assert norm is None  # `plan_projections` finds one only for a plain `Projection`
        super().__init__(record, norm, candidates, share)
        self._rule = cast(MatrixRule, record.rule)
        self._rows = self._rule.rows(record.x)  # (examples, positions, fan-in)
        # Orthonormalising is linear, so it can wait until the sums are made. But where a position
        # is credited only with later tokens, a token must not get what earlier positions met.
        self._is_causal = record.info.reach is Reach.LATER
        self._basis = self._rows
        if self._is_causal:
            self._basis = orthonormalize(self._rows, self._rows)

    @staticmethod
    def count_units(record: LayerRecord) -> int:
        return cast(MatrixRule, record.rule).units

    def zeros(self) -> Tensor:
        examples_and_positions = ops.shape(self._rows)[:2]
        return ops.zeros((*examples_and_positions, self._rule.units), self._rows.dtype)

    def measure(self, pair: Pair) -> Tree:
        """`sigma * basis E`, as (examples, positions, units)."""
        if self._sums_noise_first:
            return []
        return self._sigma * self._rule.rows_times(self._basis, pair.direction)

    def sum_chunk(self, chunk: ScoredChunk, measurements: Tree) -> Tensor:
        if not self._sums_noise_first:
            return super().sum_chunk(chunk, measurements)
        differences = chunk.differences_for_layer(self.record)
        return self._sigma * self._rule.rows_times_sum(self._basis, chunk.directions, differences)

    def finish(self, sums: Tensor, result: StepResult) -> None:
        sums = zero_non_finite(sums)
        gradients = self._scale(self._to_unbiased_gradients(sums))
        if self._needs_smoothing and result.is_preconditioned(self.record):
            smoothed = self._scale(self._to_smoothed_gradients(sums))
            result.add_noisy(self.record, gradients, smoothed, self._share)
        else:
            result.add(self.record, gradients)

    @property
    def _sums_noise_first(self) -> bool:
        """Whether a sum of the noise for each example is smaller than the chunk's movements."""
        if self.record.info.reach is not Reach.ALL or self._candidates.spec.rank:
            return False
        positions = self._rows.shape[1] or _USUAL_POSITIONS
        fan_in = self._rows.shape[2]
        return bool(fan_in < self._candidates.width * positions)

    @property
    def _needs_smoothing(self) -> bool:
        """Whether the estimate from this step's pairs is too noisy for the optimizer as it is."""
        if isinstance(self._rule, CellRule):
            return True
        weights = self._rows.shape[2] * self._rule.units
        return bool(weights > _SMOOTHED_WEIGHTS_PER_PAIR * self._candidates.spec.directions)

    def _to_unbiased_gradients(self, sums: Tensor) -> list[Tensor]:
        """`sum_i Q_i^T s_i`, for each of the layer's weights."""
        if self._is_causal:
            return self._rule.weight_gradients_from_rows(self._basis, sums)
        fan_in = self._rows.shape[-1]
        both = orthonormalize(self._rows, ops.concatenate([self._rows, sums], -1))
        basis, sums = ops.split(both, [fan_in], -1)
        return self._rule.weight_gradients_from_rows(basis, sums)

    def _to_smoothed_gradients(self, sums: Tensor) -> list[Tensor]:
        """Leaves out the directions in which an example's rows hardly vary: they hold noise."""
        if self._is_causal:  # back from the basis to the rows
            rows_in_basis = ops.matmul(self._rows, ops.swapaxes(self._basis, 1, 2))
            sums = ops.matmul(rows_in_basis, sums)
        unit_gradients = _solve_damped(self._rows, sums)
        if isinstance(self._rule, CellRule):
            unit_gradients = self._rule.pool_gate_gradients(unit_gradients, self.record.notes)
        return self._rule.weight_gradients_from_rows(self._rows, unit_gradients)


def orthonormalize(rows: Tensor, values: Tensor) -> Tensor:
    """Mixes `values`, one for each row, in the way that makes the `rows` orthonormal.

    Both are (examples, positions, any). This is Gram-Schmidt by a Cholesky factor: each row is
    mixed with earlier ones only, so the first t new rows span the first t old ones.
    """
    rows = ops.cast(rows, "float32")
    norms = _safe_norm(rows, (2,))
    norms *= _safe_norm(rows / norms, (1, 2))  # so that the Gram matrix has a trace of 1
    gram = _gram(rows / norms)
    gram += _ROUNDING * _identity_like(gram)
    mixed = backend.solve_cholesky_factors(gram, ops.cast(values, "float32") / norms)
    return ops.cast(mixed, values.dtype)


def _solve_damped(rows: Tensor, products: Tensor) -> Tensor:
    """From `products = rows G`, the U for which `rows^T U` is G along the rows' main directions."""
    norm = _safe_norm(rows, (1, 2))
    gram = _gram(rows / norm)
    inverse = damped_inverse(gram, _identity_like(gram), _DAMPING)
    return ops.matmul(inverse, products / norm) / norm


def _gram(rows: Tensor) -> Tensor:
    return backend.exact_matmul(rows, ops.swapaxes(rows, 1, 2))


def _identity_like(gram: Tensor) -> Tensor:
    """`ops.eye` cannot take a size that the trace does not know."""
    indices = ops.arange(ops.shape(gram)[1], dtype="int")
    return ops.cast(indices[:, None] == indices, gram.dtype)


def _safe_norm(rows: Tensor, axes: tuple[int, ...]) -> Tensor:
    """The norm, or 1 for zeros. The largest entry is taken out first, so squares stay in range."""
    largest = ops.max(ops.abs(rows), axes, keepdims=True)
    squares = ops.sum(ops.square(ops.divide_no_nan(rows, largest)), axes, keepdims=True)
    return ops.where(largest > 0, largest * ops.sqrt(squares), 1.0)
