"""The evaluator that scores candidates in a simulator. It runs eagerly, never in a trace."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core import noise, trees
from keras_es.core.directions import Direction
from keras_es.core.population import Layout, Population
from keras_es.core.seams import Clean, Estimate, Estimator, Recall
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.simulation import precision
from keras_es.simulation.messages import Job, Noise, Outcome, Task, stack_behaviors
from keras_es.simulation.simulation import Simulation
from keras_es.taps.passes import PureNetwork, Scope, constrained


def episode_seeds(key: Key, count: int) -> list[int]:
    """Small enough for every generator that a simulator may seed."""
    return np.random.default_rng(noise.as_integer(key)).integers(2**31, size=count).tolist()


def job_for(pure: PureNetwork, state: State) -> Job:
    """New weights, and those that a user has set, may lie outside their constraints."""
    variables = map(id, pure.weights + pure.buffers)
    values = dict(zip(variables, pure.constrain(state.weights) + state.buffers, strict=True))
    weights = [values[id(variable)] for variable in pure.network.weights]
    return Job(trees.to_numpy(weights), trees.to_numpy(state.memory.get("observations")), None)


class SimulatorEvaluator:
    """An `Evaluator`. It gives a population's scores less the best of them.

    Its `behaviors` and `raw_scores` are those of the candidates that it last scored.
    """

    def __init__(
        self,
        simulation: Simulation,
        pure: PureNetwork,
        layout: Layout,
        update_metrics: Callable[[Batch, Tree], list[Tensor]],
        state: State,
        batch: Batch,
        key: Key,
    ) -> None:
        self.layout = layout
        self.behaviors: np.ndarray | None = None
        self.raw_scores = np.zeros(0)
        self._simulation, self._pure, self._state, self._key = simulation, pure, state, key
        self._update_metrics = functools.partial(update_metrics, batch)
        self._outcomes: list[Outcome] = []

    @functools.cached_property
    def clean(self) -> Clean:
        task = Task(0, 1, self._seeds, len(self._seeds))
        (outcome,) = self._simulation.run(self._job, [task])
        mean = _mean_returns(outcome)
        with Scope(lambda variable: None):
            metrics = self._update_metrics(precision.rounded(mean))
        behavior = [] if outcome.behaviors is None else precision.rounded(outcome.behaviors[0])
        penalty = float(self._penalty(self._state.weights.__getitem__))
        score = self._simulation.sign * mean[0] - penalty
        return Clean(precision.rounded(score), behavior, metrics, precision.remainder(score))

    def scores(self, population: Population) -> Tensor:
        sampling = population.sampling
        places = {id(variable): place for place, variable in enumerate(self._pure.network.weights)}
        sigmas, key, spreads = trees.to_numpy(
            (population.sigmas, population.key, population.spreads)
        )
        indices = [places[id(variable)] for variable in self._pure.weights]
        drawn = Noise(indices, sigmas, key, spreads, sampling, self.layout)
        block = population.width * len(sampling.signs)
        tasks = [
            Task(position, min(block, sampling.size - start), self._seeds, len(self._seeds))
            for position, start in enumerate(range(0, sampling.size, block))
        ]
        self._outcomes = self._simulation.run(self._job._replace(noise=drawn), tasks)
        self.behaviors = stack_behaviors([outcome.behaviors for outcome in self._outcomes])
        means = np.concatenate([_mean_returns(outcome) for outcome in self._outcomes])
        scores = self._simulation.sign * means.reshape(sampling.directions, -1)
        if any(variable.regularizer for variable in self._pure.weights):
            penalties = population.map(functools.partial(self._penalties, population))
            scores = scores - ops.convert_to_numpy(penalties)
        self.raw_scores = scores.ravel()
        return precision.for_comparing(scores)

    def observed(self, state: State) -> State:
        if "observations" not in state.memory:
            return state
        sums = [outcome.observations for outcome in self._outcomes if outcome.observations]
        moments = trees.to_numpy(state.memory["observations"]).including(sums)
        return state.remember(observations=trees.to_tensors(moments))

    @functools.cached_property
    def _job(self) -> Job:
        """One object for the whole step, so that the pool sends its weights once."""
        return job_for(self._pure, self._state)

    @functools.cached_property
    def _seeds(self) -> list[int]:
        return episode_seeds(self._key, self._simulation.episodes)

    def _penalties(self, population: Population, direction: Direction) -> Tensor:
        def moved(sign: float, index: int) -> Tensor:
            step = sign * population.sigmas[index]
            return population.weights[index] + step * direction[index].formed()

        signs = population.sampling.signs
        return ops.stack([self._penalty(functools.partial(moved, sign)) for sign in signs])

    def _penalty(self, weight: Callable[[int], Tensor]) -> Tensor:
        dtype = keras.config.floatx()
        return sum(
            ops.cast(variable.regularizer(*constrained([variable], [weight(index)])), dtype)
            for index, variable in enumerate(self._pure.weights)
            if variable.regularizer
        )


class SimulatedStrategy:
    """An `Estimator` that runs another on a `SimulatorEvaluator`, and reports the raw scores."""

    def __init__(self, inner: Estimator) -> None:
        self._inner = inner

    def _init(self, state: State, recall: Recall) -> State:
        return self._inner._init(state, recall)

    def _estimate(self, state: State, evaluator: Any, key: Key, sigma: Tensor) -> Estimate:
        estimate = self._inner._estimate(state, evaluator, key, sigma)
        return estimate._replace(scores=precision.for_logs(evaluator.raw_scores))


def _mean_returns(outcome: Outcome) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # marks of failure may be huge or infinite
        return outcome.scores.mean(1)
