"""Converts a first layer's weights between normalised observations and raw ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor, trees
from keras_es.simulation.normalization.moments import LEAST_VARIANCE, Moments

# An input's deviation counts as at least this many of its rounding errors, which folding magnifies.
_LEAST_ROUNDINGS = 16


class Fold(NamedTuple):
    """One layer's normalisation."""

    kernel: int  # an index into the trainable weights, like the bias
    bias: int | None
    mean: np.ndarray  # (input channels,), like the deviation
    deviation: np.ndarray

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
        least_deviation = _LEAST_ROUNDINGS * self.rounding * np.abs(pooled.mean)
        deviation = np.maximum(pooled.deviation, least_deviation)
        return Fold(self.kernel, self.bias, pooled.mean, deviation)

    def idle_channels(self, moments: Moments, known_variances: np.ndarray) -> np.ndarray:
        """A mask (channels,) of the inputs that have always been zero once normalised.

        `known_variances` is NaN for each entry of an observation whose scale is measured.
        """
        is_measured = self._gather(np.isnan(known_variances), fill=False).all(0)
        is_constant = self._pool_by_channel(moments).variance <= LEAST_VARIANCE
        return is_measured & (moments.size > 0) & is_constant

    def _pool_by_channel(self, moments: Moments) -> Moments:
        """The moments of each input channel. Without a bias, they are taken about zero.

        The positions of a channel share a kernel's row, so they share their statistics.
        """
        means = self._gather(moments.mean, fill=0).astype("float64")
        variances = self._gather(moments.variance, fill=0).astype("float64")
        mean = means.mean(0)
        if self.bias is None:
            mean = np.zeros_like(mean)
        variance = np.mean(variances + (means - mean) ** 2, 0)
        return Moments(moments.size, mean, variance)

    def _gather(self, by_entry: np.ndarray, fill: float) -> np.ndarray:
        """From a value for each entry of an observation to (positions, channels)."""
        return np.append(np.ravel(by_entry), fill)[self.sources]  # a source of -1 reads `fill`


def fold_weights(
    folds: Sequence[Fold], weights: Sequence[Tensor], stacked: bool = False
) -> list[Tensor]:
    """The weights for raw observations. If `stacked`, each has a first axis of candidates."""
    weights = list(weights)
    for fold in folds:
        given_kernel = ops.convert_to_numpy(weights[fold.kernel])  # (..., channels, units)
        kernel = given_kernel.astype("float64") / fold.deviation[:, None]
        weights[fold.kernel] = kernel.astype(given_kernel.dtype)
        if fold.bias is None:
            continue
        first_input_axis = 1 if stacked else 0
        input_axes = tuple(range(first_input_axis, kernel.ndim - 1))
        shift = (kernel * fold.mean[:, None]).sum(input_axes)
        bias = np.array(ops.convert_to_numpy(weights[fold.bias]))
        input_bias = _view_input_bias(bias, stacked)
        input_bias[...] = input_bias.astype("float64") - shift
        weights[fold.bias] = bias
    return weights


def unfold_weights(folds: Sequence[Fold], weights: Sequence[Tensor]) -> list[Tensor]:
    """The weights for normalised observations."""
    return fold_weights([fold.inverse for fold in folds], weights)


def fold_gradients(folds: Sequence[Fold], gradients: Sequence[Tensor]) -> list[Tensor]:
    """From gradients along the weights for normalised observations to those along the network's."""
    gradients = trees.to_numpy(list(gradients))
    for fold in folds:
        kernel_gradient = gradients[fold.kernel] * fold.deviation[:, None]
        if fold.bias is not None:
            bias_gradient = _view_input_bias(gradients[fold.bias], stacked=False)
            kernel_gradient += fold.mean[:, None] * bias_gradient
        gradients[fold.kernel] = kernel_gradient.astype(gradients[fold.kernel].dtype)
    return trees.to_tensors(gradients)


def _view_input_bias(bias: np.ndarray, stacked: bool) -> np.ndarray:
    """The part of a bias that goes with the inputs. A GRU's has a second row, for its state."""
    plain_rank = 2 if stacked else 1
    if bias.ndim == plain_rank:
        return bias
    return bias[..., 0, :]
