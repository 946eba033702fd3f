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
from keras_es.core import checks, harm, noise, regression, scales
from keras_es.core.candidates import Candidates, Chunk, NoiseSpec
from keras_es.core.protocols import Context, Estimate, Stepper
from keras_es.core.settings import Default, DefaultCount
from keras_es.core.shaping import demote_non_finite, mirrored_gains
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.trees import finite_part
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.evaluators.candidates import ExampleEvaluator
from keras_es.network.credits import Credit
from keras_es.network.tokens import Reach

# Each layer's noise blurs the estimates of all the others, so most get only a share of sigma. A
# narrow layer has few units to search: its share is a power of its width over the widest's.
_WIDTH_POWER = 1 / 3
# A variable that is not projected gains less from its noise than the others lose.
_UNPROJECTED_SHARE = 0.3
# The last layer is fitted to the movement that all layers cause, so it needs little of its own.
_LAST_SHARE = 0.4
# A cell meets the same noise at every time step, and its state adds the effects up.
_RECURRENT_SHARE = 0.1
_SIGMA, _POPULATION = Default(0.3), DefaultCount(128)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class PerExampleES(BaseStrategy[ExampleEvaluator]):
    """The candidates of `OpenES`, but far more is learnt from each of them.

    Example i, with input `x_i` to a Dense layer, meets that layer's noise `E` only through
    `x_i E`, so it is credited with that part alone. With P mirrored pairs, B examples and `d_pi`
    half the difference in example i's loss across pair p, the layer's estimate is

        1 / (P B) * sum_i x_i^T [sum_p d_pi * x_i E_p] / (sigma_layer * |x_i|^2)

    A layer that an example meets at many positions, as on a sequence, in attention or in an RNN,
    is credited with the noise within the span of those inputs. A narrow last layer is fitted by
    least squares; where the pairs are too few for that, its units are moved one at a time. Every
    other variable gets `1 / (P sigma_layer) * sum_p mean_i(d_pi) * E_p`. For a score of the whole
    batch, each example's share is first found by perturbing the outputs.

    Where decorrelation acts, two more things happen. A convolution is credited per example too,
    with each patch of its input in the place of `x_i`. That learns faster, but is exact only where
    the patches are orthogonal. And in a network with fewer units than there are pairs, a least
    squares fit tells each unit's effect from those of the others.

    Args:
        population_size: The number of candidates in a step; even. Where none is given, it is
            `128`, or as few as `32` for a network with convolutions on a CPU, and `16` for one
            with over 2**23 weights.
        sigma: How far the noise moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. A layer's weights get a share of this, divided by
            the norm of the layer's input. Defaults to `0.3`, which is adapted to the scores.
        noise_rank: If set, the noise on Dense kernels has this rank, which is much faster for
            wide layers. Defaults to `None`, full rank.
        distribution: `"rademacher"` (the default: +1 or -1) or `"gaussian"`.
        decorrelate: Whether the optimizer gets each estimate on units damped along the main
            directions of that layer's input, which speeds learning. It does not act under SGD,
            with penalties, or on `estimate_gradient`. Defaults to `True`.
        chunk_size: The most candidates that are scored at once. It changes the result by rounding
            only. Defaults to `None`, a fixed rule on the network and the batch.
    """

    population_size: int = _POPULATION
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
        evaluator.score_examples(self._narrowing(sigma))
        weights, pairs, widths = state.weights, self._spec.directions, _widths(evaluator)
        units, batch_size = sum(widths.values()), ops.shape(evaluator.clean_parts)[1]
        last = evaluator.last
        last = last if last and widths[last] <= regression.MOST_OUTPUTS else None
        fitted_last = last if last and regression.applies_to_outputs(widths[last], pairs) else None
        fits = self.decorrelate and regression.applies(units, pairs) and list(widths) != [last]
        sizes = zip(_scales(weights, evaluator, last), weights, strict=True)
        sigmas = [ops.cast(ops.cast(sigma, s.dtype) * s, weight.dtype) for s, weight in sizes]
        candidates = Candidates(weights, sigmas, key, self._spec, evaluator.layout)
        outputs = 1 if evaluator.by_token else evaluator.clean_parts.shape[0]
        zeros = (
            list(map(ops.zeros_like, weights)),
            [credit.blank() for credit in evaluator.credits],
            ops.zeros(()),
            ops.zeros((1, 3)),
            [regression.zeros(batch_size, units, outputs)] if fits else [],
        )
        if fitted_last:
            zeros[-1].append(regression.zeros(batch_size, widths[fitted_last], 1))
        scores, (gains, totals, finite, harms, sums) = candidates.scan(
            functools.partial(_chunk_sums, candidates, evaluator, fits, fitted_last), zeros
        )
        slopes = evaluator.separable_slopes(sigmas)
        gradients = [
            s - g / (pairs * size) for s, g, size in zip(slopes, gains, sigmas, strict=True)
        ]

        def scaled(credit: Credit, parts: list[Tensor]) -> list[Tensor]:
            size = sigmas[credit.indices[0]]
            scale = -pairs * ops.cast(batch_size, size.dtype) * size
            # Two divisions, because the square of a small sigma could underflow.
            return [part / scale / size for part in parts]

        stand_ins = {}
        for credit, total in zip(evaluator.credits, totals, strict=True):
            own = scaled(credit, credit.estimate(total)) if credit.is_exact else []
            if credit is last:
                if fitted_last:
                    along = regression.fitted_slopes(sums[-1])[..., 0]
                else:
                    unit = ops.cast(scales.of_units(credit.record.extent()), sigma.dtype)
                    along = evaluator.probed_slopes(credit.record, sigma * unit)
                along /= -ops.cast(batch_size, along.dtype)
                own = credit.record.adapter.to_weights(
                    credit.record.x, ops.cast(along, total.dtype)
                )
            for index, gradient in zip(credit.indices, own, strict=False):
                gradients[index] += gradient
            stand_ins[credit.indices] = scaled(credit, credit.stand_in(total))
        parts = _by_credit(regression.own_credit(sums[0], pairs), evaluator) if fits else ()
        fitted = {
            credit.indices: scaled(
                credit, credit.estimate(ops.cast(part, sigmas[credit.indices[0]].dtype))
            )
            for credit, part in parts
            if credit is not last
        }
        stand_ins |= fitted
        layers = evaluator.inputs(credit.record for credit in evaluator.credits)
        averaged = {credit.indices: credit.averaged for credit in evaluator.credits}
        inputs = [
            layer._replace(
                stand_in=stand_ins[layer.indices],
                fitted=layer.indices in fitted or bool(last and layer.indices == last.indices),
                averaged=averaged[layer.indices],
            )
            for layer in (layers if self.decorrelate else [])
        ]
        return Estimate(
            gradients,
            ops.ravel(scores),
            finite > 0,
            inputs=inputs,
            harm=harm.judged(harms).joined(evaluator.harm),
            has_slopes=evaluator.has_slopes,
        )


