"""A picture of a run."""

import collections
import math
import os

import keras
import numpy as np

from keras_es.callbacks.figure import Picture
from keras_es.callbacks.monitor import Logs
from keras_es.core import checks

_COLUMNS = 3


class PlotHistory(keras.callbacks.Callback):
    """Draws the logs against the epoch: each score beside its validation, the population, sigma.

    It needs matplotlib: `pip install matplotlib`.

    Args:
        filepath: The image to write. Its extension chooses the format.
        every: The image is also written after every so many epochs. Defaults to `None`: at the end
            of training only.
    """

    def __init__(self, filepath: str | os.PathLike[str], *, every: int | None = None) -> None:
        super().__init__()
        self.every = every if every is None else checks.integer("every", every, minimum=1)
        self._picture = Picture(filepath, type(self).__name__)
        self.filepath = self._picture.path

    def on_train_begin(self, logs: Logs = None) -> None:
        self._curves: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for name, value in (logs or {}).items():
            if np.ndim(value) == 0 and name not in ("evaluations", "environment_steps"):
                self._curves[name][epoch + 1] = float(value)
        if self.every and (epoch + 1) % self.every == 0:
            self._draw()

    def on_train_end(self, logs: Logs = None) -> None:
        if self._curves:
            self._draw()

    def _draw(self) -> None:
        panels = collections.defaultdict(list)
        for name in self._curves:
            is_population = name in ("population_mean", "population_best")
            panels["population" if is_population else name.removeprefix("val_")].append(name)
        columns, rows = min(len(panels), _COLUMNS), math.ceil(len(panels) / _COLUMNS)
        figure = self._picture.blank(4 * columns, 3 * rows)
        titles = sorted(
            panels, key=lambda title: (title.startswith(("population", "sigma")), title)
        )
        for place, title in enumerate(titles, 1):
            axes = figure.add_subplot(rows, columns, place, title=title, xlabel="epoch")
            for name in panels[title]:
                curve = self._curves[name]
                axes.plot(list(curve), list(curve.values()), ".-", label=name)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            if len(panels[title]) > 1:
                axes.legend()
        self._picture.save()
