"""Finds the layers that have a fast rule under `Layerwise`, and checks each on real numbers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import trees
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.taps.conv import DepthwiseConvTap, GroupedConvTap, PlainConvTap, SeparableConvTap
from keras_es.taps.dense import DenseTap
from keras_es.taps.einsum import EinsumDenseTap
from keras_es.taps.embedding import EmbeddingTap
from keras_es.taps.normalization import BatchNormalizationTap, NormalizationTap
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.rows import nudge, rows_stay_apart
from keras_es.taps.rules import KernelRule, LayerRule, rule_maker
from keras_es.taps.tail import Tail, find_tails
from keras_es.taps.tap import Tap, finite_part
from keras_es.taps.watcher import Call, Watcher, convolves

_FAMILIES = (
    DenseTap,
    EinsumDenseTap,
    EmbeddingTap,
    PlainConvTap,
    GroupedConvTap,
    DepthwiseConvTap,
    SeparableConvTap,
    NormalizationTap,
    BatchNormalizationTap,
)
_TOLERANCE = 0.05  # wide enough for bfloat16


class Probed(NamedTuple):
    """A layer with a fast rule. Its figures are for one example."""

    tap: Tap
    make_rule: Callable[[], LayerRule]
    dimensions: int  # of the noise
    on_weights: bool  # else on its units
    work: float  # of one mirrored probe
    precedes_convolution: bool


@dataclasses.dataclass(frozen=True)
class RuleSurvey:
    layers: list[Probed]  # in the order of their calls
    rest: list[int]  # the weights that have no fast rule
    before_rest: int  # how many of `layers` run before any of those is read
    work: float  # of one pass
    has_one_output: bool
    couples: bool  # whether an example's prediction depends on the rest of its batch


def survey_rules(pure: PureNetwork, batch: Batch, watcher: Watcher) -> RuleSurvey:
    rules = {}
    for tap, tail in find_tails(
        pure, batch.x, watcher, watcher.sole(watcher.taps(_FAMILIES))
    ).items():
        make = rule_maker(tap, tail, watcher.outputs[tap.layer])
        call = watcher.calls[tap.layer][0]
        with Scope(lambda variable: None):
            (rule := make()).recording_call(call.inputs, **call.options)
            (alone := make()).tail = Tail()
            if rule.z.shape[0] == batch.size and _agrees(alone, call):
                rules[rule] = make
    # Dropping a BatchNorm couples the layers before it, so look again until none is dropped.
    while not _apart(pure, batch, list(rules), list(rules)):
        kept = {r: make for r, make in rules.items() if _apart(pure, batch, list(rules), [r])}
        rules = kept if len(kept) < len(rules) else {}

    size, ends = int(batch.size), [watcher.work_until[rule.tap.layer] for rule in rules]
    convolutions = list(filter(convolves, watcher.work_until))
    layers = [
        Probed(
            rule.tap,
            make,
            math.prod(rule.noise_shape[1:]),
            isinstance(rule, KernelRule),
            _probe_work(rule, watcher) / size,
            any(watcher.work_until[layer] > end for layer in convolutions),
        )
        for (rule, make), end in zip(rules.items(), ends, strict=True)
    ]
    rest = sorted(set(range(len(pure.weights))) - {i for rule in rules for i in rule.indices})
    start = min((watcher.first_read.get(index, math.inf) for index in rest), default=0)
    return RuleSurvey(
        layers,
        rest,
        sum(end <= start for end in ends),
        watcher.work / size,
        ops.is_tensor(watcher.predictions),
        any(rule.has_statistics for rule in rules) or _couples(pure, batch),
    )


def _couples(pure: PureNetwork, batch: Batch) -> bool:
    size = int(batch.size)
    if any(leaf is None or leaf.shape[:1] != (size,) for leaf in keras.tree.flatten(batch.x)):
        return True

    def predict(rows: np.ndarray) -> Tree:
        others = np.where(rows, np.roll(np.arange(size), 1), np.arange(size))
        with Scope(lambda variable: None):
            return pure.run(trees.take(batch.x, others), {})

    try:
        return not rows_stay_apart(predict, size)
    except Exception:  # sparse and ragged inputs cannot be indexed like this
        return True


def _probe_work(rule: LayerRule, watcher: Watcher) -> float:
    layer = rule.tap.layer
    after = watcher.work - watcher.work_until[rule.tail.pool or layer]
    own = watcher.work_of[layer] if isinstance(rule, KernelRule) else 0
    return own + 2 * (after + math.prod(rule.target.shape))


def _agrees(rule: LayerRule, call: Call) -> bool:
    """Whether the rule describes what the layer does when its weights really are perturbed."""
    tap, layer, rng = rule.tap, rule.tap.layer, np.random.default_rng(0)
    x = finite_part(ops.convert_to_tensor(call.inputs, sparse=False))
    if not _near(rule.recording_call(x, **call.options), layer.call(x, **call.options)):
        return False
    if not _near(rule.probe_call(None, False, {})(x, **call.options), rule.clean_call()):
        return False
    is_kernel = isinstance(rule, KernelRule)
    shapes = tap.noise_shapes(rule.x) if is_kernel else [v.shape for v in tap.variables]
    drawn = [rng.normal(0, 0.3, shape).astype(layer.variable_dtype) for shape in shapes]
    noises = tap.for_variables(drawn) if is_kernel else drawn

    def moved(sign: int) -> Tensor:
        values = {id(v): v.value + sign * e for v, e in zip(tap.variables, noises, strict=True)}
        with Scope(lambda variable: values.get(id(variable))):
            return ops.cast(tap.pre_activation(x, **call.options), layer.variable_dtype)

    change = (moved(1) - moved(-1)) / 2
    if is_kernel:
        row = np.concatenate([e.ravel() * any(e is used for used in noises) for e in drawn])
        return _near(rule.movement(ops.convert_to_tensor(np.tile(row, (x.shape[0], 1)))), change)
    # `carry` must be the transpose of the map from weights to units.
    carried = sum(ops.sum(g * e) for g, e in zip(tap.carry(rule.x, change), noises, strict=True))
    return _near(carried, ops.sum(ops.square(change)))


def _near(first: Tensor, second: Tensor) -> bool:
    a, b = (ops.convert_to_numpy(value).astype("float64") for value in (first, second))
    return a.shape == b.shape and bool(np.linalg.norm(a - b) <= _TOLERANCE * np.linalg.norm(b))


def _apart(pure: PureNetwork, batch: Batch, rules: list[LayerRule], moved: list[LayerRule]) -> bool:
    """Whether probes of some examples at `moved` leave the others' predictions alone."""

    def predict(rows: np.ndarray) -> Tree:
        calls: dict[Any, Any] = {}
        for rule in rules:
            movement = nudge(rule.target, rows) if rule in moved else None
            calls |= rule.calls(rule.probe_call(movement, False, {}))
        with Scope(lambda variable: None):
            return pure.run(batch.x, calls)

    return not moved or rows_stay_apart(predict, int(batch.size))
