"""Saving or stopping once a run is good enough."""

import os
from pathlib import Path

from keras_es.callbacks.monitor import Logs, Monitor


class FitnessThreshold(Monitor):
    """Saves the model, stops training, or both, after an epoch whose fitness reaches a threshold.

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

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        value = self._read(logs)
        if value is None or not (value == self.threshold or self.monitor_op(value, self.threshold)):
            return
        if self.filepath is not None:
            path = Path(str(self.filepath).format(epoch=epoch + 1, **(logs or {})))
            path.parent.mkdir(parents=True, exist_ok=True)
            (self.model.save if path.suffix == ".keras" else self.model.save_weights)(path)
        if self.stop:
            self.model.stop_training = True
