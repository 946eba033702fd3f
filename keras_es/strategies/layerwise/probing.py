"""Runs the mirrored probes of one stage, and turns their scores into each layer's gradient.

Probes hold every BatchNorm's statistics fixed, so that examples do not disturb each other. What a
probe would have done through those statistics is put back afterwards. It is the change that the
probe would have made to the statistics, times the score's gradient for that BatchNorm's scale and
shift. That gradient is known by then, since later layers are probed first.

The dicts here are keyed by a layer's index among the records of the clean pass.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Devices, Key, Tensor, Tree
from keras_es.graph.network import merge_calls
from keras_es.graph.records import LayerRecord, PerturbedCall, Reach
from keras_es.rules.normalization import BatchNormalizationRule
from keras_es.sampling.probing import gradients_along, mirrored_differences, orthogonal_signs
from keras_es.sources.passes import ExampleScores
from keras_es.strategies.layerwise import layer_noise
from keras_es.strategies.layerwise.resampling import WeightedExamples
from keras_es.strategies.layerwise.stages import Stage


class StageResult(NamedTuple):
    """What the probes of one stage have shown."""

    gradients: dict[int, Tensor]  # of the mean loss, for each layer's `to_weight_gradients`
    scores: Tensor  # (probes, 2, examples)
    # Of the mean score, for the scale and the shift of each BatchNorm that has been probed so far,
    # as (2 * channels,).
    batch_norm_gradients: dict[int, Tensor]


class ProbeRunner(NamedTuple):
    """How the probes of one stage are run."""

    map_probes: Callable[[Callable[[Tree], Tree], Tree], Tree]  # side by side, or in a loop
    devices: Devices
    first_device: int
    loops_over_sides: bool  # whether the two sides of a mirrored pair share one trace

    def run(self, function: Callable[[Tree], Tree], directions: dict[int, Tensor]) -> Tree:
        """Calls `function` on each probe's row of the `directions`, and stacks the results."""

        def run_on_device(probes: range) -> Tree:
            if len(probes) == 1:
                row = {index: rows[probes.start] for index, rows in directions.items()}
                return keras.tree.map_structure(lambda x: ops.expand_dims(x, 0), function(row))
            subset = {index: rows[probes.start : probes.stop] for index, rows in directions.items()}
            return self.map_probes(function, subset)

        probe_count = keras.tree.flatten(directions)[0].shape[0]
        results = self.devices.deal(probe_count, run_on_device, self.first_device)
        return keras.tree.map_structure(lambda *stacks: ops.concatenate(stacks), *results)


class _Noise(NamedTuple):
    """One layer's noise. Probe p gives example i the noise `size * directions[p] * signs[i]`."""

    directions: Tensor  # (probes, dimensions): orthogonal signs, which all examples share
    signs: Tensor  # (examples, dimensions): random signs, which all probes share
    size: Tensor


class _PassResult(NamedTuple):
    """The outcome of one perturbed pass."""

    score_parts: Tensor  # (parts, examples): the scores of an example's tokens, or of its outputs
    # Each example's contribution to each later BatchNorm's statistics, as (examples, 2 * channels).
    statistics: dict[int, Tensor]


class _PairResult(NamedTuple):
    """The outcome of one mirrored pair of passes."""

    score_parts: Tensor  # (2, parts, examples)
    statistics_changes: dict[int, Tensor]  # half the difference of the two sides' `statistics`


def probe_stage(
    stage: Stage,
    runner: ProbeRunner,
    batch: WeightedExamples,
    key: Key,
    sigma: Tensor,
    batch_norm_gradients: Mapping[int, Tensor],
) -> StageResult:
    """Probes the layers of a stage together. `batch_norm_gradients` is from the stage after it."""
    examples = batch.examples
    records = {index: examples.clean_pass.records[index] for index in stage.layers}
    noises = _draw_noise(records, stage.probes, key, sigma)
    pairs = _run_pairs(runner, examples, records, noises)
    changes = pairs.statistics_changes

    scores = ops.sum(pairs.score_parts, 2)
    differences = (
        mirrored_differences(scores, examples.clean_scores) * batch.weights
    )  # (probes, examples)
    example_count = ops.cast(ops.shape(differences)[1], sigma.dtype)
    batch_norm_gradients = dict(batch_norm_gradients)
    for index in sorted(batch_norm_gradients.keys() & changes.keys()):
        differences -= _cost_through_statistics(changes[index], batch_norm_gradients[index])

    gradients = {}
    for index, record in reversed(records.items()):
        noise = noises[index]
        if record.info.reach is Reach.ALL:
            projected = gradients_along(differences, noise.directions)
        else:
            projected = _project_by_token(pairs.score_parts, batch, record.info.reach, noise)
        score_gradient = noise.signs * (projected / (example_count * noise.size))
        gradients[index] = layer_noise.reduce_gradient(record, -score_gradient, noise.size)

        if record.has_statistics:
            unexplained = stage.noise_share * ops.mean(ops.square(differences))
            variance = unexplained / (stage.probes * example_count * noise.size**2)
            batch_norm_gradients[index] = _shrink_if_noisy(ops.sum(score_gradient, 0), variance)
            if index in changes:  # an earlier layer of this stage has moved its inputs
                differences -= _cost_through_statistics(changes[index], batch_norm_gradients[index])
    return StageResult(gradients, scores, batch_norm_gradients)


