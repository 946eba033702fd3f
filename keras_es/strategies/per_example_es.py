"""Whole-model candidates, with each example's score credited apart."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import ClassVar

import keras
from keras import ops

from keras_es.core import checks, regression, scales
from keras_es.core.population import Chunk, Population
from keras_es.core.seams import Estimate, ExampleEvaluator, Site
from keras_es.core.settings import Default
from keras_es.core.shaping import demote_non_finite, mirrored_gains
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.strategies.base import PopulationStrategy, Sigma

# Each layer's noise blurs the estimates of all the others, so most get only a share of sigma. A
# narrow layer has few units to search: its share is a power of its width over the widest's.
_WIDTH_POWER = 1 / 3
# A variable that is not projected gains less from its noise than the others lose.
_UNPROJECTED_SHARE = 0.3
_SIGMA = Default(0.3)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleES(PopulationStrategy):
    """The candidates of `OpenES`, but far more is learnt from each of them.

    Example i, with input `x_i` to a Dense layer, feels that layer's noise `E` only through
    `x_i E`, so it is credited with that part alone. With P mirrored pairs, B examples and `d_pi`
    half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    Every other variable gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`. Each example's
    score must depend on its own prediction alone.

    Where decorrelation acts, a convolution is credited per example too, as if each patch were an
    `x_i`. That learns faster, but is exact only where the patches are orthogonal. And where these
    layers have fewer units than there are pairs, least squares tells the units' effects apart.

    Args:
        population_size: The number of candidates in a step; even. Defaults to `128`.
        sigma: How far the noise moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. A layer's weights get a share of this, divided by
            the norm of the layer's input. Defaults to `0.3`, which is adapted where it is too
            small to change a score, or so large that the noise makes up most of the loss.
        noise_rank: If set, the noise on Dense kernels has this rank, which is much faster for
            wide layers. Defaults to `None`, full rank.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        decorrelate: Whether the optimizer gets each estimate on units damped along the main
            directions of that layer's input, which speeds learning. It does not act under SGD,
            with penalties, or on `estimate_gradient`. Defaults to `True`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
    """

    sigma: Sigma = _SIGMA
    noise_rank: int | None = None
    distribution: str = "rademacher"
    decorrelate: bool = True

    _credit: ClassVar = "example"
    _divides_by_sigma: ClassVar = True

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    def _estimate(
        self, state: State, evaluator: ExampleEvaluator, key: Key, sigma: Tensor
    ) -> Estimate:
        weights = state.weights
        sizes = zip(_scales(weights, evaluator), weights, strict=True)
        sigmas = [ops.cast(ops.cast(sigma, s.dtype) * s, weight.dtype) for s, weight in sizes]
        population = Population(weights, sigmas, key, self._sampling, evaluator.layout)
        sites = [*evaluator.projected, *evaluator.mapped]
        pairs, batch_size = self._sampling.directions, ops.shape(evaluator.clean_examples)[1]
        units = sum(_widths(evaluator).values())
        fits = self.decorrelate and regression.applies(units, pairs)
        zeros = (
            list(map(ops.zeros_like, weights)),
            [s.blank_credit() for s in sites],
            ops.zeros(()),
            [regression.zeros(batch_size, units, evaluator.clean_examples.shape[0])]
            if fits
            else [],
        )
        scores, (gains, credits, finite, sums) = population.scan(
            functools.partial(_chunk_sums, population, evaluator, fits), zeros
        )
        slopes = evaluator.separable_slopes(sigmas)
        gradients = [
            s - g / (pairs * size) for s, g, size in zip(slopes, gains, sigmas, strict=True)
        ]

        def on_weights(site: Site, credit: Tensor) -> list[Tensor]:
            size = sigmas[site.indices[0]]
            scale = -pairs * ops.cast(batch_size, size.dtype) * size
            # Two divisions, because the square of a small sigma could underflow.
            return [gain / scale / size for gain in site.project(ops.cast(credit, size.dtype))]

        stand_ins = {}
        for site, credit in zip(sites, credits, strict=True):
            if site in evaluator.mapped:
                stand_ins[site.indices] = on_weights(site, credit)
            else:
                for index, gradient in zip(site.indices, on_weights(site, credit), strict=True):
                    gradients[index] += gradient
        parts = _by_site(regression.own_credit(sums[0], pairs), evaluator) if fits else ()
        fitted = {site.indices: on_weights(site, credit) for site, credit in parts}
        stand_ins |= fitted
        layers = evaluator.inputs() if self.decorrelate else []
        inputs = [
            layer._replace(
                stand_in=stand_ins.get(layer.indices, ()), fitted=layer.indices in fitted
            )
            for layer in layers
        ]
        clean = ops.mean(ops.sum(evaluator.clean_examples, 0))
        if evaluator.clean_shared is not None:
            clean += evaluator.clean_shared[0]
        return Estimate(gradients, ops.ravel(scores), finite > 0, inputs=inputs, clean=clean)


def _scales(weights: list[Tensor], evaluator: ExampleEvaluator) -> list[Tensor]:
    """Each variable's sigma, over the strategy's: a share of 1/|x|, or else of its own size."""
    units = list(map(scales.of_variable, weights))
    shares = [_UNPROJECTED_SHARE] * len(weights)
    sizes = scales.of_layers(site.extent() for site in evaluator.sites)
    for site, size in zip(evaluator.sites, sizes, strict=True):
        unit = size / site.input_norm()
        for index in site.indices:
            units[index] = unit
    widths = {i: weights[i].shape[-1] for site in evaluator.projected for i in site.indices}
    for index, width in widths.items():
        shares[index] = (width / max(widths.values())) ** _WIDTH_POWER
    for index, size in evaluator.layout.quantized:
        shares[index] = size / _SIGMA
    return [share * unit for share, unit in zip(shares, units, strict=True)]


def _widths(evaluator: ExampleEvaluator) -> dict[Site, int]:
    """Of the projected layers that give an example one row of units, as an Embedding may not."""
    shapes = {site: site.blank_credit().shape for site in evaluator.projected}
    return {site: shape[1] for site, shape in shapes.items() if len(shape) == 2}


def _by_site(credit: Tensor, evaluator: ExampleEvaluator) -> Iterator[tuple[Site, Tensor]]:
    """Each of those layers' part of a credit of (examples, units, outputs)."""
    widths = _widths(evaluator)
    spans = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    for site, (start, end) in zip(widths, spans, strict=True):
        own = credit[:, start:end]
        outputs = evaluator.reaches[site.indices[0]]
        yield site, sum((own[..., place] for place in outputs), ops.zeros_like(own[..., 0]))


def _chunk_sums(
    population: Population, evaluator: ExampleEvaluator, fits: bool, chunk: Chunk
) -> tuple[Tensor, Tree]:
    """One chunk's scores, and its part of the sums over pairs."""
    trials = chunk.map(functools.partial(evaluator.trial, population))
    by_output = mirrored_gains(trials.examples, evaluator.clean_examples)
    by_output = ops.where(chunk.live[:, None, None], by_output, 0.0)
    # A weight is credited with the outputs that it reaches: the others would only add noise.
    gain = {
        outputs: sum((by_output[:, place] for place in outputs), ops.zeros_like(by_output[:, 0]))
        for outputs in set(evaluator.reaches)
    }
    mean_gain = {outputs: ops.mean(part, -1) for outputs, part in gain.items()}

    examples = ops.sum(trials.examples, 2)
    scores, shared_gain = ops.mean(examples, -1), None
    for terms in trials.shared:
        shared = demote_non_finite(terms, axis=1)
        shared_gain = ops.where(chunk.live, (shared[:, 0] - shared[:, 1]) / 2, 0.0)
        scores += terms
        mean_gain = {outputs: part + shared_gain for outputs, part in mean_gain.items()}

    projected = {index for site in evaluator.projected for index in site.indices}
    gains = []
    for index, drawn in enumerate(chunk.directions):
        coefficients = shared_gain if index in projected else mean_gain[evaluator.reaches[index]]
        weight = population.weights[index]
        gains.append(
            ops.zeros_like(weight) if coefficients is None else drawn.weighted_sum(coefficients)
        )
    credits = []
    for site, movement in zip(
        [*evaluator.projected, *evaluator.mapped], trials.movements, strict=True
    ):
        own = gain[evaluator.reaches[site.indices[0]]]
        spread = ops.expand_dims(own, tuple(range(2, ops.ndim(movement))))
        credits.append(ops.sum(ops.cast(spread, movement.dtype) * movement, 0))
    finite = ops.any(ops.logical_and(ops.isfinite(examples), chunk.live[:, None, None]))
    sums = []
    if fits:
        movements = dict(zip(evaluator.projected, trials.movements, strict=False))
        moved = [ops.cast(movements[site], by_output.dtype) for site in _widths(evaluator)]
        live = ops.where(chunk.live[:, None, None], ops.concatenate(moved, -1), 0.0)
        sums.append(regression.sums(live, by_output))
    return scores, (gains, credits, ops.cast(finite, keras.config.floatx()), sums)
