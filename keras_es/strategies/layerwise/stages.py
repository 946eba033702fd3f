"""Settles, on the first batch, which layers `Layerwise` probes, in which groups, and how often."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.graph.analysis import MIXES_EXAMPLES, ROWS_ARE_NOT_EXAMPLES, Analysis
from keras_es.graph.records import LayerRecord, Reach
from keras_es.graph.tape import Call
from keras_es.graph.trials import rule_holds
from keras_es.rules.conv import convolves
from keras_es.rules.pooling import Followers
from keras_es.sampling.probing import next_power_of_two
from keras_es.strategies.layerwise.layer_noise import noise_shape

# Each stage traces and runs all that follows it, so the layers of a deep network share stages.
_MAX_STAGES = 6

_MAX_PROBES = 32  # more were not worth their time, unless they leave next to no noise
_MAX_EXACT_PROBES = 128
_FEW_UNITS = 16  # a stage with no more than these gets the probes that make it exact
_BUDGET_IN_PASSES = 12.0  # what all probes may cost together, in forward passes of Dense layers
_KERNEL_VARIANCE = 1 / 8  # of a kernel's noise: patches vary along few of its directions

# Work is counted in numbers moved. A processor does about this many multiplications of a matrix
# product while it moves one number.
_PRODUCTS_PER_NUMBER = 24
# The work that a step, and a probe, cost for each example whatever their size.
_STEP_OVERHEAD = 4000
_PROBE_OVERHEAD = 200
_CONVOLUTION_COST = 2  # of a stage that reruns a convolution, over its counted work


class Stage(NamedTuple):
    """Consecutive layers that are probed together."""

    layers: range  # their indices among the probed layers
    probes: int  # the number of mirrored pairs
    noise_share: float  # of an estimate's noise, the share that orthogonal probes leave
    fused: bool  # whether XLA compiles it by itself, within a step that XLA does not compile


class _LayerCost(NamedTuple):
    """What it takes to probe one layer, for one example."""

    dimensions: int  # of the noise
    weights: int  # the number that learn from the probes
    variance: float  # that the noise gives each weight
    work: float  # of one mirrored probe
    precedes_convolution: bool


def find_probed_layers(analysis: Analysis, tokens: int | None) -> list[LayerRecord]:
    """The records, on the first batch, of the layers that can be perturbed for each example apart.

    Why another layer with a rule cannot is noted in `analysis.obstacles`.
    """
    records = _drop_coupled_layers(analysis, _record_layers(analysis))

    if any(record.has_statistics for record in records):
        tokens = None  # a batch's statistics mix all tokens
    on_units = [record for record in records if not record.info.on_weights]
    reaches = analysis.trials.find_reaches(on_units, tokens)
    for record in records:
        record.info = record.info._replace(reach=reaches.get(record.info.layer, Reach.ALL))
    return records


def _record_layers(analysis: Analysis) -> list[LayerRecord]:
    """Chooses noise on units or on weights for each layer. Leaves out those that take neither."""
    followers_by_layer = analysis.find_followers(info.rule for info in analysis.single)
    records = []
    for info in analysis.layers:
        if not info.is_repeated:
            call = analysis.tape.calls_of[info.layer][0]
            followers = followers_by_layer.get(info.layer, Followers())
            units = math.prod(followers.pooled(call.outputs).shape[1:])
            on_weights = info.rule.is_probed_on_weights(units)
            info = info._replace(followers=followers, on_weights=on_weights)
        is_elementwise = not info.on_weights and info.rule.is_elementwise
        record = analysis.record(info._replace(elementwise=is_elementwise))

        if record.z.shape[0] != analysis.batch.size:
            analysis.obstacles[info.layer] = ROWS_ARE_NOT_EXAMPLES
        elif info.on_weights and not rule_holds(info.rule, call, for_probes=True):
            analysis.obstacles[info.layer] = "its probes do not act as its weights do"
        else:
            records.append(record)
    return records


def _drop_coupled_layers(analysis: Analysis, records: list[LayerRecord]) -> list[LayerRecord]:
    """Leaves out the layers at which noise on one example changes the scores of others."""
    # Dropping a BatchNorm couples the layers before it, so look again until none is dropped.
    while not analysis.trials.keeps_examples_apart(records, records):
        kept = [
            record for record in records if analysis.trials.keeps_examples_apart(records, [record])
        ]
        if len(kept) == len(records):  # no single layer is to blame
            kept = []
        for record in records:
            if record not in kept:
                analysis.obstacles[record.info.layer] = MIXES_EXAMPLES
        records = kept
    return records


def plan_stages(
    analysis: Analysis, records: list[LayerRecord], given_probes: int | None, can_fuse: bool
) -> list[Stage]:
    """Groups the layers into stages, which share a budget of probes unless a number is given."""
    work_by_end = _work_by_end(analysis)
    costs = [_estimate_cost(analysis, record, work_by_end) for record in records]
    spans = _split_evenly(len(records))
    groups = [costs[span.start : span.stop] for span in spans]
    budget = _BUDGET_IN_PASSES * (sum(work_by_end.values()) + _STEP_OVERHEAD)

    stages = []
    for span, group, probes in zip(spans, groups, _share_probes(groups, budget), strict=True):
        if given_probes is not None:
            probes = int(given_probes)
        noise_share = max(0.0, 1 - probes / _dimensions(group))
        may_convolve = group[0].precedes_convolution or records[span.start].info.on_weights
        stages.append(Stage(span, probes, noise_share, fused=can_fuse and not may_convolve))
    return stages


def _split_evenly(layer_count: int) -> list[range]:
    """The layers of each stage. The last layer is alone, since it is nearly free to rerun."""
    stage_count = min(layer_count, _MAX_STAGES)
    starts = np.linspace(0, layer_count - 1, stage_count).round().astype(int)
    return [range(start, stop) for start, stop in itertools.pairwise([*starts, layer_count])]


def _work_by_end(analysis: Analysis) -> dict[int, float]:
    """The work of each layer's call for one example, by the time at which the call ends."""
    layers = set(analysis.pure.layers)
    work_by_end = {}
    for call in analysis.tape.calls:
        if call.operation in layers:
            work_by_end[call.span.stop] = _estimate_work(call) / int(analysis.batch.size)
    return work_by_end


