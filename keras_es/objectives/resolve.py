"""From what a user passes as `fitness=` to a scorer."""

import contextlib
import functools
from typing import Any

import keras
from keras import metrics

from keras_es.core import compat
from keras_es.core.compat import is_binary_or_sparse_categorical
from keras_es.core.types import Tensor, Tree
from keras_es.objectives.function import FunctionScorer
from keras_es.objectives.host import HostScorer
from keras_es.objectives.loss import unreduced
from keras_es.objectives.metric import MetricScorer
from keras_es.objectives.objective import NotPerExample
from keras_es.objectives.scorer import Scorer
from keras_es.objectives.simulators import BlackBox, Gym
from keras_es.objectives.wrappers import Minimize, NumPy


def resolve(fitness: Any, sign: float = 1.0, name: str = "fitness") -> Scorer:
    if isinstance(fitness, Minimize):
        return resolve(fitness.fitness, -sign, name)
    if isinstance(fitness, BlackBox | Gym):
        # It logs the simulator's returns, which reach it in the place of predictions.
        scorer = FunctionScorer(lambda _, returns: returns, sign, accumulates=True)
        scorer.simulator = fitness
        return scorer
    if isinstance(fitness, NumPy):
        return HostScorer(fitness.fn, sign)
    score = _look_up(fitness) if isinstance(fitness, str) else fitness
    if not callable(score) or isinstance(score, type):
        raise TypeError(
            f"`{name}` must be a function `(y_true, y_pred)`, an instance of a Keras metric or its "
            f"name, or a wrapper from `keras_es.fitness`. Received: {name}={fitness!r}"
        )
    if sign > 0 and _is_error(score):
        raise ValueError(
            f"A {name} is maximised, but this measures an error. Wrap it in "
            "`keras_es.fitness.Minimize`, or pass it to `compile` as the loss. "
            f"Received: {name}={fitness!r}"
        )
    if isinstance(score, keras.Loss):
        return FunctionScorer(functools.partial(_loss_values, score), sign)
    if _is_plain_mean(score):
        return FunctionScorer(functools.partial(compat.call_wrapped, score), sign, accumulates=True)
    if isinstance(score, keras.Metric):
        return MetricScorer(score, sign)
    return FunctionScorer(score, sign, accumulates=score is _accuracy or None)


def _look_up(name: str) -> Any:
    if name.lower() in ("accuracy", "acc"):
        return _accuracy
    for module in (keras.metrics, keras.losses):
        for spelling in (name, name.lower()):
            with contextlib.suppress(ValueError):
                return module.get(spelling)
    raise ValueError(
        "Unknown `fitness`. Use the name of a Keras metric, such as 'accuracy', 'auc' or "
        f"'f1_score', or pass a function. Received: fitness={name!r}"
    )


def _is_error(score: Any) -> bool:
    counts = metrics.FalsePositives | metrics.FalseNegatives
    return compat.measures_error(score) or isinstance(score, keras.Loss | counts)


def _is_plain_mean(score: Any) -> bool:
    """Whether this is a metric that only averages a function over the examples."""
    wrapper = metrics.MeanMetricWrapper
    return isinstance(score, wrapper) and all(
        getattr(type(score), name) is getattr(wrapper, name) for name in ("update_state", "result")
    )


def _loss_values(loss: keras.Loss, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
    try:
        return unreduced(loss, y_true, y_pred, sample_weight)
    except NotPerExample:
        return loss(y_true, y_pred, sample_weight)


def _accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The kind of accuracy that `compile` would choose for these shapes."""
    if keras.tree.is_nested(y_pred):
        raise ValueError("accuracy scores one output. Pass a function that picks one as `fitness`")
    binary, sparse = is_binary_or_sparse_categorical(y_true, y_pred)
    if binary or len(y_pred.shape) == 1:
        return metrics.binary_accuracy(y_true, y_pred)
    kind = metrics.sparse_categorical_accuracy if sparse else metrics.categorical_accuracy
    return kind(y_true, y_pred)
