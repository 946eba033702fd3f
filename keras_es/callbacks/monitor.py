"""The base of the callbacks that watch one key of the logs."""

import warnings

from keras_es.core import checks
from keras_es.core.compat import MonitorCallback

Logs = dict[str, float] | None


class Monitor(MonitorCallback):
    _seen = False

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        checks.choice("mode", mode, ("auto", "min", "max"))
        min_delta = checks.positive("min_delta", min_delta, or_zero=True)
        super().__init__(monitor, mode, min_delta=min_delta)

    def _read(self, logs: Logs) -> float | None:
        """The watched value; None in an epoch that `validation_freq` left without validation."""
        logs = logs or {}
        if self.monitor.removeprefix("val_") not in logs:
            raise ValueError(
                f"{type(self).__name__} watches a key that the logs lack. Set `monitor` to one of "
                f"{sorted(logs)}. Received: monitor={self.monitor!r}"
            )
        self._choose_comparison()
        self._seen = self._seen or self.monitor in logs
        return logs.get(self.monitor)

    def on_train_begin(self, logs: Logs = None) -> None:
        self._seen = False

    def on_train_end(self, logs: Logs = None) -> None:
        if logs and not self._seen:
            warnings.warn(
                f"{type(self).__name__} did nothing, because {self.monitor!r} was never logged. "
                "Pass validation data to `fit`, or set another `monitor`.",
                stacklevel=2,
            )
