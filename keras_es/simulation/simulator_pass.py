"""Scores a step's candidates in a `Gym` or a `BlackBox`. It runs eagerly, never in a trace."""

import functools
from collections.abc import Callable

import numpy as np
from keras import ops

from keras_es.core import Clean, Key, State, Tensor, trees
from keras_es.core.compat import Scope
from keras_es.graph.network import PureNetwork
from keras_es.sampling.candidates import Candidates, Scores
from keras_es.simulation.messages import Noise, Outcome, Task, stack_behaviors
from keras_es.simulation.normalization import Normalization, Sums, fold_weights
from keras_es.simulation.normalization.arrays import namespace_of
from keras_es.simulation.penalties import regularize_candidates, regularize_weights
from keras_es.simulation.rounding import (
    compute_remainder,
    round_for_comparing,
    round_for_logs,
    round_to_tensor,
)
from keras_es.simulation.simulation import HostSimulation, draw_episode_seeds, make_job


class SimulatorPass:
    """A `Pass` whose data are one step's episodes, from seeds that all candidates share.

    The unperturbed network is played only when its outcome is asked for.
    """

    def __init__(
        self,
        simulation: HostSimulation,
        normalization: Normalization | None,
        pure: PureNetwork,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> None:
        self.state = state
        self._simulation = simulation
        self._normalization = normalization
        self._pure = pure
        self._update_metrics = update_metrics
        self._key = key
        self._folds = [] if normalization is None else normalization.folds(state)
        self._clean_outcome: Outcome | None = None
        self._candidate_outcomes: list[Outcome] = []

    @functools.cached_property
    def result(self) -> Clean:
        outcome = self._play_clean()
        with Scope():
            metrics = self._update_metrics(round_to_tensor(_average_returns(outcome)))
        behavior = []
        if outcome.behaviors is not None:
            behavior = round_to_tensor(outcome.behaviors[0])
        regularization = float(regularize_weights(self._pure, self.state.weights))
        score = _compute_scores(outcome, self._simulation.sign)[0] - regularization
        return Clean(round_to_tensor(score), behavior, metrics, compute_remainder(score))

    def scores(self, candidates: Candidates) -> Scores:
        """Each candidate's mean return, turned so that higher is better, less its penalties."""
        outcomes = self._play_candidates(candidates)
        self._candidate_outcomes = outcomes
        behaviors = stack_behaviors([outcome.behaviors for outcome in outcomes])
        returns = np.concatenate([_average_returns(outcome) for outcome in outcomes])
        sign = self._simulation.sign
        scores = np.concatenate([_compute_scores(outcome, sign) for outcome in outcomes])
        if any(variable.regularizer for variable in self._pure.weights):
            scores = scores - ops.convert_to_numpy(regularize_candidates(self._pure, candidates))
        return Scores(
            round_for_comparing(scores),
            round_for_logs(scores),
            functools.partial(self._compare_with_clean, returns),
            behaviors,
        )

    def observed(self, state: State) -> State:
        """The state, with this step's observations counted in its statistics."""
        normalization = self._normalization
        if normalization is None:
            return state
        outcomes = self._candidate_outcomes
        if not outcomes and self._clean_outcome is not None:
            outcomes = [self._clean_outcome]
        sums = [outcome.observations for outcome in outcomes if outcome.observations is not None]
        if not sums:
            return state
        with np.errstate(all="ignore"):
            total = functools.reduce(Sums.joined, sums)
            return normalization.observed(state, total, bool(self._candidate_outcomes))

    def _play_clean(self) -> Outcome:
        """The outcome of the unperturbed network, which is played at the first call."""
        if self._clean_outcome is None:
            state = self.state._replace(weights=fold_weights(self._folds, self.state.weights))
            job = make_job(self._pure, state)
            task = self._make_task(chunk_index=0, candidates=1)
            self._clean_outcome = self._simulation.run(job, [task])[0]
        return self._clean_outcome

    def _play_candidates(self, candidates: Candidates) -> list[Outcome]:
        """An outcome for each chunk of the population."""
        population_size = candidates.spec.size
        chunk_size = candidates.width * len(candidates.spec.signs)
        tasks = []
        for chunk_index, start in enumerate(range(0, population_size, chunk_size)):
            tasks.append(self._make_task(chunk_index, min(chunk_size, population_size - start)))
        job = make_job(self._pure, self.state)
        job = job._replace(noise=self._describe_noise(candidates))
        return self._simulation.run(job, tasks)

    def _describe_noise(self, candidates: Candidates) -> Noise:
        all_weights = self._pure.network.weights
        indices = {id(variable): index for index, variable in enumerate(all_weights)}
        return Noise(
            indices=[indices[id(variable)] for variable in self._pure.weights],
            sigmas=trees.to_numpy(candidates.sigmas),
            key=trees.to_numpy(candidates.key),
            scales=trees.to_numpy(candidates.scales),
            spec=candidates.spec,
            layout=candidates.layout,
            folds=self._folds,
        )

    def _make_task(self, chunk_index: int, candidates: int) -> Task:
        return Task(
            chunk_index,
            candidates,
            self._seeds,
            width=len(self._seeds),
            most_environments=self._simulation.at_once,
        )

    @functools.cached_property
    def _seeds(self) -> list[int]:
        return draw_episode_seeds(self._key, self._simulation.player.episodes)

    def _compare_with_clean(self, returns: np.ndarray) -> tuple[Tensor, Tensor]:
        """The candidates' returns, (candidates,), and the unperturbed network's, on one scale.

        The second is NaN where sigma cannot be judged by them: if all returns are the same, or if
        there is noise on the actions, which harms the candidates alone.
        """
        clean_return = _average_returns(self._play_clean())[0]
        if self._simulation.has_action_noise or are_all_equal(returns, clean_return):
            clean_return = np.nan
        compared = round_for_comparing(self._simulation.sign * np.append(returns, clean_return))
        return compared[:-1], compared[-1]


def _compute_scores(outcome: Outcome, sign: float) -> np.ndarray:
    """Each candidate's mean return, turned so that higher is better, less its `add_loss` terms."""
    with np.errstate(over="ignore", invalid="ignore"):
        return sign * _average_returns(outcome) - outcome.penalties


def _average_returns(outcome: Outcome) -> np.ndarray:
    """Each candidate's mean return over the seeds, of shape (candidates,)."""
    with np.errstate(over="ignore", invalid="ignore"):  # marks of failure may be huge or infinite
        return outcome.scores.mean(axis=1)


def are_all_equal(returns: Tensor, clean_return: Tensor) -> Tensor:
    """Whether the candidates' returns are one number, which is the clean one's up to rounding."""
    xp = namespace_of(returns)
    with np.errstate(invalid="ignore"):  # marks of failure may be infinite
        is_close = xp.abs(returns[0] - clean_return) <= 1e-6 * xp.abs(clean_return)
    return xp.logical_and(is_close, xp.all(returns == returns[0]))
