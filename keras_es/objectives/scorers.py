"""What each kind of fitness becomes: a scorer of predictions, and a metric for the logs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import metrics, ops

from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import MetricsList, is_binary_or_sparse_categorical
from keras_es.fitness import Limit, Minimize, NumPy, Simulator
from keras_es.objectives.base import NotPerExample, Objective
from keras_es.objectives.base_scorer import Scorer
from keras_es.objectives.failures import Outcomes
from keras_es.objectives.function_scorer import FunctionScorer
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.loss import compute_example_losses
from keras_es.objectives.metric_scorer import MetricScorer


class FitnessLog(MetricsList):
    """A scorer, in the one container where Keras's callbacks look for a metric's direction."""

    def __init__(self, scorer: Scorer) -> None:
        super().__init__([scorer], name="fitness")

    def result(self) -> dict[str, Tensor]:
        return self.get_result()


class FitnessObjective(Objective):
    """The fitness, less any `penalties`: a model's regularisers and `add_loss` terms."""

    sign = 1.0

    def __init__(self, scorer: Scorer, penalties: Callable[[], list[Tensor]] = list) -> None:
        self.scorer = scorer
        self._penalties = penalties
        self.calls_host = scorer.host is not None

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        score = self.total_without_penalties(batch, predictions)
        return score - sum(self._cast_penalties(score.dtype))

    def total_without_penalties(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.scorer.sign * self.scorer.value(batch.y, predictions, batch.sample_weight)

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.scorer.sign * self.scorer.per_token(batch.y, predictions, batch.sample_weight)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        values = self.scorer.per_example(batch.y, predictions, batch.sample_weight)
        return [self.scorer.sign * values]

    def outcomes(self, batch: Batch, predictions: Tree) -> Outcomes:
        """The examples' values and the penalty, from which failed examples can be told."""
        outcomes, _ = self.scorer.outcomes(batch.y, predictions, batch.sample_weight)
        penalty = sum(self._cast_penalties(self.scorer.dtype), outcomes.penalty)
        return outcomes._replace(penalty=penalty)

    def _cast_penalties(self, dtype: str) -> list[Tensor]:
        """Each penalty of the latest pass, as a scalar of this dtype."""
        return [ops.cast(ops.sum(term), dtype) for term in self._penalties()]


def resolve(fitness: Any, sign: float = 1.0, name: str = "fitness") -> Scorer:
    """Makes the scorer of anything that `fitness=` takes. Errors call that argument `name`."""
    if isinstance(fitness, Limit):
        raise TypeError(
            f"A limit cannot be a `{name}`. Pass it to `ESModel` as `subject_to=[...]`. "
            f"Received: {name}={fitness!r}"
        )
    if isinstance(fitness, Minimize):
        return resolve(fitness.fitness, -sign, name)
    if isinstance(fitness, Simulator):
        # This scorer logs the simulator's returns, which reach it as predictions.
        scorer = FunctionScorer(lambda _, returns: returns, sign, accumulates=True)
        scorer.simulator = fitness
        return scorer
    if isinstance(fitness, NumPy):
        return HostScorer(fitness, sign)
    score = look_up(fitness, name)
    if not callable(score) or isinstance(score, type):
        raise TypeError(
            f"`{name}` must be a function `(y_true, y_pred)`, an instance of a Keras metric or its "
            f"name, or a wrapper from `keras_es.fitness`. Received: {name}={fitness!r}"
        )
    if sign > 0 and measures_error(score):
        raise ValueError(
            f"A {name} is maximised, but this measures an error. Wrap it in "
            "`keras_es.fitness.Minimize`, or pass it to `compile` as the loss. "
            f"Received: {name}={fitness!r}"
        )
    return _wrap_callable(score, sign)


def _wrap_callable(score: Callable[..., Any], sign: float) -> Scorer:
    """Makes the scorer of a Keras loss, a Keras metric or a function in `keras.ops`."""
    if isinstance(score, keras.Loss):
        return FunctionScorer(functools.partial(_call_loss, score), sign)
    if _is_plain_mean(score):
        return FunctionScorer(functools.partial(compat.call_wrapped, score), sign, accumulates=True)
    if isinstance(score, keras.Metric):
        return MetricScorer(score, sign)
    if score is _accuracy:
        return FunctionScorer(score, sign, accumulates=True)
    scorer = FunctionScorer(score, sign)
    scorer.logs_failures = True
    return scorer


def look_up(name: Any, argument: str) -> Any:
    """Finds Keras's metric or loss of this name. What is no string is returned as it is."""
    if not isinstance(name, str):
        return name
    if name.lower() in ("accuracy", "acc"):
        return _accuracy
    for module in (keras.metrics, keras.losses):
        for spelling in (name, name.lower()):
            with contextlib.suppress(ValueError):
                return module.get(spelling)
    raise ValueError(
        f"Unknown `{argument}`. Use the name of a Keras metric, such as 'accuracy', 'auc' or "
        f"'f1_score', or pass a function. Received: {argument}={name!r}"
    )


def measures_error(score: Any) -> bool:
    """Whether lower values of this loss, metric or function are known to be better."""
    error_counts = metrics.FalsePositives | metrics.FalseNegatives
    return compat.measures_error(score) or isinstance(score, keras.Loss | error_counts)


def _is_plain_mean(score: Any) -> bool:
    """Whether this is a metric that only averages a function over the examples."""
    wrapper = metrics.MeanMetricWrapper
    if not isinstance(score, wrapper):
        return False
    return type(score).update_state is wrapper.update_state and type(score).result is wrapper.result


def _call_loss(loss: keras.Loss, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
    """The loss of each example, as (examples,); or a scalar where the loss has no such values."""
    try:
        return compute_example_losses(loss, y_true, y_pred, sample_weight)
    except NotPerExample:
        return loss(y_true, y_pred, sample_weight)


def _accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The kind of accuracy that `compile` would choose for these shapes."""
    if keras.tree.is_nested(y_pred):
        raise ValueError("accuracy scores one output. Pass a function that picks one as `fitness`")
    is_binary, is_sparse = is_binary_or_sparse_categorical(y_true, y_pred)
    if is_binary or len(y_pred.shape) == 1:
        return metrics.binary_accuracy(y_true, y_pred)
    if is_sparse:
        return metrics.sparse_categorical_accuracy(y_true, y_pred)
    return metrics.categorical_accuracy(y_true, y_pred)
