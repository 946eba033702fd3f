"""Scores from minibatches, in a run with limits."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from keras import ops

from keras_es.core import Batch, Key, State, Tensor, Tree
from keras_es.core.compat import overriding
from keras_es.core.trees import zero_non_finite
from keras_es.graph.ends import NoEnds
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.failures import score_alone
from keras_es.objectives.lagrangian import LagrangianProbes, read_multipliers
from keras_es.objectives.pooling import PooledScorer
from keras_es.objectives.probes import Probes
from keras_es.sampling.candidates import Candidates, NoiseSpec, Scores
from keras_es.sources import Choices, Compiled, Request, no_metrics
from keras_es.sources.data import DataSource
from keras_es.sources.footprint import Footprint
from keras_es.sources.passes import BatchPass
from keras_es.sources.scoring import Scoring, ScoringPlanner, make_probed_scoring

_WEIGHT_COPIES = 4  # that `step/averaging.py` keeps


class LagrangianScores(NamedTuple):
    """What a population's candidates have shown about the objective and the limits."""

    scores: Scores  # in which the limits count where candidates are compared
    gradient_sizes: Tensor  # (1 + limits,): the spread of each score among the candidates


class LimitedSource(DataSource):
    """Every example's score, and every candidate's, is that of the Lagrangian."""

    def __init__(
        self, compiled: Compiled, request: Request, choices: Choices, batch: Batch
    ) -> None:
        self._limits = request.limits
        self._pooled = [scorer for scorer in request.scorers if isinstance(scorer, PooledScorer)]
        super().__init__(compiled, request, choices, batch)
        for limit in self._limits:
            with limit.naming_errors():
                self.check.check_pairing(limit.objective)

    def plan_scoring(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        if objective not in self._scorings:
            probes = self._plan_probes(objective, scorer).probes
            assert probes
            self._scorings[objective] = self.add_limit_probes(probes)
        return self._scorings[objective]

    def add_limit_probes(self, of_objective: Probes) -> Scoring:
        """How the objective and all limits are probed; or this raises `NotPerExample`."""
        scorings = []
        for limit in self._limits:
            try:
                scorings.append(self._plan_probes(limit.objective, limit.scorer))
            except NotPerExample as reason:
                raise NotPerExample(f"under the limit on {limit.name}, {reason}") from None
        of_limits = [scoring.probes for scoring in scorings if scoring.probes]
        probes = LagrangianProbes(of_objective, of_limits)
        return make_probed_scoring(probes, scorings[0].ends, scorings[0].shapes)

    def _plan_probes(self, objective: Objective, scorer: Scorer | None) -> Scoring:
        side_by_side = not self.compiled.run_eagerly
        planner = ScoringPlanner(self.pure, self.batch, self.predictions, self.check, side_by_side)
        try:
            return planner.plan_probes(objective, scorer)
        except NoEnds as reason:
            raise NotPerExample(f"limits are probed, and {reason}") from None

    def add_limit_scores(
        self, clean: BatchPass, candidates: Candidates, scores: Scores
    ) -> LagrangianScores:
        """Runs the candidates once more for each limit. `scores` are those of the objective."""
        multipliers = read_multipliers(clean.state)
        assert multipliers is not None
        layers = [record.info for record in clean.records]
        compared = scores.compared
        sizes = [_measure_spread(compared)]
        for index, limit in enumerate(self._limits):
            problem = clean.problem._replace(objective=limit.objective, update_metrics=no_metrics)
            limit_pass = BatchPass(problem, clean.state, clean.batch, clean.key, layers)
            limit_scores = limit_pass.scores(candidates).compared
            sizes.append(_measure_spread(limit_scores))
            multiplier = multipliers[index]
            compared = compared + ops.where(multiplier > 0, multiplier * limit_scores, 0.0)
        return LagrangianScores(scores._replace(compared=compared), ops.stack(sizes))

    def first_counts(self) -> Tree:
        """What the limits on ratios have counted before the first step."""
        return [scorer.first_counts() for scorer in self._pooled]

    def next_counts(self, counts: Tree, batch: Batch, predictions: Tree) -> Tree:
        pairs = zip(self._pooled, counts, strict=True)
        return [scorer.next_counts(earlier, batch, predictions) for scorer, earlier in pairs]

    @contextlib.contextmanager
    def pooling(self, counts: Tree) -> Iterator[None]:
        """Within this block, the limits on ratios score a batch together with these counts."""
        with contextlib.ExitStack() as stack:
            for scorer, earlier in zip(self._pooled, counts, strict=True):
                stack.enter_context(overriding(scorer, earlier_counts=earlier))
            yield

    def measure_slacks(self, state: State, batch: Batch, predictions: Tree, key: Key) -> Tensor:
        """How far the predictions are within each limit on this batch, as (limits,)."""
        slacks = []
        for limit in self._limits:
            with self.pure.scope(state.weights, state.buffers, self.pure.random_state(key)):
                outcomes = limit.objective.outcomes(batch, predictions)
            value = limit.settings.sign * score_alone(outcomes).scores[0]
            slacks.append(limit.measure_slack(value))
        return ops.stack(slacks)

    def measure_footprint(
        self,
        spec: NoiseSpec | None,
        decorrelate: bool = False,
        perturbed: list[int] | None = None,
        extras: Sequence[Tensor] = (),
    ) -> Footprint:
        copies = _WEIGHT_COPIES * self.pure.weights
        return super().measure_footprint(spec, decorrelate, perturbed, [*extras, *copies])


def _measure_spread(scores: Tensor) -> Tensor:
    """The standard deviation of the finite `scores`, of shape (candidates,)."""
    count = ops.sum(ops.cast(ops.isfinite(scores), scores.dtype))
    mean = ops.divide_no_nan(ops.sum(zero_non_finite(scores)), count)
    squares = ops.square(zero_non_finite(scores - mean))
    return ops.sqrt(ops.divide_no_nan(ops.sum(squares), count))
