"""The figures that only training logs, and the warnings that are read from them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_es.core import Batch, Logs, Report, Tensor, trees
from keras_es.swarm.copying import LATEST_LOGS, MEAN_LOGS

_FLAT_STEPS_TO_WARN = 20
# The causes of a score or an update that is not finite. The first that holds is named.
_CAUSES = (
    "The inputs, the targets or the sample weights hold NaN or infinity. Drop or fill in those "
    "rows.",
    "The network's own score was not finite, even without noise. Look at what the network puts "
    "out, and at how the loss, the fitness or the simulator scores that.",
    "The network's own score was finite, and the noise made it NaN or infinite. Lower `sigma`, or "
    "make the score finite for every output.",
    "The network's own score was finite, and the update overflowed. Lower the learning rate, or "
    "scale a huge score down.",
)


class MeanLog(keras.metrics.Metric):
    """Weighted means over an epoch. A value that is not finite is left out."""

    def __init__(self, keys: tuple[str, ...], name: str = "means") -> None:
        super().__init__(name=name)
        self.keys = keys
        self.totals = self.add_variable((len(keys),), "zeros", name="totals")
        self.counts = self.add_variable((len(keys),), "zeros", name="counts")

    def update_state(self, means: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """`means` has a scalar value and its weight for each key."""
        pairs = [means[key] for key in self.keys]
        values = self._stack([value for value, _ in pairs])
        counts = self._stack([count for _, count in pairs])
        is_finite = ops.isfinite(values)
        self.totals.assign_add(ops.where(is_finite, values * counts, 0.0))
        self.counts.assign_add(ops.where(is_finite, counts, 0.0))

    def result(self) -> dict[str, Any]:
        means = ops.divide_no_nan(self.totals, self.counts)
        return dict(zip(self.keys, ops.unstack(means, len(self.keys)), strict=True))

    def _stack(self, scalars: list[Tensor]) -> Tensor:
        """A vector of floats from numbers or flags."""
        return ops.stack([ops.cast(scalar, self.dtype) for scalar in scalars])


class PopulationLog(MeanLog):
    """The population's mean, best and std, averaged over an epoch's examples as the loss is.

    It also counts the epoch's steps that went wrong, for the `Alarm`.
    """

    KEYS = ("population_mean", "population_best", "population_std")

    def __init__(self) -> None:
        super().__init__(self.KEYS, name="population")
        self.steps = self.add_variable((2,), "zeros", name="steps")  # all, and the flat ones
        # A row for the steps that were skipped, and one for those that left examples out.
        self.troubles = self.add_variable((2, len(_CAUSES)), "zeros", name="troubles")

    def update_state(self, report: Report, sign: float, batch: Batch) -> None:  # type: ignore[override]
        """Count one step. A score, times `sign`, is what the logs show."""
        has_no_finite_score = False
        if report.scores.shape[0]:
            finite_count = self._add_scores(report.scores, sign, batch.size)
            has_no_finite_score = finite_count == 0
        self.steps.assign_add(self._stack([True, report.is_flat]))
        self._add_trouble(report, batch, has_no_finite_score)

    def _add_scores(self, scores: Tensor, sign: float, batch_size: Tensor) -> Tensor:
        """Add the statistics of the finite `scores` (candidates,). Returns how many those are."""
        scores = ops.cast(scores, self.dtype)
        is_finite = ops.isfinite(scores)
        count = ops.sum(ops.cast(is_finite, self.dtype))
        mean = ops.sum(ops.where(is_finite, scores, 0.0)) / count
        best = ops.max(ops.where(is_finite, scores, -float("inf")))
        variance = ops.sum(ops.where(is_finite, ops.square(scores - mean), 0.0)) / count
        means = {
            "population_mean": (sign * mean, batch_size),
            "population_best": (sign * best, batch_size),
            "population_std": (ops.sqrt(variance), batch_size),
        }
        super().update_state(means)
        return count

    def _add_trouble(self, report: Report, batch: Batch, has_no_finite_score: Tensor) -> None:
        was_skipped = ops.logical_not(report.applied)
        # With no finite score of the whole batch, some examples may still have taught something.
        left_examples_out = ops.logical_and(has_no_finite_score, report.applied)
        kinds = self._stack([was_skipped, left_examples_out])

        data = [leaf for leaf in keras.tree.flatten(batch) if trees.is_dense(leaf)]
        is_ruled_out = [  # in the order of `_CAUSES`
            trees.all_finite(data),
            ops.isfinite(report.score),
            ops.logical_not(has_no_finite_score),
            False,
        ]
        first_cause = ops.argmin(self._stack(is_ruled_out))
        cause = ops.one_hot(first_cause, len(_CAUSES), dtype=self.dtype)
        self.troubles.assign_add(kinds[:, None] * cause)


TRAINING_LOGS = (
    "sigma",
    "evaluations",
    "environment_steps",
    "probe_noise",
    "solves",
    "failed_solves",
    *PopulationLog.KEYS,
    *MEAN_LOGS,
    *LATEST_LOGS,
)


def without_training_logs(logs: Logs) -> Logs:
    return {
        name: value
        for name, value in logs.items()
        if name.removeprefix("val_") not in TRAINING_LOGS
    }


class ProgressBar(keras.callbacks.ProgbarLogger):
    """Keras's bar, without the keys that only training has. Other callbacks still get those."""

    async_safe = True  # as Keras takes the bar that it adds itself to be

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        super().on_train_batch_end(batch, without_training_logs(logs or {}))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        logs = logs or {}
        shown = without_training_logs(logs)
        # A callback has logged the optimizer's rate, of which the walkers use multiples.
        if "learning_rate" in logs and "swarm_learning_rate" in logs:
            del shown["learning_rate"]
            shown["swarm_learning_rate"] = logs["swarm_learning_rate"]
        super().on_epoch_end(epoch, shown)


