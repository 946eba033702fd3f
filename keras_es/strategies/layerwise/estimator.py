"""One step of `Layerwise`: it probes the layers a stage at a time, from the last to the first."""

import functools
import math
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor
from keras_es.graph.network import merge_calls
from keras_es.graph.records import LayerRecord, Reach
from keras_es.preconditioning import AVERAGED_SHARE, ROWS, LayerInputs
from keras_es.rules.cells import CellRule
from keras_es.sampling import noise
from keras_es.sampling.adaptation import harm_sums, judge_harm
from keras_es.sources import Source, planning
from keras_es.sources.passes import BatchPass, ExampleScores
from keras_es.strategies.base import BaseStrategy, Estimate
from keras_es.strategies.gradient_sum import ProbedGradientSum
from keras_es.strategies.layerwise.layer_noise import to_weight_gradients
from keras_es.strategies.layerwise.probing import ProbeRunner, probe_stage
from keras_es.strategies.layerwise.resampling import WeightedExamples, choose_examples
from keras_es.strategies.layerwise.stages import find_probed_layers, plan_stages
from keras_es.strategies.unit_gradients import NO_RULE, UnitGradientEstimator, add_probe_results

# On a CPU, a network with more layers to probe takes far longer to trace than to run. Its probes
# then run one after the other, which needs the least tracing.
_MANY_LAYERS = 24

# The streams of a step's key.
_PROBE_STREAM = 0
_WHOLE_VARIABLE_STREAM = 1
_PENALTY_STREAM = 2
_RESAMPLING_STREAM = 3


class _StageOutcomes(NamedTuple):
    """What the stages of a step have shown, beside the gradients."""

    scores: list[Tensor]  # of each stage, as (probes, 2, examples)
    harm_rows: list[Tensor]  # for `judge_harm`, each of (3,)
    # For each recurrent cell, by its weights' indices: the estimate to precondition instead.
    smoothed_estimates: dict[tuple[int, ...], list[Tensor]]