def _scales(
    weights: list[Tensor], evaluator: ExampleEvaluator, last: Credit | None
) -> list[Tensor]:
    """Each variable's sigma, over the strategy's: a share of 1/|x|, or else of its own size."""
    units = evaluator.variable_sizes()
    shares = [_UNPROJECTED_SHARE] * len(weights)
    sizes = scales.of_layers(record.extent() for record in evaluator.sized)
    for record, size in zip(evaluator.sized, sizes, strict=True):
        unit = size / record.input_norm()
        for index in record.indices:
            units[index] = unit
    exact = [credit for credit in evaluator.credits if credit.is_exact]
    widths = {index: credit.blank().shape[-1] for credit in exact for index in credit.indices}
    for index, width in widths.items():
        shares[index] = (width / max(widths.values())) ** _WIDTH_POWER
    for index in last.indices if last and len(last.indices) < len(weights) else ():
        shares[index] *= _LAST_SHARE
    if any(credit.record.notes is not None for credit in evaluator.credits):
        shares = [_RECURRENT_SHARE * share for share in shares]
    for index, size in evaluator.layout.quantized:
        shares[index] = size / _SIGMA
    return [share * unit for share, unit in zip(shares, units, strict=True)]


def _widths(evaluator: ExampleEvaluator) -> dict[Credit, int]:
    """Of the exact credits that give an example one row of units, as a sequence does not."""
    shapes = {credit: credit.blank().shape for credit in evaluator.credits if credit.is_exact}
    return {credit: shape[1] for credit, shape in shapes.items() if len(shape) == 2}


