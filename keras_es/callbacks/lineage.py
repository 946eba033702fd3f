"""A record of the swarm's walkers, and a picture of who cloned whom."""

import collections
import os
from typing import Any

import keras
import numpy as np

from keras_es.callbacks.figure import Picture
from keras_es.callbacks.monitor import Logs
from keras_es.model import run_of


class SwarmLineage(keras.callbacks.Callback):
    """Records every walker's figures after every step, and draws the lineage when training ends.

    `history` maps each of these names to an array with a row for each step. Its columns are the
    walkers, with the elite last.

    - `"score"`, `"reward"`: the loss or the fitness, and the reward, before any cloning.
    - `"source"`: whom the walker was copied from in this step; itself if it was not.
    - `"sigma"`, `"learning_rate"`, `"moves"`: after the cloning. Moves are counted along ancestors.
    - `"step"`: one column only, the step's number.

    Args:
        filepath: The image to write. It needs matplotlib: `pip install matplotlib`.
            Defaults to `None`: record only.
    """

    def __init__(self, filepath: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._picture = None if filepath is None else Picture(filepath, type(self).__name__)
        self._rows: dict[str, list[Any]] = collections.defaultdict(list)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The record so far, as an array for each name."""
        return {name: np.array(rows) for name, rows in self._rows.items()}

    def on_train_begin(self, logs: Logs = None) -> None:
        if getattr(self.model, "swarm", None) is None:
            raise ValueError("SwarmLineage needs a `keras_es.ESModel` that has a `swarm`.")
        if self.model.steps_per_execution > 1:
            raise ValueError(
                "SwarmLineage must see every step. Compile with `steps_per_execution=1`. "
                f"Received: steps_per_execution={self.model.steps_per_execution}"
            )

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        run, logs = run_of(self.model), logs or {}
        scored, sizes, sources, heir, moves = (
            np.asarray(run.extras.array(f"swarm.{name}"))
            for name in ("scored", "sizes", "sources", "heir", "moves")
        )
        row = {
            "step": int(run.progress.step.numpy()),
            "score": run.prepared.source.sign * scored[:, 0],
            "reward": scored[:, 1],
            "source": np.append(sources, heir).astype(int),
            "moves": moves,
        }
        for column, name in enumerate(("sigma", "learning_rate")):
            if f"swarm_{name}" in logs:
                row[name] = float(logs[f"swarm_{name}"]) * sizes[:, column] / sizes[-1, column]
        for name, value in row.items():
            self._rows[name].append(value)

    def on_train_end(self, logs: Logs = None) -> None:
        if self._picture is None or not self._rows:
            return
        history = self.history
        varied = [n for n in ("sigma", "learning_rate") if np.ptp(history.get(n, [[0]]), 1).any()]
        figure = self._picture.blank(10, 6 + 2 * len(varied))
        ratios = [3, 2, *[1.5] * len(varied)]
        panels = figure.subplots(len(ratios), sharex=True, height_ratios=ratios)
        _draw_lineage(panels[0], history["step"], history["source"])
        for axes, name in zip(panels[1:], ("reward", *varied), strict=True):
            values = history[name]
            axes.plot(history["step"], values[:, :-1], color="0.7", linewidth=0.5)
            axes.plot(history["step"], values[:, -1], color="black", linewidth=1, label="elite")
            axes.set(ylabel=name.replace("_", " "), yscale="linear" if name == "reward" else "log")
        _zoom(panels[1], history["reward"])
        panels[1].legend(loc="lower right")
        panels[-1].set_xlabel("step")
        self._picture.save()


def _draw_lineage(axes: Any, steps: np.ndarray, sources: np.ndarray) -> None:
    """A lane for each walker, coloured by its first ancestor, and a stroke for each cloning."""
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection

    elite = sources.shape[1] - 1
    colours = [*colormaps["turbo"](np.linspace(0.05, 0.95, elite)), (0.5, 0.5, 0.5, 1)]
    slant = max(0.5, len(steps) / 200)
    founders, since = np.arange(elite + 1), np.full(elite, steps[0] - 1)
    lanes, strokes = [], []
    for step, row in zip(steps, sources, strict=True):
        founders[elite] = founders[row[elite]]  # the elite changes before the others clone
        for walker in np.flatnonzero(row[:-1] != np.arange(elite)).tolist():
            lanes.append(([(since[walker], walker), (step, walker)], founders[walker]))
            strokes.append(([(step - slant, row[walker]), (step, walker)], founders[row[walker]]))
            since[walker] = step
        founders[:elite] = founders[row[:-1]]
        lanes.append(([(step - 1, elite), (step, elite)], founders[elite]))
    lanes += [([(since[w], w), (steps[-1], w)], founders[w]) for w in range(elite)]
    for lines, width in ((lanes, min(4, 60 / elite)), (strokes, 0.7)):
        painted = [colours[founder] for _, founder in lines]
        axes.add_collection(LineCollection([l for l, _ in lines], colors=painted, linewidths=width))  # noqa: E741
    ticks = [*range(0, elite, max(1, elite // 8)), elite]
    axes.set_yticks(ticks, [*map(str, ticks[:-1]), "elite"])
    axes.set(
        ylabel="walker", title="Each stroke runs from a source to its clone; colour is ancestry"
    )
    axes.autoscale()


def _zoom(axes: Any, rewards: np.ndarray) -> None:
    """A few walkers that diverge would flatten all the others."""
    finite = rewards[np.isfinite(rewards)]
    if finite.size and (span := finite.max() - np.percentile(finite, 5)) > 0:
        axes.set_ylim(finite.max() - 1.2 * span, finite.max() + 0.1 * span)
