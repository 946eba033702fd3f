"""Settles, on the first batch, which layers can credit each example apart.

That needs a layer whose noise an example meets through its own inputs, and whose output reaches
no other example's score. A BatchNorm would carry it there, so the candidates hold the statistics
of the pass without noise.
"""

import math
from typing import NamedTuple

import keras
from keras import ops

from keras_es.graph.analysis import MIXES_EXAMPLES, ROWS_ARE_NOT_EXAMPLES, Analysis
from keras_es.graph.blocks import find_normalizations
from keras_es.graph.records import LayerInfo, LayerRecord, Reach
from keras_es.rules.dense import MatrixRule
from keras_es.rules.normalization import BatchNormalizationRule
from keras_es.rules.pooling import Followers
from keras_es.strategies.per_example.projection import Projection
from keras_es.strategies.per_example.sequences import MOST_POSITIONS, SpanProjection

_Methods = dict[LayerRecord, type[Projection]]


class ProjectionPlan(NamedTuple):
    """Which layers are credited per example.

    Attributes:
        recorded: The layers of which a step needs a record, the held BatchNorms among them.
        methods: The method of each layer that is credited per example.
        norms: For such a layer, the BatchNorm that alone reads its output, if one does.
        last_layer: The layer through whose one row of units all weights reach the predictions.
    """

    recorded: list[LayerInfo]
    methods: dict[keras.Layer, type[Projection]]
    norms: dict[keras.Layer, keras.Layer]
    last_layer: keras.Layer | None


def plan_projections(analysis: Analysis, tokens: int | None) -> ProjectionPlan:
    """`tokens` is how many scores an example has, if it has one for each of its positions."""
    records = _record_eligible_layers(analysis)
    held_norms = [record for record in records if record.has_statistics]
    methods = {}
    for record in records:
        if record in held_norms:
            continue
        method = _choose_method(analysis, record)
        if method:
            methods[record] = method
    methods = _drop_layers_that_mix_examples(analysis, methods, held_norms)

    # A BatchNorm before all those layers carries none of their noise, so it need not be held.
    first_start = min((analysis.start_of(record.rule) for record in methods), default=math.inf)
    if all(analysis.start_of(norm.rule) <= first_start for norm in held_norms):
        records = [record for record in records if record not in held_norms]
        held_norms = []

    norms = _find_batch_norms(analysis, methods, held_norms)
    reaches = analysis.trials.find_reaches(list(methods), None if held_norms else tokens)
    followers = analysis.find_followers(norm.info.rule for norm in norms.values())
    last_layer = _find_last_layer(analysis, methods)

    recorded = []
    for record in records:
        info = record.info
        if methods.get(record) is SpanProjection:
            info = info._replace(reach=reaches.get(info.layer, Reach.ALL))
            if info.reach is Reach.OWN:  # each token's score meets the noise through one row
                methods[record] = Projection
        if record in methods or record in held_norms:
            info = info._replace(
                has_fixed_input=info.has_fixed_input and record not in held_norms,
                followers=followers.get(info.layer, Followers()),
                elementwise=record in held_norms or info.rule.is_elementwise,
            )
        recorded.append(info)
    return ProjectionPlan(
        recorded=recorded,
        methods={record.info.layer: method for record, method in methods.items()},
        norms={record.info.layer: norm.info.layer for record, norm in norms.items()},
        last_layer=last_layer,
    )


