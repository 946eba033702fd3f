"""`PerExampleES`, built for one network: `__init__` makes the plans, and `estimate` a step."""

import copy
import functools
from typing import TYPE_CHECKING, NamedTuple

import keras
from keras import ops

from keras_es.core import Key, Restore, State, Tensor, Tree
from keras_es.graph.records import LayerRecord, Reach
from keras_es.sampling.adaptation import judge_harm
from keras_es.sampling.candidates import Candidates, Chunk, Direction, NoiseSpec
from keras_es.sampling.shaping import are_flat
from keras_es.sources import Source, planning
from keras_es.sources.passes import BatchPass, ExampleScores
from keras_es.strategies.base import Estimate, Estimator
from keras_es.strategies.per_example.feedback import STATE_NAME, Feedback
from keras_es.strategies.per_example.feedback_plan import FeedbackChoice, FeedbackPlanner
from keras_es.strategies.per_example.last_layer import LastLayers
from keras_es.strategies.per_example.method import GradientMethod, StepResult
from keras_es.strategies.per_example.noise_sizes import DEFAULT_SIGMA, choose_sigmas
from keras_es.strategies.per_example.pairs import CandidateScores, ScoredChunk, run_pair
from keras_es.strategies.per_example.per_batch import PerBatch
from keras_es.strategies.per_example.population import choose_population
from keras_es.strategies.per_example.projection import Projection
from keras_es.strategies.per_example.projection_plan import make_unbiased_plan, plan_projections
from keras_es.strategies.unit_gradients import NO_RULE, UnitGradientEstimator, add_probe_results

if TYPE_CHECKING:
    from keras_es.strategies.per_example.strategy import PerExampleES

_MOST_PROBED_UNITS = 32  # a wider last layer is projected, unless feedback needs its probes


class _PairResult(NamedTuple):
    scores: CandidateScores
    measurements: list[Tree]  # of each method


class _Sums(NamedTuple):
    """Over a step's pairs."""

    methods: list[Tree]  # each method's own
    finite_chunks: Tensor  # how many chunks had a finite score
    harm: Tensor  # for the adaptation of sigma


