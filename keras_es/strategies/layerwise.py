"""Perturbs one layer at a time, and each example apart."""

import collections
import dataclasses
import math
import operator
from collections.abc import Iterator, Mapping

import keras
import numpy as np
from keras import ops
from scipy.linalg import hadamard

from keras_es.assembly.refusals import NO_EXAMPLES
from keras_es.assembly.request import Request
from keras_es.assembly.source import Scoring, Source
from keras_es.assembly.strategy import BaseStrategy, Sigma
from keras_es.backends import backend
from keras_es.core import checks, harm, momentum, noise
from keras_es.core.protocols import Context, Estimate, Stepper
from keras_es.core.resampling import resample
from keras_es.core.shaping import mirrored_gains
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Key, State, Tensor, Tree
from keras_es.evaluators import whole
from keras_es.evaluators.probes import ProbeEvaluator, Stage
from keras_es.network.perturbations import Perturbation
from keras_es.network.tokens import Reach

_MOST_PROBES = 2**12
_PROBE_STREAM, _REST_STREAM, _SHARED_STREAM, _ROW_STREAM = range(4)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layerwise(BaseStrategy[ProbeEvaluator]):
    """A strategy for convolutions and deep networks. It has no population of models.

    A probe perturbs one layer, differently for each example, and reruns only what follows it. A
    stage is a group of consecutive layers that are probed together. Take P mirrored probes
    `+-s * eps_pi`, where `s` is sigma times the layer's own scale, and B examples. With `d_pi` half
    the difference in example i's loss, its credit is `c_i = sum_p d_pi * eps_pi / (P B s)`.

    - For Dense, EinsumDense, Embedding and the cells of RNNs, `eps` is on the units, and the
      estimate is `sum_i x_i^T c_i`. That is node perturbation. A layer that is called many times
      gets other noise in each call.
    - For normalisations, `eps` is on the weights, and the estimate is `sum_i c_i`.
    - A convolution takes either form, by the sizes of its feature map and its kernel.
    - All other variables are perturbed whole, in a stage of their own.

    For a score of the whole batch, each example's share is first found by perturbing the outputs.

    Args:
        probes: The number of mirrored probes in each stage. Defaults to `None`: a fixed rule gives
            more to the stages that are cheap to rerun.
        sigma: How far a probe moves a unit's pre-activation: a number, or a Keras
            `LearningRateSchedule` over steps. Defaults to `None`, which means `0.1`, adapted to
            the scores. Step activations, such as `sign`, learn faster with `0.5`.
        decorrelate: Whether the optimizer gets each estimate on units damped along the main
            directions of that layer's input, which speeds learning. It does not act under SGD,
            with penalties, or on `estimate_gradient`. Defaults to `True`.
    """

    probes: int | None = None
    sigma: Sigma | None = None
    decorrelate: bool = True

    def __post_init__(self) -> None:
        if self.probes is not None:
            checks.integer("probes", self.probes, minimum=1, maximum=_MOST_PROBES)
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    @property
    def _sigma(self) -> Sigma:
        return whole.SIGMA if self.sigma is None else self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        if request.simulates:
            yield f"`{type(self).__name__}` {NO_EXAMPLES}"

    def _scoring(self, source: Source) -> Scoring[ProbeEvaluator]:
        return source.probe_scores(whole.noise_spec(self.probes), self.probes, self.decorrelate)

    def _stepper(self, context: Context[ProbeEvaluator]) -> Stepper:
        return OptimizerStepper(context, self._estimate, divides_by_sigma=True)

    def _estimate(
        self, state: State, evaluator: ProbeEvaluator, key: Key, sigma: Tensor
    ) -> Estimate:
        evaluator.score_examples(self._narrowing(sigma))
        weights, spec = state.weights, whole.noise_spec(self.probes)
        variables = whole.WholeVariables(
            weights, evaluator.variable_sizes(), sigma, key, spec, evaluator.plan.layout
        )
        gradients, trials = evaluator.separable_slopes(variables.sigmas), []

        def add(slopes: Mapping[int, Tensor], scores: Tensor, shares: Tensor = 1.0) -> None:
            trials.append(ops.reshape(scores * shares, (math.prod(scores.shape[:-1]), -1)))
            for index, slope in slopes.items():
                gradients[index] -= ops.cast(slope, gradients[index].dtype)

        statistics: dict[int, Tensor] = {}
        harms = [ops.zeros((3,))]
        stand_ins: dict[tuple[int, ...], list[Tensor]] = {}
        probed, shares, probes = evaluator, ops.ones(()), noise.fold_in(key, _PROBE_STREAM)
        for stage in reversed(evaluator.plan.stages):
            credits, scores = _stage_credits(probed, stage, probes, sigma, shares, statistics)
            slopes: dict[int, Tensor] = {}
            for record, credit in credits.items():
                slopes.update(zip(record.indices, record.to_weights(credit), strict=True))
                if record.notes is not None:
                    steadier = record.adapter.filtered(-credit, record.notes)
                    stand_ins[record.indices] = record.to_weights(steadier)
            add(slopes, scores, shares)
            harms.append(ops.mean(harm.sums(scores * shares, probed.clean_examples * shares), 0))
            if evaluator.plan.resamples and probed is evaluator:
                importance = ops.norm(mirrored_gains(scores, evaluator.clean_examples), axis=0)
                rows, shares = resample(importance, noise.fold_in(key, _ROW_STREAM))
                probed, scale = evaluator.on_rows(rows)
                shares *= scale
        if rest := evaluator.plan.rest:
            clean = evaluator.clean_examples
            add(*variables.slopes(rest, _REST_STREAM, evaluator.examples_with, clean))
        means = ops.concatenate([ops.mean(scores, 1) for scores in trials])
        informed = ops.any(ops.stack([ops.any(ops.isfinite(scores)) for scores in trials]))
        passes = sum(map(ops.size, trials)) // ops.size(evaluator.clean_examples)
        if (shared := evaluator.clean_shared) is not None:
            add(
                *variables.slopes(
                    range(len(weights)), _SHARED_STREAM, evaluator.shared_with, shared
                )
            )
        on_units = (record for record in evaluator.records if not record.on_weights)
        inputs = [
            layer._replace(stand_in=stand_ins[layer.indices], averaged=momentum.AVERAGED_SHARE)
            if layer.indices in stand_ins
            else layer
            for layer in (evaluator.inputs(on_units) if self.decorrelate else [])
        ]
        return Estimate(
            gradients,
            means,
            informed,
            passes=ops.cast(passes, "uint32"),
            inputs=inputs,
            harm=harm.judged(ops.stack(harms)).joined(evaluator.harm),
            has_slopes=evaluator.has_slopes,
        )


