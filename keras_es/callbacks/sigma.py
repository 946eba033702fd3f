"""The callbacks that change sigma between epochs."""

import math
from collections.abc import Callable

import keras

from keras_es.callbacks.monitor import CallbackLogs, Monitor
from keras_es.core import checks
from keras_es.model import ESModel, run_of


class SigmaScheduler(keras.callbacks.Callback):
    """Sets sigma at the start of each epoch, as `LearningRateScheduler` sets the learning rate.

    It scales the strategy's own sigma, so a schedule goes on from the new value. The scale is saved
    with the model.

    ```python
    callback = keras_es.callbacks.SigmaScheduler(lambda epoch, sigma: 0.9 * sigma)
    model.fit(x, y, epochs=2, callbacks=[callback])
    ```

    Args:
        schedule: A function of the epoch's index, from 0, and of the present sigma. It returns the
            new sigma.
    """

    def __init__(self, schedule: Callable[[int, float], float]) -> None:
        super().__init__()
        if not callable(schedule):
            raise TypeError(f"`schedule` must be a function (epoch, sigma). Received: {schedule!r}")
        self.schedule = schedule

    def on_epoch_begin(self, epoch: int, logs: CallbackLogs = None) -> None:
        _change_sigma(self, lambda sigma: self.schedule(epoch, sigma))


class ReduceSigmaOnPlateau(Monitor):
    """Lowers sigma when a logged value stops improving, as `ReduceLROnPlateau` lowers the rate.

    ```python
    callback = keras_es.callbacks.ReduceSigmaOnPlateau("loss", patience=3)
    model.fit(x, y, epochs=2, callbacks=[callback])
    ```

    Args:
        monitor: The key to watch. Defaults to `"val_loss"`.
        factor: What sigma is multiplied by, between 0 and 1. Defaults to `0.5`.
        patience: The number of epochs without improvement that it takes. Defaults to `10`.
        mode: `"min"` or `"max"`. Defaults to `"auto"`, which knows losses, metrics and `fitness`.
        min_delta: The least change that counts as an improvement. Defaults to `1e-4`.
        min_sigma: Sigma is not lowered beyond this. Defaults to `0.0`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        factor: float = 0.5,
        patience: int = 10,
        mode: str = "auto",
        min_delta: float = 1e-4,
        min_sigma: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        if checks.positive("factor", factor) >= 1:
            raise ValueError(f"`factor` must be below 1 to lower sigma. Received: factor={factor}")
        self.factor = factor
        self.patience = checks.integer("patience", patience, minimum=0)
        self.min_sigma = checks.positive("min_sigma", min_sigma, or_zero=True)

    def on_train_begin(self, logs: CallbackLogs = None) -> None:
        super().on_train_begin(logs)
        self.best: float | None = None
        self._epochs_waited = 0

    def on_epoch_end(self, epoch: int, logs: CallbackLogs = None) -> None:
        value = self._read_monitored(logs)
        if value is None:
            return
        self._epochs_waited += 1
        if not math.isnan(value) and self._improves(value):
            self.best = value
            self._epochs_waited = 0
        elif self._epochs_waited >= self.patience:
            _change_sigma(self, self._reduce_sigma)
            self._epochs_waited = 0

    def _reduce_sigma(self, sigma: float) -> float:
        reduced = max(sigma * self.factor, self.min_sigma)
        return min(sigma, reduced)  # a sigma that is below `min_sigma` already is not raised


def _change_sigma(callback: keras.callbacks.Callback, change: Callable[[float], float]) -> None:
    """Set the sigma of the callback's model to `change(sigma)`."""
    if not isinstance(callback.model, ESModel):
        raise TypeError(
            f"{type(callback).__name__} needs a `keras_es.ESModel`: a plain model has no sigma. "
            f"Received: {type(callback.model).__name__}"
        )
    run_of(callback.model).change_sigma(change)