class PerExampleEstimator(UnitGradientEstimator):
    """Finds each example's gradients from how whole-model candidates move it at each layer."""

    population: NoiseSpec

    def __init__(self, strategy: "PerExampleES", source: Source) -> None:
        super().__init__(strategy, source, strategy.decorrelate)
        population_size = self._settle_known_population(strategy)
        self._outputs_by_weight = self.source.enable_example_scores()

        analysis = self.source.analysis
        self._with_rules = {info.layer for info in analysis.layers}
        self._projections = plan_projections(analysis, self.source.tokens)
        self._unbiased_projections = make_unbiased_plan(self._projections, analysis)

        rank = strategy.noise_rank and int(strategy.noise_rank)
        usual_size = planning.choose_population_size(self.source.pure.network)
        usual = NoiseSpec(usual_size, True, strategy.distribution, rank)
        if population_size is None:
            chosen = choose_population(self.source, usual, self._projections, self._choose_feedback)
            population_size = self._keep_population(chosen)
        self.population = usual._replace(size=population_size)

        choice = self._choose_feedback(self.population.directions)
        vars(self).pop("_feedback_planner", None)  # it holds every layer's output on this batch
        self._feedback = choice.plan
        self._misled = choice.misled
        if self._feedback:
            self.layers = self._feedback.recorded
            matrices = self._feedback.first_matrices()
        else:
            self.layers = self._projections.recorded
            matrices = []
            self.remarks = [f"No layer has a feedback matrix, since {choice.reason}."]

        footprint = self.source.measure_footprint(
            self.population, strategy.decorrelate, None, matrices
        )
        self._choose_layout(footprint, self.population, strategy.chunk_size)
        self._choose_preconditioned_layers()
        self._prefer_unbiased_plan()

    def init(self, state: State, restore: Restore, is_new: bool) -> State:
        if not self._feedback:
            return state
        matrices = restore(STATE_NAME, self._feedback.first_matrices())
        return state.with_extras(**{STATE_NAME: matrices})

    def unbiased(self) -> Estimator:
        estimator = copy.copy(self)
        estimator._projections = self._unbiased_projections
        estimator._feedback = None
        estimator.layers = self._unbiased_projections.recorded
        return estimator

    # One step.

    def estimate(self, clean: BatchPass, key: Key, sigma: Tensor) -> Estimate:
        # 1. Each example's score without noise. A solver, or a score like F1, is probed here.
        examples = ExampleScores(clean, sigma)
        sigma = self.sigma_for_layers(sigma)

        # 2. The candidates, and the methods by which the layers will learn from them.
        sigmas = self._choose_sigmas(clean, sigma)
        candidates = Candidates(clean.state.weights, sigmas, key, self.population, self.layout)
        is_silent = self._is_silent(examples, sigma)
        last_layers = self._build_last_layers(examples, key, sigma, is_silent)
        methods = self._build_methods(clean, candidates, last_layers)
        watched = [record for method in methods for record in method.watched]

        # 3. Run the pairs, a chunk at a time, and let each method sum what it needs of them.
        def measure_pair(direction: Direction) -> _PairResult:
            pair = run_pair(examples, candidates, direction, watched)
            return _PairResult(pair.scores, [method.measure(pair) for method in methods])

        def sum_chunk(chunk: Chunk) -> tuple[Tensor, _Sums]:
            pairs = chunk.map(measure_pair)
            scored = ScoredChunk(chunk, pairs.scores, examples, self._outputs_by_weight, is_silent)
            method_sums = []
            for method, measurements in zip(methods, pairs.measurements, strict=True):
                method_sums.append(method.sum_chunk(scored, measurements))
            has_finite_score = ops.cast(ops.any(scored.is_finite), scored.mean_scores.dtype)
            return scored.mean_scores, _Sums(method_sums, has_finite_score, scored.harm)

        no_harm = ops.zeros((1, 3))  # one row of `harm_sums`
        zeros = _Sums([method.zeros() for method in methods], ops.zeros(()), no_harm)
        scores, sums = candidates.scan(sum_chunk, zeros)

        # 4. Each method turns its sums into gradients.
        result = StepResult(clean, sigmas, self.preconditioned, judge_harm(sums.harm))
        for method, method_sums in zip(methods, sums.methods, strict=True):
            method.finish(method_sums, result)

        estimate = Estimate(
            gradients=result.gradients.totals,
            scores=ops.ravel(scores),
            has_finite_score=sums.finite_chunks > 0,
            extras=result.extras,
            layer_inputs=result.layer_inputs(),
            harm=result.harm,
        )
        if self._feedback:  # its few candidates often tie by chance where the score jumps
            is_flat = ops.logical_and(are_flat(estimate.scores), last_layers.is_flat())
            estimate = estimate._replace(is_flat=is_flat)
        return add_probe_results(estimate, examples)

    def _build_methods(
        self, clean: BatchPass, candidates: Candidates, last_layers: LastLayers
    ) -> list[GradientMethod]:
        """Deals the weights out. What no earlier method takes is credited per batch."""
        records = {record.info.layer: record for record in clean.records}
        # For each weight, by index: the part of its gradient that no method has taken yet.
        remaining = dict(enumerate(self._score_shares(clean)))

        methods: list[GradientMethod] = [last_layers]
        for record in last_layers.served:
            remaining |= dict.fromkeys(record.indices, 0.0)

        if self._feedback:  # `_score_shares` has left out the part that it takes
            methods.append(Feedback(self._feedback, clean, candidates, last_layers))

        for layer, make_projection in self._projections.methods.items():
            record = records[layer]
            share = remaining[record.indices[0]]
            if share:
                norm = records.get(self._projections.norms.get(layer))
                methods.append(make_projection(record, norm, candidates, share))
                remaining |= dict.fromkeys(record.indices, 0.0)

        per_batch = {index: share for index, share in remaining.items() if share}
        methods.append(PerBatch(candidates, per_batch, has_shared_terms=clean.penalty is not None))
        return methods

    def _build_last_layers(
        self, examples: ExampleScores, key: Key, sigma: Tensor, is_silent: Tensor | None
    ) -> LastLayers:
        clean = examples.clean_pass
        if self._feedback:
            records = [r for r in clean.records if r.info.layer in self._feedback.last_layers]
        else:
            narrow_last_layer = self._find_narrow_last_layer(clean)
            records = [narrow_last_layer] if narrow_last_layer else []
        has_room = self.layout.chunk_size > 2 or self._feedback is not None
        is_vectorized = has_room and not self.source.compiled.run_eagerly
        return LastLayers(records, examples, key, sigma, is_silent, is_vectorized)

    def _find_narrow_last_layer(self, clean: BatchPass) -> LayerRecord | None:
        """The layer that all weights act through, if it is narrow enough to be probed."""
        layer = self._projections.last_layer
        if self._projections.methods.get(layer) is not Projection:
            return None
        record = next(record for record in clean.records if record.info.layer is layer)
        if Projection.count_units(record) > _MOST_PROBED_UNITS:
            return None
        return record

    def _score_shares(self, clean: BatchPass) -> list[float]:
        """For each weight, the part of its gradient that feedback leaves to the step's scores."""
        shares = [1.0] * len(clean.state.weights)
        if not self._feedback:
            return shares
        for record in clean.records:
            layer = record.info.layer
            share = 1.0
            if layer in self._feedback.layers:
                share = self._feedback.layers[layer].score_share
            elif layer in self._feedback.last_layers and record.info.reach is Reach.ALL:
                share = 0.0
            for index in record.indices:
                shares[index] = share
        return shares

    def _choose_sigmas(self, clean: BatchPass, sigma: Tensor) -> list[Tensor]:
        widths = {}
        for record in clean.records:
            if record.info.layer in self._projections.methods:
                widths[record] = self._projections.methods[record.info.layer].count_units(record)
        last_layer = self._find_narrow_last_layer(clean)
        score_shares = self._score_shares(clean)
        return choose_sigmas(clean, sigma, self.layout, widths, score_shares, last_layer)

    def _is_silent(self, examples: ExampleScores, sigma: Tensor) -> Tensor | None:
        """Whether all predictions are alike, as when no neuron spikes, and sigma has had to grow.

        Random spikes only harm such a network, so the scores would drive it further from its
        thresholds. It then moves towards any change instead. None means that this never applies.
        """
        if not self._strategy._has_default_sigma or examples.probed:
            return None
        return ops.logical_and(sigma > DEFAULT_SIGMA, examples.clean_pass.is_silent())

    # The choices on the first batch.

    def _settle_known_population(self, strategy: "PerExampleES") -> int | None:
        """Returns the population if it is fixed already, or None if the plans must decide it.

        `strategy` has the user's number or, filled in by `choose_strategy`, that of an earlier run.
        Without the user's, a `fitness.NumPy` may switch from probes to scoring the candidates, with
        one candidate in place of each probe.
        """
        if strategy.population_size is None or strategy._has_chosen_population:
            solves = self.source.solve_candidates_if_fewer()
            if solves:
                return self._keep_population(solves)
        if strategy.population_size is None:
            return None
        return int(strategy.population_size)

    def _keep_population(self, size: int) -> int:
        """Notes an automatic population among the saved choices. Returns one walker's part."""
        self.source.choices = self.source.choices._replace(population_size=size)
        return self.source.request.walker_population(size)

    def _choose_feedback(self, pairs: int) -> FeedbackChoice:
        problem = self.source.problem
        if problem.objective.calls_host and not problem.probes:
            return FeedbackChoice(None, "it would cost further solves")
        return self._feedback_planner.choose(pairs)

    @functools.cached_property
    def _feedback_planner(self) -> FeedbackPlanner:
        return FeedbackPlanner(self.source.analysis, self._projections, self._outputs_by_weight)

    def _choose_preconditioned_layers(self) -> None:
        with_unit_gradients = set(self._projections.methods)
        if self._feedback:
            with_unit_gradients.update(self._feedback.layers, self._feedback.last_layers)
        rules = [info.rule for info in self.layers if info.layer in with_unit_gradients]
        self._choose_preconditioned(rules, self._outputs_by_weight)

    def _prefer_unbiased_plan(self) -> None:
        """Falls back to the unbiased plan, in which candidates take their own batch statistics.

        Holding the statistics biases every layer before a BatchNorm. That is worth it only if such
        a layer is then preconditioned, or the network has feedback matrices.
        """
        biased = []
        for info in self._projections.recorded:
            is_projected = info.layer in self._projections.methods
            if is_projected and info.layer not in self._unbiased_projections.methods:
                biased.append(info.rule)
        if self._feedback or any(rule.indices in self.preconditioned for rule in biased):
            return
        self._projections = self._unbiased_projections
        self.layers = self._unbiased_projections.recorded
        reason = "it comes before a BatchNorm and is not preconditioned"
        self.obstacles = {rule.layer: reason for rule in biased} | self.obstacles

    # The summary.

    def _describe_credit(self, layer: keras.Layer) -> str:
        if self._feedback and layer in self._feedback.layers:
            text = "by a feedback matrix"
            score_share = self._feedback.layers[layer].score_share
            if score_share:
                text += f", and for {score_share:.0%} by the step's own scores"
            return f"{text}, since the pairs are too few for it and it acts alike on all examples"
        text = self._describe_without_feedback(layer)
        if layer in self._misled:
            text += f"; no feedback matrix, since {self._misled[layer]}"
        return text

    def _describe_without_feedback(self, layer: keras.Layer) -> str:
        if layer in self._projections.methods:
            info = next(info for info in self._projections.recorded if info.layer is layer)
            if layer in self._unbiased_projections.methods:
                return f"per {info.reach.value}"
            return f"per {info.reach.value}, with the batch's statistics held"
        if self._feedback and layer in self._feedback.last_layers:
            return "per example"
        if layer in self.obstacles:
            return f"per batch, since {self.obstacles[layer]}"
        if layer in self._misled:
            return "per batch"
        if layer in self._with_rules:
            return "per batch, since it has no feedback matrix"
        return f"per batch, since {NO_RULE}"
