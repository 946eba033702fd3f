"""Gives each weight its own sigma.

The strategy's sigma says how far the noise should move a unit. A layer's weights get the size that
does so, times a factor: each layer's noise blurs the estimates of all the others.
"""

import math
from collections.abc import Mapping

from keras import ops

from keras_es.core import Tensor
from keras_es.graph.records import LayerRecord
from keras_es.rules.cells import CellRule
from keras_es.sampling import scales
from keras_es.sampling.candidates import Layout
from keras_es.sources.passes import BatchPass

DEFAULT_SIGMA = 0.3
# A narrow layer has few units to search: its factor is this power of its width over the widest's.
# With equal factors, two hidden layers on digits have 90.9% after 500 steps, and not 91.4%.
_WIDTH_POWER = 1 / 3
# A weight that is not projected learns less from its noise than the others lose by it.
_UNPROJECTED_FACTOR = 0.3
_LAST_LAYER_FACTOR = 0.4  # it learns from probes, so its noise mostly disturbs the others
# A cell meets the same noise at every time step, and its state adds the effects up, those of
# earlier layers too. So in a network with a cell, all weights get this factor. Without it,
# an LSTM on digits has 36% after 600 steps, and not 69%.
_RECURRENT_FACTOR = 0.1


def choose_sigmas(
    clean: BatchPass,
    sigma: Tensor,
    layout: Layout,
    widths: Mapping[LayerRecord, int],
    score_shares: list[float],
    last_layer: LayerRecord | None,
) -> list[Tensor]:
    """The size of the noise on each trainable weight.

    Args:
        clean: The pass without noise.
        sigma: The strategy's.
        layout: It names the weights that act in steps.
        widths: The units of each projected layer.
        score_shares: For each weight, the part of its estimate that the candidates' scores give.
        last_layer: The network's one narrow last layer, if it has one.
    """
    weights = clean.state.weights
    sizes = _measure_sizes(clean)
    factors = _choose_factors(widths, score_shares, last_layer)
    for index, step_size in layout.quantized:
        factors[index] = step_size / DEFAULT_SIGMA
        # The size is that of the trial which found `step_size`, so the weights can outgrow it.
        fan_in = math.prod(weights[index].shape[:-1])
        sizes[index] = ops.array(fan_in**-0.5)

    sigmas = []
    for weight, factor, size in zip(weights, factors, sizes, strict=True):
        sigmas.append(ops.cast(ops.cast(sigma, size.dtype) * (factor * size), weight.dtype))
    return sigmas


def _measure_sizes(clean: BatchPass) -> list[Tensor]:
    """For each weight, the noise that moves its layer's units by their own usual size."""
    sizes = clean.measure_noise_sizes()
    records = [record for record in clean.records if record.rule.has_candidate_response]
    unit_sizes = scales.of_layers(record.measure_extent() for record in records)
    for record, unit_size in zip(records, unit_sizes, strict=True):
        size = unit_size / record.input_norm()
        for index in record.indices:
            sizes[index] = size
    return sizes


def _choose_factors(
    widths: Mapping[LayerRecord, int], score_shares: list[float], last_layer: LayerRecord | None
) -> list[float]:
    factors = [_UNPROJECTED_FACTOR] * len(score_shares)
    for record, width in widths.items():
        for index in record.indices:
            factors[index] = (width / max(widths.values())) ** _WIDTH_POWER

    for index, score_share in enumerate(score_shares):
        for_feedback = min(factors[index], _UNPROJECTED_FACTOR)  # a feedback matrix needs no more
        factors[index] = score_share * factors[index] + (1 - score_share) * for_feedback

    if last_layer and len(last_layer.indices) < len(factors):
        for index in last_layer.indices:
            factors[index] *= _LAST_LAYER_FACTOR

    if any(isinstance(record.rule, CellRule) for record in widths):
        return [_RECURRENT_FACTOR * factor for factor in factors]
    return factors
