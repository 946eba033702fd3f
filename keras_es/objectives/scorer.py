"""What every kind of fitness becomes, and how it serves as the objective and in the logs."""

import abc
from collections.abc import Callable

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.compat import MetricsList, get_keras_mask
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.objectives.objective import NotPerExample, Objective
from keras_es.objectives.simulators import BlackBox, Gym


class Scorer(keras.metrics.Metric, abc.ABC):
    """Scores one batch of predictions. As a metric, it sums up the unperturbed network's epoch."""

    on_host = False  # whether it calls back into Python, which XLA on TensorFlow cannot
    # Whether its state can sum up a set batch by batch. None until `validation` has tried it.
    accumulates: bool | None = True
    simulator: BlackBox | Gym | None = None  # if the scores come from one
    error: BaseException | None = None  # what Python code raised, on its way through the backend

    def __init__(self, sign: float) -> None:
        super().__init__(name="fitness")
        self.sign = sign
        self.built = False
        compat.mark_as_maximized(self)

    @abc.abstractmethod
    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The batch's score, before `sign`. Call it inside a scope."""

    @abc.abstractmethod
    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """A vector whose mean is `value`, or raise `NotPerExample`."""

    def per_token(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The same, before its sum over each example's positions."""
        raise NotPerExample("it has no value for each token")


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
        self._scorer, self._penalties = scorer, penalties

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        value = self.of_outputs(batch, predictions)
        return value - sum(ops.cast(ops.sum(term), value.dtype) for term in self._penalties())

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return self._scorer.sign * self._scorer.value(batch.y, predictions, batch.sample_weight)

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return self._scorer.sign * self._scorer.per_token(batch.y, predictions, batch.sample_weight)

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        scorer = self._scorer
        return [scorer.sign * scorer.per_example(batch.y, predictions, batch.sample_weight)]


def weigh(
    values: Tensor, y_pred: Tree, sample_weight: Tree, axes: int = 1
) -> tuple[Tensor, Tensor]:
    """Each example's part of the weighted mean of `values`, times the batch size; and the weight.

    `values` may have further axes, such as time, which the predictions' mask applies to. All but
    the first `axes` are summed.
    """
    if keras.tree.is_nested(sample_weight):
        raise ValueError(
            "The fitness is one score, but there is a `sample_weight` for each output. Pass one "
            "array, or give the fitness a parameter named `sample_weight` and apply them there."
        )
    mask = None if keras.tree.is_nested(y_pred) else get_keras_mask(y_pred)
    weights = ops.ones_like(values)
    if mask is not None and ops.ndim(mask) <= ops.ndim(values):
        weights *= _aligned(mask, values)
    if sample_weight is not None:
        weights *= _aligned(sample_weight, values)
    weighted = ops.where(weights == 0, 0.0, weights * values)
    sums, total = ops.sum(weighted, tuple(range(axes, ops.ndim(values)))), ops.sum(weights)
    return sums * ops.divide_no_nan(ops.cast(ops.shape(sums)[0], sums.dtype), total), total


def _aligned(weights: Tensor, values: Tensor) -> Tensor:
    weights = ops.cast(weights, values.dtype)
    while ops.ndim(weights) > ops.ndim(values) and weights.shape[-1] == 1:
        weights = ops.squeeze(weights, -1)
    if ops.ndim(weights) > ops.ndim(values):
        raise ValueError(
            "`sample_weight` has more axes than the fitness's values. Return a value for each "
            "weight, or give the fitness a parameter named `sample_weight` and apply it there. "
            f"Received: sample_weight.shape={weights.shape}, values.shape={values.shape}"
        )
    return ops.expand_dims(weights, tuple(range(ops.ndim(weights), ops.ndim(values))))