def _by_credit(total: Tensor, evaluator: ExampleEvaluator) -> Iterator[tuple[Credit, Tensor]]:
    """Each of those layers' part of a sum of (examples, units, outputs)."""
    widths = _widths(evaluator)
    spans = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    for credit, (start, end) in zip(widths, spans, strict=True):
        own = total[:, start:end]
        outputs = evaluator.reaches[credit.indices[0]]
        yield credit, sum((own[..., place] for place in outputs), ops.zeros_like(own[..., 0]))


def _chunk_sums(
    candidates: Candidates,
    evaluator: ExampleEvaluator,
    fits: bool,
    last: Credit | None,
    chunk: Chunk,
) -> tuple[Tensor, Tree]:
    """One chunk's scores, and its part of the sums over pairs."""
    trials = chunk.map(functools.partial(evaluator.trial, candidates, last))
    by_part = mirrored_gains(trials.parts, evaluator.clean_parts)
    by_part = ops.where(chunk.live[:, None, None], by_part, 0.0)
    by_output = ops.sum(by_part, 1, keepdims=True) if evaluator.by_token else by_part
    # A weight is credited with the outputs that it reaches: the others would only add noise.
    gain = {
        outputs: sum((by_output[:, place] for place in outputs), ops.zeros_like(by_output[:, 0]))
        for outputs in set(evaluator.reaches)
    }
    mean_gain = {outputs: ops.mean(part, -1) for outputs, part in gain.items()}

    examples = ops.sum(trials.parts, 2)
    scores, shared_gain = ops.mean(examples, -1), None
    for terms in trials.shared:
        shared = demote_non_finite(terms, axis=1)
        shared_gain = ops.where(chunk.live, (shared[:, 0] - shared[:, 1]) / 2, 0.0)
        scores += terms
        mean_gain = {outputs: part + shared_gain for outputs, part in mean_gain.items()}

    projected = {i for credit in evaluator.credits if credit.is_exact for i in credit.indices}
    gains = []
    for index, drawn in enumerate(chunk.directions):
        coefficients = shared_gain if index in projected else mean_gain[evaluator.reaches[index]]
        weight = candidates.weights[index]
        gains.append(
            ops.zeros_like(weight) if coefficients is None else drawn.weighted_sum(coefficients)
        )
    totals = []
    for credit, movement in zip(evaluator.credits, trials.movements, strict=True):
        own = gain[evaluator.reaches[credit.indices[0]]]
        if credit.reach is not Reach.ALL:
            own = credit.reach.gains(by_part)
        widened = ops.expand_dims(own, tuple(range(ops.ndim(own), ops.ndim(movement))))
        totals.append(ops.sum(ops.cast(widened, movement.dtype) * movement, 0))
    finite = ops.any(ops.logical_and(ops.isfinite(examples), chunk.live[:, None, None]))
    sums = []
    if fits:
        movements = dict(zip(evaluator.credits, trials.movements, strict=True))
        moved = [ops.cast(movements[credit], by_output.dtype) for credit in _widths(evaluator)]
        live = ops.where(chunk.live[:, None, None], ops.concatenate(moved, -1), 0.0)
        sums.append(regression.sums(live, by_output))
    for moved in trials.outputs:
        live = ops.where(chunk.live[:, None, None], finite_part(moved), 0.0)
        sums.append(regression.sums(live, ops.sum(by_output, 1, keepdims=True)))
    harms = ops.where(chunk.live[:, None], harm.sums(examples, evaluator.clean_examples), 0.0)
    harms = ops.sum(harms, 0, keepdims=True)
    return scores, (gains, totals, ops.cast(finite, keras.config.floatx()), harms, sums)
