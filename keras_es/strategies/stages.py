"""Where `Layerwise` spends its probes: on which layers, by a fixed rule, and on which examples."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple, cast

import keras
import numpy as np
from keras import ops

from keras_es.core import Key, Tensor, compat
from keras_es.graph.analysis import Analysis
from keras_es.graph.records import LayerRecord, Reach
from keras_es.graph.tape import Call
from keras_es.rules.base import WeightRule
from keras_es.rules.conv import convolves
from keras_es.sampling import noise

# Each stage of `Layerwise` traces and runs all that follows it, so deep networks share stages.
_MOST_STAGES = 6

_MOST_PROBES = 32  # more were not worth their time, unless they leave next to no noise
_MOST_EXACT_PROBES = 128
_FEW_UNITS = 16  # a stage with no more than these gets the probes that make it exact
_PASSES = 12.0  # what all probes may cost together, in forward passes of Dense layers
_CONVOLUTION_COST = 2  # of a stage that reruns one, over what `_work` says
_KERNEL_VARIANCE = 1 / 8  # of a kernel's noise: patches vary along few of its directions
# What a step, and a probe, cost for each example whatever their size, in the units of `_work`.
_STEP_OVERHEAD, _OVERHEAD = 4000, 200


# A processor does about this many multiplications of a matrix product while it moves one number.
_PRODUCTS_PER_NUMBER = 24
_EVEN_SHARE = 0.1  # of the draws ignore importance, so that no example's weight exceeds 10
_LEAST_DRAWS = 32


class Stage(NamedTuple):
    """Consecutive layers that are probed together."""

    layers: range
    probes: int
    blur: float  # the share of an estimate's noise that orthogonal probes leave
    fused: bool  # whether it is compiled by itself, within a step that is not


class _Cost(NamedTuple):
    """Of probing one layer, for one example."""

    dimensions: int  # of the noise
    weights: int
    variance: float  # that the noise gives each weight
    work: float  # of one mirrored probe
    precedes_convolution: bool


def plan_stages(
    analysis: Analysis, records: list[LayerRecord], asked: int | None, fuses: bool
) -> list[Stage]:
    """Consecutive layers in even groups. The last is alone, since it is nearly free to rerun.

    `asked` is the user's number of probes.
    """
    layers = set(analysis.pure.layers)
    calls = (call for call in analysis.tape.calls if call.operation in layers)
    work = {call.span.stop: _work(call) / int(analysis.batch.size) for call in calls}
    count, costs = len(records), [_cost(analysis, record, work) for record in records]
    edges = [*np.linspace(0, count - 1, min(count, _MOST_STAGES)).round().astype(int), count]
    spans = [range(*pair) for pair in itertools.pairwise(edges)]
    groups, stages = [costs[span.start : span.stop] for span in spans], []
    counts = _share_probes(groups, _PASSES * (sum(work.values()) + _STEP_OVERHEAD))
    for span, group, automatic in zip(spans, groups, counts, strict=True):
        probes = int(asked or automatic)
        blur = max(0.0, 1 - probes / sum(layer.dimensions for layer in group))
        convolving = group[0].precedes_convolution or records[span.start].info.on_weights
        stages.append(Stage(span, probes, blur, fuses and not convolving))
    return stages


def noise_shape(record: LayerRecord) -> tuple[Tensor, ...]:
    """Of one probe, the examples first. Only its last side is sure to be known in a trace."""
    if not record.info.on_weights:
        return tuple(ops.shape(record.pooled))
    shapes = cast(WeightRule, record.rule).noise_shapes(record.x)
    return ops.shape(record.z)[0], sum(map(math.prod, shapes))


def _work(call: Call) -> float:
    """A rough cost, in numbers moved."""
    weights = sum(math.prod(v.shape) for v in compat.own_parameters(call.operation))
    outputs = filter(ops.is_tensor, keras.tree.flatten(call.outputs))
    shapes = [[side or 1 for side in output.shape] or [1] for output in outputs]
    return sum(math.prod(s) * (1 + weights / s[-1] / _PRODUCTS_PER_NUMBER) for s in shapes)


def _cost(analysis: Analysis, record: LayerRecord, work: Mapping[int, float]) -> _Cost:
    """`work` has that of each call for one example, by the time at which it ends."""
    info, calls = record.info, analysis.tape.of
    dimensions = math.prod(noise_shape(record)[2 if info.reach is Reach.OWN else 1 :])
    end = resumed = analysis.start_of(record.rule)  # a probe reruns a repeated layer itself
    if not info.is_repeated:
        end, resumed = (
            calls[one][0].span.stop for one in (info.layer, info.followers.pool or info.layer)
        )
    after = sum(cost for time, cost in work.items() if time > resumed)
    return _Cost(
        dimensions,
        record.rule.weights_reached(dimensions),
        dimensions * (_KERNEL_VARIANCE if info.on_weights and convolves(info.layer) else 1),
        (work[end] if info.on_weights else 0) + 2 * (after + math.prod(record.target.shape[1:])),
        any(call.span.stop > end and convolves(call.operation) for call in analysis.tape.calls),
    )


def _share_probes(groups: list[list[_Cost]], budget: float) -> list[int]:
    """Each weight of a stage gets a variance of about `dimensions / probes`. Their sum is least,
    for the budget, with probes in proportion to `sqrt(weights * dimensions / cost)`.

    They are rounded to powers of two, for which they are orthogonal. In equal time, 8 probes for
    every stage leave `cnn` at 96.2% where this reaches 97.3%.
    """
    costs = list(map(_probe_cost, groups))
    shares = [math.sqrt(_variance(group) / cost) for group, cost in zip(groups, costs, strict=True)]
    total, counts = np.dot(shares, costs), []
    for group, share in zip(groups, shares, strict=True):
        exact = 1 << (sum(layer.dimensions for layer in group) - 1).bit_length()
        wanted = 1 << round(math.log2(max(budget * share / total, 1)))
        most = exact if exact <= _MOST_EXACT_PROBES else _MOST_PROBES
        counts.append(exact if exact <= _FEW_UNITS else min(wanted, most))
    return counts


def _probe_cost(group: list[_Cost]) -> float:
    factor = _CONVOLUTION_COST if group[0].precedes_convolution else 1
    return factor * max(layer.work for layer in group) + _OVERHEAD


def _variance(group: list[_Cost]) -> float:
    return sum(layer.weights for layer in group) * sum(layer.variance for layer in group)


def resample(importance: Tensor, key: Key) -> tuple[Tensor, Tensor]:
    """Rows for half as many examples, and weights that make their mean an estimate of the whole's.

    It is systematic resampling: a row with chance p is drawn `count * p` times, rounded up or
    down, and weighs `1 / (size * p)`. In equal time, it gains a point on `mlp` and on `cnn`.
    """
    dtype, size = keras.config.floatx(), ops.shape(importance)[0]
    count = _draws(size)
    importance = ops.divide_no_nan(importance, ops.mean(importance))
    relative = _EVEN_SHARE + (1 - _EVEN_SHARE) * ops.where(ops.isfinite(importance), importance, 0)
    relative /= ops.mean(relative)
    edges = ops.cumsum(relative) / ops.cast(size, dtype)
    # Draw j falls at (j + offset) / count, and its row is the number of edges up to there. They are
    # counted, since under XLA `searchsorted` compares every draw with every edge.
    offset = ops.cast(noise.uniform(key, (1,)), dtype)
    firsts = ops.cast(ops.ceil(edges[:-1] * ops.cast(count, dtype) - offset), "int")
    passed = ops.segment_sum(ops.ones_like(firsts), ops.minimum(firsts, count), count + 1)
    rows = ops.cumsum(passed[:-1])
    return rows, 1 / ops.take(relative, rows)


def _draws(size: int | Tensor) -> int | Tensor:
    lower, higher = (min, max) if isinstance(size, int) else (ops.minimum, ops.maximum)
    return higher(lower(size, _LEAST_DRAWS), (size + 1) // 2)
