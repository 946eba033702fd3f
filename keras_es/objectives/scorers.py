"""What each kind of fitness becomes: a scorer of predictions, and a metric for the logs."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import metrics, ops

from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import MetricsList, Scope, is_binary_or_sparse_categorical
from keras_es.fitness import BlackBox, Gym, Minimize, NumPy
from keras_es.objectives import NotPerExample, Objective, unreduced
from keras_es.objectives.failures import Outcomes
from keras_es.objectives.function_scorer import FunctionScorer, Scorer, weigh
from keras_es.objectives.host_scorer import HostScorer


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
        value = self.of_outputs(batch, predictions)
        return value - sum(ops.cast(ops.sum(term), value.dtype) for term in self._penalties())

    def outcomes(self, batch: Batch, predictions: Tree) -> Outcomes:
        """What `total` is made of. Unlike that, it tells which examples have failed."""
        outcomes, _ = self.scorer.outcomes(batch.y, predictions, batch.sample_weight)
        terms = (ops.cast(ops.sum(term), self.scorer.dtype) for term in self._penalties())
        return outcomes._replace(penalty=sum(terms, outcomes.penalty))

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.scorer.sign * self.scorer.value(batch.y, predictions, batch.sample_weight)

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return self.scorer.sign * self.scorer.per_token(batch.y, predictions, batch.sample_weight)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        scorer = self.scorer
        return [scorer.sign * scorer.per_example(batch.y, predictions, batch.sample_weight)]


class MetricScorer(Scorer):
    """Each candidate gets a fresh state, in a scope. The metric's real state serves the logs."""

    def __init__(self, metric: keras.Metric, sign: float) -> None:
        super().__init__(sign)
        self.metric = metric

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        with Scope():
            self.metric.reset_state()
            self.update_state(y_true, y_pred, sample_weight)
            return self._score()

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The metric on each example alone. The caller checks that it is their mean."""
        # Those of Keras that are such a mean have been unwrapped into functions.
        if type(self.metric).__module__.startswith("keras."):
            raise NotPerExample(f"{type(self.metric).__name__} is not a mean over examples")

        def alone(example: Tree) -> Tensor:
            y, prediction = keras.tree.map_structure(lambda v: v[None], example)
            return self.value(y, prediction, None)

        try:
            return weigh(ops.vectorized_map(alone, (y_true, y_pred)), (), sample_weight)[0]
        except Exception as error:
            raise NotPerExample(f"the metric fails on a single example ({error})") from error

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        if keras.tree.is_nested(y_pred) and type(self.metric).__module__.startswith("keras."):
            raise ValueError(
                f"{type(self.metric).__name__} scores one output, but the network has several. "
                "Pass a function `(y_true, y_pred)` that picks or combines them as `fitness`."
            )
        if isinstance(self.metric, keras.metrics.FBetaScore):
            y_true = _as_columns(self.metric, y_true, y_pred)
        options = {} if sample_weight is None else {"sample_weight": sample_weight}
        self.metric.update_state(y_true, y_pred, **options)
        self.built = True

    def reset_state(self) -> None:
        if self.built:
            self.metric.reset_state()

    def result(self) -> Tensor:
        return self.sign * self._score() if self.built else ops.zeros((), self.dtype)

    def _score(self) -> Tensor:
        result = self.metric.result()
        if keras.tree.is_nested(result):
            raise ValueError(
                f"The metric {self.metric.name!r} has several results, but a fitness must be one "
                "number. Pass a metric or a function that combines them."
            )
        return ops.mean(ops.cast(result, self.dtype))  # over classes or thresholds


def _as_columns(metric: keras.metrics.FBetaScore, y_true: Tensor, y_pred: Tensor) -> Tensor:
    """F-scores want a column of labels for each column of predictions."""
    classes = y_pred.shape[-1]
    if classes == 1 and metric.threshold is None:
        raise ValueError(
            "Without a threshold, an F-score takes the largest output for the predicted class, and "
            "this network has only one. Use `fitness=keras.metrics.F1Score(threshold=0.5)`."
        )
    if classes == 1:
        return ops.reshape(y_true, (-1, 1))
    if tuple(y_true.shape[1:]) in ((), (1,)):
        return ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), classes)
    return y_true


def resolve(fitness: Any, sign: float = 1.0, name: str = "fitness") -> Scorer:
    if isinstance(fitness, Minimize):
        return resolve(fitness.fitness, -sign, name)
    if isinstance(fitness, BlackBox | Gym):
        # It logs the simulator's returns, which reach it in the place of predictions.
        scorer = FunctionScorer(lambda _, returns: returns, sign, accumulates=True)
        scorer.simulator = fitness
        return scorer
    if isinstance(fitness, NumPy):
        return HostScorer(fitness, sign)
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
    if score is _accuracy:
        return FunctionScorer(score, sign, accumulates=True)
    scorer = FunctionScorer(score, sign)
    scorer.logs_failures = True
    return scorer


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
