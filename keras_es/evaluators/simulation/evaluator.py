"""The evaluator that scores candidates in a simulator. It runs eagerly, never in a trace."""

import functools
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import noise, trees
from keras_es.core.candidates import Candidates, Layout
from keras_es.core.directions import Direction
from keras_es.core.protocols import Clean, Scores, UpdateMetrics
from keras_es.core.types import Batch, Key, State, Tensor
from keras_es.evaluators.simulation import precision
from keras_es.evaluators.simulation.messages import Job, Noise, Outcome, Task, stack_behaviors
from keras_es.evaluators.simulation.simulation import Simulation
from keras_es.network.passes import PureNetwork, Scope, constrained


def episode_seeds(key: Key, count: int) -> list[int]:
    """Small enough for every generator that a simulator may seed."""
    return np.random.default_rng(noise.as_integer(key)).integers(2**31, size=count).tolist()


def job_for(pure: PureNetwork, state: State) -> Job:
    """New weights, and those that a user has set, may lie outside their constraints."""
    variables = map(id, pure.weights + pure.buffers)
    values = dict(zip(variables, pure.constrain(state.weights) + state.buffers, strict=True))
    weights = [values.get(id(variable), variable.value) for variable in pure.network.weights]
    return Job(trees.to_numpy(weights), trees.to_numpy(state.extras.get("observations")), None)


class SimulatorEvaluator:
    """A `CandidateEvaluator`."""

    def __init__(
        self,
        simulation: Simulation,
        pure: PureNetwork,
        layout: Layout,
        update_metrics: UpdateMetrics,
        state: State,
        batch: Batch,
        key: Key,
    ) -> None:
        self.layout = layout
        self._simulation, self._pure, self._state, self._key = simulation, pure, state, key
        self._update_metrics = functools.partial(update_metrics, batch)
        self._outcomes: list[Outcome] = []

    @functools.cached_property
    def clean(self) -> Clean:
        task = Task(0, 1, self._seeds, len(self._seeds))
        (outcome,) = self._simulation.run(self._job, [task])
        mean = _mean_returns(outcome)
        if not (self._outcomes or self._simulation.first_rules):
            self._outcomes = [outcome]  # for the statistics, unless there are candidates
        with Scope():
            metrics = self._update_metrics(precision.rounded(mean))
        behavior = [] if outcome.behaviors is None else precision.rounded(outcome.behaviors[0])
        penalty = float(self._penalty(self._state.weights.__getitem__))
        score = self._simulation.sign * mean[0] - penalty
        return Clean(precision.rounded(score), behavior, metrics, precision.remainder(score))

    def scores(self, candidates: Candidates) -> Scores:
        spec = candidates.spec
        places = {id(variable): place for place, variable in enumerate(self._pure.network.weights)}
        sigmas, key, scales = trees.to_numpy((candidates.sigmas, candidates.key, candidates.scales))
        indices = [places[id(variable)] for variable in self._pure.weights]
        drawn = Noise(indices, sigmas, key, scales, spec, self.layout)
        block = candidates.width * len(spec.signs)
        tasks = [
            Task(position, min(block, spec.size - start), self._seeds, len(self._seeds))
            for position, start in enumerate(range(0, spec.size, block))
        ]
        self._outcomes = self._simulation.run(self._job._replace(noise=drawn), tasks)
        behaviors = stack_behaviors([outcome.behaviors for outcome in self._outcomes])
        means = np.concatenate([_mean_returns(outcome) for outcome in self._outcomes])
        scores = self._simulation.sign * means.reshape(spec.directions, -1)
        if any(variable.regularizer for variable in self._pure.weights):
            penalties = candidates.map(functools.partial(self._penalties, candidates))
            scores = scores - ops.convert_to_numpy(penalties)
        scores = scores.ravel()
        return Scores(precision.for_comparing(scores), precision.for_logs(scores), behaviors)

    def observed(self, state: State) -> State:
        if "observations" not in state.extras:
            return state
        sums = [outcome.observations for outcome in self._outcomes if outcome.observations]
        moments = trees.to_numpy(state.extras["observations"])
        moments = moments.including(sums, self._simulation.learns)
        return state.with_extras(observations=trees.to_tensors(moments))

    @functools.cached_property
    def _job(self) -> Job:
        """One object for the whole step, so that the pool sends its weights once."""
        return job_for(self._pure, self._state)

    @functools.cached_property
    def _seeds(self) -> list[int]:
        return episode_seeds(self._key, self._simulation.player.episodes)

    def _penalties(self, candidates: Candidates, direction: Direction) -> Tensor:
        def moved(sign: float, index: int) -> Tensor:
            step = sign * candidates.sigmas[index]
            return candidates.weights[index] + step * direction[index].formed()

        signs = candidates.spec.signs
        return ops.stack([self._penalty(functools.partial(moved, sign)) for sign in signs])

    def _penalty(self, weight: Callable[[int], Tensor]) -> Tensor:
        dtype = keras.config.floatx()
        return sum(
            ops.cast(variable.regularizer(*constrained([variable], [weight(index)])), dtype)
            for index, variable in enumerate(self._pure.weights)
            if variable.regularizer
        )


def _mean_returns(outcome: Outcome) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # marks of failure may be huge or infinite
        return outcome.scores.mean(1)
