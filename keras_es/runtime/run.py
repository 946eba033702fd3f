"""One model's training: what it was asked for, how far it has come, and its step on the variables.

A `Run` is a plain object, so Keras neither tracks nor saves what it holds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.assembly import refusals
from keras_es.assembly.request import Choices, Compiled, Request
from keras_es.assembly.strategy import BaseStrategy
from keras_es.assembly.training import Training, assemble
from keras_es.backends import backend
from keras_es.core import checks
from keras_es.core.protocols import Estimator
from keras_es.core.types import Batch, State, StepInfo, Tensor, Tree
from keras_es.evaluators.simulation.evaluator import episode_seeds, job_for
from keras_es.features import adaptation
from keras_es.features.swarm.settings import Swarm
from keras_es.features.swarm.stepper import LATEST_LOGS, MEAN_LOGS
from keras_es.objectives.resolve import resolve
from keras_es.objectives.scorer import FitnessLog
from keras_es.runtime.extras import Extras
from keras_es.runtime.logs import Alarm, MeanLog, PopulationLog
from keras_es.runtime.progress import Progress
from keras_es.runtime.saving import LOST, drop_frozen_copies, load_state
from keras_es.runtime.training_data import TrainingData

TRAINING_LOGS = (
    "sigma",
    "evaluations",
    "environment_steps",
    *PopulationLog.KEYS,
    *MEAN_LOGS,
    *LATEST_LOGS,
)


class Run:
    def __init__(
        self, network: keras.Model, request: Request, progress: Progress, extras: Extras
    ) -> None:
        self.network, self.request, self.progress, self.extras = network, request, progress, extras
        # As the user gave them. `LOST` stands for one that the model's file could not hold.
        self.given: dict[str, Any] = {"fitness": None, "swarm": None}
        self.choices = Choices()
        self.training: Training | None = None
        self.data: TrainingData | None = None  # during `fit`
        self._population_log = PopulationLog()
        self._fitness_log: FitnessLog | None = None
        self._swarm_log: MeanLog | None = None
        self._alarm = Alarm()
        self._compiled_estimate: Callable[..., list[Tensor]] | None = None
        self._sigma_changes: list[Callable[[float], float]] = []
        self._in_session = False

    @property
    def strategy(self) -> BaseStrategy:
        return self.request.strategy_under(self.choices)

    @property
    def logs(self) -> list[keras.Metric]:
        return list(filter(None, (self._fitness_log, self._population_log, self._swarm_log)))

    @property
    def normalizes_in_front(self) -> bool:
        """Whether the statistics of a file of format 1 still stand beside the network."""
        held = self.extras.variables
        return "observations.size" in held and "normalized.is_trained" not in held

    def forget(self, choices: Choices) -> None:
        """Have the next batch assemble the step anew, within `choices`."""
        for simulation in self.training.source.simulations if self.training else ():
            simulation.player.close()
        self.choices, self.training, self._compiled_estimate = choices, None, None

    def configure(self, **changes: Any) -> None:
        """Set the fitness, the swarm or both. What is refused changes nothing."""
        given = {**self.given, **changes}
        fitness, swarm = (None if part is LOST else part for part in given.values())
        checks.instance("swarm", swarm, Swarm)
        reward = swarm and swarm.reward
        request = self.request._replace(
            scorer=None if fitness is None else resolve(fitness),
            swarm=swarm,
            reward=None if reward is None else resolve(reward, name="reward"),
        )
        if not any(part is LOST for part in given.values()):
            refusals.check_request(request)
        if self.training and not request.simulates:
            self.training.source.check_fitness(request.scorer)

        # A loaded model that gets back what it lost goes on exactly as it would have.
        regained = all(self.given[name] is LOST for name in changes)
        if "swarm" in changes and not regained:
            self.extras.drop("swarm")
        if not regained:
            self.doubt_sigma()
        self.forget(self.choices if regained else self.choices.on_any_platform())
        self.given, self.request, self._alarm = given, request, Alarm()
        self._fitness_log = request.scorer and FitnessLog(request.scorer)
        self._swarm_log = swarm and MeanLog(MEAN_LOGS)

    def load(self, store: MutableMapping[str, Any]) -> None:
        first_rules = load_state(self.progress, self.extras, store)
        if first_rules != self.choices.first_rules:
            self.forget(self.choices._replace(first_rules=first_rules))
        self._sigma_changes.clear()  # they were meant for the sigma that the file replaces

    def is_prepared(self) -> bool:
        weights = list(map(id, self.network.trainable_variables))
        if self.training is None or list(map(id, self._state.weights)) != weights:
            return False
        return self.extras.holds(self._state.extras)  # a file may have brought another

    def prepare(self, compiled: Compiled, batch: Batch) -> None:
        """Build everything and make the automatic choices, eagerly, on a real batch."""
        is_new = not self.progress.step.numpy()
        self.forget(self.choices._replace(normalizes_in_front=self.normalizes_in_front))
        training = assemble(compiled, self.request, self.choices, batch, is_new)
        drop_frozen_copies(self.extras, training.source.pure)
        first = training.first_state(self.extras.restore)
        self._state = training.variables._replace(extras=self.extras.hold(first.extras))
        _assign(self._state.weights, first.weights)
        self.forget(training.source.choices)
        self.training = training
        while self._sigma_changes:
            self.change_sigma(self._sigma_changes.pop(0))

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """A simulator's workers live as long as the outermost of these."""
        with contextlib.ExitStack() as stack:
            if not self._in_session:
                stack.callback(setattr, self, "_in_session", False)
                self._in_session = True
                for simulation in self.prepared.source.simulations:
                    stack.enter_context(simulation.session())
            yield

    def change_sigma(self, change: Callable[[float], float]) -> None:
        """Replace sigma with `change(sigma)`, as soon as it is known which strategy's it is."""
        if self.training is None:
            self._sigma_changes.append(change)
            return
        scale, state = self.progress.sigma_scale, backend.read(self._state)
        own = self.strategy._sigma_at(self.progress.step.value) * self.strategy._learnt_scale(state)
        own *= adaptation.factor(state.extras)
        wanted = change(float(own) * float(scale.numpy()))
        wanted = checks.positive("sigma", float(wanted) if ops.is_tensor(wanted) else wanted)
        scale.assign(wanted / float(own))
        if "adaptation" in state.extras:  # from here on, sigma is the user's
            self._state.extras["adaptation"]["active"].assign(0.0)

    def doubt_sigma(self) -> None:
        """Another objective may need quite another sigma, so it is found again as at the start."""
        if (steps := self.extras.variables.get("adaptation.steps")) is not None:
            steps.assign(0.0)

    def advance(self, batch: Batch) -> dict[str, Tensor]:
        """One training step, on the variables. Returns the logs that only training has."""
        training, progress = self.prepared, self.progress
        step, before = backend.read(progress.step), backend.read(self._state)
        info = StepInfo(step, progress.step_key(step), self._sigma(step))
        counted = [s for s in training.source.simulations if s.player.counts_steps]
        played = sum(simulation.steps for simulation in counted)
        after, report = training.stepper.step(before, batch, info)
        _assign(self._state, after, unchanged=before)
        _assign(training.compiled.metrics_variables(), report.metrics)

        progress.step.assign(step + np.uint32(1))
        logs = {
            "sigma": info.sigma * self.strategy._learnt_scale(before),
            "evaluations": progress.count("evaluations", batch.size, report.passes),
        }
        if counted:
            played = sum(simulation.steps for simulation in counted) - played
            logs["environment_steps"] = progress.count("environment_steps", played)
        self._population_log.update_state(report, training.source.sign, batch)
        if training.scoring.population:
            logs |= self._population_log.result()
        if self._swarm_log:
            self._swarm_log.update_state(report.means)
            logs |= self._swarm_log.result()
        return {**logs, **report.latest}

    def estimate(self, batch: Batch, step: int | Tensor | None) -> list[Tensor]:
        if (estimator := self.prepared.stepper.estimator) is None:
            raise ValueError(
                f"`{type(self.strategy).__name__}` moves the weights itself and makes no estimate. "
                "For `estimate_gradient`, use a strategy such as `OpenES`."
            )
        if step is None:
            count = self.progress.next_draw()
        else:
            step = step if ops.is_tensor(step) else checks.integer("step", step, minimum=0)
            count = ops.cast(step, "uint32")
        if self._compiled_estimate is None:
            self._compiled_estimate = self.prepared.compiled.compile_function(
                functools.partial(self._estimate, estimator)
            )
        return self._compiled_estimate(batch, count, ops.convert_to_tensor(step is None))

    def play(self, episodes: int) -> Tensor:
        """The network's returns in fresh episodes of the simulator."""
        source = self.prepared.source
        seeds = episode_seeds(self.progress.draw_key(self.progress.next_draw()), episodes)
        job = job_for(source.pure, backend.read(self._state), source.normalization)
        return ops.cast(source.simulations[0].returns(job, seeds), keras.config.floatx())

    def finish_steps(self) -> None:
        """Show the user the outcome of an epoch or of one batch: weights, and what went wrong."""
        state = backend.read(self._state)
        _assign(self._state, self.prepared.stepper.publish(state), unchanged=state)
        step = self.progress.step
        self._alarm.check(
            self._population_log,
            int(step.numpy()),
            lambda: float(self._sigma(step.value)),
            has_swarm=self.request.swarm is not None,
        )

    @property
    def prepared(self) -> Training:
        if self.training is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self.training

    def _sigma(self, step: Tensor) -> Tensor:
        factor = adaptation.factor(self._state.extras)
        return self.strategy._sigma_at(step) * self.progress.sigma_scale.value * factor

    def _estimate(
        self, estimator: Estimator, batch: Batch, count: Tensor, fresh: Tensor
    ) -> list[Tensor]:
        key, step = ops.cond(
            fresh,
            lambda: (self.progress.draw_key(count), backend.read(self.progress.step)),
            lambda: (self.progress.step_key(count), count),
        )
        state: State = backend.read(self._state.without("swarm"))
        return estimator(state, batch, StepInfo(step, key, self._sigma(step)))


def _assign(variables: Tree, values: Tree, unchanged: Tree = None) -> None:
    """Assign all `values`, but for those that are the very tensors that `unchanged` has there."""
    variables, values = map(keras.tree.flatten, (variables, values))
    before = [None] * len(values) if unchanged is None else keras.tree.flatten(unchanged)
    for variable, value, old in zip(variables, values, before, strict=True):
        if value is not old:
            variable.assign(value)
