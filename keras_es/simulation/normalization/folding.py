"""Converts a first layer's weights between normalised observations and raw ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_es.core import Tensor, trees
from keras_es.simulation.normalization.arrays import cast, is_numpy, namespace_of, widen
from keras_es.simulation.normalization.moments import LEAST_VARIANCE, Moments

# An input's deviation counts as at least this many of its rounding errors, which folding magnifies.
_LEAST_ROUNDINGS = 16


class Fold(NamedTuple):
    """One layer's normalisation."""

    kernel: int  # an index into the trainable weights, like the bias
    bias: int | None
    mean: Tensor  # (input channels,), like the deviation
    deviation: Tensor

    @property
    def inverse(self) -> "Fold":
        return self._replace(mean=-self.mean / self.deviation, deviation=1 / self.deviation)


class FirstLayer(NamedTuple):
    """A layer that reads some entries of an observation as they are."""

    kernel: int  # an index into the trainable weights, like the bias
    bias: int | None  # without one that trains, its inputs are scaled and not centred
    sources: np.ndarray  # (positions, channels): the flat index of the entry read there, or -1
    rounding: float  # the relative error of its products

    def fold(self, moments: Moments) -> Fold:
        """The layer's normalisation, under these moments of the observations."""
        pooled = self._pool_by_channel(moments)
        xp = namespace_of(pooled.mean)
        least_deviation = _LEAST_ROUNDINGS * self.rounding * xp.abs(pooled.mean)
        deviation = xp.maximum(pooled.deviation, least_deviation)
        return Fold(self.kernel, self.bias, pooled.mean, deviation)

    def idle_channels(self, moments: Moments, known_variances: np.ndarray) -> Tensor:
        """A mask (channels,) of the inputs that have always been zero once normalised.

        `known_variances` is NaN for each entry of an observation whose scale is measured.
        """
        is_measured = self._gather(np.isnan(known_variances)).all(0)
        is_constant = self._pool_by_channel(moments).variance <= LEAST_VARIANCE
        return is_constant & (moments.size > 0) & is_measured

    def _pool_by_channel(self, moments: Moments) -> Moments:
        """The moments of each input channel. Without a bias, they are taken about zero.

        The positions of a channel share a kernel's row, so they share their statistics.
        """
        xp = namespace_of(moments.mean)
        means = self._gather(moments.mean)
        variances = self._gather(moments.variance)
        mean = xp.mean(means, 0)
        if self.bias is None:
            mean = xp.zeros_like(mean)
        variance = xp.mean(variances + (means - mean) ** 2, 0)
        return Moments(moments.size, mean, variance)

    def _gather(self, by_entry: Tensor) -> Tensor:
        """From a value for each entry of an observation to (positions, channels), or else zero."""
        xp = namespace_of(by_entry)
        values = xp.take(xp.ravel(widen(by_entry, like=by_entry)), np.maximum(self.sources, 0))
        return xp.where(self.sources >= 0, values, 0)


def fold_weights(
    folds: Sequence[Fold], weights: Sequence[Tensor], stacked: bool = False
) -> list[Tensor]:
    """The weights for raw observations. If `stacked`, each has a first axis of candidates."""
    weights = list(weights)
    for fold in folds:
        xp = namespace_of(fold.mean)
        given_kernel = _convert(weights[fold.kernel], fold)  # (..., channels, units)
        kernel = widen(given_kernel, like=fold.mean) / fold.deviation[:, None]
        weights[fold.kernel] = cast(kernel, given_kernel.dtype)
        if fold.bias is None:
            continue
        first_input_axis = 1 if stacked else 0
        input_axes = tuple(range(first_input_axis, len(kernel.shape) - 1))
        shift = xp.sum(kernel * fold.mean[:, None], input_axes)
        bias = _convert(weights[fold.bias], fold)
        if _has_state_row(bias, stacked):
            shift = xp.stack([shift, xp.zeros_like(shift)], -2)
        weights[fold.bias] = cast(widen(bias, like=fold.mean) - shift, bias.dtype)
    return weights


def unfold_weights(folds: Sequence[Fold], weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights for normalised observations."""
    return fold_weights([fold.inverse for fold in folds], weights)


def fold_gradients(folds: Sequence[Fold], gradients: Sequence[Tensor]) -> list[Tensor]:
    """From gradients along the weights for normalised observations to those along the network's."""
    gradients = list(gradients)
    for fold in folds:
        given = _convert(gradients[fold.kernel], fold)
        kernel_gradient = widen(given, like=fold.mean) * fold.deviation[:, None]
        if fold.bias is not None:
            bias_gradient = widen(_convert(gradients[fold.bias], fold), like=fold.mean)
            if _has_state_row(bias_gradient, stacked=False):
                bias_gradient = bias_gradient[0]
            kernel_gradient += fold.mean[:, None] * bias_gradient
        gradients[fold.kernel] = cast(kernel_gradient, given.dtype)
    return trees.to_tensors(gradients)


def _convert(weight: Tensor, fold: Fold) -> Tensor:
    """The weight as an array of NumPy or as a tensor, whichever the fold holds."""
    if is_numpy(fold.mean):
        return trees.to_numpy(weight)
    return trees.to_tensors(weight)


def _has_state_row(bias: Tensor, stacked: bool) -> bool:
    """A GRU's bias has a row for its inputs, and then one for its state."""
    plain_rank = 2 if stacked else 1
    return len(bias.shape) > plain_rank
