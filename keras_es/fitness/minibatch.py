"""The evaluators that score candidates on a minibatch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_es.core.directions import Direction, Full, LowRank
from keras_es.core.population import Layout, Population
from keras_es.core.seams import Clean, Trial
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.fitness import penalties
from keras_es.fitness.objective import Objective
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.site import LayerSite
from keras_es.taps.survey import Survey


@dataclasses.dataclass(frozen=True)
class Problem:
    """What stays the same from one minibatch to the next."""

    pure: PureNetwork
    survey: Survey
    objective: Objective
    # Counts the clean predictions in the model's metrics; returns those metrics' variables.
    update_metrics: Callable[[Batch, Tree], list[Tensor]]


class MinibatchEvaluator:
    """An `Evaluator`. Making one runs the clean pass, which every candidate then builds on."""

    def __init__(
        self, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        self.layout = layout
        self.sites = [LayerSite(role) for role in problem.survey.roles]
        self._problem, self._batch = problem, batch
        self._scope = functools.partial(problem.pure.scope, buffers=state.buffers, key=key)
        with self._scope(state.weights) as scope:
            calls = {site.role.tap.layer: site.recording_call for site in self.sites}
            self._predictions = problem.pure.run(batch.x, calls)
            metrics = problem.update_metrics(batch, self._predictions)
            buffers = [scope.get_current_value(buffer) for buffer in problem.pure.buffers]
            self.clean = Clean(problem.objective.total(batch, self._predictions), buffers, metrics)

    def scores(self, population: Population) -> Tensor:
        def along(direction: Direction) -> Tensor:
            movements = self._movements(population, direction, lambda role: role.shared_input)
            scores = []
            for sign in population.sampling.signs:
                with self._candidate(population, direction, sign, movements) as (_, predictions):
                    scores.append(self._problem.objective.total(self._batch, predictions))
            return ops.stack(scores)

        return population.map(along)

    def _movements(
        self, population: Population, direction: Direction, wanted: Callable[[Any], bool]
    ) -> dict[LayerSite, Tensor]:
        """sigma x E at the wanted sites, for the clean x."""
        return {
            site: site.role.tap.response(site.x, direction, population.sigmas[site.indices[0]])
            for site in self.sites
            if wanted(site.role)
        }

    @contextlib.contextmanager
    def _candidate(
        self,
        population: Population,
        direction: Direction,
        sign: float,
        movements: dict[LayerSite, Tensor],
    ) -> Iterator[tuple[Scope, Tree]]:
        """Run one candidate. Its scope stays open, so that regularisers see its weights."""
        steps = [sign * sigma for sigma in population.sigmas]
        weights = [
            _moved(*parts) if isinstance(parts[2], Full) else functools.partial(_moved, *parts)
            for parts in zip(population.weights, steps, direction, strict=True)
        ]
        calls = {}
        for tap in self._problem.survey.dense:
            index = tap.indices[0]
            if isinstance(noise := direction[index], LowRank):
                calls[tap.layer] = tap.low_rank_call(population.weights[index], noise, steps[index])
        for site in self.sites:
            if site.role.shared_input:
                calls[site.role.tap.layer] = site.moved_call(movements[site], sign)
        with self._scope(weights) as scope:
            yield scope, self._problem.pure.run(self._batch.x, calls)


class MinibatchExampleEvaluator(MinibatchEvaluator):
    """An `ExampleEvaluator`."""

    def __init__(
        self, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        super().__init__(problem, layout, state, batch, key)
        self.projected = [site for site in self.sites if site.role.projected]
        with self._scope(state.weights):
            self.clean_examples = self._examples(self._predictions)

    def trial(self, population: Population, direction: Direction) -> Trial:
        movements = self._movements(population, direction, lambda r: r.shared_input or r.projected)
        examples, shared = [], []
        for sign in population.sampling.signs:
            with self._candidate(population, direction, sign, movements) as (scope, predictions):
                examples.append(self._examples(predictions))
                shared.append(penalties.joint_penalty(scope, self._problem.pure.weights))
        return Trial(
            ops.stack(examples),
            [] if shared[0] is None else [-ops.stack(shared)],
            [movements[site] for site in self.projected],
        )

    def separable_slopes(self, population: Population) -> list[Tensor]:
        variables = self._problem.pure.weights
        return list(
            map(penalties.separable_slope, variables, population.weights, population.sigmas)
        )

    def _examples(self, predictions: Tree) -> Tensor:
        scores = self._problem.objective.per_example(self._batch, predictions)
        return ops.cast(scores, keras.config.floatx())


def _moved(weight: Tensor, step: Tensor, noise: Full | LowRank) -> Tensor:
    return weight + step * noise.formed()
