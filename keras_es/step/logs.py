"""The figures that only training logs, and the warnings that are read from them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_es.core import Batch, Logs, Report, Tensor, trees
from keras_es.swarm.copying import LATEST_LOGS, MEAN_LOGS

_FLAT_STEPS_TO_WARN = 20
# Of a score or an update that is not finite. The first that holds is named.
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
        columns = zip(*(means[key] for key in self.keys), strict=True)
        values, counts = (ops.stack([ops.cast(v, self.dtype) for v in part]) for part in columns)
        finite = ops.isfinite(values)
        self.totals.assign_add(ops.where(finite, values * counts, 0.0))
        self.counts.assign_add(ops.where(finite, counts, 0.0))

    def result(self) -> dict[str, Any]:
        means = ops.divide_no_nan(self.totals, self.counts)
        return dict(zip(self.keys, ops.unstack(means, len(self.keys)), strict=True))


class PopulationLog(MeanLog):
    """The population's mean, best and std, averaged over an epoch's examples as the loss is."""

    KEYS = ("population_mean", "population_best", "population_std")

    def __init__(self) -> None:
        super().__init__(self.KEYS, name="population")
        self.steps = self.add_variable((2,), "zeros", name="steps")  # all, and the flat ones
        # The steps that were skipped, then those that left examples out; each by its cause.
        self.troubles = self.add_variable((2, len(_CAUSES)), "zeros", name="troubles")

    def update_state(self, report: Report, sign: float, batch: Batch) -> None:  # type: ignore[override]
        unscored = False
        if report.scores.shape[0]:
            scores = ops.cast(report.scores, self.dtype)
            finite = ops.isfinite(scores)
            count = ops.sum(ops.cast(finite, self.dtype))
            mean = ops.sum(ops.where(finite, scores, 0.0)) / count
            best = ops.max(ops.where(finite, scores, -float("inf")))
            std = ops.sqrt(ops.sum(ops.where(finite, ops.square(scores - mean), 0.0)) / count)
            figures = zip(self.KEYS, (sign * mean, sign * best, std), strict=True)
            super().update_state({key: (value, batch.size) for key, value in figures})
            unscored = count == 0  # though some of the examples may have had something to teach
        data = list(filter(trees.is_dense, keras.tree.flatten(batch)))
        sound = trees.all_finite(data), ops.isfinite(report.score), ops.logical_not(unscored)
        kinds = self._ones(
            ops.logical_not(report.applied), ops.logical_and(unscored, report.applied)
        )
        cause = ops.one_hot(ops.argmin(self._ones(*sound, False)), len(_CAUSES), dtype=self.dtype)
        self.steps.assign_add(self._ones(True, report.is_flat))
        self.troubles.assign_add(kinds[:, None] * cause)

    def _ones(self, *flags: Tensor) -> Tensor:
        return ops.stack([ops.cast(flag, self.dtype) for flag in flags])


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


class ProgressBar(keras.callbacks.ProgbarLogger):
    """Keras's own, without the keys that only training has. Other callbacks still get those."""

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


def without_training_logs(logs: Logs) -> Logs:
    return {
        name: value
        for name, value in logs.items()
        if name.removeprefix("val_") not in TRAINING_LOGS
    }


class Alarm:
    """Warns of steps and examples that were skipped, and once of a score that stays flat."""

    def __init__(self) -> None:
        self._flat_steps, self._warned_flat = 0, False

    def check(
        self, log: PopulationLog, step: int, sigma: Callable[[], float], has_swarm: bool
    ) -> None:
        steps, flat = map(int, log.steps.numpy())
        skipped, partial = log.troubles.numpy().astype(int)
        outcome = "They left the weights and the optimizer as they were"
        if has_swarm:
            outcome = "In them every walker died or made no finite move, and the elite was kept"
        if count := skipped.sum():
            _warn(
                f"Skipped {count} step(s), up to step {step}. {outcome}. "
                + _CAUSES[skipped.argmax()]
            )
        if count := partial.sum():
            _warn(
                f"In {count} step(s), up to step {step}, some examples scored NaN or infinity. "
                "Training left them out, but the logs count them. " + _CAUSES[partial.argmax()]
            )
        self._flat_steps = self._flat_steps + flat if flat == steps else 0
        if self._flat_steps >= _FLAT_STEPS_TO_WARN and not self._warned_flat:
            self._warned_flat = True
            _warn(
                f"All candidates have had the same score for {self._flat_steps} steps, so there is "
                "nothing to learn from. Unless that score is already the best possible, raise "
                f"`sigma` (now {sigma():.3g}) until the noise changes it, or use larger batches."
            )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