def _stage_credits(
    evaluator: ProbeEvaluator,
    stage: Stage,
    key: Key,
    sigma: Tensor,
    shares: Tensor,
    statistics: dict[int, Tensor],
) -> tuple[dict[Perturbation, Tensor], Tensor]:
    """The score's slopes along each layer's noise, and its probes' scores."""
    run = backend.fused if stage.fused else operator.call
    credits, scores, found = run(
        lambda: _probe_stage(evaluator, stage, key, sigma, shares, dict(statistics))
    )
    statistics.update(found)
    return {evaluator.records[place]: credit for place, credit in credits.items()}, scores


def _probe_stage(
    evaluator: ProbeEvaluator,
    stage: Stage,
    key: Key,
    sigma: Tensor,
    shares: Tensor,
    statistics: dict[int, Tensor],
) -> tuple[dict[int, Tensor], Tensor, dict[int, Tensor]]:
    """Each layer's credit, the probes' scores, and `statistics` with those of this stage.

    `statistics` holds the score's slopes along those of each BatchNorm that has been probed.

    Probe p of example i is that example's own signs, times row p of a Hadamard matrix. So probes
    are orthogonal, and a layer with no more units than probes gets no noise from its other units.
    """
    records = {place: evaluator.records[place] for place in stage.layers}
    dtype, order = keras.config.floatx(), 1 << (stage.probes - 1).bit_length()
    matrix = ops.array(hadamard(order)[: stage.probes], dtype)
    signs, sizes, patterns, start = _signs(records, key, dtype), {}, {}, 0
    for place, record in records.items():
        dimensions = math.prod(record.noise_shape[1:])
        columns = (ops.arange(dimensions, dtype="int") + ops.cast(start, "int")) % order
        patterns[place] = ops.take(matrix, columns, axis=1)
        sizes[place] = sigma * ops.cast(record.unit(), dtype) / math.sqrt(len(records))
        start += dimensions

    reaches = {place: evaluator.plan.layers[place].reach for place in records}
    by_token = any(reach is not Reach.ALL for reach in reaches.values())

    def probe(pattern: dict[int, Tensor]) -> Tree:
        noises = {place: signs[place] * (sizes[place] * row) for place, row in pattern.items()}
        moves = {place: records[place].movement(e) for place, e in noises.items()}
        parts, notes = evaluator.mirrored(moves)
        return parts if by_token else ops.sum(parts, 1, keepdims=True), {
            place: (note[0] - note[1]) / 2 for place, note in notes.items()
        }

    parts, shifts = evaluator.over_probes(probe, patterns, evaluator.plan.stages.index(stage))
    scores = ops.sum(parts, 2)
    gains = mirrored_gains(scores, evaluator.clean_examples) * shares
    count = stage.probes * ops.cast(ops.shape(gains)[1], dtype)
    for place in sorted(statistics.keys() & shifts.keys()):
        gains -= _through_statistics(shifts[place], statistics[place])
    credits = {}
    for place, record in reversed(records.items()):
        if reaches[place] is Reach.ALL:
            sums = ops.matmul(ops.transpose(gains), patterns[place])
        else:
            own = reaches[place].gains(mirrored_gains(parts, evaluator.clean_parts) * shares)
            pattern = ops.reshape(patterns[place], (stage.probes, ops.shape(own)[2], -1))
            sums = ops.reshape(ops.einsum("pbt,ptu->btu", own, pattern), ops.shape(signs[place]))
        credit = signs[place] * (sums / (count * sizes[place]))
        credits[place] = record.active_credit(credit, sizes[place])
        if record.has_statistics:
            blur = stage.blur * ops.mean(ops.square(gains)) / (count * sizes[place] ** 2)
            statistics[place] = record.statistics_slopes(_shrunk(ops.sum(credit, 0), blur))
            if place in shifts:
                gains -= _through_statistics(shifts[place], statistics[place])
    return credits, scores, statistics


