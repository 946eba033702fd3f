"""A fitness that is a Keras metric with state of its own, such as F1 or AUC."""

import keras
from keras import ops

from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import Scope
from keras_es.objectives.objective import NotPerExample
from keras_es.objectives.scorer import Scorer, weigh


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
