"""The callback that draws the logs against the epoch."""

import collections
import math
import os

import keras
import numpy as np

from keras_es.callbacks.monitor import CallbackLogs
from keras_es.callbacks.plots.picture import Picture
from keras_es.core import checks

_MOST_COLUMNS = 3  # panels side by side
_UNDRAWN_LOGS = ("evaluations", "environment_steps")  # counters, which only rise


class PlotHistory(keras.callbacks.Callback):
    """Draws the logs against the epoch: each score beside its validation, the population, sigma.

    It needs matplotlib: `pip install matplotlib`.

    ```python
    callback = keras_es.callbacks.PlotHistory("curves.png")
    model.fit(x, y, epochs=2, callbacks=[callback])
    ```

    Args:
        filepath: The image to write. Its extension chooses the format.
        every: The image is also written after every so many epochs. Defaults to `None`: at the end
            of training only.
    """

    def __init__(self, filepath: str | os.PathLike[str], *, every: int | None = None) -> None:
        super().__init__()
        if every is not None:
            every = checks.integer("every", every, minimum=1)
        self.every = every
        self._picture = Picture(filepath, type(self).__name__)
        self.filepath = self._picture.path

    def on_train_begin(self, logs: CallbackLogs = None) -> None:
        # For each key of the logs, its value by the epoch's number, from 1.
        self._curves: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def on_epoch_end(self, epoch: int, logs: CallbackLogs = None) -> None:
        if logs is None:
            logs = {}
        epoch_number = epoch + 1
        for name, value in logs.items():
            if np.ndim(value) == 0 and name not in _UNDRAWN_LOGS:
                self._curves[name][epoch_number] = float(value)
        if self.every and epoch_number % self.every == 0:
            self._draw()

    def on_train_end(self, logs: CallbackLogs = None) -> None:
        if self._curves:
            self._draw()

    def _draw(self) -> None:
        names_by_title = collections.defaultdict(list)
        for name in self._curves:
            names_by_title[_choose_panel(name)].append(name)
        titles = sorted(names_by_title, key=_rank_panel)
        columns = min(len(titles), _MOST_COLUMNS)
        rows = math.ceil(len(titles) / _MOST_COLUMNS)
        figure = self._picture.start_figure(width=4 * columns, height=3 * rows)
        for number, title in enumerate(titles, start=1):
            axes = figure.add_subplot(rows, columns, number, title=title, xlabel="epoch")
            names = names_by_title[title]
            for name in names:
                curve = self._curves[name]
                axes.plot(list(curve.keys()), list(curve.values()), ".-", label=name)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            if len(names) > 1:
                axes.legend()
        self._picture.save()


def _choose_panel(name: str) -> str:
    """Return the title of the panel in which this key of the logs is drawn."""
    if name in ("population_mean", "population_best"):
        return "population"
    return name.removeprefix("val_")


def _rank_panel(title: str) -> tuple[bool, str]:
    """Return the key that sorts the panels: the scores first, then the population and sigma."""
    comes_last = title.startswith(("population", "sigma"))
    return (comes_last, title)
