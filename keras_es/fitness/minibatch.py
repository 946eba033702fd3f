"""The evaluators that score candidates on a minibatch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
from keras import ops

from keras_es.core import trees
from keras_es.core.decorrelation import ROWS, Inputs
from keras_es.core.directions import Direction, Full, LowRank
from keras_es.core.population import Layout, Population
from keras_es.core.seams import Clean, Trial
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.fitness import outputs as by_output
from keras_es.fitness import penalties
from keras_es.fitness.objective import Objective
from keras_es.taps.passes import Calls, PureNetwork, Scope, merged
from keras_es.taps.site import LayerSite
from keras_es.taps.survey import Survey
from keras_es.taps.tap import Tap


@dataclasses.dataclass(frozen=True)
class Problem:
    """What stays the same from one minibatch to the next."""

    pure: PureNetwork
    survey: Survey
    objective: Objective
    # Counts the clean predictions in the model's metrics; returns those metrics' variables.
    update_metrics: Callable[[Batch, Tree], list[Tensor]]
    reaches: Sequence[tuple[int, ...]] = ()  # as in `ExampleEvaluator`


class CleanPass:
    """What all evaluators on a minibatch share. Making one runs the unperturbed network."""

    def __init__(
        self,
        problem: Problem,
        layout: Layout,
        state: State,
        batch: Batch,
        key: Key,
        calls: Calls | None = None,
    ) -> None:
        self.layout = layout
        self._problem, self._batch, self._state = problem, batch, state
        self._scope = functools.partial(problem.pure.scope, buffers=state.buffers, key=key)
        with self._scope(state.weights) as self._clean_scope:
            self._predictions = problem.pure.run(batch.x, calls or {})
            self._score = problem.objective.total(batch, self._predictions)
            self._penalty = penalties.joint_penalty(self._clean_scope, problem.pure.weights)
        layers = problem.pure.network._flatten_layers()
        self._added = {layer: set(layer._loss_ids) for layer in layers}

    @functools.cached_property
    def clean(self) -> Clean:
        # Each later pass makes the layers forget which of this one's `add_loss` terms are theirs.
        for layer, ids in self._added.items():
            layer._loss_ids.update(ids)
        with self._clean_scope:
            metrics = self._problem.update_metrics(self._batch, self._predictions)
        return Clean(self._score, self._predictions, metrics)

    @property
    def clean_shared(self) -> Tensor | None:
        return None if self._penalty is None else -ops.reshape(self._penalty, (1,))

    def observed(self, state: State) -> State:
        # One bad example spoils a batch statistic, even where the others can still train.
        def latest(variable: keras.Variable, old: Tensor) -> Tensor:
            new = self._clean_scope.state_mapping.get(id(variable))
            return old if new is None else trees.select(trees.all_finite(new), new, old)

        pure = self._problem.pure
        return state._replace(
            weights=list(map(latest, pure.weights, state.weights)),
            buffers=list(map(latest, pure.buffers, state.buffers)),
        )

    def separable_slopes(self, sigmas: list[Tensor]) -> list[Tensor]:
        variables = self._problem.pure.weights
        return list(map(penalties.separable_slope, variables, self._state.weights, sigmas))

    def _inputs(self, layers: Iterable[tuple[Tap, Tensor]]) -> list[Inputs]:
        return [Inputs(t.indices, t.some_inputs(x, ROWS)) for t, x in layers if t.has_one_matrix]

    def _clean_examples(self) -> Tensor:
        with self._scope(self._state.weights):
            return self._examples(self._predictions)

    def _examples(self, predictions: Tree) -> Tensor:
        scores = self._problem.objective.per_example(self._batch, predictions)
        return ops.cast(scores, keras.config.floatx())


class MinibatchEvaluator(CleanPass):
    """An `Evaluator`. Every candidate builds on the clean pass."""

    def __init__(
        self, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        self.sites = [LayerSite(role) for role in problem.survey.roles]
        calls = merged(site.recording_calls() for site in self.sites)
        super().__init__(problem, layout, state, batch, key, calls)

    def scores(self, population: Population) -> Tensor:
        def along(direction: Direction) -> Tensor:
            movements = self._movements(population, direction, lambda role: role.shared_input)
            scores = []
            for sign in population.sampling.signs:
                with self._candidate(population, direction, sign, movements, {}) as (_, outputs):
                    scores.append(self._problem.objective.total(self._batch, outputs))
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
        seen: dict[LayerSite, list[Tensor]],
    ) -> Iterator[tuple[Scope, Tree]]:
        """Run one candidate. Its scope stays open, so that regularisers see its weights.

        The sites in `seen` add their pre-activations to it.
        """
        steps = [sign * sigma for sigma in population.sigmas]
        weights = [
            _moved(*parts) if isinstance(parts[2], Full) else functools.partial(_moved, *parts)
            for parts in zip(population.weights, steps, direction, strict=True)
        ]
        calls: dict[keras.Layer, Callable[..., Tensor]] = {}
        for tap in self._problem.survey.dense:
            index = tap.indices[0]
            if isinstance(noise := direction[index], LowRank):
                calls[tap.layer] = tap.low_rank_call(population.weights[index], noise, steps[index])
        for site in self.sites:
            if site.role.shared_input or site in seen:
                calls |= site.candidate_calls(movements.get(site), sign, seen.get(site, []))
        with self._scope(weights) as scope:
            yield scope, self._problem.pure.run(self._batch.x, calls)


class MinibatchExampleEvaluator(MinibatchEvaluator):
    """An `ExampleEvaluator`."""

    def __init__(
        self, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        super().__init__(problem, layout, state, batch, key)
        self.projected = [site for site in self.sites if site.role.projected]
        self.mapped = [site for site in self.sites if site.role.tail is not None]
        self.clean_examples, self.reaches = self._clean_examples(), problem.reaches

    def _examples(self, predictions: Tree) -> Tensor:
        return ops.stack(by_output.per_output(self._problem.objective, self._batch, predictions))

    def inputs(self) -> list[Inputs]:
        return self._inputs((site.role.tap, site.x) for site in self.projected + self.mapped)

    def trial(self, population: Population, direction: Direction) -> Trial:
        movements = self._movements(population, direction, lambda r: r.shared_input or r.projected)
        examples, shared, seen = [], [], {site: list[Tensor]() for site in self.mapped}
        for sign in population.sampling.signs:
            with self._candidate(population, direction, sign, movements, seen) as (scope, outputs):
                examples.append(self._examples(outputs))
                shared.append(penalties.joint_penalty(scope, self._problem.pure.weights))
        return Trial(
            ops.stack(examples),
            [] if shared[0] is None else [-ops.stack(shared)],
            [site.felt(movements[site]) for site in self.projected]
            + [site.felt_between(*pair) for site, pair in seen.items()],
        )


def _moved(weight: Tensor, step: Tensor, noise: Full | LowRank) -> Tensor:
    return weight + step * noise.formed()
