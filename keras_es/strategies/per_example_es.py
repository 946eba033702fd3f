"""Whole-model candidates, with each example's score credited apart."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import keras
from keras import ops

from keras_es.assembly.refusals import NO_EXAMPLES
from keras_es.assembly.request import Request
from keras_es.assembly.source import Scoring, Source
from keras_es.assembly.strategy import BaseStrategy, Sigma
from keras_es.core import checks, noise, regression, scales
from keras_es.core.candidates import Candidates, Chunk, NoiseSpec
from keras_es.core.protocols import Context, Estimate, Stepper
from keras_es.core.settings import Default
from keras_es.core.shaping import demote_non_finite, mirrored_gains
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.evaluators.candidates import ExampleEvaluator
from keras_es.network.records import LayerRecord

# Each layer's noise blurs the estimates of all the others, so most get only a share of sigma. A
# narrow layer has few units to search: its share is a power of its width over the widest's.
_WIDTH_POWER = 1 / 3
# A variable that is not projected gains less from its noise than the others lose.
_UNPROJECTED_SHARE = 0.3
_SIGMA = Default(0.3)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleES(BaseStrategy[ExampleEvaluator]):
    """The candidates of `OpenES`, but far more is learnt from each of them.

    Example i, with input `x_i` to a Dense layer, meets that layer's noise `E` only through
    `x_i E`, so it is credited with that part alone. With P mirrored pairs, B examples and `d_pi`
    half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    Every other variable gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`. Each example's
    score must depend on its own prediction alone.

    Where decorrelation acts, two more things happen. A convolution is credited per example too,
    with each patch of its input in the place of `x_i`. That learns faster, but is exact only where
    the patches are orthogonal. And in a network with fewer units than there are pairs, a least
    squares fit tells each unit's effect from those of the others.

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

    population_size: int = 128
    chunk_size: int | None = None
    sigma: Sigma = _SIGMA
    noise_rank: int | None = None
    distribution: str = "rademacher"
    decorrelate: bool = True

    def __post_init__(self) -> None:
        checks.choice("decorrelate", self.decorrelate, (True, False))
        checks.population(self.population_size, self.chunk_size)
        checks.pairs(self.population_size)
        checks.rank(self.noise_rank)
        checks.choice("distribution", self.distribution, noise.DISTRIBUTIONS)
        super().__post_init__()

    @property
    def _sigma(self) -> Sigma:
        return self.sigma

    @property
    def _spec(self) -> NoiseSpec:
        rank = self.noise_rank and int(self.noise_rank)
        return NoiseSpec(int(self.population_size), True, self.distribution, rank)

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.simulates:
            yield f"`{type(self).__name__}` {NO_EXAMPLES}"

    def _scoring(self, source: Source) -> Scoring[ExampleEvaluator]:
        return source.example_scores(self._spec, self.chunk_size, self.decorrelate)

    def _stepper(self, context: Context[ExampleEvaluator]) -> Stepper:
        return OptimizerStepper(context, self._estimate, divides_by_sigma=True)

    def _estimate(
        self, state: State, evaluator: ExampleEvaluator, key: Key, sigma: Tensor
    ) -> Estimate:
        weights = state.weights
        sizes = zip(_scales(weights, evaluator), weights, strict=True)
        sigmas = [ops.cast(ops.cast(sigma, s.dtype) * s, weight.dtype) for s, weight in sizes]
        candidates = Candidates(weights, sigmas, key, self._spec, evaluator.layout)
        records = [*evaluator.projected, *evaluator.mapped]
        pairs, batch_size = self._spec.directions, ops.shape(evaluator.clean_examples)[1]
        units = sum(_widths(evaluator).values())
        fits = self.decorrelate and regression.applies(units, pairs)
        zeros = (
            list(map(ops.zeros_like, weights)),
            [s.blank_credit() for s in records],
            ops.zeros(()),
            [regression.zeros(batch_size, units, evaluator.clean_examples.shape[0])]
            if fits
            else [],
        )
        scores, (gains, credits, finite, sums) = candidates.scan(
            functools.partial(_chunk_sums, candidates, evaluator, fits), zeros
        )
        slopes = evaluator.separable_slopes(sigmas)
        gradients = [
            s - g / (pairs * size) for s, g, size in zip(slopes, gains, sigmas, strict=True)
        ]

        def on_weights(record: LayerRecord, credit: Tensor) -> list[Tensor]:
            size = sigmas[record.indices[0]]
            scale = -pairs * ops.cast(batch_size, size.dtype) * size
            # Two divisions, because the square of a small sigma could underflow.
            return [gain / scale / size for gain in record.project(ops.cast(credit, size.dtype))]

        stand_ins = {}
        for record, credit in zip(records, credits, strict=True):
            if record in evaluator.mapped:
                stand_ins[record.indices] = on_weights(record, credit)
            else:
                for index, gradient in zip(record.indices, on_weights(record, credit), strict=True):
                    gradients[index] += gradient
        parts = _by_record(regression.own_credit(sums[0], pairs), evaluator) if fits else ()
        fitted = {record.indices: on_weights(record, credit) for record, credit in parts}
        stand_ins |= fitted
        layers = evaluator.inputs(records) if self.decorrelate else []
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
    sizes = scales.of_layers(record.extent() for record in evaluator.records)
    for record, size in zip(evaluator.records, sizes, strict=True):
        unit = size / record.input_norm()
        for index in record.indices:
            units[index] = unit
    widths = {i: weights[i].shape[-1] for record in evaluator.projected for i in record.indices}
    for index, width in widths.items():
        shares[index] = (width / max(widths.values())) ** _WIDTH_POWER
    for index, size in evaluator.layout.quantized:
        shares[index] = size / _SIGMA
    return [share * unit for share, unit in zip(shares, units, strict=True)]


def _widths(evaluator: ExampleEvaluator) -> dict[LayerRecord, int]:
    """Of the projected layers that give an example one row of units, as an Embedding may not."""
    shapes = {record: record.blank_credit().shape for record in evaluator.projected}
    return {record: shape[1] for record, shape in shapes.items() if len(shape) == 2}


def _by_record(credit: Tensor, evaluator: ExampleEvaluator) -> Iterator[tuple[LayerRecord, Tensor]]:
    """Each of those layers' part of a credit of (examples, units, outputs)."""
    widths = _widths(evaluator)
    spans = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    for record, (start, end) in zip(widths, spans, strict=True):
        own = credit[:, start:end]
        outputs = evaluator.reaches[record.indices[0]]
        yield record, sum((own[..., place] for place in outputs), ops.zeros_like(own[..., 0]))


def _chunk_sums(
    candidates: Candidates, evaluator: ExampleEvaluator, fits: bool, chunk: Chunk
) -> tuple[Tensor, Tree]:
    """One chunk's scores, and its part of the sums over pairs."""
    trials = chunk.map(functools.partial(evaluator.trial, candidates))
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

    projected = {index for record in evaluator.projected for index in record.indices}
    gains = []
    for index, drawn in enumerate(chunk.directions):
        coefficients = shared_gain if index in projected else mean_gain[evaluator.reaches[index]]
        weight = candidates.weights[index]
        gains.append(
            ops.zeros_like(weight) if coefficients is None else drawn.weighted_sum(coefficients)
        )
    credits = []
    for record, movement in zip(
        [*evaluator.projected, *evaluator.mapped], trials.movements, strict=True
    ):
        own = gain[evaluator.reaches[record.indices[0]]]
        widened = ops.expand_dims(own, tuple(range(2, ops.ndim(movement))))
        credits.append(ops.sum(ops.cast(widened, movement.dtype) * movement, 0))
    finite = ops.any(ops.logical_and(ops.isfinite(examples), chunk.live[:, None, None]))
    sums = []
    if fits:
        movements = dict(zip(evaluator.projected, trials.movements, strict=False))
        moved = [ops.cast(movements[record], by_output.dtype) for record in _widths(evaluator)]
        live = ops.where(chunk.live[:, None, None], ops.concatenate(moved, -1), 0.0)
        sums.append(regression.sums(live, by_output))
    return scores, (gains, credits, ops.cast(finite, keras.config.floatx()), sums)
