"""Checks the limits on the whole training set: after each epoch, and at the end of `fit`."""

import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.core import Logs
from keras_es.objectives.lagrangian import LIMITS_ENTRY
from keras_es.step.averaging import AVERAGE_ENTRY
from keras_es.step.run import Run

_BISECTIONS = 6
_TOLERANCE = 1e-3  # of the bound: a limit that is missed by less is not reported

_Weights: TypeAlias = list[np.ndarray]


class _Trial(NamedTuple):
    """Weights that meet all limits."""

    weights: _Weights
    objective: float  # on the training set, higher being better


class LimitChecker:
    """Scores the data of the running `fit` with the model's own `evaluate`."""

    def __init__(self, run: Run, evaluate: Callable[..., Any]) -> None:
        self._run = run
        self._evaluate = evaluate
        self._limits = run.request.limits
        self._variables = run.prepared_step.variables.weights
        self._control = run.extras_variables[LIMITS_ENTRY]
        self._average = run.extras_variables[AVERAGE_ENTRY]

    def finish_epoch(self) -> Logs:
        """Tells the multipliers how far the minibatches are off. Returns the limits' scores."""
        logs = self._score_training_set()
        slacks = np.array([limit.measure_slack(logs[limit.name]) for limit in self._limits])
        offset = slacks - self._control["mean_slack"].numpy()
        self._control["offset"].assign(np.where(np.isfinite(offset), offset, 0.0))
        if self._meets_all(logs):
            _assign(self._average["feasible"], _read(self._variables))
        return {limit.name: logs[limit.name] for limit in self._limits}

    def finish_fit(self) -> None:
        """Moves weights that miss a limit as little as it takes to meet all; or else warns.

        It looks along three lines from the mean: to the latest weights that met the limits, to the
        last step's, and away from those. The next step still goes on from the last step's.
        """
        logs = self._score_training_set()
        if self._meets_all(logs):
            return
        start = _read(self._variables)
        trained = _read(self._average["trained"])
        anchors = [_read(self._average["feasible"]), trained, _interpolate(start, trained, -1.0)]
        final = start
        try:
            trials = [trial for anchor in anchors if (trial := self._bisect(start, anchor))]
            if trials:
                final = max(trials, key=lambda trial: trial.objective).weights
        finally:
            _assign(self._variables, final)
        if trials:
            _assign(self._average["shown"], final)
        else:
            self._warn(logs)

    def _bisect(self, start: _Weights, anchor: _Weights) -> _Trial | None:
        """A point on the line where the limits begin to hold. None if they fail at `anchor`."""
        nearest = self._try_weights(anchor)
        if nearest is None:
            return None
        missing_share = 0.0
        meeting_share = 1.0
        for _ in range(_BISECTIONS):
            share = (missing_share + meeting_share) / 2
            trial = self._try_weights(_interpolate(start, anchor, share))
            if trial is None:
                missing_share = share
            else:
                meeting_share = share
                nearest = trial
        return nearest

    def _try_weights(self, weights: _Weights) -> _Trial | None:
        tensors = [ops.convert_to_tensor(weight) for weight in weights]
        _assign(self._variables, self._run.prepared_step.source.pure.constrain(tensors))
        logs = self._score_training_set()
        objective = logs["fitness"] if self._run.request.scorer else -logs["loss"]
        if math.isnan(objective) or not self._meets_all(logs):
            return None
        return _Trial(_read(self._variables), objective)

    def _score_training_set(self) -> Logs:
        assert self._run.data
        layer_states = self._run.network.non_trainable_variables  # such as a stateful RNN's
        values = _read(layer_states)
        try:
            return self._evaluate(**self._run.data.for_evaluate(), verbose=0, return_dict=True)
        finally:
            _assign(layer_states, values)

    def _meets_all(self, logs: Logs) -> bool:
        return all(limit.is_met(logs[limit.name]) for limit in self._limits)

    def _warn(self, logs: Logs) -> None:
        for limit in self._limits:
            if not limit.is_met(logs[limit.name], _TOLERANCE):
                warnings.warn(
                    f"Training has not met the limit {limit.describe()!r}: it reached "
                    f"{logs[limit.name]:.4g} on the training data. Train for more steps, use "
                    "larger batches or a larger network, or loosen the limit.",
                    RuntimeWarning,
                    stacklevel=4,
                )


def _interpolate(start: _Weights, end: _Weights, share: float) -> _Weights:
    return [(a + share * (b - a)).astype(a.dtype) for a, b in zip(start, end, strict=True)]


def _read(variables: list[keras.Variable]) -> _Weights:
    return [variable.numpy() for variable in variables]


def _assign(variables: list[keras.Variable], values: _Weights) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
