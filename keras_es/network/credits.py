"""The ways to credit one layer's share of a whole-model candidate to each example apart."""

import math

from keras import ops

from keras_es.backends import backend
from keras_es.core import momentum, whitening
from keras_es.core.directions import Direction
from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor
from keras_es.network.adapters.normalization import BatchNormalizationPerturbation
from keras_es.network.records import LayerRecord
from keras_es.network.tokens import Reach


class Credit:
    """For a layer that each score meets through one row of inputs, or through orthogonal ones.

    The step sums each pair's `movement`, weighted by the gains, and hands that sum to `estimate`.
    """

    is_exact = True  # else only `stand_in` is of use
    averaged = 0.0  # the share of its running mean in what the optimizer gets

    def __init__(
        self, record: LayerRecord, reach: Reach, norm: BatchNormalizationPerturbation | None
    ) -> None:
        """`norm` alone reads the layer's output. The credit is then gathered after it."""
        self.record, self.reach, self.indices, self._norm = record, reach, record.indices, norm
        self._end = norm or record

    @property
    def watched(self) -> LayerRecord | None:
        """The layer whose pre-activations `movement` needs from the candidates."""
        return None

    def blank(self) -> Tensor:
        return ops.zeros_like(self._end.pooled, self.record.adapter.layer.variable_dtype)

    def movement(
        self, direction: Direction, sigma: Tensor, response: Tensor | None, seen: list[Tensor]
    ) -> Tensor:
        """Zero where the output stays put. `response` is the layer's, if it is known already."""
        if response is None:
            response = self.record.adapter.response(self.record.x, direction, sigma)
        return self._end.active_movement(response * self._norm.gain if self._norm else response)

    def estimate(self, credit: Tensor) -> list[Tensor]:
        """sum_i x_i^T credit_i / |x_i|^2, for each of `indices`."""
        adapter, x, end = self.record.adapter, self.record.x, self._end
        credit = end.followers.unpooled(finite_part(credit), end.z, end.pooled)
        slopes = adapter.project(x, credit)
        if self._norm:
            slopes = self._norm.through_statistics(ops.divide_no_nan(slopes, self._norm.gain))
        return adapter.to_weights(x, slopes)

    def stand_in(self, credit: Tensor) -> list[Tensor]:
        """An estimate with less noise and some bias, if there is one."""
        return []


class PatchCredit(Credit):
    """For a convolution: as if its patches were orthogonal."""

    is_exact = False

    @property
    def watched(self) -> LayerRecord | None:
        return None if self.record.adapter.is_repeated else self._end

    def movement(
        self, direction: Direction, sigma: Tensor, response: Tensor | None, seen: list[Tensor]
    ) -> Tensor:
        if self.watched:
            return self._end.active_difference(*seen)
        return super().movement(direction, sigma, response, seen)

    def stand_in(self, credit: Tensor) -> list[Tensor]:
        return self.estimate(credit)


class WhitenedCredit(Credit):
    """For a layer that an example meets at many positions, through rows that are not orthogonal.

    The example is credited with the noise within the span of its rows, by an orthonormal basis.
    """

    averaged = momentum.AVERAGED_SHARE

    def __init__(
        self, record: LayerRecord, reach: Reach, norm: BatchNormalizationPerturbation | None
    ) -> None:
        super().__init__(record, reach, None)
        self._rows = self._axes = record.adapter.rows(record.x)
        if reach is Reach.LATER:  # a token must not be credited with what earlier ones have met
            self._axes = self._whitened(self._rows)

    def blank(self) -> Tensor:
        size = sum(math.prod(variable.shape) for variable in self.record.adapter.variables)
        return ops.zeros(
            (*ops.shape(self._rows)[:2], size // self._rows.shape[2]), self._rows.dtype
        )

    def movement(
        self, direction: Direction, sigma: Tensor, response: Tensor | None, seen: list[Tensor]
    ) -> Tensor:
        return sigma * self.record.adapter.rows_times(self._axes, direction)

    def estimate(self, credit: Tensor) -> list[Tensor]:
        both = [self._axes, finite_part(credit)]
        if self.reach is not Reach.LATER:
            both = ops.split(self._whitened(ops.concatenate(both, -1)), [both[0].shape[-1]], -1)
        return self.record.adapter.rows_to_weights(*both)

    def stand_in(self, credit: Tensor) -> list[Tensor]:
        """Without the directions in which the example's rows hardly vary: they hold only noise."""
        record, products = self.record, finite_part(credit)
        if self.reach is Reach.LATER:
            products = ops.matmul(ops.matmul(self._rows, ops.swapaxes(self._axes, 1, 2)), products)
        slopes = whitening.in_rows(self._rows, products, backend.exact_matmul)
        if record.notes is not None:
            slopes = record.adapter.filtered(slopes, record.notes)
        return record.adapter.rows_to_weights(self._rows, slopes)

    def _whitened(self, values: Tensor) -> Tensor:
        rows, wide = (ops.cast(v, "float32") for v in (self._rows, values))
        return ops.cast(whitening.whitened(rows, wide, backend.exact_matmul), values.dtype)
