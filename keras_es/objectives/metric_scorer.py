"""The scorer of a Keras metric that is no plain mean over examples, such as AUC or F1."""

import keras
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.objectives.base import NotPerExample
from keras_es.objectives.base_scorer import Scorer, weigh


class MetricScorer(Scorer):
    """Each candidate gets a fresh state, in a scope. The metric's real state serves the logs."""

    def __init__(self, metric: keras.Metric, sign: float) -> None:
        super().__init__(sign)
        self.metric = metric

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        with Scope():
            self.metric.reset_state()
            self.update_state(y_true, y_pred, sample_weight)
            return self._read_result()

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The metric on each example alone. The caller checks that `value` is their mean."""
        # Keras's metrics that are such a mean have been unwrapped into functions.
        if _is_built_in(self.metric):
            raise NotPerExample(f"{type(self.metric).__name__} is not a mean over examples")

        def score_example(example: Tree) -> Tensor:
            y, prediction = keras.tree.map_structure(lambda leaf: leaf[None], example)
            return self.value(y, prediction, None)

        try:
            values = ops.vectorized_map(score_example, (y_true, y_pred))
            return weigh(values, (), sample_weight).values
        except Exception as error:
            raise NotPerExample(f"the metric fails on a single example ({error})") from error

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        if keras.tree.is_nested(y_pred) and _is_built_in(self.metric):
            raise ValueError(
                f"{type(self.metric).__name__} scores one output, but the network has several. "
                "Pass a function `(y_true, y_pred)` that picks or combines them as `fitness`."
            )
        if isinstance(self.metric, keras.metrics.FBetaScore):
            y_true = _spread_labels_over_classes(self.metric, y_true, y_pred)
        if sample_weight is None:
            self.metric.update_state(y_true, y_pred)
        else:
            self.metric.update_state(y_true, y_pred, sample_weight=sample_weight)
        self.built = True

    def reset_state(self) -> None:
        if self.built:
            self.metric.reset_state()

    def result(self) -> Tensor:
        if not self.built:
            return ops.zeros((), self.dtype)
        return self.sign * self._read_result()

    def _read_result(self) -> Tensor:
        """The metric's result, as a scalar."""
        result = self.metric.result()
        if keras.tree.is_nested(result):
            raise ValueError(
                f"The metric {self.metric.name!r} has several results, but a fitness must be one "
                "number. Pass a metric or a function that combines them."
            )
        return ops.mean(ops.cast(result, self.dtype))  # over classes or thresholds


def _is_built_in(metric: keras.Metric) -> bool:
    return type(metric).__module__.startswith("keras.")


def _spread_labels_over_classes(
    metric: keras.metrics.FBetaScore, y_true: Tensor, y_pred: Tensor
) -> Tensor:
    """The labels in the shape of the predictions, (examples, classes), as F-scores want them."""
    classes = y_pred.shape[-1]
    if classes == 1 and metric.threshold is None:
        raise ValueError(
            "Without a threshold, an F-score takes the largest output for the predicted class, and "
            "this network has only one. Use `fitness=keras.metrics.F1Score(threshold=0.5)`."
        )
    if classes == 1:
        return ops.reshape(y_true, (-1, 1))
    if tuple(y_true.shape[1:]) in ((), (1,)):
        indices = ops.cast(ops.reshape(y_true, (-1,)), "int32")
        return ops.one_hot(indices, classes)
    return y_true
