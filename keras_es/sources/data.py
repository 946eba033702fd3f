"""Scores from minibatches."""

import math
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from keras_es.backends import descent
from keras_es.core import Batch, Clean, Key, State, Tensor, compat
from keras_es.core.compat import Scope, updaters
from keras_es.graph.analysis import Analysis
from keras_es.graph.records import LayerInfo
from keras_es.objectives import NotPerExample, Objective, sum_joint_penalty
from keras_es.objectives.base import find_reached_outputs
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.batch_probes import BatchProbes
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.example_probes import ExampleProbes
from keras_es.objectives.scorers import FitnessObjective
from keras_es.rules.dense import DenseRule
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.sources import Choices, Compiled, Request, Source, no_metrics, planning, refusals
from keras_es.sources.footprint import Footprint
from keras_es.sources.passes import BatchPass, Problem
from keras_es.sources.scoring import Scoring, ScoringPlanner


class DataSource(Source):
    """Making one analyses the network on the first batch.

    Attributes:
        batch: The first batch; or a few of its examples, for a large network.
        predictions: The network's outputs on `batch`.
        problem: What every pass needs.
        is_stateful: Whether a layer keeps state that Keras does not list, as a stateful RNN does.
        has_joint_penalty: Whether the loss has `add_loss` terms or a custom regulariser.
        steps_for_xla: How long a run must be for XLA to repay its wait.
        tokens: How many scores an example has, if it has one for each of its positions.
    """

    analysis: Analysis  # only until the step is built, since it holds every layer's output

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        super().__init__(compiled, request, choices)
        pure = self.pure
        full_batch_size = int(batch.size)
        if not (request.scorer or request.limits):  # their scores may need a whole batch
            batch = planning.choose_batch_to_analyse(compiled, pure, batch)
        self.batch = batch
        self.analysis = Analysis(pure, batch)
        self.predictions = self.analysis.predictions
        self._activations = round(self.analysis.activations * full_batch_size / int(batch.size))
        self.is_stateful = refusals.add_unlisted_state(pure, self.analysis, request)

        with Scope() as scope:  # losses and metrics build at their first call
            compiled.update_metrics(batch, pure.run(batch.x, {}))  # with its `add_loss` terms
            self.has_joint_penalty = sum_joint_penalty(scope, pure.weights) is not None
            if request.reward:
                request.reward.update_state(batch.y, self.predictions, batch.sample_weight)
        refusals.check_trainable(pure)
        descent.build(compiled.optimizer, pure.weights)

        self.check = ObjectiveCheck(
            batch, self.predictions, lambda: pure.predict_perturbed(batch.x)
        )
        objective = self.make_objective(request.scorer)
        low_rank = [rule for rule in self.analysis.rules if isinstance(rule, DenseRule)]
        self.problem = Problem(
            pure, objective, compiled.update_metrics, self.analysis.prefix, low_rank
        )
        self.sign = objective.sign
        self.tokens: int | None = None
        self._factorable = frozenset(rule.indices[0] for rule in low_rank)  # the Dense kernels
        self._scorings: dict[Objective, Scoring] = {}
        if request.reward:
            self._reward_problem = Problem(pure, FitnessObjective(request.reward), no_metrics)
            self.check.check_pairing(self._reward_problem.objective)

    def run(
        self, state: State, batch: Batch, key: Key, layers: Sequence[LayerInfo] = ()
    ) -> BatchPass:
        return BatchPass(self.problem, state, batch, key, layers)

    def reward(self, state: State, batch: Batch, key: Key) -> Clean:
        return BatchPass(self._reward_problem, state, batch, key).result

    def plan(
        self, spec: NoiseSpec | None, chunk_size: int | None
    ) -> tuple[Layout, list[LayerInfo]]:
        layout = self.choose_layout(self.measure_footprint(spec), spec, chunk_size)
        if spec is None:
            return layout, []
        runs_one_direction = layout.chunk_size <= len(spec.signs) and layout.devices.count == 1
        has_plain_noise = not (spec.rank or spec.is_scaled)
        if runs_one_direction and has_plain_noise and planning.is_large(self.pure.network):
            return layout._replace(regenerates=True), []
        # Both candidates of a pair can share the products of these layers.
        find_first_layers = []
        for info in self.analysis.single:
            if info.has_fixed_input and info.rule.has_candidate_response:
                find_first_layers.append(info)
        return layout, find_first_layers

    def make_objective(self, scorer: Scorer | None) -> Objective:
        """Makes and checks the objective of a fitness. Without one, it is the compiled loss."""
        if scorer is None:
            return self.compiled.loss
        objective = FitnessObjective(scorer, self.compiled.penalties)
        self.check.check_pairing(objective)
        return objective

    def plan_scoring(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        """Settles, once, how each example gets a score of its own; or raises `NotPerExample`."""
        if objective not in self._scorings:
            side_by_side = not self.compiled.run_eagerly
            planner = ScoringPlanner(
                self.pure, self.batch, self.predictions, self.check, side_by_side
            )
            self._scorings[objective] = planner.plan(objective, scorer)
        return self._scorings[objective]

    def should_credit_examples(self, has_done_so: bool | None) -> bool:
        """Whether "auto" should score each example. If not, `remarks` gets the reason.

        A run that has done so before goes on so, if it still can.
        """
        try:
            scoring = self.plan_scoring(self.problem.objective, self.request.scorer)
        except NotPerExample as reason:
            self.remarks = [f"Examples cannot be credited apart, since {reason}."]
            return False
        weights = _count_numbers(self.pure.weights)
        outputs = scoring.unit_count
        if isinstance(scoring.probes, BatchProbes) and weights < outputs and not has_done_so:
            self.remarks = [
                f"The score is of the whole batch, which has {outputs:,} outputs. The "
                f"{weights:,} weights are fewer to search, so each candidate is scored whole."
            ]
            return False
        return True

    def solve_candidates_if_fewer(self) -> int | None:
        """Where a solver's example has more outputs than there are weights, search the weights.

        Returns how many candidates the solver then scores instead of its probes; else None.
        """
        objective = self.problem.objective
        scoring = self.plan_scoring(objective, self.request.scorer)
        weights = _count_numbers(self.pure.weights)
        outputs = scoring.unit_count // int(self.batch.size)
        if not isinstance(scoring.probes, ExampleProbes) or weights >= outputs:
            return None
        self._scorings[objective] = Scoring(
            remark=f"The {weights:,} weights are fewer to search than an example's {outputs:,} "
            "outputs, so the fitness scores the candidates themselves."
        )
        return 2 * scoring.probes.pairs

    def enable_example_scores(self) -> list[tuple[int, ...]]:
        """Prepares all later passes for `ExampleScores`, and sets `tokens`.

        Returns, for each weight, the indices of the outputs whose scores it can change.
        """
        objective = self.problem.objective
        scoring = self.plan_scoring(objective, self.request.scorer)
        self.problem = self.problem._replace(ends=scoring.ends, probes=scoring.probes)
        self.analysis.ends = scoring.ends.layers
        self.remarks = [scoring.remark] if scoring.remark else []
        if scoring.probes:
            self.tokens = scoring.count_tokens(self.predictions)
            return [(0,)] * len(self.pure.weights)
        self.tokens = self.check.count_tokens(objective)
        return find_reached_outputs(self.pure, objective, self.batch)

    def find_preconditioning_obstacle(self, indices: tuple[int, ...]) -> str | None:
        """Why the gradient of the layer with these weights may not be preconditioned; or None.

        SGD's rate is in the gradient's own units. And where a penalty, a constraint or a cut acts
        against the data, preconditioning would move the point at which they balance.
        """
        weights = [self.pure.weights[index] for index in indices]
        if _is_any_under_sgd(weights, self.compiled.optimizer):
            return "its optimizer is SGD"
        if self.request.sparsity:
            return "the model has `Sparsity`"
        if self.has_joint_penalty:
            return "the loss has `add_loss` terms or a custom regulariser"
        if any(weight.regularizer for weight in weights):
            return "it has a regulariser"
        if any(weight.constraint for weight in weights):
            return "it has a constraint"
        return None

    def measure_footprint(
        self,
        spec: NoiseSpec | None,
        decorrelate: bool = False,
        perturbed: list[int] | None = None,
        extras: Sequence[Tensor] = (),
    ) -> Footprint:
        """Counts the numbers that a step holds.

        Args:
            spec: How the perturbed weights get their noise.
            decorrelate: Whether the preconditioner keeps running means of the gradients.
            perturbed: The indices of the weights that get noise. By default, all do.
            extras: What else the strategy keeps between steps.
        """
        weight_count = _count_numbers(self.pure.weights)
        state = weight_count
        state += _count_numbers([*self.pure.buffers, *self.compiled.optimizer.variables, *extras])
        if decorrelate:
            state += weight_count  # at the most
        swarm = self.request.swarm
        frozen_bytes = sum(
            math.prod(weight.shape) * np.dtype(weight.dtype).itemsize for weight in self.pure.frozen
        )
        return Footprint(
            # The state is held before and after a step, and so are two estimates.
            state=2 * (state + weight_count),
            further_states=swarm.walkers + swarm.memory + 1 if swarm else 0,
            activations=self._activations,
            noise=self._count_noise(spec, perturbed),
            signs=len(spec.signs) if spec else 1,
            frozen_bytes=frozen_bytes,
        )

    def choose_layout(self, size: Footprint, spec: NoiseSpec | None, asked: int | None) -> Layout:
        """Chooses the chunk size, unless one is `asked` for, and whether to use XLA.

        The choice of XLA stays open where only a long run would repay it. A step that exceeds the
        user's memory budget is refused.
        """
        compiled = self.compiled
        budget = self.request.memory_budget
        jit_compile = planning.settle_xla(compiled, self.request, self.choices)
        self.steps_for_xla = planning.count_steps_for_xla(compiled, size, spec)
        if jit_compile is None and not self.steps_for_xla:
            jit_compile = self.can_use_xla()

        if asked:
            chunk_size = int(asked)
        elif self.choices.chunk_size:
            chunk_size = int(self.choices.chunk_size)
        elif spec:
            chunk_size = int(planning.choose_chunk_size(compiled, self.problem, size, spec, budget))
        else:
            chunk_size = 2
        layout = Layout(chunk_size, self._factorable, compiled.devices(bool(jit_compile)))

        if budget:
            candidates = min(chunk_size, spec.size) if spec else 1
            size.check_budget(budget, directions=max(candidates // size.signs, 1))
        self.choices = self.choices._replace(chunk_size=chunk_size, jit_compile=jit_compile)
        return layout

    def can_use_xla(self) -> bool:
        return planning.can_use_xla(self.problem, self.batch, self.request.reward)

    def _count_noise(self, spec: NoiseSpec | None, perturbed: Iterable[int] | None) -> int:
        """The numbers in one direction's noise. Under a joint penalty, every weight gets some."""
        weights = self.pure.weights
        if perturbed is None or self.has_joint_penalty:
            perturbed = range(len(weights))
        count = 0
        for index in perturbed:
            if spec and spec.rank and index in self._factorable:
                count += spec.rank * sum(weights[index].shape)
            else:
                count += math.prod(weights[index].shape)
        return count


def _count_numbers(variables: Iterable[Tensor]) -> int:
    return sum(math.prod(variable.shape) for variable in variables)


def _is_any_under_sgd(weights: list[keras.Variable], optimizer: keras.Optimizer) -> bool:
    """Whether SGD, alone or as a part of this optimizer, updates any of these weights."""
    ids_under_sgd: set[int] = set()
    for updater in updaters(optimizer):
        if isinstance(updater, keras.optimizers.SGD):
            ids_under_sgd.update(id(weight) for weight in compat.updated_weights(updater))
    return any(id(weight) in ids_under_sgd for weight in weights)