def _draw_noise(
    records: Mapping[int, LayerRecord], probes: int, key: Key, sigma: Tensor
) -> dict[int, _Noise]:
    """The noise of a stage. Its layers take consecutive columns of the orthogonal signs."""
    signs = layer_noise.draw_signs(records, key, sigma.dtype)
    noises = {}
    first_column = 0
    for index, record in records.items():
        dimensions = math.prod(layer_noise.noise_shape(record)[1:])
        columns = ops.arange(dimensions, dtype="int") + ops.cast(first_column, "int")
        first_column += dimensions
        directions = orthogonal_signs(probes, columns, sigma.dtype)
        scale = ops.cast(layer_noise.noise_scale(record), sigma.dtype)
        noises[index] = _Noise(directions, signs[index], sigma * scale / math.sqrt(len(records)))
    return noises


def _run_pairs(
    runner: ProbeRunner,
    examples: ExampleScores,
    records: Mapping[int, LayerRecord],
    noises: Mapping[int, _Noise],
) -> _PairResult:
    """Runs all mirrored pairs of a stage. Each result has the probes on a new first axis."""
    needs_token_scores = any(record.info.reach is not Reach.ALL for record in records.values())

    def run_pair(directions: dict[int, Tensor]) -> _PairResult:
        movements = {}
        for index, direction in directions.items():
            noise = noises[index].signs * (noises[index].size * direction)
            movements[index] = layer_noise.to_movement(records[index], noise)
        sides = _run_both_sides(examples, movements, runner.loops_over_sides)

        score_parts = sides.score_parts
        if not needs_token_scores:
            score_parts = ops.sum(score_parts, 1, keepdims=True)
        changes = {index: (both[0] - both[1]) / 2 for index, both in sides.statistics.items()}
        return _PairResult(score_parts, changes)

    return runner.run(run_pair, {index: noise.directions for index, noise in noises.items()})


def _run_both_sides(
    examples: ExampleScores, movements: Mapping[int, Tensor], in_a_loop: bool
) -> _PassResult:
    """Runs a pass with the movements and one against them, and stacks the two results."""

    def run_side(sign: Tensor) -> _PassResult:
        signed = {index: ops.cast(sign, move.dtype) * move for index, move in movements.items()}
        return _run_pass(examples, signed)

    if in_a_loop:
        return backend.map_rows(run_side, ops.array([1.0, -1.0]))
    plus = _run_pass(examples, movements)
    minus = _run_pass(examples, {index: -move for index, move in movements.items()})
    return keras.tree.map_structure(lambda *both: ops.stack(both), plus, minus)


def _run_pass(examples: ExampleScores, movements: Mapping[int, Tensor]) -> _PassResult:
    """Scores the examples with these layers moved. Only what follows the first is recomputed."""
    records = examples.clean_pass.records
    first_moved = min(movements)
    batch_norm_calls: dict[int, list[PerturbedCall]] = {}  # the pass adds each one's call
    replacements = []
    for index, record in enumerate(records):
        movement = movements.get(index)
        if index <= first_moved:  # its inputs are those of the clean pass
            replacements.append(record.make_calls(movement, record.z))
            continue
        if record.has_statistics:
            batch_norm_calls[index] = []
        replacements.append(record.make_calls(movement, None, batch_norm_calls.get(index)))
    score_parts = examples.rerun_and_score(merge_calls(replacements))

    statistics = {}
    with examples.clean_pass.scope():
        for index, (call,) in batch_norm_calls.items():
            rule = cast(BatchNormalizationRule, records[index].rule)
            statistics[index] = rule.shares(rule.record(call.inputs), call.mask)
    return _PassResult(score_parts, statistics)


def _project_by_token(
    token_scores: Tensor, batch: WeightedExamples, reach: Reach, noise: _Noise
) -> Tensor:
    """Sums the probes' directions, weighing each position only by the tokens that it can change.

    `token_scores` is of (probes, 2, tokens, examples). The result is of (examples, dimensions).
    """
    probes = noise.directions.shape[0]
    by_token = mirrored_differences(token_scores, batch.examples.clean_parts) * batch.weights
    by_position = reach.sum_within_reach(by_token)  # (probes, examples, positions)
    directions = ops.reshape(noise.directions, (probes, ops.shape(by_position)[2], -1))
    sums = ops.einsum("pbt,ptu->btu", by_position, directions)
    return ops.reshape(sums, ops.shape(noise.signs)) / probes


def _cost_through_statistics(changes: Tensor, gradient: Tensor) -> Tensor:
    """What each example's probe would have cost the batch, by changing a BatchNorm's statistics.

    `changes` is of (probes, examples, 2 * channels), and the result of (probes, examples).
    """
    cost = ops.sum(ops.cast(changes, gradient.dtype) * gradient, -1)
    return ops.where(ops.isfinite(cost), cost, 0.0)


def _shrink_if_noisy(gradient: Tensor, variance: Tensor) -> Tensor:
    """Zero for a gradient that is mostly noise, which would spread to every earlier layer."""
    noise_ratio = ops.divide_no_nan(variance, ops.mean(ops.square(gradient)))
    return gradient * ops.maximum(1 - ops.square(2 * noise_ratio), 0.0)
