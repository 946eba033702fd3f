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
from keras_es.evaluators.simulation.folding import folded
from keras_es.evaluators.simulation.messages import Job, Noise, Outcome, Task, stack_behaviors
from keras_es.evaluators.simulation.normalization import Normalization
from keras_es.evaluators.simulation.observations import Sums
from keras_es.evaluators.simulation.simulation import Simulation
from keras_es.network.passes import PureNetwork, Scope, constrained


def episode_seeds(key: Key, count: int) -> list[int]:
    """Small enough for every generator that a simulator may seed."""
    return np.random.default_rng(noise.as_integer(key)).integers(2**31, size=count).tolist()


def job_for(pure: PureNetwork, state: State, normalization: Normalization | None) -> Job:
    """New weights, and those that a user has set, may lie outside their constraints."""
    variables = map(id, pure.weights + pure.buffers)
    values = dict(zip(variables, pure.constrain(state.weights) + state.buffers, strict=True))
    weights = [values.get(id(variable), variable.value) for variable in pure.network.weights]
    moments = state.extras["observations"] if normalization and not normalization.layers else None
    return Job(trees.to_numpy(weights), trees.to_numpy(moments), None)


class SimulatorEvaluator:
    """A `CandidateEvaluator`."""

    def __init__(
        self,
        simulation: Simulation,
        normalization: Normalization | None,
        pure: PureNetwork,
        layout: Layout,
        update_metrics: UpdateMetrics,
        state: State,
        batch: Batch,
        key: Key,
    ) -> None:
        self.layout, self._normalization = layout, normalization
        self._folds = normalization.folds(state) if normalization else []
        self._simulation, self._pure, self._state, self._key = simulation, pure, state, key
        self._update_metrics = functools.partial(update_metrics, batch)
        self._outcomes: list[Outcome] = []  # of the candidates

    @functools.cached_property
    def clean(self) -> Clean:
        mean = _mean_returns(outcome := self._own_outcome)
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
        drawn = Noise(indices, sigmas, key, scales, spec, self.layout, self._folds)
        block = candidates.width * len(spec.signs)
        tasks = [
            self._task(position, min(block, spec.size - start))
            for position, start in enumerate(range(0, spec.size, block))
        ]
        job = job_for(self._pure, self._state, self._normalization)
        self._outcomes = self._simulation.run(job._replace(noise=drawn), tasks)
        behaviors = stack_behaviors([outcome.behaviors for outcome in self._outcomes])
        means = np.concatenate([_mean_returns(outcome) for outcome in self._outcomes])
        scores = self._simulation.sign * means.reshape(spec.directions, -1)
        if any(variable.regularizer for variable in self._pure.weights):
            penalties = candidates.map(functools.partial(self._penalties, candidates))
            scores = scores - ops.convert_to_numpy(penalties)
        scores = scores.ravel()
        return Scores(
            precision.for_comparing(scores),
            precision.for_logs(scores),
            functools.partial(self._beside_own, means),
            behaviors,
        )

    def observed(self, state: State) -> State:
        if (normalization := self._normalization) is None:
            return state
        # Without candidates, the network's own episodes count. But then the weights are a chain of
        # seeds, which cannot be moved to keep a policy as it is.
        outcomes = self._outcomes
        if not (outcomes or normalization.keeps_policy) and "_own_outcome" in vars(self):
            outcomes = [self._own_outcome]
        if sums := [outcome.observations for outcome in outcomes if outcome.observations]:
            with np.errstate(all="ignore"):
                return normalization.observed(state, functools.reduce(Sums.joined, sums))
        return state

    @functools.cached_property
    def _own_outcome(self) -> Outcome:
        state = self._state._replace(weights=folded(self._folds, self._state.weights))
        job = job_for(self._pure, state, self._normalization)
        return self._simulation.run(job, [self._task(0, 1)])[0]

    def _beside_own(self, returns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Noise on the actions harms the candidates alone, so their sigma cannot be judged."""
        own = _mean_returns(self._own_outcome)[0]
        if self._simulation.has_action_noise or (
            np.allclose(returns, own, 1e-6, 0) and np.ptp(returns) == 0
        ):
            own = np.nan
        both = precision.for_comparing(self._simulation.sign * np.append(returns, own))
        return both[:-1], both[-1]

    def _task(self, position: int, candidates: int) -> Task:
        return Task(position, candidates, self._seeds, len(self._seeds), self._simulation.at_once)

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