def list_callbacks(fit_arguments: dict[str, Any]) -> list[keras.callbacks.Callback]:
    """The callbacks that `fit` was given, as one callback, as a list or as a `CallbackList`."""
    callbacks = fit_arguments.get("callbacks")
    if getattr(callbacks, "callbacks", None):
        callbacks = fit_arguments["callbacks"].callbacks
    return keras.tree.flatten(callbacks) if callbacks else []


def with_progress_bar(fit_arguments: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `fit`, with our bar among the callbacks wherever Keras would add its own."""
    callbacks = list_callbacks(fit_arguments)
    is_callback_list = getattr(fit_arguments.get("callbacks"), "callbacks", None) is not None
    has_bar = any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in callbacks)
    if is_callback_list or has_bar or not fit_arguments.get("verbose", "auto"):
        return fit_arguments
    return {**fit_arguments, "callbacks": [*callbacks, ProgressBar()]}


class Alarm:
    """Warns of steps and examples that were skipped, and once of a score that stays flat."""

    def __init__(self) -> None:
        self._flat_steps = 0  # in a row
        self._has_warned_of_flat = False

    def check(
        self, log: PopulationLog, step: int, read_sigma: Callable[[], float], has_swarm: bool
    ) -> None:
        """Warn of what the `log` has counted in an epoch or a batch that ended at `step`."""
        _warn_of_troubles(log, step, has_swarm)
        steps, flat_steps = log.steps.numpy()
        if flat_steps == steps:
            self._flat_steps += int(flat_steps)
        else:
            self._flat_steps = 0
        if self._flat_steps >= _FLAT_STEPS_TO_WARN and not self._has_warned_of_flat:
            self._has_warned_of_flat = True
            _warn(
                f"All candidates have had the same score for {self._flat_steps} steps, so there is "
                "nothing to learn from. Unless that score is already the best possible, raise "
                f"`sigma` (now {read_sigma():.3g}) until the noise changes it, or use larger "
                "batches. If you wrote the score yourself, check that it treats its arguments as "
                "whole batches, with a row for each example."
            )


def _warn_of_troubles(log: PopulationLog, step: int, has_swarm: bool) -> None:
    skipped, partial = log.troubles.numpy().astype(int)  # each has a count for each cause
    if skipped.any():
        outcome = "They left the weights and the optimizer as they were"
        if has_swarm:
            outcome = "In them every walker died or made no finite move, and the elite was kept"
        cause = _CAUSES[skipped.argmax()]
        _warn(f"Skipped {skipped.sum()} step(s), up to step {step}. {outcome}. {cause}")
    if partial.any():
        cause = _CAUSES[partial.argmax()]
        _warn(
            f"In {partial.sum()} step(s), up to step {step}, some examples scored NaN or infinity. "
            f"Training left them out, but the logs count them. {cause}"
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
