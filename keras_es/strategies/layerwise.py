"""Perturbs one layer at a time, and each example apart."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import cast

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree, checks, trees
from keras_es.core.compat import get_keras_mask, set_keras_mask
from keras_es.core.trees import finite_part
from keras_es.decorrelation import AVERAGED_SHARE, ROWS, LayerInputs
from keras_es.graph.analysis import MIXED, NO_ROWS, Analysis
from keras_es.graph.network import merged
from keras_es.graph.records import LayerRecord, Reach, Seen
from keras_es.graph.trials import rule_holds
from keras_es.rules.base import WeightRule
from keras_es.rules.cells import CellRule
from keras_es.rules.normalization import BatchNormalizationRule
from keras_es.rules.pooling import Followers
from keras_es.sampling import noise, scales
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sampling.shaping import mirrored_gains, orthogonal_signs, slopes_along
from keras_es.sources import Request, Source, planning
from keras_es.sources.passes import BatchPass, ExampleScores
from keras_es.strategies.base import (
    NO_RULE,
    PROBE_SIGMA,
    BaseStrategy,
    Estimate,
    Estimator,
    ProbedGradients,
    Sigma,
    SlopeEstimator,
    needing_examples,
    with_probes,
)
from keras_es.strategies.stages import Stage, noise_shape, plan_stages, resample

_MOST_PROBES = 2**12

# On a CPU, a network with more layers to probe takes far longer to trace than to run. Its probes
# then run one after the other, which needs the least tracing.
_MANY_LAYERS = 24
# A kernel's noise moves every place in a feature map, so each may move less than a unit does.
_KERNEL_SHARE = 0.2

_PROBE_STREAM, _REST_STREAM, _SHARED_STREAM, _ROW_STREAM = range(4)


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True, kw_only=True)
class Layerwise(BaseStrategy):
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

    For a score of the whole batch, each example's share is first found by probing the last units.

    ```python
    strategy = keras_es.strategies.Layerwise(sigma=0.5)
    model = keras_es.ESModel(network, strategy)
    model.compile("adam", "mse")
    ```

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

    _default_sigma = PROBE_SIGMA

    def __post_init__(self) -> None:
        if self.probes is not None:
            checks.integer("probes", self.probes, minimum=1, maximum=_MOST_PROBES)
        checks.choice("decorrelate", self.decorrelate, (True, False))
        super().__post_init__()

    @property
    def _given_sigma(self) -> Sigma | None:
        return self.sigma

    def _conflicts(self, request: Request) -> Iterator[str]:
        return needing_examples(self, request)

    def _build(self, source: Source) -> Estimator:
        return _Layerwise(self, source)


class _Layerwise(SlopeEstimator):
    """Finds each example's slopes by probing the layers, a stage at a time, from the last."""

    def __init__(self, strategy: Layerwise, source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        source, analysis, compiled = self.source, self.source.analysis, source.compiled
        reaches = source.score_examples()
        records = _probed_layers(analysis, source.tokens)
        self.layers = [record.info for record in records]
        probed = {index for record in records for index in record.indices}
        self._rest = sorted(set(range(len(reaches))) - probed)  # these are perturbed whole
        start = min((analysis.first_read.get(index, math.inf) for index in self._rest), default=0)
        self._before_rest = sum(analysis.start_of(record.rule) < start for record in records)
        self._spec = ProbedGradients.spec(strategy.probes)
        size = source.footprint(self._spec, strategy.decorrelate, self._rest)
        self._settle_layout(size, self._spec, None)
        self._settle_decorrelation((i.rule for i in self.layers if not i.on_weights), reaches)

        self._is_deep = len(records) > _MANY_LAYERS and not backend.on_accelerator()
        fuses = planning.may_fuse(source, self.layout) and not self._is_deep
        fuses = fuses and planning.can_fuse_stages(compiled, source.problem, source.batch)
        self.stages = plan_stages(analysis, records, strategy.probes, fuses)
        limit = source.request.memory_budget
        fit = not limit or all(
            stage.probes <= size.directions_within(limit) for stage in self.stages
        )
        is_looped = compiled.run_eagerly or self._is_deep or not fit
        self._map = backend.map_rows if is_looped else backend.vectorized_map
        # The last layer tells each example's importance, if all of the score passes through it. A
        # chosen few would have other statistics than the batch, and exact probes gain nothing.
        self.resamples = (
            ops.is_tensor(analysis.predictions)
            and any(stage.blur for stage in self.stages[:-1])
            and not (source.is_stateful or any(record.has_statistics for record in records))
            and not analysis.trials.couples_examples()
        )

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        examples = ExampleScores(clean, sigma)
        sigma = self.sigma_within(sigma)
        gradients = ProbedGradients(clean, key, sigma, self._spec, self.layout)
        trials, harms, stand_ins, statistics = [], [ops.zeros((3,))], {}, dict[int, Tensor]()
        probed, shares, probes = examples, ops.ones(()), noise.fold_in(key, _PROBE_STREAM)
        for stage in reversed(self.stages):
            run = functools.partial(self._slopes, stage, probed, probes, sigma, shares, statistics)
            slopes, scores, statistics = backend.fused(run) if stage.fused else run()
            for place, own in slopes.items():
                record = probed.of.records[place]
                gradients.add(record.indices, _to_weights(record, own))
                if isinstance(record.rule, CellRule):
                    stand_ins[record.indices] = record.to_weights(
                        record.rule.filtered(own, record.notes)
                    )
            trials.append(scores * shares)
            harms.append(ops.mean(harm_sums(scores * shares, probed.clean * shares), 0))
            if self.resamples and probed is examples:
                importance = ops.norm(mirrored_gains(scores, examples.clean), axis=0)
                rows, shares = resample(importance, noise.fold_in(key, _ROW_STREAM))
                probed, scale = _on_rows(examples, rows)
                shares *= scale
        if self._rest:
            replays = merged(
                record.rerun(z=record.z) for record in clean.records[: self._before_rest]
            )
            means = gradients.add_whole(
                self._rest,
                _REST_STREAM,
                lambda w: ops.sum(examples.under(replays, w), 0),
                examples.clean,
            )
            trials.append(means[..., None] + ops.zeros_like(examples.clean))
        gradients.add_penalties(_SHARED_STREAM)
        inputs = [
            LayerInputs(
                r.indices, r.some_inputs(ROWS), own, averaged=AVERAGED_SHARE if own else 0.0
            )
            for r in clean.records
            if r.indices in self.decorrelated
            for own in [stand_ins.get(r.indices, ())]
        ]
        estimate = Estimate(
            gradients.parts,
            ops.concatenate([ops.ravel(examples.means(scores)) for scores in trials]),
            ops.any(ops.stack([ops.any(ops.isfinite(scores)) for scores in trials])),
            passes=ops.cast(sum(map(ops.size, trials)) // ops.size(examples.clean), "uint32"),
            inputs=inputs,
            harm=judge_harm(ops.stack(harms)),
        )
        return with_probes(estimate, examples)

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        for number, stage in enumerate(self.stages, 1):
            for info in (self.layers[place] for place in stage.layers):
                if info.layer is layer:
                    where = "weights" if info.on_weights else "units"
                    text = f"stage {number}, {stage.probes} probe(s) per example on its {where}"
                    return (
                        text
                        if info.reach is Reach.ALL
                        else f"{text}, credited per {info.reach.value}"
                    )
        reason = self.obstacles.get(layer, NO_RULE)
        return f"in the whole-variable stage: it cannot be probed, since {reason}"

    def _slopes(
        self,
        stage: Stage,
        examples: ExampleScores,
        key: Key,
        sigma: Tensor,
        shares: Tensor,
        statistics: Mapping[int, Tensor],
    ) -> tuple[dict[int, Tensor], Tensor, dict[int, Tensor]]:
        """The loss's slopes along each layer's noise, the scores, and the next `statistics`.

        A probe's signs are multiplied by each example's own. Probes hold a BatchNorm's statistics,
        and what they would have done through those is put back: `statistics` has the score's
        slopes along the scale and the shift of each BatchNorm that has been probed.
        """
        records, dtype = {place: examples.of.records[place] for place in stage.layers}, sigma.dtype
        signs, sizes, directions, start = _signs(records, key, dtype), {}, {}, 0
        for place, record in records.items():
            dimensions = math.prod(noise_shape(record)[1:])
            columns = ops.arange(dimensions, dtype="int") + ops.cast(start, "int")
            directions[place], start = (
                orthogonal_signs(stage.probes, columns, dtype),
                start + dimensions,
            )
            sizes[place] = sigma * ops.cast(_unit(record), dtype) / math.sqrt(len(records))

        def pair(rows: dict[int, Tensor]) -> Tree:
            moves = {
                p: _movement(records[p], signs[p] * (sizes[p] * row)) for p, row in rows.items()
            }
            parts, shifts = self._mirrored(examples, moves)
            if all(record.info.reach is Reach.ALL for record in records.values()):
                parts = ops.sum(parts, 1, keepdims=True)
            return parts, {place: (both[0] - both[1]) / 2 for place, both in shifts.items()}

        parts, shifts = self._over_probes(pair, directions, self.stages.index(stage))
        scores, statistics, slopes = ops.sum(parts, 2), dict(statistics), {}
        gains = mirrored_gains(scores, examples.clean) * shares
        count = ops.cast(ops.shape(gains)[1], dtype)
        for place in sorted(statistics.keys() & shifts.keys()):
            gains -= _through_statistics(shifts[place], statistics[place])
        for place, record in reversed(records.items()):
            if (reach := record.info.reach) is Reach.ALL:
                along = slopes_along(gains, directions[place])
            else:
                own = reach.gains(mirrored_gains(parts, examples.clean_parts) * shares)
                rows = ops.reshape(directions[place], (stage.probes, ops.shape(own)[2], -1))
                along = (
                    ops.reshape(ops.einsum("pbt,ptu->btu", own, rows), ops.shape(signs[place]))
                    / stage.probes
                )
            credit = signs[place] * (along / (count * sizes[place]))
            slopes[place] = _real(record, -credit, sizes[place])
            if record.has_statistics:
                blur = (
                    stage.blur
                    * ops.mean(ops.square(gains))
                    / (stage.probes * count * sizes[place] ** 2)
                )
                statistics[place] = _shrunk(ops.sum(credit, 0), blur)
                if place in shifts:
                    gains -= _through_statistics(shifts[place], statistics[place])
        return slopes, scores, statistics

    def _over_probes(self, function: Callable[[Tree], Tree], stack: Tree, first: int) -> Tree:
        """The stacked results of `function` on each row. They are dealt out from device `first`."""

        def through(part: range) -> Tree:
            if len(part) == 1:
                result = function(keras.tree.map_structure(lambda rows: rows[part.start], stack))
                return keras.tree.map_structure(lambda row: ops.expand_dims(row, 0), result)
            own = keras.tree.map_structure(lambda rows: rows[part.start : part.stop], stack)
            return self._map(function, own)

        parts = self.layout.devices.deal(keras.tree.flatten(stack)[0].shape[0], through, first)
        return keras.tree.map_structure(lambda *rows: ops.concatenate(rows), *parts)

    def _mirrored(self, examples: ExampleScores, movements: Mapping[int, Tensor]) -> Tree:
        """As `_probed`, with the movements and then against them, stacked."""
        if self._is_deep:  # both sides share one trace

            def side(sign: Tensor) -> Tree:
                return _probed(
                    examples, {p: ops.cast(sign, m.dtype) * m for p, m in movements.items()}
                )

            return backend.map_rows(side, ops.array([1.0, -1.0]))
        sides = (
            _probed(examples, movements),
            _probed(examples, {p: -m for p, m in movements.items()}),
        )
        return keras.tree.map_structure(lambda *both: ops.stack(both), *sides)


def _probed_layers(analysis: Analysis, tokens: int | None) -> list[LayerRecord]:
    """Those that can be perturbed for each example apart, with their records on the first batch."""
    followers, records = analysis.followers(info.rule for info in analysis.single), []
    for info in analysis.layers:
        if not info.is_repeated:
            call, own = analysis.tape.of[info.layer][0], followers.get(info.layer, Followers())
            on_weights = info.rule.is_probed_on_weights(
                math.prod(own.pooled(call.outputs).shape[1:])
            )
            info = info._replace(followers=own, on_weights=on_weights)
        record = analysis.record(
            info._replace(elementwise=not info.on_weights and info.rule.is_elementwise)
        )
        if record.z.shape[0] != analysis.batch.size:
            analysis.obstacles[info.layer] = NO_ROWS
        elif info.on_weights and not rule_holds(info.rule, call, for_probes=True):
            analysis.obstacles[info.layer] = "its probes do not act as its weights do"
        else:
            records.append(record)
    # Dropping a BatchNorm couples the layers before it, so look again until none is dropped.
    while not analysis.trials.stay_apart(records, records):
        kept = [record for record in records if analysis.trials.stay_apart(records, [record])]
        kept = kept if len(kept) < len(records) else []
        analysis.obstacles |= {record.info.layer: MIXED for record in records if record not in kept}
        records = kept
    is_mixed = any(record.has_statistics for record in records)
    on_units = [record for record in records if not record.info.on_weights]
    reaches = analysis.trials.reaches(on_units, None if is_mixed else tokens)
    for record in records:
        record.info = record.info._replace(reach=reaches.get(record.info.layer, Reach.ALL))
    return records


def _probed(examples: ExampleScores, movements: Mapping[int, Tensor]) -> Tree:
    """The parts of each example's score with these layers moved; and its `shares` in statistics."""
    first, records = min(movements), examples.of.records
    seen = {
        p: list[Seen]() for p, record in enumerate(records) if p > first and record.has_statistics
    }
    parts = examples.under(
        merged(
            record.rerun(
                movements.get(place), record.z if place <= first else None, seen.get(place)
            )
            for place, record in enumerate(records)
        )
    )
    rules = {place: cast(BatchNormalizationRule, records[place].rule) for place in seen}
    with examples.of.scope():
        return parts, {
            p: rules[p].shares(rules[p].record(c.inputs), c.mask) for p, (c,) in seen.items()
        }


def _on_rows(examples: ExampleScores, rows: Tensor) -> tuple[ExampleScores, Tensor]:
    """The scores of these examples alone; and what restores their scale."""
    whole, layers = examples.of, [record.info for record in examples.of.records]
    problem, batch = (
        whole.problem._replace(objective=examples.objective, probes=None),
        trees.take(examples.batch, rows),
    )
    chosen = ExampleScores(BatchPass(problem, whole.state, batch, whole.key, layers), 1.0)
    # A mean under a mask or under weights divides by a sum that differs between the batches.
    predictions = trees.take(whole.scored, rows)
    if not examples.probed:
        set_keras_mask(predictions, trees.take(get_keras_mask(whole.scored), rows))
    with whole.scope():
        both = ops.take(examples.clean, rows), ops.sum(chosen.parts(predictions), 0)
    before, after = (ops.sum(ops.abs(finite_part(scores))) for scores in both)
    return chosen, ops.where(after > 0, ops.divide_no_nan(before, after), 1.0)


def _unit(record: LayerRecord) -> Tensor:
    """The size of a layer's noise where sigma is 1."""
    size = scales.of_units(record.extent())
    return _KERNEL_SHARE * size / record.input_norm() if record.info.on_weights else size


def _movement(record: LayerRecord, noise: Tensor) -> Tensor:
    """How far a noise, with one row for each example, moves the record's `target`."""
    if not record.info.on_weights:
        return ops.reshape(noise, noise_shape(record))
    rule = cast(WeightRule, record.rule)
    return rule.example_response(record.x, rule.split(record.x, ops.cast(noise, record.x.dtype)))


def _real(record: LayerRecord, slopes: Tensor, size: Tensor) -> Tensor:
    """Of the slopes along the entries of a noise of that size, those that can be real."""
    if record.info.on_weights:
        return ops.sum(slopes, 0, keepdims=True)
    ends = (record.pooled + ops.cast(step, record.z.dtype) for step in (size, -size))
    return record.unpooled(record.where_active(ops.reshape(slopes, noise_shape(record)), *ends))


def _to_weights(record: LayerRecord, slopes: Tensor) -> list[Tensor]:
    if not record.info.on_weights:
        return record.to_weights(slopes)
    rule = cast(WeightRule, record.rule)
    return rule.for_variables([part[0] for part in rule.split(record.x, slopes)])


def _signs(records: Mapping[int, LayerRecord], key: Key, dtype: str) -> dict[int, Tensor]:
    """Each layer's, as (examples, dimensions). A row of its noise has a stream of its own.

    Layers of one shape are drawn together, since hashing takes many operations to trace.
    """
    groups, signs = collections.defaultdict(list), dict[int, Tensor]()
    for place, record in records.items():
        is_known = all(isinstance(side, int) for side in noise_shape(record))
        groups[noise_shape(record) if is_known else place].append(place)
    for places in groups.values():
        *rows, width = noise_shape(records[places[0]])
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
