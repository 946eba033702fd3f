"""One model's training: what it was asked for, how far it has come, and its step on the variables.

A `Run` is a plain object, so Keras neither tracks nor saves what it holds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host
from keras_es.core import Batch, Logs, Report, State, StepInfo, Tensor, Tree, checks
from keras_es.core.compat import overriding
from keras_es.layers import hosts_of
from keras_es.objectives.function_scorer import FunctionScorer
from keras_es.objectives.scorers import FitnessLog, resolve
from keras_es.sampling.adaptation import sigma_factor
from keras_es.simulation.simulation import episode_seeds, job_for
from keras_es.simulation.workers import solving
from keras_es.sources import Choices, Compiled, Request, refusals
from keras_es.sources.data import DataSource
from keras_es.step.logs import Alarm, MeanLog, PopulationLog
from keras_es.step.summary import summary_lines
from keras_es.step.update import Step
from keras_es.step.validation import TrainingData
from keras_es.step.variables import Extras, Progress
from keras_es.strategies import chosen
from keras_es.strategies.base import BaseStrategy, Estimator
from keras_es.swarm import Swarm
from keras_es.swarm.copying import MEAN_LOGS

# Stands for a fitness or a swarm with code that the file could not hold, or this process lacks.
LOST = object()


class Run:
    def __init__(
        self,
        network: keras.Model,
        strategy: BaseStrategy | None,
        request: Request,
        progress: Progress,
        extras: Extras,
    ) -> None:
        """`strategy` is None for "auto"."""
        self.given_strategy = strategy
        self.network, self.request, self.progress, self.extras = network, request, progress, extras
        # As the user gave them. `LOST` stands for one that the model's file could not hold.
        self.given: dict[str, Any] = {"fitness": None, "swarm": None}
        self.choices = Choices()
        self.step: Step | None = None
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
        return chosen(self.given_strategy, self.request, self.choices)

    @property
    def logs(self) -> list[keras.Metric]:
        return list(filter(None, (self._fitness_log, self._population_log, self._swarm_log)))

    @property
    def normalizes_in_front(self) -> bool:
        """Whether the statistics of a file of format 1 still stand beside the network."""
        held = self.extras.variables
        return "observations.size" in held and "normalized.is_trained" not in held

    def summary_lines(self) -> list[str]:
        state = backend.read(self._state) if self.step else None
        return summary_lines(self.strategy, self.request, self.step, state)

    def forget(self, choices: Choices) -> None:
        """Have the next batch assemble the step anew, within `choices`."""
        for simulation in self.step.source.simulations if self.step else ():
            simulation.player.close()
        self.choices, self.step, self._compiled_estimate = choices, None, None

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
        for solver in request.solvers:
            solver.read_key = self.progress.row_key
        if not any(part is LOST for part in given.values()):
            strategy = chosen(self.given_strategy, request, Choices())
            refusals.check_request(request, strategy._conflicts(request))
        if self.step and not request.simulates:
            self.step.check_fitness(request.scorer)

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

    def forget_sigma_changes(self) -> None:
        """They were meant for a sigma that a file has replaced."""
        self._sigma_changes.clear()

    def is_prepared(self) -> bool:
        weights = list(map(id, self.network.trainable_variables))
        if self.step is None or list(map(id, self._state.weights)) != weights:
            return False
        return self.extras.holds(self._state.extras)  # a file may have brought another

    def prepare(self, compiled: Compiled, batch: Batch) -> None:
        """Build everything and make the automatic choices, eagerly, on a real batch."""
        is_new = not self.progress.step.numpy()
        self.forget(self.choices._replace(normalizes_in_front=self.normalizes_in_front))
        with contextlib.ExitStack() as stack:
            for host in hosts_of(self.network):  # or the trials would take its noise for an effect
                stack.enter_context(host.remembering())
            for host in self.hosts:  # what fails in a trial is no failure of training
                stack.enter_context(overriding(host, failures=0))
            step = Step(self.given_strategy, compiled, self.request, self.choices, batch)
            first = step.first_state(self.extras.restore, is_new)
        self._state = step.variables._replace(extras=self.extras.hold(first.extras))
        _assign(self._state.weights, first.weights)
        self.choices, self.step = step.source.choices, step
        while self._sigma_changes:
            self.change_sigma(self._sigma_changes.pop(0))

    def settle_xla(self, planned: int) -> None:
        """Choose XLA where it can run, once the steps made or planned will repay its wait."""
        source, counters = self.prepared.source, (self.progress.step, self.progress.draws)
        assert isinstance(source, DataSource)
        if max(planned, *(int(count.numpy()) for count in counters)) >= source.steps_for_xla:
            self.choices = self.choices._replace(jit_compile=source.can_use_xla())
            self._compiled_estimate = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """A simulator's or a solver's workers live as long as the outermost of these."""
        with contextlib.ExitStack() as stack:
            if not self._in_session:
                stack.callback(setattr, self, "_in_session", False)
                self._in_session = True
                for simulation in self.step.source.simulations if self.step else ():
                    stack.enter_context(simulation.session())
                for scorer in self.request.solvers:
                    stack.enter_context(solving(scorer.host, scorer.settings))
            yield

    @property
    def hosts(self) -> list[Host]:
        """Those of the fitness, of the swarm's reward and of the network's layers in NumPy."""
        return [solver.host for solver in self.request.solvers] + hosts_of(self.network)

    def count_solves(self) -> Logs:
        """The rows that NumPy has solved since they were last counted, and those that failed.

        For a fitness in `keras.ops`, the failures are the examples in its log without a value.
        """
        logs = {}
        scorer = self.request.scorer
        if self.hosts and not self.request.simulates:  # whose workers have copies of the layers
            logs["solves"] = sum(host.solves for host in self.hosts)
        failures = [solver.host.failures for solver in self.request.solvers]
        if isinstance(scorer, FunctionScorer) and scorer.logs_failures:
            failures.append(int(scorer.tally.failures))
        if failures:
            logs["failed_solves"] = sum(failures)
        for host in self.hosts:
            host.solves = 0
            host.failures = 0
        return logs

    @contextlib.contextmanager
    def counting_apart(self) -> Iterator[None]:
        """Meanwhile, solves are counted from zero. Afterwards the earlier count goes on."""
        with contextlib.ExitStack() as stack:
            for host in self.hosts:
                stack.enter_context(overriding(host, solves=0, failures=0))
            yield

    def change_sigma(self, change: Callable[[float], float]) -> None:
        """Replace sigma with `change(sigma)`, as soon as it is known which strategy's it is."""
        if self.step is None:
            self._sigma_changes.append(change)
            return
        scale, state = self.progress.sigma_scale, backend.read(self._state)
        own = self.strategy._sigma_at(self.progress.step.value) * self.step.strategy.learnt_scale(
            state
        )
        own *= sigma_factor(state.extras)
        wanted = change(float(own) * float(scale.numpy()))
        wanted = checks.positive("sigma", float(wanted) if ops.is_tensor(wanted) else wanted)
        scale.assign(wanted / float(own))
        if "adaptation" in state.extras:  # from here on, sigma is the user's
            self._state.extras["adaptation"]["active"].assign(0.0)

    def doubt_sigma(self) -> None:
        """Another objective may need quite another sigma, so it is found again as at the start."""
        if (steps := self.extras.variables.get("adaptation.steps")) is not None:
            steps.assign(0.0)

    def read(self) -> tuple[State, StepInfo]:
        """What the next step starts from: the variables' values, and its key and sigma."""
        for simulation in self.prepared.source.simulations:
            simulation.steps = 0
        step = backend.read(self.progress.step)
        return backend.read(self._state), StepInfo(
            step, self.progress.step_key(step), self._sigma(step)
        )

    def write(
        self, before: State, after: State, report: Report, batch: Batch, info: StepInfo
    ) -> Logs:
        """Put a step's outcome into the variables. Returns the logs that only training has."""
        step, progress = self.prepared, self.progress
        _assign(self._state, after, unchanged=before)
        _assign(step.source.compiled.metrics_variables(), report.metrics)
        progress.step.assign(info.step + np.uint32(1))
        logs = {
            "sigma": info.sigma * step.strategy.learnt_scale(before),
            "evaluations": progress.count("evaluations", batch.size, report.passes),
        }
        if played := [one.steps for one in step.source.simulations if one.player.counts_steps]:
            logs["environment_steps"] = progress.count("environment_steps", sum(played))
        self._population_log.update_state(report, step.source.sign, batch)
        if step.strategy.population:
            logs |= self._population_log.result()
        if self._swarm_log:
            self._swarm_log.update_state(report.means)
            logs |= self._swarm_log.result()
        return {**logs, **report.latest}

    def estimate(self, batch: Batch, step: int | Tensor | None) -> list[Tensor]:
        if not isinstance(strategy := self.prepared.strategy, Estimator):
            raise ValueError(
                f"`{type(self.strategy).__name__}` moves the weights itself and makes no estimate. "
                "For `estimate_gradient`, use a strategy such as `OpenES`."
            )
        estimator = strategy.unbiased()
        if step is None:
            count = self.progress.next_draw()
        else:
            step = step if ops.is_tensor(step) else checks.integer("step", step, minimum=0)
            count = ops.cast(step, "uint32")
        if self._compiled_estimate is None:
            self._compiled_estimate = self.prepared.source.compiled.compile_function(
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
        _assign(self._state, self.prepared.published(state), unchanged=state)
        step = self.progress.step
        self._alarm.check(
            self._population_log,
            int(step.numpy()),
            lambda: float(self._sigma(step.value)),
            has_swarm=self.request.swarm is not None,
        )

    @property
    def prepared(self) -> Step:
        if self.step is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self.step

    def _sigma(self, step: Tensor) -> Tensor:
        factor = sigma_factor(self._state.extras)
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
        return self.prepared.estimate_gradient(
            estimator, state, batch, StepInfo(step, key, self._sigma(step))
        )


def _assign(variables: Tree, values: Tree, unchanged: Tree = None) -> None:
    """Assign all `values`, but for those that are the very tensors that `unchanged` has there."""
    variables, values = map(keras.tree.flatten, (variables, values))
    before = [None] * len(values) if unchanged is None else keras.tree.flatten(unchanged)
    for variable, value, old in zip(variables, values, before, strict=True):
        if value is not old:
            variable.assign(value)
