"""The base of the callbacks that watch one key of the logs."""

import warnings

from keras_es.core import checks
from keras_es.core.compat import MonitorCallback

# The logs as Keras passes them to a callback's methods.
CallbackLogs = dict[str, float] | None


class Monitor(MonitorCallback):
    """Reads the key `monitor` from the logs, and tells the user if it is missing."""

    _was_logged = False  # whether the logs have had the key in any epoch of this run

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        checks.choice("mode", mode, ("auto", "min", "max"))
        min_delta = checks.positive("min_delta", min_delta, or_zero=True)
        super().__init__(monitor, mode, min_delta=min_delta)

    def _read_monitored(self, logs: CallbackLogs) -> float | None:
        """Return the watched value, or None if `validation_freq` left this epoch without it."""
        if logs is None:
            logs = {}
        if self.monitor.removeprefix("val_") not in logs:
            raise ValueError(
                f"{type(self).__name__} watches a key that the logs lack. Set `monitor` to one of "
                f"{sorted(logs)}. Received: monitor={self.monitor!r}"
            )
        self._choose_comparison()
        if self.monitor in logs:
            self._was_logged = True
        return logs.get(self.monitor)

    def on_train_begin(self, logs: CallbackLogs = None) -> None:
        self._was_logged = False

    def on_train_end(self, logs: CallbackLogs = None) -> None:
        if logs and not self._was_logged:
            warnings.warn(
                f"{type(self).__name__} did nothing, because {self.monitor!r} was never logged. "
                "Pass validation data to `fit`, or set another `monitor`.",
                stacklevel=2,
            )