def _estimate_work(call: Call) -> float:
    """The rough cost of a call on the whole batch, in numbers moved."""
    weights = sum(math.prod(variable.shape) for variable in compat.own_parameters(call.operation))
    work = []
    for output in keras.tree.flatten(call.outputs):
        if not ops.is_tensor(output):
            continue
        shape = [side or 1 for side in output.shape]  # an unknown side counts as 1
        channels = shape[-1] if shape else 1
        products_per_output = weights / channels
        work.append(math.prod(shape) * (1 + products_per_output / _PRODUCTS_PER_NUMBER))
    return sum(work)


def _estimate_cost(
    analysis: Analysis, record: LayerRecord, work_by_end: Mapping[int, float]
) -> _LayerCost:
    info = record.info
    # Where each token has a score of its own, the positions do not add to the dimensions.
    first_axis = 2 if info.reach is Reach.OWN else 1
    dimensions = math.prod(noise_shape(record)[first_axis:])
    variance: float = dimensions
    if info.on_weights and convolves(info.layer):
        variance *= _KERNEL_VARIANCE

    if info.is_repeated:  # a probe reruns such a layer itself
        layer_end = analysis.start_of(record.rule)
        rerun_start = layer_end
    else:
        last_skipped = info.layer if info.followers.pool is None else info.followers.pool
        layer_end = analysis.tape.calls_of[info.layer][0].span.stop
        rerun_start = analysis.tape.calls_of[last_skipped][0].span.stop

    rerun_work = sum(work for end, work in work_by_end.items() if end > rerun_start)
    pair_work = 2 * (rerun_work + math.prod(record.target.shape[1:]))
    if info.on_weights:  # the layer is applied to its noise
        pair_work += work_by_end[layer_end]

    later_calls = [call for call in analysis.tape.calls if call.span.stop > layer_end]
    return _LayerCost(
        dimensions=dimensions,
        weights=record.rule.weights_reached(dimensions),
        variance=variance,
        work=pair_work,
        precedes_convolution=any(convolves(call.operation) for call in later_calls),
    )


def _share_probes(groups: list[list[_LayerCost]], budget: float) -> list[int]:
    """The number of probes for each stage, within a budget of work.

    Each weight of a stage gets a variance of about `dimensions / probes`. The sum of these is
    least, for the budget, with probes in proportion to `sqrt(weights * dimensions / cost)`.

    The numbers are rounded to powers of two, for which probes are orthogonal. In equal time, 8
    probes for every stage leave `cnn` at 96.2% where this reaches 97.3%.
    """
    costs = [_probe_cost(group) for group in groups]
    shares = [math.sqrt(_variance(group) / cost) for group, cost in zip(groups, costs, strict=True)]
    cost_of_shares = np.dot(shares, costs)

    counts = []
    for group, share in zip(groups, shares, strict=True):
        affordable = max(budget * share / cost_of_shares, 1)
        rounded = 2 ** round(math.log2(affordable))
        exact = next_power_of_two(_dimensions(group))  # so many probes leave no noise
        if exact <= _FEW_UNITS:
            counts.append(exact)
        elif exact <= _MAX_EXACT_PROBES:
            counts.append(min(rounded, exact))
        else:
            counts.append(min(rounded, _MAX_PROBES))
    return counts


def _dimensions(group: list[_LayerCost]) -> int:
    return sum(layer.dimensions for layer in group)


def _probe_cost(group: list[_LayerCost]) -> float:
    """The work of one mirrored probe of a stage, for one example."""
    work = max(layer.work for layer in group)
    if group[0].precedes_convolution:
        work *= _CONVOLUTION_COST
    return work + _PROBE_OVERHEAD


def _variance(group: list[_LayerCost]) -> float:
    """The variance that one probe of a stage leaves, summed over the stage's weights."""
    return sum(layer.weights for layer in group) * sum(layer.variance for layer in group)
