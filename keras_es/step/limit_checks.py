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
    """How some weights do on the training set."""

    weights: _Weights
    logs: Logs
    objective: float  # higher being better
    meets_all: bool  # of the limits


class LimitChecker:
    """Scores the data of the running `fit` with the model's own `evaluate`."""

    def __init__(self, run: Run, evaluate: Callable[..., Any]) -> None:
        self._run = run
        self._evaluate = evaluate
        self._limits = run.request.limits
        self._network_weights = run.prepared_step.variables.weights
        self._control = run.extras_variables[LIMITS_ENTRY]
        self._average = run.extras_variables[AVERAGE_ENTRY]

    def finish_epoch(self) -> Logs:
        """Tells the multipliers how far the minibatches are off. Returns the limits' scores."""
        logs = self._score_training_set()
        slacks = np.array([limit.measure_slack(logs[limit.name]) for limit in self._limits])
        offset = slacks - self._control["mean_slack"].numpy()
        self._control["offset"].assign(np.where(np.isfinite(offset), offset, 0.0))
        if self._meets_all(logs):
            _assign(self._average["feasible"], _read(self._network_weights))
        return {limit.name: logs[limit.name] for limit in self._limits}

    def finish_fit(self) -> None:
        """Moves the network's weights to where the limits just hold; or warns that they do not.

        It looks along lines from the mean: to the last step's weights, away from those, and to the
        latest that met the limits. The next step still goes on from the last step's.
        """
        mean = self._score_network()
        if mean.meets_all and not self._control["integral"].numpy().any():
            return  # no limit holds the objective back
        trained = _read(self._average["trained"])
        anchors = [trained, _interpolate(mean.weights, trained, -1.0)]
        if not mean.meets_all:
            anchors.append(_read(self._average["feasible"]))
        best = mean
        try:
            trials = [mean, *(self._find_edge(mean, anchor) for anchor in anchors)]
            meeting = [trial for trial in trials if trial.meets_all]
            best = max(meeting, key=lambda trial: trial.objective, default=mean)
        finally:
            _assign(self._network_weights, best.weights)
        if best is not mean:
            _assign(self._average["shown"], best.weights)
        self._warn_of_misses(best.logs)

    def _find_edge(self, start: _Trial, anchor: _Weights) -> _Trial:
        """Bisects the line for a point where the limits just hold; `start` if it crosses none."""
        end = self._try_weights(anchor)
        if end.meets_all == start.meets_all:
            return start
        inside, outside = (start, end) if start.meets_all else (end, start)
        for _ in range(_BISECTIONS):
            middle = self._try_weights(_interpolate(inside.weights, outside.weights, 0.5))
            if middle.meets_all:
                inside = middle
            else:
                outside = middle
        return inside

    def _try_weights(self, weights: _Weights) -> _Trial:
        tensors = [ops.convert_to_tensor(weight) for weight in weights]
        _assign(self._network_weights, self._run.prepared_step.source.pure.constrain(tensors))
        return self._score_network()

    def _score_network(self) -> _Trial:
        logs = self._score_training_set()
        objective = logs["fitness"] if self._run.request.scorer else -logs["loss"]
        if math.isnan(objective):
            objective = -math.inf
        return _Trial(_read(self._network_weights), logs, objective, self._meets_all(logs))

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

    def _warn_of_misses(self, logs: Logs) -> None:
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
