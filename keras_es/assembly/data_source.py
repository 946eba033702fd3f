"""Scores from minibatches. Making the source analyses the network on the first."""

import dataclasses
import functools
from collections.abc import Sequence

import keras

from keras_es.assembly import assignments, budget, descent, heads, planning, refusals, stages
from keras_es.assembly.request import Choices, Compiled, Request
from keras_es.assembly.source import Scoring, Source, no_metrics
from keras_es.core.candidates import Layout, NoiseSpec
from keras_es.core.protocols import CandidateEvaluator, Evaluator
from keras_es.core.types import Batch, Tensor
from keras_es.evaluators.candidates import BatchEvaluator, CandidatePlan, ExampleEvaluator
from keras_es.evaluators.clean import CleanPass, Problem
from keras_es.evaluators.heads import HeadEvaluator
from keras_es.evaluators.probes import ProbeEvaluator
from keras_es.evaluators.singly import SingleEvaluator
from keras_es.network import quantization
from keras_es.network.analysis import Analysis, LayerInfo
from keras_es.network.passes import PureNetwork, Scope
from keras_es.network.tokens import Reach
from keras_es.objectives import outputs, penalties, shares
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.objective import NotPerExample, Objective
from keras_es.objectives.scorer import FitnessObjective, Scorer


