"""One simulator for one network: where its tasks run, and how many steps they took."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_es.evaluators.simulation import cluster, errors, layers
from keras_es.evaluators.simulation.episodes import GymPlayer
from keras_es.evaluators.simulation.folding import first_layers
from keras_es.evaluators.simulation.messages import Job, Outcome, Task
from keras_es.evaluators.simulation.normalization import Normalization
from keras_es.evaluators.simulation.observations import Moments
from keras_es.evaluators.simulation.policy import Compiling
from keras_es.evaluators.simulation.pool import Pool, Worker
from keras_es.evaluators.simulation.processes import Process
from keras_es.evaluators.simulation.recurrence import Recurrence
from keras_es.evaluators.simulation.runner import Runner
from keras_es.evaluators.simulation.server import Setup
from keras_es.objectives.simulators import BlackBox, Gym


class Simulation:
    """Making one refuses a network that does not fit the simulator."""

    def __init__(
        self, network: keras.Model, simulator: BlackBox | Gym, sign: float, compiling: Compiling
    ) -> None:
        layers.check_kinds(network, isinstance(simulator, Gym))
        self.sign, self.has_action_noise = sign, bool(getattr(simulator, "action_noise", 0))
        self.steps = 0  # environment steps, for whoever counts them to reset
        self._network, self._simulator, self._compiling = network, simulator, compiling
        self._runner = Runner(network, simulator, compiling)
        self.player = self._runner.player
        Recurrence(network).warn_of_forgetting()
        self.normalization: Normalization | None = None
        self.at_once: int | None = None  # as in `Task`
        self._pool: Pool | None = None
        self._in_session = False

    def normalize(self, in_front: bool) -> None:
        """Keep statistics of the observations, if they are wanted and the network can hold them."""
        if isinstance(self.player, GymPlayer) and getattr(self._simulator, "normalize", False):
            inputs, network = self.player.inputs, self._network
            found = [] if in_front else first_layers(network, inputs.of_rows, inputs.shape)
            if found or in_front:
                first = Moments.of_nothing(
                    inputs.shape, "float64" if inputs.dtype == "float64" else "float32"
                )
                self.normalization = Normalization(network, found, first, inputs.known_variances)

    def run(self, job: Job, tasks: list[Task]) -> list[Outcome]:
        try:
            if self._pool is None:
                outcomes = [self._runner.run(job, task) for task in tasks]
            else:
                outcomes = self._pool.run(job, tasks)
        except Exception as error:
            if self._in_session:
                raise errors.Passing(error) from error
            raise
        self.steps += sum(outcome.steps for outcome in outcomes)
        return outcomes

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
            if simulator.engine == "ray" or simulator.workers > 1 or simulator.timeout:
                setup = Setup.of(self._network, simulator, self._compiling)
                start: Callable[[], Worker] = functools.partial(Process, setup)
                if simulator.engine == "ray":
                    start = stack.enter_context(cluster.actors(setup))
                stack.callback(setattr, self, "_pool", None)
                self._pool = Pool(start, int(simulator.workers), simulator.timeout)
                stack.callback(self._pool.close)
            yield
