"""One model's training: what it was asked for, how far it has come, and its step on the variables.

A `Run` is a plain object, so Keras neither tracks nor saves what it holds.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.backends.host import Host
from keras_es.core import Batch, Logs, Report, State, StepInfo, Tensor, Tree, checks
from keras_es.core.compat import overriding
from keras_es.fitness import Limit
from keras_es.layers import hosts_of
from keras_es.objectives.function_scorer import FunctionScorer
from keras_es.objectives.lagrangian import LIMITS_ENTRY
from keras_es.objectives.limits import check_limits, resolve_limits
from keras_es.objectives.scorers import FitnessLog, resolve
from keras_es.sampling.adaptation import sigma_factor
from keras_es.simulation.simulation import Simulation
from keras_es.sources import Choices, Compiled, Request, refusals
from keras_es.sources.data import DataSource
from keras_es.sources.simulator import SimulatorSource
from keras_es.step.averaging import AVERAGE_ENTRY
from keras_es.step.logs import TRAINING_LOGS, Alarm, MeanLog, PopulationLog
from keras_es.step.multipliers import check_strategy_takes_limits
from keras_es.step.summary import summary_lines
from keras_es.step.update import Step
from keras_es.step.validation import TrainingData
from keras_es.step.variables import Extras, Progress
from keras_es.strategies.base import BaseStrategy, Estimator
from keras_es.strategies.choice import choose_strategy
from keras_es.swarm import Swarm
from keras_es.swarm.copying import MEAN_LOGS
from keras_es.workers.solvers import use_solver_workers

# Stands for an argument with code that the file could not hold, or that this process lacks.
LOST = object()


class StepStart(NamedTuple):
    """What a step starts from."""

    state: State  # the variables' values
    info: StepInfo  # its number, its key and its sigma


class Run:
    """Stands between a model's variables and its `Step`, which is a pure function of their values.

    Attributes:
        given_strategy: The user's, or None for "auto".
        given: The "fitness", the "swarm" and "subject_to" as the user gave them, or `LOST`.
        request: The model's arguments, with each score as a scorer.
        choices: The automatic choices so far.
        step: The one in use. It is None until `prepare` has seen a batch.
        data: What `fit` is training on, and None outside `fit`.
    """

    def __init__(
        self,
        network: keras.Model,
        strategy: BaseStrategy | None,
        request: Request,
        progress: Progress,
        extras: Extras,
    ) -> None:
        self.network = network
        self.given_strategy = strategy
        self.given: dict[str, Any] = {"fitness": None, "swarm": None, "subject_to": None}
        self.request = request
        self.progress = progress
        self.extras = extras
        self.choices = Choices()
        self.step: Step | None = None
        self.data: TrainingData | None = None
        self._population_log = PopulationLog()
        self._fitness_log: FitnessLog | None = None
        self._swarm_log: MeanLog | None = None
        self._alarm = Alarm()
        self._compiled_estimate: Callable[..., list[Tensor]] | None = None
        self._pending_sigma_changes: list[Callable[[float], float]] = []
        self._in_session = False

    @property
    def strategy(self) -> BaseStrategy:
        """The settings of the strategy in use, with what has been chosen for it."""
        return choose_strategy(self.given_strategy, self.request, self.choices)

    @property
    def prepared_step(self) -> Step:
        """The step, for a caller that cannot do without one."""
        if self.step is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self.step

    @property
    def logs(self) -> list[keras.Metric]:
        """The metrics that the run adds to the model's."""
        logs = (self._fitness_log, *self.request.limits, self._population_log, self._swarm_log)
        return [log for log in logs if log is not None]

    @property
    def hosts(self) -> list[Host]:
        """What calls NumPy for the scorers and for the network's layers."""
        return [solver.host for solver in self.request.solvers] + hosts_of(self.network)

    @property
    def extras_variables(self) -> dict[str, Tree]:
        """The variables that hold the prepared step's extras, in the form of a state's."""
        return self._step_variables.extras

    @property
    def _simulations(self) -> Sequence[Simulation]:
        return () if self.step is None else self.step.source.simulations

    def summary_lines(self) -> list[str]:
        return summary_lines(self.strategy, self.request, self.step)

    # Setting up.

    def configure(self, **changes: Any) -> None:
        """Set any of `fitness`, `swarm` and `subject_to`. What is refused changes nothing."""
        given = {**self.given, **changes}
        if given["subject_to"] is not LOST:
            given["subject_to"] = check_limits(given["subject_to"])
        request = self._make_request(**{name: unless_lost(given[name]) for name in given})
        if all(value is not LOST for value in given.values()):
            strategy = choose_strategy(self.given_strategy, request, Choices())
            refusals.check_request(request, strategy._conflicts(request))
            check_strategy_takes_limits(strategy, request)
        if self.step and not request.simulates:
            self.step.check_fitness(request.scorer)

        gets_back_what_it_lost = all(self.given[name] is LOST for name in changes)
        if "subject_to" in changes and not (gets_back_what_it_lost and request.limits):
            self.extras.drop(LIMITS_ENTRY)
            self.extras.drop(AVERAGE_ENTRY)
        if gets_back_what_it_lost:
            # A loaded model that gets back what it lost goes on exactly as it would have.
            self.discard_step(self.choices)
        else:
            if "swarm" in changes:
                self.extras.drop("swarm")
            self.restart_adaptation()
            self.discard_step(self.choices.without_speed_choices())
        self.given = given
        self.request = request
        self._alarm = Alarm()
        self._fitness_log = None if request.scorer is None else FitnessLog(request.scorer)
        self._swarm_log = None if request.swarm is None else MeanLog(MEAN_LOGS)

    def _make_request(
        self, fitness: Any, swarm: Swarm | None, subject_to: Sequence[Limit] | None
    ) -> Request:
        checks.instance("swarm", swarm, Swarm)
        scorer = None if fitness is None else resolve(fitness)
        reward = None
        if swarm is not None and swarm.reward is not None:
            reward = resolve(swarm.reward, name="reward")
        limits = resolve_limits(subject_to or (), taken=("loss", "fitness", *TRAINING_LOGS))
        request = self.request._replace(scorer=scorer, swarm=swarm, reward=reward, limits=limits)
        for solver in request.solvers:
            solver.read_key = self.progress.row_key
        return request

    def check_not_lost(self, name: str) -> None:
        """Refuse to go on without an argument, such as "fitness", that the model was saved with."""
        if self.given[name] is LOST:
            noun = "limit" if name == "subject_to" else name
            raise ValueError(
                f"This model was trained with a {noun} that its file could not hold, such as one "
                f"with a lambda or a cluster's address. Set `model.{name} = ...` to go on, or to "
                "None to do without."
            )

    def discard_step(self, choices: Choices) -> None:
        """Have the next batch assemble the step anew, within `choices`."""
        for simulation in self._simulations:
            simulation.player.close()
        self.choices = choices
        self.step = None
        self._compiled_estimate = None

    def is_prepared(self) -> bool:
        """Whether there is a step, and neither freezing nor a file has changed its variables."""
        if self.step is None:
            return False
        step_ids = [id(variable) for variable in self._step_variables.weights]
        network_ids = [id(variable) for variable in self.network.trainable_variables]
        return step_ids == network_ids and self.extras.is_current(self._step_variables.extras)

    def prepare(self, compiled: Compiled, request: Request, batch: Batch) -> None:
        """Build the step and make the automatic choices, eagerly, on a real batch."""
        is_new = not self.progress.step.numpy()
        self.discard_step(self.choices)
        with contextlib.ExitStack() as stack:
            for host in hosts_of(self.network):  # or the trials would take its noise for an effect
                stack.enter_context(host.remembering())
            for host in self.hosts:  # what fails in a trial is no failure of training
                stack.enter_context(overriding(host, failures=0))
            step = Step(self.given_strategy, compiled, request, self.choices, batch)
            first_state = step.first_state(self.extras.restore, is_new)
        extras_variables = self.extras.hold(first_state.extras)
        self._step_variables = step.variables._replace(extras=extras_variables)
        _assign(self._step_variables.weights, first_state.weights)
        self.choices = step.source.choices
        self.step = step
        while self._pending_sigma_changes:
            self.change_sigma(self._pending_sigma_changes.pop(0))

    def settle_xla(self, planned_steps: int) -> None:
        """Choose XLA where it can run, once the steps made or planned will repay its wait."""
        source = self.prepared_step.source
        assert isinstance(source, DataSource)
        steps = int(self.progress.step.numpy())
        draws = int(self.progress.draws.numpy())
        if max(planned_steps, steps, draws) >= source.steps_for_xla:
            self.choices = self.choices._replace(jit_compile=source.can_use_xla())
            self._compiled_estimate = None

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """A simulator's or a solver's workers live as long as the outermost of these blocks."""
        with contextlib.ExitStack() as stack:
            if not self._in_session:
                stack.callback(setattr, self, "_in_session", False)
                self._in_session = True
                for simulation in self._simulations:
                    stack.enter_context(simulation.session())
                for scorer in self.request.solvers:
                    stack.enter_context(use_solver_workers(scorer.host, scorer.settings))
            yield

    # Around a training step.

    def start_step(self) -> StepStart:
        """Read what the next step starts from."""
        for simulation in self.prepared_step.source.simulations:
            simulation.steps = 0
        number = backend.read(self.progress.step)
        state = backend.read(self._step_variables)
        info = StepInfo(number, self.progress.step_key(number), self._sigma_at(number))
        return StepStart(state, info)

    def finish_step(self, start: StepStart, state: State, report: Report, batch: Batch) -> Logs:
        """Put a step's outcome into the variables. Returns the logs that only training has."""
        step = self.prepared_step
        progress = self.progress
        _assign(self._step_variables, state, earlier=start.state)
        _assign(step.source.compiled.metrics_variables(), report.metrics)
        progress.step.assign(start.info.step + np.uint32(1))

        logs = {
            "sigma": start.info.sigma * step.strategy.learnt_scale(start.state),
            "evaluations": progress.add_evaluations(batch.size, report.passes),
        }
        latest = dict(report.latest)
        played = [sim.steps for sim in self._simulations if sim.player.counts_steps]
        if "environment_steps" in latest:
            played = [latest.pop("environment_steps")]
        if played:
            logs["environment_steps"] = progress.add_environment_steps(sum(played[1:], played[0]))
        self._population_log.update_state(report, step.source.sign, batch)
        if step.strategy.population:
            logs |= self._population_log.result()
        if self._swarm_log is not None:
            self._swarm_log.update_state(report.means)
            logs |= self._swarm_log.result()
        for index, limit in enumerate(self.request.limits):
            logs[limit.multiplier_name] = state.extras[LIMITS_ENTRY]["multipliers"][index]
        return logs | latest

    def publish(self) -> None:
        """Show the user the outcome of an epoch or of one batch: weights, and what went wrong."""
        state = backend.read(self._step_variables)
        _assign(self._step_variables, self.prepared_step.publish(state), earlier=state)
        self._alarm.check(
            self._population_log,
            step=int(self.progress.step.numpy()),
            read_sigma=lambda: float(self._sigma_at(self.progress.step.value)),
            has_swarm=self.request.swarm is not None,
        )

    def count_solves(self) -> Logs:
        """The rows that NumPy has solved since they were last counted, and those that failed.

        For a fitness in `keras.ops`, the failures are the examples in its log without a value.
        """
        logs = {}
        scorer = self.request.scorer
        # The workers of a simulator in Python have copies of the layers.
        if self.hosts and not self.request.plays_in_python:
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
    def counting_solves_apart(self) -> Iterator[None]:
        """Within this block, solves are counted from zero. Afterwards the earlier count goes on."""
        with contextlib.ExitStack() as stack:
            for host in self.hosts:
                stack.enter_context(overriding(host, solves=0, failures=0))
            yield

    # Sigma: the strategy's own, times the callbacks' scale, times the factor of adaptation.

    def _sigma_at(self, step: Tensor) -> Tensor:
        factor = sigma_factor(self._step_variables.extras)
        return self.strategy._sigma_at(step) * self.progress.sigma_scale.value * factor

    def change_sigma(self, change: Callable[[float], float]) -> None:
        """Replace sigma with `change(sigma)`, as soon as it is known which strategy's it is."""
        if self.step is None:
            self._pending_sigma_changes.append(change)
            return
        state = backend.read(self._step_variables)
        strategy_sigma = self.strategy._sigma_at(self.progress.step.value)
        learnt_scale = self.step.strategy.learnt_scale(state)
        unscaled = float(strategy_sigma * learnt_scale * sigma_factor(state.extras))

        wanted = change(unscaled * float(self.progress.sigma_scale.numpy()))
        if ops.is_tensor(wanted):
            wanted = float(wanted)
        self.progress.sigma_scale.assign(checks.positive("sigma", wanted) / unscaled)
        if "adaptation" in state.extras:  # from here on, sigma is the user's
            self._step_variables.extras["adaptation"]["active"].assign(0.0)

    def forget_sigma_changes(self) -> None:
        """Drop the pending changes, which were meant for a sigma that a file has replaced."""
        self._pending_sigma_changes.clear()

    def restart_adaptation(self) -> None:
        """Another objective may need quite another sigma, so it is found again as at the start.

        So are the running means by which limits are weighed against it.
        """
        for name in ("adaptation.steps", f"{AVERAGE_ENTRY}.steps"):
            if name in self.extras.variables:
                self.extras.variables[name].assign(0.0)

    # Outside training.

    def estimate_gradient(self, batch: Batch, step: int | Tensor | None) -> list[Tensor]:
        """An estimate with the noise of that training step, or with fresh noise for None."""
        strategy = self.prepared_step.strategy
        if not isinstance(strategy, Estimator):
            raise ValueError(
                f"`{type(self.strategy).__name__}` moves the weights itself and makes no estimate. "
                "For `estimate_gradient`, use a strategy such as `OpenES`."
            )
        estimator = strategy.unbiased()
        if step is None:
            number = self.progress.take_draw()
        elif ops.is_tensor(step):
            number = ops.cast(step, "uint32")
        else:
            number = ops.cast(checks.integer("step", step, minimum=0), "uint32")
        if self._compiled_estimate is None:
            compile_function = self.prepared_step.source.compiled.compile_function
            self._compiled_estimate = compile_function(functools.partial(self._estimate, estimator))
        is_fresh = ops.convert_to_tensor(step is None)
        return self._compiled_estimate(batch, number, is_fresh)

    def _estimate(
        self, estimator: Estimator, batch: Batch, number: Tensor, is_fresh: Tensor
    ) -> list[Tensor]:
        """The traced part. `number` is that of a draw if `is_fresh`, else of a training step."""
        key, step = ops.cond(
            is_fresh,
            lambda: (self.progress.draw_key(number), backend.read(self.progress.step)),
            lambda: (self.progress.step_key(number), number),
        )
        state: State = backend.read(self._step_variables.without("swarm"))
        info = StepInfo(step, key, self._sigma_at(step))
        return self.prepared_step.estimate_gradient(estimator, state, batch, info)

    def play(self, episodes: int) -> Tensor:
        """The network's returns in fresh episodes of the simulator, of shape (episodes,)."""
        source = self.prepared_step.source
        assert isinstance(source, SimulatorSource)
        return source.play(episodes, self.progress.draw_key, self.progress.take_draw())


def unless_lost(given: Any) -> Any:
    """An argument as it was given, and None in place of `LOST`."""
    return None if given is LOST else given


def _assign(variables: Tree, values: Tree, earlier: Tree = None) -> None:
    """Assign all `values`, but for those that are the very tensors that `earlier` has there."""
    variables = keras.tree.flatten(variables)
    values = keras.tree.flatten(values)
    earlier = [None] * len(values) if earlier is None else keras.tree.flatten(earlier)
    for variable, value, earlier_value in zip(variables, values, earlier, strict=True):
        if value is not earlier_value:
            variable.assign(value)
