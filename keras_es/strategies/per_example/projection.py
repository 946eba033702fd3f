"""How a Dense layer gets its gradient: each example is credited with the noise that it met.

Example i has the input `x_i`. Under the noise `E_p` of pair p, its pre-activations move by

    m_pi = sigma * x_i E_p                                      `measure`

With `d_pi` as half the difference in its score across the pair, and over P pairs,

    s_i = sum_p d_pi * m_pi                                     `sum_chunk`

Each entry of `m_pi` has the variance `sigma^2 |x_i|^2`. So the gradient of the mean loss of B
examples is, at the layer's units and then at its weights,

    g_i = -s_i / (P B sigma^2 |x_i|^2),   G = sum_i x_i^T g_i   `finish`

This is the formula in the docstring of `PerExampleES`, where `d_pi` is of the loss, not the score.
A bias counts as the weight of a further input of 1, which is part of `x_i`. A unit whose activation
is the same in both candidates cannot have changed the score, so its entry of `m_pi` is set to zero.
"""

from typing import cast

from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.graph.records import LayerRecord
from keras_es.rules.normalization import BatchNormalizationRule
from keras_es.sampling.candidates import Candidates
from keras_es.strategies.per_example.method import GradientMethod, StepResult
from keras_es.strategies.per_example.pairs import Pair, ScoredChunk


class Projection(GradientMethod):
    """For one layer that each score meets through one row of inputs, or through orthogonal rows."""

    def __init__(
        self, record: LayerRecord, norm: LayerRecord | None, candidates: Candidates, share: float
    ) -> None:
        """Prepares the method for one step.

        Args:
            record: The layer, with its inputs `x` and pre-activations `z` without noise.
            norm: The BatchNorm that alone reads the layer's output, if there is one. Movements are
                then measured after it, where the activation is.
            candidates: Those of this step.
            share: Of this method in the layer's estimate. The rest comes from a feedback matrix.
        """
        self.record = record
        self._norm = norm
        self._measured = norm or record
        self._candidates = candidates
        self._sigma = candidates.sigmas[record.indices[0]]
        self._share = share

    @staticmethod
    def count_units(record: LayerRecord) -> int:
        """How many units the layer has at each position."""
        return int(record.pooled.shape[-1])

    def zeros(self) -> Tensor:
        return ops.zeros_like(self._measured.pooled, self.record.info.layer.variable_dtype)

    def measure(self, pair: Pair) -> Tree:
        """`m_pi`, as (examples, units). It is zero where the unit's activation did not change."""
        movement = pair.responses.get(self.record)
        if movement is None:
            movement = self.record.response(pair.direction, self._sigma)
        if self._norm:
            movement = movement * _factor_of(self._norm)
        z = self._measured.z
        step = ops.cast(movement, z.dtype)
        return self._measured.zero_inactive_units(movement, z + step, z - step)

    def sum_chunk(self, chunk: ScoredChunk, measurements: Tree) -> Tensor:
        """`s_i`, as (examples, units)."""
        differences = chunk.differences_for_layer(self.record)
        unit_axes = tuple(range(ops.ndim(differences), ops.ndim(measurements)))
        differences = ops.cast(ops.expand_dims(differences, unit_axes), measurements.dtype)
        return ops.sum(differences * measurements, 0)

    def finish(self, sums: Tensor, result: StepResult) -> None:
        unit_gradients = self.record.divide_by_squared_norm(zero_non_finite(sums))  # s_i / |x_i|^2
        if self._norm:
            unit_gradients = _pass_back_through(self._norm, unit_gradients)
        weight_gradients = self.record.weight_gradients(unit_gradients)  # sum_i x_i^T of that
        result.add(self.record, self._scale(weight_gradients))

    def _scale(self, gradients: list[Tensor]) -> list[Tensor]:
        """Multiplies by `-share / (P B sigma^2)`. That is cheapest after the sum over i."""
        pairs = self._candidates.spec.directions
        examples = ops.cast(ops.shape(self.record.z)[0], self._sigma.dtype)
        divisor = -pairs / self._share * examples * self._sigma
        # Two divisions, since the square of a small sigma could underflow.
        return [gradient / divisor / self._sigma for gradient in gradients]


def _factor_of(norm: LayerRecord) -> Tensor:
    """How far a BatchNorm's output moves with its input, while its statistics are held."""
    return cast(BatchNormalizationRule, norm.rule).input_derivative(norm.x)


def _pass_back_through(norm: LayerRecord, projected: Tensor) -> Tensor:
    """The gradient at a BatchNorm's input, from movements that were measured at its output.

    Their variance is larger by the square of the BatchNorm's factor.
    """
    factor = _factor_of(norm)
    at_output = ops.divide_no_nan(ops.divide_no_nan(projected, factor), factor)
    return cast(BatchNormalizationRule, norm.rule).input_gradient(norm.x, at_output)
