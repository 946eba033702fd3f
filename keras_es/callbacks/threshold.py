"""The callback that saves the model or stops training once a score is good enough."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import keras
import numpy as np

from keras_es.callbacks.monitor import CallbackLogs, Monitor
from keras_es.core.compat import updaters
from keras_es.model import ESModel, run_of


class FitnessThreshold(Monitor):
    """Saves the model, stops training, or both, once its weights reach a threshold.

    A score in the training logs is of the weights before each step. So unless `monitor` starts
    with `val_`, the weights at each epoch's end are scored anew, on the training data or in fresh
    episodes. Where that score reaches the threshold, it replaces the epoch's in the logs.

    ```python
    callback = keras_es.callbacks.FitnessThreshold(0.1, "loss", filepath="good.keras")
    model.fit(x, y, epochs=2, callbacks=[callback])
    ```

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
    def _watches_training_score(self) -> bool:
        """Whether the logged score is of earlier weights, so that the present ones need scoring."""
        return not self.monitor.startswith("val_")

    def on_train_begin(self, logs: CallbackLogs = None) -> None:
        super().on_train_begin(logs)
        if self._watches_training_score and isinstance(self.model, ESModel):
            training_data = run_of(self.model).data
            if training_data is not None:
                training_data.keep()
        # An optimizer's moving average may replace the weights during validation, and does when
        # `fit` ends. So under `use_ema`, this keeps the weights that the watched score belongs to.
        self._scored_weights: list[np.ndarray] | None = None
        self._has_stopped = False

    def on_test_batch_begin(self, batch: int, logs: CallbackLogs = None) -> None:
        if batch == 0 and _uses_ema(self.model.optimizer):
            self._scored_weights = _read_values(self.model.trainable_variables)

    def on_epoch_end(self, epoch: int, logs: CallbackLogs = None) -> None:
        if logs is None:
            return
        value = self._read_monitored(logs)
        if value is None:
            return
        new_scores = {}
        if self._watches_training_score:
            new_scores = self._score_present_weights()
            value = new_scores.get(self.monitor, value)
        is_reached = value == self.threshold or self.monitor_op(value, self.threshold)
        if not is_reached:
            return
        logs[self.monitor] = value
        if self.filepath is not None:
            path = str(self.filepath).format(epoch=epoch + 1, **(logs | new_scores))
            self._save_scored_weights(Path(path))
        if self.stop:
            self._has_stopped = True
            self.model.stop_training = True

    def on_train_end(self, logs: CallbackLogs = None) -> None:
        super().on_train_end(logs)
        if self._has_stopped and self._scored_weights:
            _assign_values(self.model.trainable_variables, self._scored_weights)

    def _score_present_weights(self) -> dict[str, float]:
        """Return the scores of the weights as they are, or {} if the watched key is no metric."""
        model = self.model
        self._scored_weights = None
        if _uses_ema(model.optimizer):
            self._scored_weights = _read_values(model.trainable_variables)
        if isinstance(model, ESModel) and self.monitor in model.get_metrics_result():
            return _evaluate_on_training_data(model)
        return {}

    def _save_scored_weights(self, path: Path) -> None:
        """Save the model with the weights that the watched score belongs to."""
        path.parent.mkdir(parents=True, exist_ok=True)
        save = self.model.save if path.suffix == ".keras" else self.model.save_weights
        if not self._scored_weights:
            save(path)
            return
        variables = self.model.trainable_variables
        with _restoring_values(variables):
            _assign_values(variables, self._scored_weights)
            save(path)


def _evaluate_on_training_data(model: ESModel) -> dict[str, float]:
    """Run `evaluate` on as much as an epoch's logs cover, and leave training undisturbed."""
    run = run_of(model)
    if run.data is None:  # the callback is driven by a loop of the user's own
        return {}
    arguments = run.data.for_evaluate()
    if run.request.simulates:
        steps_per_epoch = len(arguments["x"])
        episodes_per_step = run.prepared_step.source.simulations[0].player.episodes
        arguments = {"steps": steps_per_epoch * episodes_per_step}
    with _restoring_values([*model.network.non_trainable_variables, run.progress.draws]):
        return dict(model.evaluate(**arguments, verbose=0, return_dict=True))


def _uses_ema(optimizer: keras.Optimizer) -> bool:
    return any(updater.use_ema for updater in updaters(optimizer))


@contextlib.contextmanager
def _restoring_values(variables: list[keras.Variable]) -> Iterator[None]:
    """Give the variables their present values back when the block ends."""
    values = _read_values(variables)
    try:
        yield
    finally:
        _assign_values(variables, values)


def _read_values(variables: list[keras.Variable]) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables]


def _assign_values(variables: list[keras.Variable], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
