"""A picture of a run."""

import collections
import math
import os
from pathlib import Path

import keras
import numpy as np

from keras_es.callbacks.monitor import Logs
from keras_es.core import checks

_COLUMNS = 3


class PlotHistory(keras.callbacks.Callback):
    """Draws the logs against the epoch: each score beside its validation, the population, sigma.

    It needs matplotlib: `pip install "keras-es[plot]"`.

    Args:
        filepath: The image to write. Its extension chooses the format.
        every: The image is also written after every so many epochs. Defaults to `None`: at the end
            of training only.
    """

    def __init__(self, filepath: str | os.PathLike[str], *, every: int | None = None) -> None:
        super().__init__()
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            message = 'PlotHistory needs matplotlib. Run: pip install "keras-es[plot]"'
            raise ImportError(message) from error
        self.filepath = Path(filepath)
        self.every = every if every is None else checks.integer("every", every, minimum=1)
        self._figure = Figure(layout="constrained")
        formats = [f".{name}" for name in self._figure.canvas.get_supported_filetypes()]
        checks.choice("filepath extension", self.filepath.suffix.lower(), formats)

    def on_train_begin(self, logs: Logs = None) -> None:
        self.filepath.parent.mkdir(parents=True, exist_ok=True)
        self._curves: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        for name, value in (logs or {}).items():
            if np.ndim(value) == 0 and name != "evaluations":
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
        self._figure.clear()
        self._figure.set_size_inches(4 * columns, 3 * rows)
        titles = sorted(
            panels, key=lambda title: (title.startswith(("population", "sigma")), title)
        )
        for place, title in enumerate(titles, 1):
            axes = self._figure.add_subplot(rows, columns, place, title=title, xlabel="epoch")
            for name in panels[title]:
                curve = self._curves[name]
                axes.plot(list(curve), list(curve.values()), ".-", label=name)
            axes.locator_params(axis="x", integer=True, min_n_ticks=1)
            if len(panels[title]) > 1:
                axes.legend()
        self._figure.savefig(self.filepath)
