"""A network in a simulator, and how one in Python runs its tasks."""

import contextlib
import functools
from collections.abc import Iterator

import keras
import numpy as np

from keras_es.core import Key, State, trees
from keras_es.core.closures import Watch
from keras_es.fitness import BlackBox, Gym, Rollout, Simulator
from keras_es.graph.network import PureNetwork
from keras_es.sampling import noise
from keras_es.simulation.environments import list_user_code
from keras_es.simulation.errors import WrappedError
from keras_es.simulation.messages import Job, Outcome, Task
from keras_es.simulation.normalization import Moments, Normalization, find_first_layers
from keras_es.simulation.player import HostPlayer, Player
from keras_es.simulation.policy import Compiling
from keras_es.simulation.recurrence import Recurrence
from keras_es.simulation.refusals import check_layer_types
from keras_es.simulation.rollout.player import RolloutPlayer
from keras_es.simulation.runner import Runner, Setup
from keras_es.workers.pool import Pool, open_pool


class Simulation:
    """One network in one simulator. Making one refuses a network that does not fit.

    Attributes:
        sign: 1 if a higher return is better, and -1 if a lower one is.
        steps: The environment steps so far, if the player counts them, for the reader to reset.
    """

    def __init__(
        self, network: keras.Model, simulator: Simulator, sign: float, player: Player
    ) -> None:
        self.sign = sign
        self.steps = 0
        self.player = player
        self._network = network
        self._normalizes = not isinstance(simulator, BlackBox) and simulator.normalize
        Recurrence(network).warn_of_forgetting()

    def session(self) -> contextlib.AbstractContextManager[None]:
        """Any workers and environments live inside this only."""
        return contextlib.nullcontext()

    def refresh(self) -> None:
        """Have any workers and environments take over what has changed in the user's code."""

    def make_normalization(self) -> Normalization | None:
        """The statistics of the observations, if they are wanted and the network can hold them."""
        inputs = self.player.inputs
        if inputs is None or not self._normalizes:
            return None
        layers = find_first_layers(self._network, inputs.of_rows, inputs.shape)
        if not layers:
            return None
        dtype = "float64" if inputs.dtype == "float64" else "float32"
        first_moments = Moments.of_nothing(inputs.shape, dtype)
        return Normalization(self._network, layers, first_moments, inputs.known_variances)


def make_simulation(
    network: keras.Model, simulator: Simulator, sign: float, compiling: Compiling
) -> Simulation:
    check_layer_types(network, has_episodes=not isinstance(simulator, BlackBox))
    if isinstance(simulator, Rollout):
        return Simulation(network, simulator, sign, RolloutPlayer(simulator, network, compiling))
    return HostSimulation(network, simulator, sign, compiling)


class HostSimulation(Simulation):
    """A simulator in Python. It runs tasks, in this process or in a pool of workers.

    Attributes:
        at_once: The most environments that a process may have open, if there is a limit.
    """

    player: HostPlayer

    def __init__(
        self, network: keras.Model, simulator: BlackBox | Gym, sign: float, compiling: Compiling
    ) -> None:
        self._runner = Runner(network, simulator, compiling)
        super().__init__(network, simulator, sign, self._runner.player)
        self.has_action_noise = isinstance(simulator, Gym) and bool(simulator.action_noise)
        self.at_once: int | None = None
        self._simulator = simulator
        self._compiling = compiling

        self._pool: Pool | None = None
        self._in_session = False
        self._environments_may_be_stale = False  # from `refresh` until the next tasks
        self._watch = Watch(functools.partial(list_user_code, simulator), reads_variables=True)
        if isinstance(simulator, Gym):
            self._watch.has_changed()  # its first look, before any environment stays open

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Workers and environments live inside this only. Outside, tasks run in this process."""
        make_setup = functools.partial(Setup.of, self._network, self._simulator, self._compiling)
        self._in_session = True
        try:
            with contextlib.closing(self.player), open_pool(self._simulator, make_setup) as pool:
                self._pool = pool
                yield
        finally:
            self._pool = None
            self._in_session = False

    def refresh(self) -> None:
        if self._pool is not None:
            self._pool.refresh()
        self._environments_may_be_stale = isinstance(self._simulator, Gym)

    def run(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        """The outcome of each task. In a session, an error is raised inside a `WrappedError`."""
        try:
            if self._pool is None:
                outcomes = self._run_here(job, tasks)
            else:
                outcomes = self._pool.run(job, tasks)
        except Exception as error:
            if self._in_session:
                raise WrappedError(error) from error
            raise
        self.steps += sum(outcome.steps for outcome in outcomes)
        return outcomes

    def returns(self, job: Job, seeds: list[int]) -> np.ndarray:
        """The unperturbed network's score in an episode from each seed, of shape (seeds,)."""
        width = min(self.player.block_size, len(seeds))
        tasks = []
        for start in range(0, len(seeds), width):
            task = Task(
                chunk_index=0,
                candidates=1,
                seeds=seeds[start : start + width],
                width=width,
                most_environments=self.at_once,
            )
            tasks.append(task)
        outcomes = self.run(job, tasks)
        return np.concatenate([outcome.scores[0] for outcome in outcomes])

    def _run_here(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        if not self._environments_may_be_stale:
            return [self._runner.run(job, task) for task in tasks]
        self._environments_may_be_stale = False
        if self._watch.has_changed():
            self.player.close()  # the next episodes open new environments
        with self._watch.calling():
            return [self._runner.run(job, task) for task in tasks]


def draw_episode_seeds(key: Key, count: int) -> list[int]:
    """Seeds that follow from the key, small enough for every generator a simulator may seed."""
    rng = np.random.default_rng(noise.as_integer(key))
    return rng.integers(2**31, size=count).tolist()


def make_job(pure: PureNetwork, state: State) -> Job:
    """The job of playing the state's unperturbed network."""
    # New weights, and those that a user has set, may lie outside their constraints.
    values = pure.constrain(state.weights) + state.buffers
    variable_ids = [id(variable) for variable in pure.weights + pure.buffers]
    values_by_id = dict(zip(variable_ids, values, strict=True))
    weights = [values_by_id.get(id(variable), variable.value) for variable in pure.network.weights]
    return Job(trees.to_numpy(weights), noise=None)
