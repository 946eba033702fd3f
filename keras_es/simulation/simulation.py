"""Scores a step's candidates in a simulator. It runs eagerly, never in a trace."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import ops

from keras_es.core import Clean, Key, State, Tensor, trees
from keras_es.core.closures import Watch
from keras_es.core.compat import Scope
from keras_es.fitness import BlackBox, Gym
from keras_es.graph.network import PureNetwork, constrained
from keras_es.sampling import noise
from keras_es.sampling.candidates import Candidates, Direction, Scores
from keras_es.simulation.messages import Job, Noise, Outcome, Passing, Task, stack_behaviors
from keras_es.simulation.normalization import Moments, Normalization, Sums, first_layers, folded
from keras_es.simulation.players import GymPlayer, Runner
from keras_es.simulation.policy import Compiling, Recurrence, check_kinds
from keras_es.simulation.spaces import code_of
from keras_es.simulation.workers import Pool, Setup, pool_for


class Simulation:
    """Making one refuses a network that does not fit the simulator."""

    def __init__(
        self, network: keras.Model, simulator: BlackBox | Gym, sign: float, compiling: Compiling
    ) -> None:
        check_kinds(network, isinstance(simulator, Gym))
        self.sign, self.has_action_noise = sign, bool(getattr(simulator, "action_noise", 0))
        self.steps = 0  # environment steps, for whoever counts them to reset
        self._network, self._simulator, self._compiling = network, simulator, compiling
        self._runner = Runner(network, simulator, compiling)
        self.player = self._runner.player
        Recurrence(network).warn_of_forgetting()
        self.at_once: int | None = None  # as in `Task`
        self._pool: Pool | None = None
        self._in_session = False
        self._watch = Watch(functools.partial(code_of, simulator), reads_variables=True)
        if isinstance(simulator, Gym):
            self._watch.has_changed()  # its first look, before any environment stays open
        self._may_be_stale = False  # the open environments, since `refresh`

    def refresh(self) -> None:
        """Have workers and environments take over what has changed in the user's code."""
        if self._pool is not None:
            self._pool.refresh()
        self._may_be_stale = isinstance(self._simulator, Gym)

    def normalization(self, in_front: bool) -> Normalization | None:
        """The statistics of the observations, if they are wanted and the network can hold them."""
        if not (
            isinstance(self.player, GymPlayer) and getattr(self._simulator, "normalize", False)
        ):
            return None
        inputs, network = self.player.inputs, self._network
        found = [] if in_front else first_layers(network, inputs.of_rows, inputs.shape)
        first = Moments.of_nothing(
            inputs.shape, "float64" if inputs.dtype == "float64" else "float32"
        )
        return (
            Normalization(network, found, first, inputs.known_variances)
            if found or in_front
            else None
        )

    def run(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        try:
            if self._pool is None:
                outcomes = self._run_here(job, tasks)
            else:
                outcomes = self._pool.run(job, tasks)
        except Exception as error:
            if self._in_session:
                raise Passing(error) from error
            raise
        self.steps += sum(outcome.steps for outcome in outcomes)
        return outcomes

    def _run_here(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        if not self._may_be_stale:
            return [self._runner.run(job, task) for task in tasks]
        self._may_be_stale = False
        if self._watch.has_changed():
            self.player.close()  # the next episodes open new environments
        with self._watch.calling():
            return [self._runner.run(job, task) for task in tasks]

    def returns(self, job: Job, seeds: list[int]) -> np.ndarray:
        """The unperturbed network's score in an episode from each seed."""
        width = min(self.player.block_size, len(seeds))
        tasks = [
            Task(0, 1, seeds[at : at + width], width, self.at_once)
            for at in range(0, len(seeds), width)
        ]
        return np.concatenate([outcome.scores[0] for outcome in self.run(job, tasks)])

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Workers and environments live inside this only. Outside, tasks run in this process."""
        simulator = self._simulator
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_in_session", False)
            self._in_session = True
            stack.callback(self.player.close)
            setup = functools.partial(Setup.of, self._network, simulator, self._compiling)
            stack.callback(setattr, self, "_pool", None)
            self._pool = stack.enter_context(pool_for(simulator, setup))
            yield


# Between these, differences of scores can be summed and scaled in float32.
_SMALLEST_LEAD, _LARGEST_LEAD, _DEEPEST = 1e-20, 1e20, -1e30


def rounded(values: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(_rounded(values))


def remainder(value: np.ndarray) -> Tensor:
    """What `rounded` loses of a number."""
    near = np.float64(_rounded(value))
    return rounded(value - near if np.isfinite(near) else np.zeros(()))


def for_comparing(scores: np.ndarray) -> Tensor:
    """The scores less the best, so that no offset rounds their differences away.

    Scores that differ stay different, and in order. They keep their scale, unless the best one's
    lead is too large or too small to compute with.
    """
    finite = np.isfinite(scores)
    levels, places = np.unique(-scores[finite], return_inverse=True)
    with np.errstate(over="ignore"):
        gaps = np.maximum(levels[:1] - levels, np.finfo("float64").min)
        if len(gaps) > 1 and not _SMALLEST_LEAD <= (lead := -gaps[1]) <= _LARGEST_LEAD:
            gaps = gaps / lead * np.clip(lead, _SMALLEST_LEAD, _LARGEST_LEAD)
    gaps = _rounded(np.maximum(gaps, _DEEPEST))
    for level in range(1, len(gaps)):
        gaps[level] = min(gaps[level], _just_below(gaps[level - 1]))
    result = np.full(scores.shape, np.nan, gaps.dtype)
    result[finite] = gaps[places]
    return ops.convert_to_tensor(result)


def for_logs(scores: np.ndarray) -> Tensor:
    """The scores themselves. Only the best round to the best, or the logs would call them flat."""
    best = scores.max(where=np.isfinite(scores), initial=-np.inf)
    near = _rounded(scores)
    rounded_up = (scores < best) & (near == _rounded(best)) & np.isfinite(near)
    return ops.convert_to_tensor(np.where(rounded_up, _just_below(near), near))


def _rounded(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(values).astype(keras.config.floatx())


def _just_below(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore", under="ignore"):
        return np.nextafter(values, np.full_like(values, -np.inf))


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


class SimulatorPass:
    """A `Pass`. It plays the network itself only when that is asked for."""

    def __init__(
        self,
        simulation: Simulation,
        normalization: Normalization | None,
        pure: PureNetwork,
        update_metrics: Callable[[Tensor], list[Tensor]],
        state: State,
        key: Key,
    ) -> None:
        self._simulation, self._pure, self.state, self._key = simulation, pure, state, key
        self._normalization, self._update_metrics = normalization, update_metrics
        self._folds = normalization.folds(state) if normalization else []
        self._outcomes: list[Outcome] = []  # of the candidates

    @functools.cached_property
    def clean(self) -> Clean:
        mean = _mean_returns(outcome := self._own_outcome)
        with Scope():
            metrics = self._update_metrics(rounded(mean))
        behavior = [] if outcome.behaviors is None else rounded(outcome.behaviors[0])
        penalty = float(self._penalty(self.state.weights.__getitem__))
        score = _penalized(outcome, self._simulation.sign)[0] - penalty
        return Clean(rounded(score), behavior, metrics, remainder(score))

    def scores(self, candidates: Candidates) -> Scores:
        spec = candidates.spec
        places = {id(variable): place for place, variable in enumerate(self._pure.network.weights)}
        sigmas, key, scales = trees.to_numpy((candidates.sigmas, candidates.key, candidates.scales))
        indices = [places[id(variable)] for variable in self._pure.weights]
        drawn = Noise(indices, sigmas, key, scales, spec, candidates.layout, self._folds)
        block = candidates.width * len(spec.signs)
        tasks = [
            self._task(position, min(block, spec.size - start))
            for position, start in enumerate(range(0, spec.size, block))
        ]
        job = job_for(self._pure, self.state, self._normalization)
        self._outcomes = self._simulation.run(job._replace(noise=drawn), tasks)
        behaviors = stack_behaviors([outcome.behaviors for outcome in self._outcomes])
        means = np.concatenate([_mean_returns(outcome) for outcome in self._outcomes])
        penalized = [_penalized(outcome, self._simulation.sign) for outcome in self._outcomes]
        scores: np.ndarray = np.concatenate(penalized).reshape(spec.directions, -1)
        if any(variable.regularizer for variable in self._pure.weights):
            penalties = candidates.map(functools.partial(self._penalties, candidates))
            scores = scores - ops.convert_to_numpy(penalties)
        scores = scores.ravel()
        return Scores(
            for_comparing(scores),
            for_logs(scores),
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
        state = self.state._replace(weights=folded(self._folds, self.state.weights))
        job = job_for(self._pure, state, self._normalization)
        return self._simulation.run(job, [self._task(0, 1)])[0]

    def _beside_own(self, returns: np.ndarray) -> tuple[Tensor, Tensor]:
        """Noise on the actions harms the candidates alone, so their sigma cannot be judged."""
        own = _mean_returns(self._own_outcome)[0]
        if self._simulation.has_action_noise or (
            np.allclose(returns, own, 1e-6, 0) and np.ptp(returns) == 0
        ):
            own = np.nan
        both = for_comparing(self._simulation.sign * np.append(returns, own))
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


def _penalized(outcome: Outcome, sign: float) -> np.ndarray:
    """Each candidate's mean return, turned so that higher is better, less its `add_loss` terms."""
    with np.errstate(over="ignore", invalid="ignore"):
        return sign * _mean_returns(outcome) - outcome.penalties


def _mean_returns(outcome: Outcome) -> np.ndarray:
    with np.errstate(over="ignore", invalid="ignore"):  # marks of failure may be huge or infinite
        return outcome.scores.mean(1)
