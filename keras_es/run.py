"""One model's training: what it was asked for, how far it has come, and its step on the variables.

A `Run` is a plain object, so Keras neither tracks nor saves what it holds.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.assembly import refusals, sources
from keras_es.assembly.request import Choices, Request
from keras_es.assembly.training import Training, assemble
from keras_es.backends import backend
from keras_es.core import adaptation, checks
from keras_es.core.stepper import OptimizerStepper
from keras_es.core.types import Batch, State, Tensor, Tick, Tree
from keras_es.fitness.resolve import resolve
from keras_es.fitness.scorer import FitnessLog
from keras_es.logs import Alarm, MeanLog, PopulationLog
from keras_es.memory import Memory
from keras_es.progress import Progress
from keras_es.saving import LOST
from keras_es.simulation.evaluator import episode_seeds, job_for
from keras_es.strategies.base import PopulationStrategy, Strategy
from keras_es.swarm.settings import Swarm
from keras_es.swarm.stepper import LATEST_LOGS, MEAN_LOGS

TRAINING_LOGS = (
    "sigma",
    "evaluations",
    "environment_steps",
    *PopulationLog.KEYS,
    *MEAN_LOGS,
    *LATEST_LOGS,
)


class Run:
    def __init__(self, model: keras.Model, request: Request, seed: int | None) -> None:
        self.model, self.request = model, request
        self.progress, self.memory = Progress(model, seed), Memory(model)
        # As the user gave them. `LOST` stands for one that the model's file could not hold.
        self.given: dict[str, Any] = {"fitness": None, "swarm": None}
        self.choices = Choices()
        self.training: Training | None = None
        self._population_log = PopulationLog()
        self._fitness_log: FitnessLog | None = None
        self._swarm_log: MeanLog | None = None
        self._alarm = Alarm()
        self._compiled_estimate: Callable[..., list[Tensor]] | None = None
        self._sigma_changes: list[Callable[[float], float]] = []
        self._in_session = False

    @property
    def strategy(self) -> Strategy:
        return self.request.strategy_under(self.choices)

    @property
    def logs(self) -> list[keras.Metric]:
        return list(filter(None, (self._fitness_log, self._population_log, self._swarm_log)))

    def forget(self, choices: Choices) -> None:
        """Have the next batch assemble the step anew, within `choices`."""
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
        if self.training and (probe := self.training.source.probe) and not request.simulates:
            objective = sources.objective_of(self.model, request.scorer, probe)
            refusals.check_objective(objective, self.training.strategy, probe)

        # A loaded model that gets back what it lost goes on exactly as it would have.
        regained = all(self.given[name] is LOST for name in changes)
        if "swarm" in changes and not regained:
            self.memory.drop("swarm")
        self.forget(self.choices if regained else Choices(self.choices.strategy))
        self.given, self.request, self._alarm = given, request, Alarm()
        self._fitness_log = request.scorer and FitnessLog(request.scorer)
        self._swarm_log = swarm and MeanLog(MEAN_LOGS)

    def is_prepared(self) -> bool:
        weights = list(map(id, self.model.network.trainable_variables))
        if self.training is None or list(map(id, self._state.weights)) != weights:
            return False
        return self.memory.holds(self._state.memory)  # a file may have brought another

    def prepare(self, batch: Batch) -> None:
        """Build everything and make the automatic choices, eagerly, on a real batch."""
        training = assemble(self.model, self.request, self.choices, batch, self.update_metrics)
        first = training.first_state(self.memory.recall, is_new=not self.progress.step.numpy())
        self._state = training.variables._replace(memory=self.memory.hold(first.memory))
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
                for simulation in self._prepared.source.simulations:
                    stack.enter_context(simulation.session())
            yield

    def change_sigma(self, change: Callable[[float], float]) -> None:
        """Replace sigma with `change(sigma)`, as soon as it is known which strategy's it is."""
        if self.training is None:
            self._sigma_changes.append(change)
            return
        scale, memory = self.progress.sigma_scale, backend.read(self._state.memory)
        own = self.strategy._sigma_at(self.progress.step.value) * self.strategy._adaptation(memory)
        own *= adaptation.factor(memory)
        wanted = change(float(own) * float(scale.numpy()))
        wanted = checks.positive("sigma", float(wanted) if ops.is_tensor(wanted) else wanted)
        scale.assign(wanted / float(own))
        if "adaptation" in memory:  # from here on, sigma is the user's
            self._state.memory["adaptation"]["active"].assign(0.0)

    def advance(self, batch: Batch) -> dict[str, Tensor]:
        """One training step, on the variables. Returns the logs that only training has."""
        training, progress = self._prepared, self.progress
        step, before = backend.read(progress.step), backend.read(self._state)
        tick = Tick(step, progress.step_key(step), self._sigma(step))
        counted = [s for s in training.source.simulations if s.counts_steps]
        played = sum(simulation.steps for simulation in counted)
        after, report = training.stepper.step(before, batch, tick)
        _assign(self._state, after, unchanged=before)
        _assign(self.model.metrics_variables, report.metrics)

        progress.step.assign(step + np.uint32(1))
        logs = {
            "sigma": tick.sigma * training.strategy._adaptation(before.memory),
            "evaluations": progress.count("evaluations", batch.size, report.passes),
        }
        if counted:
            played = sum(simulation.steps for simulation in counted) - played
            logs["environment_steps"] = progress.count("environment_steps", played)
        self._population_log.update_state(report, training.source.sign, batch.size)
        if isinstance(training.strategy, PopulationStrategy):
            logs |= self._population_log.result()
        if self._swarm_log:
            self._swarm_log.update_state(report.means)
            logs |= self._swarm_log.result()
        return {**logs, **report.latest}

    def estimate(self, batch: Batch, step: int | Tensor | None) -> list[Tensor]:
        if not isinstance(self._prepared.core, OptimizerStepper):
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
            self._compiled_estimate = backend.compile_function(self.model, self._estimate)
        return self._compiled_estimate(batch, count, ops.convert_to_tensor(step is None))

    def play(self, episodes: int) -> Tensor:
        """The network's returns in fresh episodes of the simulator."""
        source = self._prepared.source
        seeds = episode_seeds(self.progress.draw_key(self.progress.next_draw()), episodes)
        job = job_for(source.pure, backend.read(self._state))
        return ops.cast(source.simulations[0].returns(job, seeds), keras.config.floatx())

    def finish_steps(self) -> None:
        """Show the user the outcome of an epoch or of one batch: weights, and what went wrong."""
        state = backend.read(self._state)
        _assign(self._state, self._prepared.stepper.publish(state), unchanged=state)
        step = self.progress.step
        self._alarm.check(
            self._population_log,
            int(step.numpy()),
            lambda: float(self._sigma(step.value)),
            has_swarm=self.request.swarm is not None,
        )

    def update_metrics(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        model = self.model
        loss = model._compute_loss(batch.x, batch.y, predictions, batch.sample_weight)
        model._loss_tracker.update_state(loss, sample_weight=batch.size)
        model.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
        return backend.read(model.metrics_variables)

    @property
    def _prepared(self) -> Training:
        if self.training is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self.training

    def _sigma(self, step: Tensor) -> Tensor:
        factor = adaptation.factor(self._state.memory)
        return self.strategy._sigma_at(step) * self.progress.sigma_scale.value * factor

    def _estimate(self, batch: Batch, count: Tensor, fresh: Tensor) -> list[Tensor]:
        core: Any = self._prepared.core
        key, step = ops.cond(
            fresh,
            lambda: (self.progress.draw_key(count), backend.read(self.progress.step)),
            lambda: (self.progress.step_key(count), count),
        )
        state: State = backend.read(self._state.forget("swarm"))
        return core.estimate(state, batch, Tick(step, key, self._sigma(step)))[0].gradients


def _assign(variables: Tree, values: Tree, unchanged: Tree = None) -> None:
    """Assign all `values`, but for those that are the very tensors that `unchanged` has there."""
    variables, values = map(keras.tree.flatten, (variables, values))
    before = [None] * len(values) if unchanged is None else keras.tree.flatten(unchanged)
    for variable, value, old in zip(variables, values, before, strict=True):
        if value is not old:
            variable.assign(value)