def make_unbiased_plan(plan: ProjectionPlan, analysis: Analysis) -> ProjectionPlan:
    """The unbiased plan, in which each candidate takes its own batch statistics.

    The layers before the last BatchNorm are then credited per batch. If the only such layer feeds
    the only BatchNorm directly, `plan` has no bias, and is returned as it is.
    """
    held_norms = [info for info in plan.recorded if _is_batch_norm(info)]
    last_start = max((analysis.start_of(info.rule) for info in held_norms), default=-math.inf)
    earlier_weights = {index for index, time in analysis.first_read.items() if time < last_start}
    # A projection passes its gradient back through the one BatchNorm that reads it, exactly.
    exact_weights: set[int] = set()
    if len(held_norms) == 1:
        for info in plan.recorded:
            if info.layer in plan.norms:
                exact_weights.update(info.rule.indices)
    if earlier_weights <= exact_weights:
        return plan

    recorded = []
    methods = dict(plan.methods)
    for info in plan.recorded:
        if _is_batch_norm(info):
            continue
        if analysis.start_of(info.rule) < last_start:
            info = info._replace(followers=Followers(), elementwise=False, reach=Reach.ALL)
            methods.pop(info.layer, None)
        recorded.append(info)
    last_layer = plan.last_layer if plan.last_layer in methods else None
    return ProjectionPlan(recorded, methods, {}, last_layer)


def _is_batch_norm(info: LayerInfo) -> bool:
    return isinstance(info.rule, BatchNormalizationRule)


def _record_eligible_layers(analysis: Analysis) -> list[LayerRecord]:
    """The layers whose noise can be followed, and the BatchNorms that take batch statistics."""
    records = []
    for info in analysis.layers:
        if _is_batch_norm(info):
            record = analysis.record(info)
            if record.has_statistics:
                records.append(record)
        elif info.rule.has_candidate_response:
            records.append(analysis.record(info))
    return records


def _choose_method(analysis: Analysis, record: LayerRecord) -> type[Projection] | None:
    """The layer's kind of projection; or None, with any reason noted in the analysis."""
    rule = record.rule
    if record.x.shape[0] != analysis.batch.size:
        analysis.obstacles[rule.layer] = ROWS_ARE_NOT_EXAMPLES
        return None
    if rule.can_project(record.x):
        return Projection
    if not isinstance(rule, MatrixRule):
        return None
    if rule.rows(record.x).shape[1] > MOST_POSITIONS:
        analysis.obstacles[rule.layer] = f"an example feeds it over {MOST_POSITIONS} rows"
        return None
    return SpanProjection


def _drop_layers_that_mix_examples(
    analysis: Analysis, methods: _Methods, held_norms: list[LayerRecord]
) -> _Methods:
    """Tries all layers at once, and each by itself only if that fails."""

    def keep_examples_apart(moved: list[LayerRecord]) -> bool:
        return analysis.trials.keeps_examples_apart([*held_norms, *moved], moved)

    if keep_examples_apart(list(methods)):
        return methods
    kept = {}
    for record, method in methods.items():
        if keep_examples_apart([record]):
            kept[record] = method
        else:
            analysis.obstacles[record.info.layer] = MIXES_EXAMPLES
    return kept


def _find_batch_norms(
    analysis: Analysis, methods: _Methods, held_norms: list[LayerRecord]
) -> dict[LayerRecord, LayerRecord]:
    """For each layer whose pre-activation only one BatchNorm without a mask reads, that one."""
    unmasked = []
    for norm in held_norms:
        call = analysis.tape.calls_of[norm.info.layer][0]
        if call.options.get("mask") is None:
            unmasked.append(norm)
    linear = []
    for record, method in methods.items():
        is_plain = method is Projection and record.rule.has_one_matrix
        if not is_plain or record.info.is_repeated:
            continue
        if record.info.layer.activation is keras.activations.linear:
            linear.append(record)
    return find_normalizations(analysis, linear, unmasked)


def _find_last_layer(analysis: Analysis, methods: _Methods) -> keras.Layer | None:
    with_one_row = [record.info.layer for record in methods if ops.ndim(record.z) == 2]
    if not with_one_row:
        return None
    layer = with_one_row[-1]
    call = analysis.tape.calls_of[layer][0]
    if call.outputs is analysis.predictions or analysis.trials.all_weights_act_through(call):
        return layer
    return None
