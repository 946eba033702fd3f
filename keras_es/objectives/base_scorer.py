"""What the scorer of every kind of fitness offers, and how it weighs the examples."""

import abc
from typing import NamedTuple

import keras
from keras import ops

from keras_es.backends.host import Host
from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import get_keras_mask
from keras_es.fitness import Simulator
from keras_es.objectives.base import NotPerExample
from keras_es.objectives.failures import Outcomes


class BatchOutcomes(NamedTuple):
    """How a network did on one of several batches."""

    outcomes: Outcomes
    batch_weight: Tensor  # (): what the batch counts for among the others


class Scorer(keras.metrics.Metric, abc.ABC):
    """Scores one batch of predictions. As a metric, it sums up the unperturbed network's epoch.

    Attributes:
        sign: 1 where the fitness is maximised, and -1 where it is minimised.
    """

    host: Host | None = None  # if it calls back into Python, which XLA on TensorFlow cannot
    # Whether its state can sum up a set batch by batch. None until `validation` has tried it.
    accumulates: bool | None = True
    simulator: Simulator | None = None  # if the scores come from one

    def __init__(self, sign: float) -> None:
        super().__init__(name="fitness")
        self.sign = sign
        self.built = False
        compat.mark_as_maximized(self)

    @abc.abstractmethod
    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The batch's score as a scalar, before `sign`. Call it inside a scope."""

    @abc.abstractmethod
    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """Values of shape (examples,), whose mean is `value`; or raises `NotPerExample`."""

    def per_token(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """Values of shape (examples, tokens), whose sum over tokens is `per_example`."""
        raise NotPerExample("it has no value for each token")

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> BatchOutcomes:
        """The examples' values times `sign`. By default, the whole batch counts as one example."""
        values = ops.reshape(self.value(y_true, y_pred, sample_weight), (1,))
        outcomes = self._make_outcomes(values, ops.ones_like(values))
        return BatchOutcomes(outcomes, ops.ones((), self.dtype))

    def _make_outcomes(self, values: Tensor, weights: Tensor) -> Outcomes:
        return Outcomes(
            values=self.sign * values,
            remainders=ops.zeros_like(values),
            weights=weights,
            penalty=ops.zeros((), self.dtype),
        )


class Weighted(NamedTuple):
    """Values that have been multiplied by their sample weights and their mask."""

    values: Tensor  # (examples,) or (examples, positions)
    total_weight: Tensor  # ()


def weigh(values: Tensor, y_pred: Tree, sample_weight: Tree, kept_axes: int = 1) -> Weighted:
    """Gives each example its share in the weighted mean of `values`, times the batch size.

    `values` has the shape (examples, ...). The predictions' mask applies to its further axes, such
    as time. All but the first `kept_axes` are summed.
    """
    if keras.tree.is_nested(sample_weight):
        raise ValueError(
            "The fitness is one score, but there is a `sample_weight` for each output. Pass one "
            "array, or give the fitness a parameter named `sample_weight` and apply them there."
        )
    mask = None if keras.tree.is_nested(y_pred) else get_keras_mask(y_pred)
    weights = ops.ones_like(values)
    if mask is not None and ops.ndim(mask) <= ops.ndim(values):
        weights *= _align(mask, values)
    if sample_weight is not None:
        weights *= _align(sample_weight, values)

    weighted = ops.where(weights == 0, 0.0, weights * values)
    sums = ops.sum(weighted, tuple(range(kept_axes, ops.ndim(values))))
    total_weight = ops.sum(weights)
    examples = ops.cast(ops.shape(sums)[0], sums.dtype)
    return Weighted(sums * ops.divide_no_nan(examples, total_weight), total_weight)


def _align(weights: Tensor, values: Tensor) -> Tensor:
    """Gives the weights the dtype and the rank of `values`, by dropping or adding last axes."""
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
