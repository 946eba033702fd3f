"""Saving or stopping once a run is good enough."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_es.callbacks.monitor import Logs, Monitor
from keras_es.core.compat import updaters
from keras_es.model import ESModel, run_of


class FitnessThreshold(Monitor):
    """Saves the model, stops training, or both, once its weights reach a threshold.

    A score in the training logs is of the weights before each step. So unless `monitor` starts
    with `val_`, the weights at each epoch's end are scored anew, on the training data or in fresh
    episodes. Where that score reaches the threshold, it replaces the epoch's in the logs.

    Args:
        threshold: The value to reach.
        monitor: The key to watch. Defaults to `"fitness"`.
        filepath: Where to save after each such epoch: a `.keras` or a `.weights.h5` file. As in
            `ModelCheckpoint`, it may name `{epoch}` and keys of the logs. Defaults to `None`.
        stop: Whether to stop training. Defaults to `True`.
        mode: `"min"` or `"max"`. Defaults to `"auto"`, which knows losses, metrics and `fitness`.
    """

    def __init__(
        self,
        threshold: float,
        monitor: str = "fitness",
        *,
        filepath: str | os.PathLike[str] | None = None,
        stop: bool = True,
        mode: str = "auto",
    ) -> None:
        super().__init__(monitor, mode)
        if filepath is None and not stop:
            raise ValueError("With `stop=False` there is nothing to do but save. Pass `filepath`.")
        if filepath is not None and not str(filepath).endswith((".keras", ".weights.h5")):
            raise ValueError(
                f"`filepath` must end in .keras or .weights.h5. Received: filepath={filepath}"
            )
        self.threshold = float(threshold)
        self.filepath = filepath
        self.stop = stop

    @property
    def _scores_weights(self) -> bool:
        return not self.monitor.startswith("val_")

    def on_train_begin(self, logs: Logs = None) -> None:
        super().on_train_begin(logs)
        if (
            self._scores_weights
            and isinstance(self.model, ESModel)
            and (data := run_of(self.model).data)
        ):
            data.keep()
        # An optimizer's moving average may stand in during validation, and does when `fit` ends.
        self._scored: list[np.ndarray] | None = None
        self._stopped = False

    def on_test_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if batch == 0 and _averages(self.model.optimizer):
            self._scored = _values(self.model.trainable_variables)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if logs is None or (value := self._read(logs)) is None:
            return
        model, scores = self.model, {}
        if self._scores_weights:
            self._scored = (
                _values(model.trainable_variables) if _averages(model.optimizer) else None
            )
            if isinstance(model, ESModel) and self.monitor in model.get_metrics_result():
                scores = _present_scores(model)
                value = scores.get(self.monitor, value)
        if not (value == self.threshold or self.monitor_op(value, self.threshold)):
            return
        logs[self.monitor] = value
        if self.filepath is not None:
            self._save(Path(str(self.filepath).format(epoch=epoch + 1, **(logs | scores))))
        if self.stop:
            self._stopped = model.stop_training = True

    def on_train_end(self, logs: Logs = None) -> None:
        super().on_train_end(logs)
        if self._stopped and self._scored:
            _assign(self.model.trainable_variables, self._scored)

    def _save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        swapped = self.model.trainable_variables if self._scored else []
        with _restoring(swapped):
            _assign(swapped, self._scored or [])
            (self.model.save if path.suffix == ".keras" else self.model.save_weights)(path)


def _present_scores(model: ESModel) -> dict[str, float]:
    """What `evaluate` gives on as much as an epoch's logs cover. Training is left undisturbed."""
    if (
        data := (run := run_of(model)).data
    ) is None:  # the callback is driven by a loop of the user's own
        return {}
    given = data.for_evaluate()
    if run.request.simulates:
        given = {"steps": len(given["x"]) * run.prepared.source.simulations[0].player.episodes}
    with _restoring([*model.network.non_trainable_variables, run.progress.draws]):
        return dict(model.evaluate(**given, verbose=0, return_dict=True))


def _averages(optimizer: keras.Optimizer) -> bool:
    return any(part.use_ema for part in updaters(optimizer))


@contextlib.contextmanager
def _restoring(variables: list[keras.Variable]) -> Iterator[None]:
    values = _values(variables)
    try:
        yield
    finally:
        _assign(variables, values)


def _values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables]


def _assign(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
