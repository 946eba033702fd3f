"""The callback that records and draws which walker of a swarm was copied from which."""

import collections
import os
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_es.callbacks.monitor import CallbackLogs
from keras_es.callbacks.plots.picture import Picture
from keras_es.model import run_of

# The settings in which walkers may differ, in the order of the columns of the extra "swarm.sizes".
_STEP_SIZES = ("sigma", "learning_rate")
_GREY = (0.5, 0.5, 0.5, 1)


class SwarmLineage(keras.callbacks.Callback):
    """Records every walker's figures after every step, and draws the lineage when training ends.

    `history` maps each of these names to an array with a row for each step. Its columns are the
    walkers, with the elite last.

    - `"score"`, `"reward"`: the loss or the fitness, and the reward, before any cloning.
    - `"source"`: whom the walker was copied from in this step; itself if it was not.
    - `"sigma"`, `"learning_rate"`, `"moves"`: after the cloning. Moves are counted along ancestors.
    - `"step"`: one column only, the step's number.

    ```python
    lineage = keras_es.callbacks.SwarmLineage("lineage.png")
    model.swarm = keras_es.Swarm(walkers=3)
    model.fit(x, y, callbacks=[lineage])
    rewards = lineage.history["reward"]
    ```

    Args:
        filepath: The image to write. It needs matplotlib: `pip install matplotlib`.
            Defaults to `None`: record only.
    """

    def __init__(self, filepath: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self._picture: Picture | None = None
        if filepath is not None:
            self._picture = Picture(filepath, type(self).__name__)
        self._rows: dict[str, list[Any]] = collections.defaultdict(list)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The record so far, as an array for each name."""
        return {name: np.array(rows) for name, rows in self._rows.items()}

    def on_train_begin(self, logs: CallbackLogs = None) -> None:
        if getattr(self.model, "swarm", None) is None:
            raise ValueError("SwarmLineage needs a `keras_es.ESModel` that has a `swarm`.")
        if self.model.steps_per_execution > 1:
            raise ValueError(
                "SwarmLineage must see every step. Compile with `steps_per_execution=1`. "
                f"Received: steps_per_execution={self.model.steps_per_execution}"
            )

    def on_train_batch_end(self, batch: int, logs: CallbackLogs = None) -> None:
        if logs is None:
            logs = {}
        run = run_of(self.model)

        def read_swarm(name: str) -> np.ndarray:
            return np.asarray(run.extras.array(f"swarm.{name}"))

        scored = read_swarm("scored")  # shape (walkers + 1, 2): the score and the reward
        sizes = read_swarm("sizes")  # shape (walkers + 1, 2): factors on each of `_STEP_SIZES`
        walker_sources = read_swarm("sources")  # shape (walkers,)
        elite_source = read_swarm("heir")  # a scalar
        row = {
            "step": int(run.progress.step.numpy()),
            "score": run.prepared_step.source.sign * scored[:, 0],
            "reward": scored[:, 1],
            "source": np.append(walker_sources, elite_source).astype(int),
            "moves": read_swarm("moves"),
        }
        for column, name in enumerate(_STEP_SIZES):
            if f"swarm_{name}" in logs:
                # The logs have the elite's value, and the factors relate each walker's to it.
                elite_value = float(logs[f"swarm_{name}"])
                row[name] = elite_value * sizes[:, column] / sizes[-1, column]
        for name, value in row.items():
            self._rows[name].append(value)

    def on_train_end(self, logs: CallbackLogs = None) -> None:
        if self._picture is None or not self._rows:
            return
        _draw_history(self._picture, self.history)
        self._picture.save()


def _draw_history(picture: Picture, history: dict[str, np.ndarray]) -> None:
    """Draw panels for the lineage, the rewards, and each step size in which the walkers differ."""
    varied_sizes = []
    for name in _STEP_SIZES:
        if name in history and np.ptp(history[name], axis=1).any():
            varied_sizes.append(name)
    figure = picture.start_figure(width=10, height=6 + 2 * len(varied_sizes))
    height_ratios = [3.0, 2.0] + [1.5] * len(varied_sizes)
    panels = figure.subplots(len(height_ratios), sharex=True, height_ratios=height_ratios)
    lineage_panel, reward_panel, *size_panels = panels

    steps = history["step"]
    _draw_lineage(lineage_panel, steps, history["source"])
    _draw_curves(reward_panel, steps, history["reward"], label="reward", scale="linear")
    _zoom_on_best(reward_panel, history["reward"])
    reward_panel.legend(loc="lower right")
    for panel, name in zip(size_panels, varied_sizes, strict=True):
        _draw_curves(panel, steps, history[name], label=name.replace("_", " "), scale="log")
    panels[-1].set_xlabel("step")


def _draw_curves(axes: Any, steps: np.ndarray, values: np.ndarray, label: str, scale: str) -> None:
    """Draw values of shape (steps, walkers + 1): the walkers' in grey, and the elite's in black."""
    axes.plot(steps, values[:, :-1], color="0.7", linewidth=0.5)
    axes.plot(steps, values[:, -1], color="black", linewidth=1, label="elite")
    axes.set(ylabel=label, yscale=scale)


def _zoom_on_best(axes: Any, rewards: np.ndarray) -> None:
    """Leave the worst rewards out of view. A few walkers that diverge would flatten all others."""
    finite = rewards[np.isfinite(rewards)]
    if not finite.size:
        return
    best = finite.max()
    span = best - np.percentile(finite, 5)
    if span > 0:
        axes.set_ylim(best - 1.2 * span, best + 0.1 * span)


class _Segment(NamedTuple):
    """A straight line in the picture of the lineage."""

    start: tuple[float, int]  # a step, and a walker's index
    end: tuple[float, int]  # a step, and a walker's index
    founder: int  # the first ancestor of the weights that the line stands for, which colours it


class _Lineage(NamedTuple):
    lanes: list[_Segment]  # horizontal: each follows one walker until it is replaced by a clone
    strokes: list[_Segment]  # slanted: each runs from a source to its clone


def _trace_lineage(steps: np.ndarray, sources: np.ndarray) -> _Lineage:
    """Lay out the lines. `sources` has the shape (steps, walkers + 1), with the elite last."""
    walker_count = sources.shape[1] - 1
    elite = walker_count  # the elite's index
    slant = max(0.5, len(steps) / 200)  # the width of a stroke, in steps
    founders = np.arange(walker_count + 1)
    lane_starts = np.full(walker_count, steps[0] - 1)
    lanes = []
    strokes = []
    for step, step_sources in zip(steps, sources, strict=True):
        founders[elite] = founders[step_sources[elite]]  # the elite changes before the others clone
        walker_sources = step_sources[:walker_count]
        replaced_walkers = np.flatnonzero(walker_sources != np.arange(walker_count))
        for walker in replaced_walkers.tolist():
            source = walker_sources[walker]
            lanes.append(_Segment((lane_starts[walker], walker), (step, walker), founders[walker]))
            strokes.append(_Segment((step - slant, source), (step, walker), founders[source]))
            lane_starts[walker] = step
        founders[:walker_count] = founders[walker_sources]
        lanes.append(_Segment((step - 1, elite), (step, elite), founders[elite]))
    for walker in range(walker_count):
        lanes.append(_Segment((lane_starts[walker], walker), (steps[-1], walker), founders[walker]))
    return _Lineage(lanes, strokes)


def _draw_lineage(axes: Any, steps: np.ndarray, sources: np.ndarray) -> None:
    """Draw each walker's lane, coloured by its first ancestor, and a stroke for each cloning."""
    from matplotlib import colormaps
    from matplotlib.collections import LineCollection

    walker_count = sources.shape[1] - 1
    walker_colours = colormaps["turbo"](np.linspace(0.05, 0.95, walker_count))
    founder_colours = [*walker_colours, _GREY]  # grey is for the first elite

    def draw_segments(segments: list[_Segment], width: float) -> None:
        lines = [[segment.start, segment.end] for segment in segments]
        colours = [founder_colours[segment.founder] for segment in segments]
        axes.add_collection(LineCollection(lines, colors=colours, linewidths=width))

    lineage = _trace_lineage(steps, sources)
    draw_segments(lineage.lanes, width=min(4, 60 / walker_count))
    draw_segments(lineage.strokes, width=0.7)

    labelled_walkers = range(0, walker_count, max(1, walker_count // 8))
    labels = [str(walker) for walker in labelled_walkers]
    axes.set_yticks([*labelled_walkers, walker_count], [*labels, "elite"])
    axes.set(
        ylabel="walker", title="Each stroke runs from a source to its clone; colour is ancestry"
    )
    axes.autoscale()
