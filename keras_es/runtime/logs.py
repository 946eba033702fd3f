"""The figures that only training logs, and the warnings that are read from them."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import ops

from keras_es.core.protocols import Report
from keras_es.core.types import Tensor

_FLAT_STEPS_TO_WARN = 20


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
        self.steps = self.add_variable((4,), "zeros", name="steps")  # all, flat, skipped, partial

    def update_state(self, report: Report, sign: float, batch_size: Tensor) -> None:  # type: ignore[override]
        flat = partial = False
        if report.scores.shape[0]:
            scores = ops.cast(report.scores, self.dtype)
            finite = ops.isfinite(scores)
            count = ops.sum(ops.cast(finite, self.dtype))
            mean = ops.sum(ops.where(finite, scores, 0.0)) / count
            best = ops.max(ops.where(finite, scores, -float("inf")))
            std = ops.sqrt(ops.sum(ops.where(finite, ops.square(scores - mean), 0.0)) / count)
            figures = zip(self.KEYS, (sign * mean, sign * best, std), strict=True)
            super().update_state({key: (value, batch_size) for key, value in figures})
            flat = ops.all(scores == best)
            # No candidate's mean is finite, yet some of the examples had something to teach.
            partial = ops.logical_and(count == 0, report.applied)
        flags = (True, flat, ops.logical_not(report.applied), partial)
        self.steps.assign_add(ops.stack([ops.cast(flag, self.dtype) for flag in flags]))


class Alarm:
    """Warns of steps and examples that were skipped, and once of a score that stays flat."""

    def __init__(self) -> None:
        self._flat_steps, self._warned_flat = 0, False

    def check(
        self, log: PopulationLog, step: int, sigma: Callable[[], float], has_swarm: bool
    ) -> None:
        steps, flat, skipped, partial = map(int, log.steps.numpy())
        if skipped:
            cause = "no candidate had a finite score, or the update was not finite"
            outcome = "They left the weights and the optimizer as they were"
            if has_swarm:
                cause = "every walker died, or none could make a finite move"
                outcome = "The best walker so far was kept"
            _warn(
                f"Skipped {skipped} step(s), up to step {step}: {cause}. {outcome}. Look for NaN "
                "or infinity in the data and the loss, lower the learning rate, and keep `sigma` "
                "small but above 0."
            )
        if partial:
            _warn(
                f"In {partial} step(s), up to step {step}, some examples scored NaN or infinity. "
                "Training left them out, but the logs count them. Look for NaN or infinity in the "
                "inputs, the targets and the sample weights, and drop or fill in those rows."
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