class DataSource(Source):
    check: ObjectiveCheck
    _needs_examples = _has_heads = False

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        self.pure = pure = PureNetwork(compiled.network, choices.first_rules)
        size = int(batch.size)
        if not (choices.first_rules or request.scorer):  # a fitness may need a whole batch
            batch = planning.batch_to_analyse(compiled, pure, batch)
        self._growth = size / int(batch.size)  # of the real batch, over the analysed one
        self._compiled, self._request, self._batch = compiled, request, batch
        self.choices = choices
        self._analysis = Analysis(pure, batch, choices.first_rules)
        tracer = self._analysis.tracer
        self.self_assignments = assignments.of_own_weights(tracer)
        self._is_stateful = assignments.add_unlisted_state(pure, tracer, request)
        with Scope() as scope:  # losses and metrics build at their first call
            compiled.update_metrics(batch, pure.run(batch.x, {}))  # with its `add_loss` terms
            self.has_joint_penalty = penalties.joint_penalty(scope, pure.weights) is not None
            if request.reward:
                request.reward.update_state(batch.y, tracer.predictions, batch.sample_weight)
        refusals.check_trainable(pure)
        descent.build(compiled.optimizer, pure.weights)

        self.check = ObjectiveCheck(batch, tracer.predictions)
        objective = self._objective(request.scorer)
        prefix = [] if choices.first_rules else self._analysis.prefix
        self._problem = Problem(pure, objective, compiled.update_metrics, prefix=prefix)
        self.sign = objective.sign
        self._local = objective, batch  # what scores a candidate
        self._credited: dict[Objective, Objective] = {}
        self.make_plain = functools.partial(CleanPass, self._problem)
        if request.reward:
            self.check.check_pairing(reward := FitnessObjective(request.reward))
            self.make_judge = functools.partial(CleanPass, Problem(pure, reward, no_metrics))
        if request.strategy is None and choices.per_example is None:
            try:
                self._creditable(objective, request.scorer)
            except NotPerExample as reason:
                self.remarks = [f"Examples cannot be credited apart, since {reason}."]
            self.choices = choices._replace(per_example=not self.remarks)
        if choices.population_size is None:
            size = planning.population_size(pure.network, tracer.predictions)
            self.choices = self.choices._replace(population_size=size)

    def clean_scores(self) -> Scoring[Evaluator]:
        return Scoring(
            self.make_plain, self._settled_layout(self._footprint(None, False), None, None)
        )

    def batch_scores(self, spec: NoiseSpec, chunk_size: int | None) -> Scoring[CandidateEvaluator]:
        layout = self._settled_layout(self._footprint(spec, False), spec, chunk_size)
        is_alone = layout.chunk_size <= len(spec.signs) and layout.devices.count == 1
        is_plain = not (spec.rank or spec.is_scaled or self.choices.first_rules)
        if is_alone and is_plain and planning.is_large(self.pure.network):
            layout = layout._replace(regenerates=True)
            return Scoring(functools.partial(SingleEvaluator, self._problem, layout), layout, spec)
        layers = self._analysis.for_whole_batches()
        plan = CandidatePlan(self._problem, layout, layers, self._analysis.low_rank)
        return Scoring(functools.partial(BatchEvaluator, plan), layout, spec, layers)

    def example_scores(
        self, spec: NoiseSpec, chunk_size: int | None, decorrelate: bool
    ) -> Scoring[ExampleEvaluator]:
        reaches, analysis = self._require_examples(), self._analysis
        layers = analysis.for_candidates(self._tokens)
        layout = self._settled_layout(self._footprint(spec, decorrelate), spec, chunk_size)

        def scoring(
            layers: list[LayerInfo], obstacles: dict[keras.Layer, str]
        ) -> Scoring[ExampleEvaluator]:
            problem = self._problem._replace(by_token=any(i.reach is not Reach.ALL for i in layers))
            plan = CandidatePlan(problem, layout, layers, analysis.low_rank, reaches)
            make, on_units = functools.partial(ExampleEvaluator, plan), _on_units(layers, reaches)
            return Scoring(
                make, layout, spec, layers, None, decorrelate, on_units, obstacles, None, True
            )

        found = scoring(layers, analysis.obstacles)
        if (unbiased := analysis.with_own_statistics(layers)) is not None:
            return dataclasses.replace(found, unbiased=scoring(*unbiased))
        return found

    def probe_scores(
        self, spec: NoiseSpec, probes: int | None, decorrelate: bool
    ) -> Scoring[ProbeEvaluator]:
        reaches = self._require_examples()
        planner = stages.Planner(self._problem, self._local, self._analysis, self._tokens)
        size, limit = self._footprint(spec, decorrelate, planner.rest), self._request.memory_budget
        layout = self._settled_layout(
            size, spec, None if planner.rest else self.choices.chunk_size or 2
        )
        fuses = planning.may_fuse(self._compiled, self._request, self.choices, layout)
        fuses = (
            fuses
            and not planner.is_deep
            and planning.can_fuse_stages(self._compiled, self._problem, self._batch)
        )
        side_by_side = size.directions_within(limit) if limit else None
        plan = planner.plan(layout, probes, side_by_side, fuses, self._compiled.run_eagerly)
        if self._is_stateful:  # its state has a row for each example of a whole batch
            plan = plan._replace(resamples=False)
        make, on_units = functools.partial(ProbeEvaluator, plan), _on_units(plan.layers, reaches)
        obstacles = self._analysis.obstacles
        return Scoring(
            make, layout, None, plan.layers, plan.stages, decorrelate, on_units, obstacles
        )

    def head_scores(self, spec: NoiseSpec, decorrelate: bool) -> Scoring[HeadEvaluator]:
        self._needs_examples = self._has_heads = True
        planner = heads.Planner(self._problem, self._batch, self._analysis)
        heads.check_objective(self.check, self._problem.objective)
        extras = {"heads": planner.first_heads}
        size = self._footprint(spec, decorrelate, planner.whole, keras.tree.flatten(extras))
        layout = self._settled_layout(size, spec, self.choices.chunk_size or 2)
        fuses = planning.may_fuse(self._compiled, self._request, self.choices, layout)
        plan = planner.plan(layout, fuses, self._compiled.run_eagerly)
        adapters = filter(None, (learner.adapter for learner in plan.blocks.learners))
        return Scoring(
            functools.partial(HeadEvaluator, plan),
            layout,
            decorrelate=decorrelate,
            on_units={adapter.indices: (0,) for adapter in adapters if adapter.has_one_matrix},
            blocks=plan.blocks,
            extras=extras,
        )

    def finish(self) -> None:
        self._analysis.tracer.forget_calls()

    def check_fitness(self, scorer: Scorer | None) -> None:
        objective = self._objective(scorer)
        if self._has_heads:
            heads.check_objective(self.check, objective)
        elif self._needs_examples:
            self._required(objective, scorer)

    def _objective(self, scorer: Scorer | None) -> Objective:
        if scorer is None:
            return self._compiled.loss
        self.check.check_pairing(objective := FitnessObjective(scorer, self._compiled.penalties))
        return objective

    def _creditable(self, objective: Objective, scorer: Scorer | None) -> Objective:
        """One that gives a score for each example; or raise `NotPerExample`."""
        if objective not in self._credited:
            try:
                self.check.check_per_example(objective)
                self._credited[objective] = objective
            except NotPerExample:
                self._credited[objective] = shares.shared(
                    objective,
                    self.pure,
                    self._batch,
                    self._analysis.tracer.predictions,
                    scorer is not None and scorer.on_host,
                )
        return self._credited[objective]

    def _required(self, objective: Objective, scorer: Scorer | None) -> Objective:
        try:
            return self._creditable(objective, scorer)
        except NotPerExample as reason:
            name = type(self._request.strategy_under(self.choices)).__name__
            raise ValueError(
                f"`{name}` needs a score for each example, and cannot find one, since {reason}. "
                "Use `OpenES`, which takes any objective: wrap the network in a new `ESModel` with "
                "`strategy='open_es'`."
            ) from None

    def _require_examples(self) -> list[tuple[int, ...]]:
        """Returns the outputs that each weight can change."""
        self._needs_examples, own = True, self._problem.objective
        objective = self._required(own, self._request.scorer)
        self._problem = self._problem._replace(objective=objective)
        predictions = self._analysis.tracer.predictions
        self._local = objective.sketch(self._batch, predictions)
        check = self.check if objective is own else ObjectiveCheck(self._local[1], predictions)
        self._tokens = None if self.choices.first_rules else check.tokens(self._local[0])
        if objective is not own:
            self.remarks = [
                "The score is of the whole batch, so each example's share in it is found by "
                "perturbing the outputs."
            ]
        return outputs.reaches(self.pure, objective, self._batch)

    @property
    def _factorable(self) -> frozenset[int]:
        return frozenset(adapter.indices[0] for adapter in self._analysis.low_rank)

    def _footprint(
        self,
        spec: NoiseSpec | None,
        decorrelate: bool,
        perturbed: list[int] | None = None,
        extras: Sequence[Tensor] = (),
    ) -> budget.Footprint:
        weights, swarm = self.pure.weights, self._request.swarm
        means = weights if decorrelate else []  # at the most
        return budget.footprint(
            weights,
            self.pure.buffers + self._compiled.optimizer.variables + means + list(extras),
            round(self._analysis.tracer.activations * self._growth),
            swarm.walkers + swarm.memory + 1 if swarm else 0,
            spec,
            range(len(weights)) if perturbed is None else perturbed,
            self._factorable,
            self.pure.frozen,
        )

    def _settled_layout(
        self, size: budget.Footprint, spec: NoiseSpec | None, asked: int | None
    ) -> Layout:
        """Makes the choices that are still open, within the user's budget."""
        compiled, request, problem, batch = (
            self._compiled,
            self._request,
            self._problem,
            self._batch,
        )
        jit_compile = planning.uses_xla(compiled, request, self.choices, problem, batch)
        chunk_size, limit = asked or self.choices.chunk_size, request.memory_budget
        if not chunk_size and spec:
            most = 1 if compiled.run_eagerly else planning.directions_at_once(size, limit)
            chunk_size = planning.chunk_size(
                problem._replace(objective=self._local[0]), self._local[1], spec, most
            )
        layout = Layout(int(chunk_size or 2), self._factorable, compiled.devices(jit_compile))
        if limit:
            candidates = min(layout.chunk_size, spec.size) if spec else 1
            size.check(limit, max(candidates // size.signs, 1))
        self.choices = self.choices._replace(chunk_size=layout.chunk_size, jit_compile=jit_compile)
        if self._needs_examples and request.has_default_sigma:
            return layout._replace(quantized=(*quantization.quantized(self.pure, batch.x).items(),))
        return layout


def _on_units(
    layers: Sequence[LayerInfo], reaches: list[tuple[int, ...]]
) -> dict[tuple[int, ...], tuple[int, ...]]:
    adapters = (one.adapter for one in layers if one.independent and not one.kind.on_weights)
    return {one.indices: reaches[one.indices[0]] for one in adapters if one.has_one_matrix}
