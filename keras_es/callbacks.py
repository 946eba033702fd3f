"""Callbacks for `ESModel`. Keras's own all work as well."""

import collections
import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_es.core import checks
from keras_es.core.compat import MonitorCallback, updaters
from keras_es.model import ESModel, run_of
from keras_es.saving.files import replacing

__all__ = [
    "FitnessThreshold",
    "PlotHistory",
    "ReduceSigmaOnPlateau",
    "SigmaScheduler",
    "SwarmLineage",
]

_Logs = dict[str, float] | None
_COLUMNS = 3


class Monitor(MonitorCallback):
    """The base of the callbacks that watch one key of the logs."""

    _seen = False

    def __init__(self, monitor: str, mode: str, min_delta: float = 0.0) -> None:
        checks.choice("mode", mode, ("auto", "min", "max"))
        min_delta = checks.positive("min_delta", min_delta, or_zero=True)
        super().__init__(monitor, mode, min_delta=min_delta)

    def _read(self, logs: _Logs) -> float | None:
        """The watched value; None in an epoch that `validation_freq` left without validation."""
        logs = logs or {}
        if self.monitor.removeprefix("val_") not in logs:
            raise ValueError(
                f"{type(self).__name__} watches a key that the logs lack. Set `monitor` to one of "
                f"{sorted(logs)}. Received: monitor={self.monitor!r}"
            )
        self._choose_comparison()
        self._seen = self._seen or self.monitor in logs
        return logs.get(self.monitor)

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._seen = False

    def on_train_end(self, logs: _Logs = None) -> None:
        if logs and not self._seen:
            warnings.warn(
                f"{type(self).__name__} did nothing, because {self.monitor!r} was never logged. "
                "Pass validation data to `fit`, or set another `monitor`.",
                stacklevel=2,
            )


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

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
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

    def on_train_begin(self, logs: _Logs = None) -> None:
        super().on_train_begin(logs)
        self.best: float | None = None
        self._waited = 0

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        if (value := self._read(logs)) is None:
            return
        self._waited += 1
        if not math.isnan(value) and self._improves(value):
            self.best, self._waited = value, 0
        elif self._waited >= self.patience:
            _change_sigma(self, lambda sigma: min(sigma, max(sigma * self.factor, self.min_sigma)))
            self._waited = 0


def _change_sigma(callback: keras.callbacks.Callback, change: Callable[[float], float]) -> None:
    if not isinstance(callback.model, ESModel):
        raise TypeError(
            f"{type(callback).__name__} needs a `keras_es.ESModel`: a plain model has no sigma. "
            f"Received: {type(callback.model).__name__}"
        )
    run_of(callback.model).change_sigma(change)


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
    def _scores_weights(self) -> bool:
        return not self.monitor.startswith("val_")

    def on_train_begin(self, logs: _Logs = None) -> None:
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

    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if batch == 0 and _averages(self.model.optimizer):
            self._scored = _values(self.model.trainable_variables)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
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

    def on_train_end(self, logs: _Logs = None) -> None:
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


class Picture:
    """Making one checks what would otherwise fail only when training ends."""

    def __init__(self, filepath: str | os.PathLike[str], owner: str) -> None:
        try:
            from matplotlib.figure import Figure
        except ImportError as error:
            message = f"{owner} needs matplotlib. Run: pip install matplotlib"
            raise ImportError(message) from error
        self.path, self._figure = Path(filepath), Figure(layout="constrained")
        formats = [f".{name}" for name in self._figure.canvas.get_supported_filetypes()]
        checks.choice("filepath extension", self.path.suffix.lower(), formats)
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def blank(self, width: float, height: float) -> Any:
        self._figure.clear()
        self._figure.set_size_inches(width, height)
        return self._figure

    def save(self) -> None:
        with replacing(self.path) as path:
            self._figure.savefig(path)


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
        self.every = every if every is None else checks.integer("every", every, minimum=1)
        self._picture = Picture(filepath, type(self).__name__)
        self.filepath = self._picture.path

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._curves: dict[str, dict[int, float]] = collections.defaultdict(dict)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        for name, value in (logs or {}).items():
            if np.ndim(value) == 0 and name not in ("evaluations", "environment_steps"):
                self._curves[name][epoch + 1] = float(value)
        if self.every and (epoch + 1) % self.every == 0:
            self._draw()

    def on_train_end(self, logs: _Logs = None) -> None:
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
        self._picture = None if filepath is None else Picture(filepath, type(self).__name__)
        self._rows: dict[str, list[Any]] = collections.defaultdict(list)

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The record so far, as an array for each name."""
        return {name: np.array(rows) for name, rows in self._rows.items()}

    def on_train_begin(self, logs: _Logs = None) -> None:
        if getattr(self.model, "swarm", None) is None:
            raise ValueError("SwarmLineage needs a `keras_es.ESModel` that has a `swarm`.")
        if self.model.steps_per_execution > 1:
            raise ValueError(
                "SwarmLineage must see every step. Compile with `steps_per_execution=1`. "
                f"Received: steps_per_execution={self.model.steps_per_execution}"
            )

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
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

    def on_train_end(self, logs: _Logs = None) -> None:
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
