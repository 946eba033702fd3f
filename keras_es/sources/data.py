"""Scores from minibatches."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_es.backends import descent
from keras_es.core import Batch, Clean, Key, State, Tensor, compat
from keras_es.core.compat import Scope, updaters
from keras_es.graph.analysis import Analysis
from keras_es.graph.records import LayerInfo
from keras_es.objectives import NotPerExample, Objective, joint_penalty, outputs_reached
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.probes import BatchProbes, ExampleProbes
from keras_es.objectives.scorers import FitnessObjective, Scorer
from keras_es.rules.dense import DenseRule
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.sources import Choices, Compiled, Request, Source, no_metrics, planning, refusals
from keras_es.sources.passes import BatchPass, Problem
from keras_es.sources.planning import Footprint
from keras_es.sources.scoring import FirstBatch, Scoring


class DataSource(Source):
    """Making one analyses the network on the first batch.

    Attributes:
        problem: What every pass needs.
        steps_for_xla: How long a run must be for XLA to repay its wait.
        tokens: How many scores an example has, if it has one for each of its positions.
    """

    analysis: Analysis  # only until the step is built, since it holds every layer's output

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        super().__init__(compiled, request, choices)
        pure, size = self.pure, int(batch.size)
        if not request.scorer:  # a fitness may need a whole batch
            batch = planning.batch_to_analyse(compiled, pure, batch)
        self.analysis = analysis = Analysis(pure, batch)
        self.batch, self.predictions = batch, analysis.predictions
        self._activations = round(analysis.activations * size / int(batch.size))
        self.is_stateful = refusals.add_unlisted_state(pure, analysis, request)
        with Scope() as scope:  # losses and metrics build at their first call
            compiled.update_metrics(batch, pure.run(batch.x, {}))  # with its `add_loss` terms
            self.has_joint_penalty = joint_penalty(scope, pure.weights) is not None
            if request.reward:
                request.reward.update_state(batch.y, self.predictions, batch.sample_weight)
        refusals.check_trainable(pure)
        descent.build(compiled.optimizer, pure.weights)
        self.check = ObjectiveCheck(
            batch, self.predictions, lambda: pure.predict_perturbed(batch.x)
        )
        objective = self.objective_of(request.scorer)
        low_rank = [rule for rule in analysis.rules if isinstance(rule, DenseRule)]
        self.problem = Problem(pure, objective, compiled.update_metrics, analysis.prefix, low_rank)
        self.sign = objective.sign
        self._factorable = frozenset(rule.indices[0] for rule in low_rank)
        self.tokens: int | None = None
        self._scorings: dict[Objective, Scoring] = {}
        if request.reward:
            self._reward = Problem(pure, FitnessObjective(request.reward), no_metrics)
            self.check.check_pairing(self._reward.objective)

    def run(
        self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()
    ) -> BatchPass:
        return BatchPass(self.problem, state, batch, key, layers)

    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        return BatchPass(self._reward, state, batch, key).clean

    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        layout = self.layout(self.footprint(spec), spec, chunk_size)
        if spec is None:
            return layout, []
        is_alone = layout.chunk_size <= len(spec.signs) and layout.devices.count == 1
        if is_alone and not (spec.rank or spec.is_scaled) and planning.is_large(self.pure.network):
            return layout._replace(regenerates=True), []
        first = (info for info in self.analysis.single if info.shared_input)
        return layout, [info for info in first if info.rule.is_followed_by_candidates]

    def objective_of(self, scorer: Scorer | None) -> Objective:
        if scorer is None:
            return self.compiled.loss
        self.check.check_pairing(objective := FitnessObjective(scorer, self.compiled.penalties))
        return objective

    def plan_scoring(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """How each example can get a score of its own; or raise `NotPerExample`."""
        if objective not in self._scorings:
            side_by_side = not self.compiled.run_eagerly
            first = FirstBatch(self.pure, self.batch, self.predictions, self.check, side_by_side)
            self._scorings[objective] = first.plan_scoring(objective, scorer)
        return self._scorings[objective]

    def should_credit_examples(self, has_done_so: bool | None) -> bool:
        """The choice of "auto". A run that has credited examples goes on so, if it still can."""
        try:
            scoring = self.plan_scoring(self.problem.objective, self.request.scorer)
        except NotPerExample as reason:
            self.remarks = [f"Examples cannot be credited apart, since {reason}."]
            return False
        weights = self._count_weights()
        if isinstance(scoring.probes, BatchProbes) and weights < scoring.units and not has_done_so:
            self.remarks = [
                f"The score is of the whole batch, which has {scoring.units:,} outputs. The "
                f"{weights:,} weights are fewer to search, so each candidate is scored whole."
            ]
        return not self.remarks

    def solve_candidates_if_fewer(self) -> int | None:
        """Where a solver's example has more outputs than there are weights, search the weights.

        Returns how many candidates the solver then scores in place of its probes.
        """
        objective = self.problem.objective
        scoring = self.plan_scoring(objective, self.request.scorer)
        weights = self._count_weights()
        outputs = scoring.units // int(self.batch.size)
        if not isinstance(scoring.probes, ExampleProbes) or weights >= outputs:
            return None
        self._scorings[objective] = Scoring(
            remark=f"The {weights:,} weights are fewer to search than an example's {outputs:,} "
            "outputs, so the fitness scores the candidates themselves."
        )
        return 2 * scoring.probes.pairs

    def _count_weights(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.pure.weights)

    def score_examples(self) -> list[tuple[int, ...]]:
        """From now on, passes can. Returns the outputs that each weight can change."""
        objective = self.problem.objective
        scoring = self.plan_scoring(objective, self.request.scorer)
        self.problem = self.problem._replace(ends=scoring.ends, probes=scoring.probes)
        self.analysis.ends = scoring.ends.layers
        self.remarks = [scoring.remark] if scoring.remark else []
        if scoring.probes:
            self.tokens = scoring.tokens(self.predictions)
            return [(0,)] * len(self.pure.weights)
        self.tokens = self.check.tokens(objective)
        return outputs_reached(self.pure, objective, self.batch)

    def obstacle_to_decorrelation(self, indices: tuple[int, ...]) -> str | None:
        """Why the estimate for the layer with these weights may not be decorrelated, if it may not.

        SGD's rate is in the gradient's own units. And where a penalty, a constraint or a cut acts
        against the data, decorrelating would move the point at which they balance.
        """
        weights, parts = [self.pure.weights[i] for i in indices], updaters(self.compiled.optimizer)
        plain = (part for part in parts if isinstance(part, keras.optimizers.SGD))
        under_sgd = {id(weight) for part in plain for weight in compat.updated_weights(part)}
        reasons = {
            "its optimizer is SGD": not under_sgd.isdisjoint(map(id, weights)),
            "the model has `Sparsity`": self.request.sparsity,
            "the loss has `add_loss` terms or a custom regulariser": self.has_joint_penalty,
            "it has a regulariser": any(weight.regularizer for weight in weights),
            "it has a constraint": any(weight.constraint for weight in weights),
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def footprint(
        self,
        spec: NoiseSpec | None,
        decorrelate: bool = False,
        perturbed: list[int] | None = None,
        extras: Sequence[Tensor] = (),
    ) -> Footprint:
        """`spec` is how the `perturbed` weights get their noise; by default, all do."""
        weights, swarm, rank = self.pure.weights, self.request.swarm, spec and spec.rank
        means = weights if decorrelate else []  # at the most
        others = [*self.pure.buffers, *self.compiled.optimizer.variables, *means, *extras]
        noise = sum(
            rank * sum(weights[i].shape)
            if rank and i in self._factorable
            else math.prod(weights[i].shape)
            for i in (
                range(len(weights)) if perturbed is None or self.has_joint_penalty else perturbed
            )
        )
        # The weights and the slots are held before and after a step, and so are two estimates.
        state = 2 * sum(math.prod(variable.shape) for variable in [*weights, *others, *weights])
        walkers = swarm.walkers + swarm.memory + 1 if swarm else 0
        frozen = sum(math.prod(v.shape) * np.dtype(v.dtype).itemsize for v in self.pure.frozen)
        return Footprint(
            state, walkers, self._activations, noise, len(spec.signs) if spec else 1, frozen
        )

    def layout(self, size: Footprint, spec: NoiseSpec | None, asked: int | None) -> Layout:
        """Makes the choices that are still open, within the user's budget. That of XLA may wait."""
        compiled, limit = self.compiled, self.request.memory_budget
        jit_compile = planning.settled_xla(compiled, self.request, self.choices)
        self.steps_for_xla = planning.steps_for_xla(compiled, size, spec)
        if jit_compile is None and not self.steps_for_xla:
            jit_compile = self.can_use_xla()
        chunk_size = asked or self.choices.chunk_size
        if not chunk_size and spec:
            chunk_size = planning.chunk_size(compiled, self.problem, size, spec, limit)
        layout = Layout(int(chunk_size or 2), self._factorable, compiled.devices(bool(jit_compile)))
        if limit:
            candidates = min(layout.chunk_size, spec.size) if spec else 1
            size.check(limit, max(candidates // size.signs, 1))
        self.choices = self.choices._replace(chunk_size=layout.chunk_size, jit_compile=jit_compile)
        return layout

    def can_use_xla(self) -> bool:
        return planning.can_use_xla(self.problem, self.batch, self.request.reward)