def _signs(records: Mapping[int, Perturbation], key: Key, dtype: str) -> dict[int, Tensor]:
    """Each layer's, as (examples, dimensions). A row of its noise has a stream of its own.

    Layers of one shape are drawn together, since hashing takes many operations to trace.
    """
    groups, signs = collections.defaultdict(list), dict[int, Tensor]()
    for place, record in records.items():
        is_known = all(isinstance(side, int) for side in record.noise_shape)
        groups[record.noise_shape if is_known else place].append(place)
    for places in groups.values():
        *rows, width = records[places[0]].noise_shape
        keys = noise.fold_in(key, np.array(places, "uint32")[:, None])
        keys = noise.fold_in(keys, ops.arange(math.prod(rows), dtype="int"))
        drawn = noise.draw(Key(*map(ops.ravel, keys)), [(width,)], "rademacher")[0]
        drawn = ops.cast(ops.reshape(drawn, (len(places), rows[0], -1)), dtype)
        signs.update(zip(places, ops.unstack(drawn, len(places)), strict=True))
    return signs


def _through_statistics(shifts: Tensor, slopes: Tensor) -> Tensor:
    """What each example's probe would have cost the batch, by shifting a BatchNorm's statistics."""
    cost = ops.sum(ops.cast(shifts, slopes.dtype) * slopes, -1)
    return ops.where(ops.isfinite(cost), cost, 0.0)


def _shrunk(slopes: Tensor, variance: Tensor) -> Tensor:
    """Zero where the slopes are mostly noise, which would spread to every layer before them."""
    ratio = ops.divide_no_nan(variance, ops.mean(ops.square(slopes)))
    return slopes * ops.maximum(1 - ops.square(2 * ratio), 0.0)
