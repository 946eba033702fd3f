"""Tells the units of a small network apart, by least squares over a step's pairs.

Pairs move all units at once, so by chance each unit is credited with some of the others' effects.
With more pairs than units, a regression of an example's gains on its units' movements removes that.
"""

from typing import NamedTuple

from keras import ops

from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor

_MOST_UNITS = 48  # beyond this, the sums cost more than the candidates' passes
_MOST_UNITS_PER_PAIR = 0.75
MOST_OUTPUTS = 32
_LEAST_PAIRS = 16  # fewer could not tell a good fit from a lucky one
_RIDGE = 1e-4
_ITERATIONS = 16


class Sums(NamedTuple):
    """Over pairs, for each example."""

    gram: Tensor  # (examples, units, units): of the movements
    cross: Tensor  # (examples, units, outputs): of the movements and the gains
    energy: Tensor  # (examples, 1, outputs): of the gains


def applies(units: int, pairs: int) -> bool:
    return pairs >= _LEAST_PAIRS and 0 < units <= min(_MOST_UNITS, _MOST_UNITS_PER_PAIR * pairs)


def applies_to_outputs(units: int, pairs: int) -> bool:
    """For a fit on the last layer's units, which leaves next to nothing unexplained."""
    return units <= MOST_OUTPUTS and pairs >= 1.25 * units + 3


def zeros(examples: Tensor, units: int, outputs: int) -> Sums:
    sides = ((units, units), (units, outputs), (1, outputs))
    return Sums(*(ops.zeros((examples, *side)) for side in sides))


def sums(movements: Tensor, gains: Tensor) -> Sums:
    """From movements of (pairs, examples, units) and gains of (pairs, outputs, examples)."""
    movements, gains = ops.transpose(movements, (1, 2, 0)), ops.transpose(gains, (2, 0, 1))
    gram = ops.matmul(movements, ops.transpose(movements, (0, 2, 1)))
    return Sums(gram, ops.matmul(movements, gains), ops.sum(ops.square(gains), 1, keepdims=True))


def own_credit(total: Sums, pairs: int) -> Tensor:
    """`total.cross`, less what each unit owes to the others' movements.

    A fit amplifies what it leaves unexplained, so where that is much, `cross` stays as it is.
    """
    units = total.gram.shape[-1]
    slopes, target, lengths, size = _standardized_fit(total)
    # The variance of a fitted slope, over that of a plain one.
    variance = (1 - ops.sum(slopes * target, 1, keepdims=True)) / (1 - units / pairs) ** 2
    fitted = total.cross + ops.clip(2 - 2 * variance, 0.0, 1.0) * (slopes - target) * lengths * size
    return ops.where(ops.isfinite(fitted), fitted, total.cross)


def fitted_slopes(total: Sums) -> Tensor:
    """The gains' slope along each unit, as (examples, units, outputs)."""
    slopes, _, lengths, size = _standardized_fit(total)
    return finite_part(ops.divide_no_nan(slopes * size, lengths))


def _standardized_fit(total: Sums) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The slopes and the correlations with the gains; and the norms of movements and of gains."""
    identity = ops.eye(total.gram.shape[-1])
    lengths = ops.sqrt(ops.sum(total.gram * identity, -1, keepdims=True))
    inverse, size = ops.divide_no_nan(1.0, lengths), ops.sqrt(total.energy)
    correlations = total.gram * inverse * ops.transpose(inverse, (0, 2, 1))
    target = ops.divide_no_nan(total.cross * inverse, size)
    return _solved(correlations + _RIDGE * identity, target), target, lengths, size


def _solved(matrices: Tensor, targets: Tensor) -> Tensor:
    """By conjugate gradients, which cannot raise as a solver could."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return ops.sum(a * b, 1, keepdims=True)

    def improve(_: Tensor, held: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        solution, residual, direction = held
        image = ops.sum(matrices[..., None] * direction[:, None], 2)  # quicker than small matmuls
        before = dot(residual, residual)
        step = before / (dot(direction, image) + 1e-20)
        residual = residual - step * image
        turned = residual + dot(residual, residual) / (before + 1e-20) * direction
        return solution + step * direction, residual, turned

    return ops.fori_loop(0, _ITERATIONS, improve, (ops.zeros_like(targets), targets, targets))[0]
