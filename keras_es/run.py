"""One model's training: what it was asked for, how far it has come, and its step on the variables.

A `Run` is a plain object, so Keras neither tracks nor saves what it holds.
"""

import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es import assembly
from keras_es.backends import backend
from keras_es.core import checks
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.fitness.resolve import resolve
from keras_es.fitness.scorer import FitnessLog, Scorer
from keras_es.progress import PopulationLog, Progress
from keras_es.strategies.base import Strategy
from keras_es.taps.passes import Scope

TRAINING_LOGS = ("sigma", "evaluations", *PopulationLog.KEYS)
_FLAT_STEPS_TO_WARN = 20


class Run:
    def __init__(self, model: keras.Model, strategy: Strategy | None, seed: int | None) -> None:
        self.model = model
        self.asked = strategy  # None for "auto"
        self.progress = Progress(model, seed)
        self.log = PopulationLog()
        self.fitness: Any = None  # as the user gave it
        self.scorer: Scorer | None = None
        self.fitness_log: FitnessLog | None = None
        self.lost_fitness = False  # the model was loaded from a file that could not hold it
        self.choices = assembly.Choices()
        self.training: assembly.Training | None = None
        self._compiled_estimate: Callable[..., list[Tensor]] | None = None
        self._sigma_changes: list[Callable[[float], float]] = []
        self._flat_steps = 0
        self._warned_flat = False

    @property
    def strategy(self) -> Strategy:
        return self.asked or assembly.get_strategy(self.choices.strategy or "per_example_es")

    def forget(self, choices: assembly.Choices) -> None:
        """Have the next batch assemble the step anew, within `choices`."""
        self.choices, self.training, self._compiled_estimate = choices, None, None

    def set_fitness(self, fitness: Any) -> None:
        scorer = None if fitness is None else resolve(fitness)
        if self.training is not None:
            assembly.check_objective(
                self.model, scorer, self.training.strategy, self.training.probe
            )
        # A loaded model goes on with the choices that were made for the fitness that it gets back.
        self.forget(self.choices if self.lost_fitness else assembly.Choices(self.choices.strategy))
        self.fitness, self.scorer, self.lost_fitness = fitness, scorer, False
        self.fitness_log = None if scorer is None else FitnessLog(scorer)
        self._flat_steps, self._warned_flat = 0, False

    def is_prepared(self) -> bool:
        weights = list(map(id, self.model.network.trainable_variables))
        return bool(self.training and list(map(id, self.training.variables.weights)) == weights)

    def prepare(self, batch: Batch) -> None:
        """Build everything and make the automatic choices, eagerly, on a real batch."""
        model = self.model
        assembly.check_compiled(model)
        if not model.built:
            model(batch.x, training=False)
        with Scope(lambda variable: None):  # the loss and the metrics build when first called
            self._update_metrics(batch, model(batch.x, training=True))
        if model.trainable_variables and not model.optimizer.built:
            model.optimizer.build(model.trainable_variables)
        training = assembly.assemble(
            model, self.asked, self.scorer, self.choices, batch, self._update_metrics
        )
        self.forget(training.choices)
        self.training = training
        while self._sigma_changes:
            self.change_sigma(self._sigma_changes.pop(0))

    def change_sigma(self, change: Callable[[float], float]) -> None:
        """Replace sigma with `change(sigma)`, as soon as it is known which strategy's it is."""
        if self.training is None:
            self._sigma_changes.append(change)
            return
        scale = self.progress.sigma_scale
        own = float(self.strategy._sigma_at(self.progress.step.value))
        wanted = change(own * float(scale.numpy()))
        scale.assign(
            checks.positive("sigma", float(wanted) if ops.is_tensor(wanted) else wanted) / own
        )

    def advance(self, batch: Batch) -> dict[str, Tensor]:
        """One training step, on the variables. Returns the logs that only training has."""
        training, progress = self._prepared, self.progress
        step, before = backend.read(progress.step), backend.read(training.state)
        sigma = self._sigma(step)
        after, report = training.stepper.step(before, batch, progress.step_key(step), sigma)
        _assign(training.state, after, unchanged=before)
        _assign(self.model.metrics_variables, report.metrics)
        self.log.update_state(report, training.problem.objective.sign, batch.size)
        made = ops.cast(batch.size, "uint32") * np.uint32(report.scores.shape[0])
        return {"sigma": sigma, "evaluations": progress.advance(made), **self.log.result()}

    def estimate(self, batch: Batch, step: int | Tensor | None) -> list[Tensor]:
        if step is None:
            count = backend.read(self.progress.draws)
            self.progress.draws.assign(count + np.uint32(1))
        else:
            step = step if ops.is_tensor(step) else checks.integer("step", step, minimum=0)
            count = ops.cast(step, "uint32")
        if self._compiled_estimate is None:
            self._compiled_estimate = backend.compile_function(self.model, self._estimate)
        return self._compiled_estimate(batch, count, ops.convert_to_tensor(step is None))

    def finish_steps(self) -> None:
        """Show the user the outcome of an epoch or of one batch: weights, and what went wrong."""
        training, log = self._prepared, self.log
        _assign(training.variables, training.stepper.publish(backend.read(training.state)))
        if skipped := int(log.skipped_steps.numpy()):
            _warn(
                f"Skipped {skipped} step(s), up to step {int(self.progress.step.numpy())}: no "
                "candidate had a finite score, or the update was not finite. They left the weights "
                "and the optimizer as they were. Look for NaN or infinity in the data and the "
                "loss, lower the learning rate, and keep `sigma` small but above 0."
            )
        steps, flat = int(log.steps.numpy()), int(log.flat_steps.numpy())
        self._flat_steps = self._flat_steps + flat if flat == steps else 0
        if self._flat_steps >= _FLAT_STEPS_TO_WARN and not self._warned_flat:
            self._warned_flat = True
            _warn(
                f"All candidates have had the same score for {self._flat_steps} steps, so there is "
                "nothing to learn from. Unless that score is already the best possible, raise "
                f"`sigma` (now {float(self._sigma(self.progress.step.value)):.3g}) until the noise "
                "changes it, or use larger batches."
            )

    @property
    def _prepared(self) -> assembly.Training:
        if self.training is None:
            raise RuntimeError(
                "The model must see one real batch before its step can be traced. Call "
                "`estimate_gradient` or `train_on_batch` once outside your compiled function."
            )
        return self.training

    def _sigma(self, step: Tensor) -> Tensor:
        return self.strategy._sigma_at(step) * self.progress.sigma_scale.value

    def _estimate(self, batch: Batch, count: Tensor, fresh: Tensor) -> list[Tensor]:
        training, progress = self._prepared, self.progress
        key, step = ops.cond(
            fresh,
            lambda: (progress.draw_key(count), backend.read(progress.step)),
            lambda: (progress.step_key(count), count),
        )
        state = backend.read(training.variables)
        return training.stepper.estimate(state, batch, key, self._sigma(step))[0].gradients

    def _update_metrics(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        model = self.model
        loss = model._compute_loss(batch.x, batch.y, predictions, batch.sample_weight)
        model._loss_tracker.update_state(loss, sample_weight=batch.size)
        model.compute_metrics(batch.x, batch.y, predictions, batch.sample_weight)
        return backend.read(model.metrics_variables)


def _assign(variables: Tree, values: Tree, unchanged: Tree = ()) -> None:
    """Assign all `values`, but for those that are the very tensors in `unchanged`."""
    skip = set(map(id, keras.tree.flatten(unchanged)))
    for variable, value in zip(*map(keras.tree.flatten, (variables, values)), strict=True):
        if id(value) not in skip:
            variable.assign(value)


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
