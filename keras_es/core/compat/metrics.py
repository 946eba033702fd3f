"""Private parts of Keras's metrics, and of the callbacks that watch a metric."""

from collections.abc import Callable

import keras
from keras.src.callbacks import monitor_callback

from keras_es.core import Tensor, Tree


def wrapped_function(metric: object) -> Callable[..., Tensor] | None:
    """Return the function that a `MeanMetricWrapper` averages, or None for any other object."""
    return getattr(metric, "_fn", None)


def call_wrapped(metric: keras.metrics.MeanMetricWrapper, y_true: Tree, y_pred: Tree) -> Tensor:
    """Return the values that the metric would average, of shape (examples, ...)."""
    return metric._fn(y_true, y_pred, **metric._fn_kwargs)


def measures_error(score: object) -> bool:
    """Whether Keras marks a metric as better when it is lower, or keeps it among its losses."""
    direction = getattr(score, "_direction", None)
    if direction is not None:
        return bool(direction == "down")
    function = wrapped_function(score)
    if function is None:
        return _is_keras_loss(score)
    return _is_keras_loss(function)


def _is_keras_loss(function: object) -> bool:
    return getattr(function, "__module__", "") == "keras.src.losses.losses"


def mark_as_maximized(metric: keras.Metric) -> None:
    """Tell callbacks with `mode="auto"` that the metric is better when it is higher."""
    metric._direction = "up"


class MonitorCallback(monitor_callback.MonitorCallback):
    """The base that `EarlyStopping` and its kin have, which watches one key of the logs."""

    def _choose_comparison(self) -> None:
        """Set `monitor_op`, if it is unset. Under `mode="auto"` that needs the model's metrics."""
        if self.monitor_op is None:
            self._set_monitor_op()

    def _improves(self, value: float) -> bool:
        """Whether the value is better than `best` by at least `min_delta`."""
        return bool(self._is_improvement(value, self.best))