class LayerwiseEstimator(UnitGradientEstimator):
    """`Layerwise`, built for one network.

    Attributes:
        layers: The layers that are probed, in the order of their calls.
        stages: The groups of those layers that are probed together.
        resamples: Whether all stages but the last probe only some of the examples.
    """

    def __init__(
        self, strategy: BaseStrategy, source: Source, probes: int | None, decorrelate: bool
    ) -> None:
        super().__init__(strategy, source, decorrelate)
        source = self.source
        analysis = source.analysis
        outputs_by_weight = source.enable_example_scores()
        records = find_probed_layers(analysis, source.tokens)
        self.layers = [record.info for record in records]

        # The variables that no probe reaches are perturbed whole.
        unprobed = set(range(len(outputs_by_weight)))
        for record in records:
            unprobed.difference_update(record.indices)
        self._whole_indices = sorted(unprobed)
        self._layers_before_whole = self._count_layers_before_whole(records)
        self._spec = ProbedGradientSum.spec(probes)

        footprint = source.measure_footprint(self._spec, decorrelate, self._whole_indices)
        self._choose_layout(footprint, self._spec, None)
        rules_on_units = [info.rule for info in self.layers if not info.on_weights]
        self._choose_preconditioned(rules_on_units, outputs_by_weight)

        self._is_deep = len(records) > _MANY_LAYERS and not backend.on_accelerator()
        self.stages = plan_stages(analysis, records, probes, self._can_fuse())
        is_looped = source.compiled.run_eagerly or self._is_deep or not self._fits_budget(footprint)
        self._map = backend.map_rows if is_looped else backend.vectorized_map
        self.resamples = self._should_resample(records)

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        examples = ExampleScores(clean, sigma)
        sigma = self.sigma_for_layers(sigma)
        gradients = ProbedGradientSum(clean, key, sigma, self._spec, self.layout)

        outcomes = self._add_stage_gradients(gradients, examples, key, sigma)
        stage_scores = list(outcomes.scores)
        if self._whole_indices:
            stage_scores.append(self._add_whole_gradients(gradients, examples))
        gradients.add_penalties(_PENALTY_STREAM)

        mean_scores = [ops.ravel(examples.average_for_logs(scores)) for scores in stage_scores]
        has_finite_score = [ops.any(ops.isfinite(scores)) for scores in stage_scores]
        score_count = sum(ops.size(scores) for scores in stage_scores)
        estimate = Estimate(
            gradients.totals,
            scores=ops.concatenate(mean_scores),
            has_finite_score=ops.any(ops.stack(has_finite_score)),
            passes=ops.cast(score_count // ops.size(examples.clean_scores), "uint32"),
            layer_inputs=self._sample_inputs(clean, outcomes.smoothed_estimates),
            harm=judge_harm(ops.stack(outcomes.harm_rows)),
        )
        return add_probe_results(estimate, examples)

    def describe(self, layer: keras.Layer, indices: set[int]) -> str:
        for number, stage in enumerate(self.stages, 1):
            for index in stage.layers:
                info = self.layers[index]
                if info.layer is not layer:
                    continue
                target = "weights" if info.on_weights else "units"
                text = f"stage {number}, {stage.probes} probe(s) per example on its {target}"
                if info.reach is not Reach.ALL:
                    text += f", credited per {info.reach.value}"
                return text
        reason = self.obstacles.get(layer, NO_RULE)
        return f"in the whole-variable stage: it cannot be probed, since {reason}"

    def _add_stage_gradients(
        self, gradients: ProbedGradientSum, examples: ExampleScores, key: Key, sigma: Tensor
    ) -> _StageOutcomes:
        """Probes each stage, from the last to the first, and adds its layers' estimates."""
        outcomes = _StageOutcomes(scores=[], harm_rows=[ops.zeros((3,))], smoothed_estimates={})
        probe_key = noise.fold_in(key, _PROBE_STREAM)
        batch = WeightedExamples(examples, weights=ops.ones(()))
        batch_norm_gradients: dict[int, Tensor] = {}

        for index in reversed(range(len(self.stages))):
            stage = self.stages[index]
            runner = ProbeRunner(self._map, self.layout.devices, index, self._is_deep)
            run = functools.partial(
                probe_stage, stage, runner, batch, probe_key, sigma, batch_norm_gradients
            )
            result = backend.fused(run) if stage.fused else run()
            batch_norm_gradients = result.batch_norm_gradients

            for layer_index, gradient in result.gradients.items():
                record = batch.examples.clean_pass.records[layer_index]
                gradients.add(record.indices, to_weight_gradients(record, gradient))
                if isinstance(record.rule, CellRule):
                    filtered = record.rule.pool_gate_gradients(gradient, record.notes)
                    outcomes.smoothed_estimates[record.indices] = record.weight_gradients(filtered)

            scores = result.scores * batch.weights
            harm_by_probe = harm_sums(scores, batch.examples.clean_scores * batch.weights)
            outcomes.scores.append(scores)
            outcomes.harm_rows.append(ops.mean(harm_by_probe, 0))

            if self.resamples and stage is self.stages[-1]:
                resampling_key = noise.fold_in(key, _RESAMPLING_STREAM)
                batch = choose_examples(examples, result.scores, resampling_key)
        return outcomes

    def _add_whole_gradients(self, gradients: ProbedGradientSum, examples: ExampleScores) -> Tensor:
        """Adds the estimates of the variables that are perturbed whole.

        Returns each candidate's mean score, repeated to (pairs, 2, examples).
        """
        unchanged = examples.clean_pass.records[: self._layers_before_whole]
        replays = merge_calls(record.make_calls(z=record.z) for record in unchanged)

        def score(weights: dict[int, Tensor]) -> Tensor:
            return ops.sum(examples.rerun_and_score(replays, weights), 0)

        means = gradients.add_by_weight_noise(
            self._whole_indices, _WHOLE_VARIABLE_STREAM, score, examples.clean_scores
        )
        return means[..., None] + ops.zeros_like(examples.clean_scores)

    def _sample_inputs(
        self, clean: BatchPass, smoothed_estimates: dict[tuple[int, ...], list[Tensor]]
    ) -> list[LayerInputs]:
        """What preconditioning needs of each layer that gets it."""
        samples = []
        for record in clean.records:
            if record.indices not in self.preconditioned:
                continue
            sample = LayerInputs(record.indices, record.sample_input_rows(ROWS))
            smoothed = smoothed_estimates.get(record.indices)
            if smoothed:
                sample = sample._replace(smoothed=smoothed, averaged_share=AVERAGED_SHARE)
            samples.append(sample)
        return samples

    def _count_layers_before_whole(self, records: list[LayerRecord]) -> int:
        """How many probed layers run before the first read of a variable perturbed whole."""
        analysis = self.source.analysis
        read_times = [analysis.first_read.get(index, math.inf) for index in self._whole_indices]
        first_read = min(read_times, default=0)
        return sum(analysis.start_of(record.rule) < first_read for record in records)

    def _can_fuse(self) -> bool:
        """Whether XLA may compile single stages, within a step that it does not compile."""
        source = self.source
        if not planning.may_fuse(source, self.layout) or self._is_deep:
            return False
        return planning.can_fuse_stages(source.compiled, source.problem, source.batch)

    def _fits_budget(self, footprint: planning.Footprint) -> bool:
        """Whether all probes of each stage can run at once, within any budget of memory."""
        budget = self.source.request.memory_budget
        if not budget:
            return True
        return all(stage.probes <= footprint.directions_within(budget) for stage in self.stages)

    def _should_resample(self, records: list[LayerRecord]) -> bool:
        """Whether the last stage's probes should choose the examples for all other stages."""
        analysis = self.source.analysis
        # The last layer tells each example's importance only if all of the score passes through it.
        if not ops.is_tensor(analysis.predictions):
            return False
        # Exact probes have no noise that a choice of examples could lessen.
        if not any(stage.noise_share for stage in self.stages[:-1]):
            return False
        # A chosen few would have other statistics than the batch.
        if self.source.is_stateful or any(record.has_statistics for record in records):
            return False
        return not analysis.trials.couples_examples()
