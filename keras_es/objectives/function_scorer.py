"""What every scorer offers, and the scorer of a function in `keras.ops`."""

import abc
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_es.backends.host import Host, attempt, takes_argument
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import get_keras_mask
from keras_es.fitness import BlackBox, Gym
from keras_es.objectives import NotPerExample
from keras_es.objectives.failures import Outcomes, Tally

FITNESS = "The fitness"  # as errors call it


class Scorer(keras.metrics.Metric, abc.ABC):
    """Scores one batch of predictions. As a metric, it sums up the unperturbed network's epoch."""

    host: Host | None = None  # if it calls back into Python, which XLA on TensorFlow cannot
    # Whether its state can sum up a set batch by batch. None until `validation` has tried it.
    accumulates: bool | None = True
    simulator: BlackBox | Gym | None = None  # if the scores come from one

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

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> tuple[Outcomes, Tensor]:
        """The examples' values times `sign`, and what the batch counts for among other batches."""
        values = ops.reshape(self.value(y_true, y_pred, sample_weight), (1,))
        return self._as_outcomes(values, ops.ones_like(values)), ops.ones((), self.dtype)

    def _as_outcomes(self, values: Tensor, weights: Tensor) -> Outcomes:
        return Outcomes(
            self.sign * values, ops.zeros_like(values), weights, ops.zeros((), self.dtype)
        )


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


class BroadcastError(ValueError):
    def __str__(self) -> str:
        return (
            "The fitness compares every label with every prediction, as happens when shapes (N, 1) "
            "and (N,) broadcast to (N, N). Flatten both first, with "
            f"`keras.ops.reshape(y_true, (-1,))`. {self.args[0]}"
        )


class FunctionScorer(Scorer):
    """`fn(y_true, y_pred)` gives one number for the batch, or values for each example."""

    whole_batch = False  # whether its latest call gave one number
    logs_failures = False  # whether the logs count the examples that it has failed on

    def __init__(
        self, fn: Callable[..., Any], sign: float, accumulates: bool | None = None
    ) -> None:
        super().__init__(sign)
        self.fn = fn
        self.accumulates = accumulates
        self.takes_weights = takes_argument(fn, "sample_weight")
        self._tally = self.add_variable(
            (len(Tally._fields),),
            keras.initializers.Constant(list(Tally())),
            aggregation="only_first_replica",
            name="tally",
        )

    @property
    def tally(self) -> Tally:
        """What the logs have counted since they were last reset."""
        return Tally(*ops.unstack(self._tally.value, len(Tally._fields)))

    def hold(self, tally: Tally) -> None:
        self._tally.assign(ops.stack([ops.cast(part, self.dtype) for part in tally]))

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return ops.mean(self._weighted(y_true, y_pred, sample_weight)[0])

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        values, _ = self._weighted(y_true, y_pred, sample_weight)
        if ops.ndim(values) == 0:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def per_token(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return self._weighted(y_true, y_pred, sample_weight, axes=2)[0]

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> tuple[Outcomes, Tensor]:
        values = ops.cast(self._values(y_true, y_pred, sample_weight), self.dtype)
        weights, weight = self._weigh(ops.ones_like(values), y_pred, sample_weight)
        if ops.ndim(values) > 1:  # an example's value is the weighted mean over its positions
            values = ops.divide_no_nan(self._weigh(values, y_pred, sample_weight)[0], weights)
        return self._as_outcomes(ops.reshape(values, (-1,)), ops.reshape(weights, (-1,))), weight

    def count(self, tally: Tally, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tally:
        """The tally with this batch in it."""
        outcomes, weight = self.outcomes(y_true, y_pred, sample_weight)
        return tally.add(outcomes, weight, Batch(y_pred).size)

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        self.hold(self.count(self.tally, y_true, y_pred, sample_weight))
        self.built = True

    def reset_state(self) -> None:
        self.hold(self.tally.restart())

    def result(self) -> Tensor:
        return self.tally.mean

    def _weighted(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree, axes: int = 1
    ) -> tuple[Tensor, Tensor]:
        values = ops.cast(self._values(y_true, y_pred, sample_weight), self.dtype)
        return self._weigh(values, y_pred, sample_weight, axes)

    def _weigh(
        self, values: Tensor, y_pred: Tree, sample_weight: Tree, axes: int = 1
    ) -> tuple[Tensor, Tensor]:
        if ops.ndim(values) == 0:
            return values, ops.cast(ops.shape(keras.tree.flatten(y_pred)[0])[0], self.dtype)
        if self.takes_weights:  # it has applied them, and any mask is its own business too
            return weigh(values, (), None, axes)
        return weigh(values, y_pred, sample_weight, axes)

    def _standard(self, value: Tensor | None) -> Tensor | None:
        """The function sees one float dtype and one integer dtype, whatever the data came in."""
        if value is None:
            return None
        value = ops.convert_to_tensor(value)
        given = keras.backend.standardize_dtype(value.dtype)
        wanted = self.dtype if "float" in given else "int32" if "int" in given else given
        return value if wanted == given else ops.cast(value, wanted)

    def _values(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        advice = (
            " If it is not written in `keras.ops`, so that it cannot be traced, wrap it in "
            "`keras_es.fitness.NumPy`."
        )
        arguments = keras.tree.map_structure(self._standard, (y_pred, y_true, sample_weight))
        result = attempt(FITNESS, advice, _scored, self.fn, self.takes_weights, arguments)
        return self._checked(ops.convert_to_tensor, result, *arguments)

    def _checked(
        self,
        convert: Callable[[Any], Tensor],
        result: Any,
        y_pred: Tree,
        y_true: Tree,
        sample_weight: Tree,
    ) -> Tensor:
        values = _as_numbers(convert, result)
        self.whole_batch = len(values.shape) == 0
        _check_shape(tuple(values.shape), y_true, y_pred)
        if sample_weight is not None and not self.takes_weights and self.whole_batch:
            raise ValueError(
                "The fitness gives one number for the batch, so it would drop `sample_weight` (or "
                "`class_weight`). Give it a parameter named `sample_weight`, or return a value for "
                "each example."
            )
        return values


def _scored(fn: Callable[..., Any], takes_weights: bool, arguments: Tree) -> Any:
    y_pred, y_true, sample_weight = arguments
    return fn(y_true, y_pred, **{"sample_weight": sample_weight} if takes_weights else {})


def _as_numbers(convert: Callable[[Any], Tensor], result: Any) -> Tensor:
    wanted = "The fitness must give one number for the batch, or one for each example."
    if result is None:  # NumPy would read it as NaN
        raise ValueError(f"{wanted} It returned None.")
    try:
        return convert(result)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{wanted} It returned {result!r:.200}.") from error


def _check_shape(shape: tuple[int | None, ...], y_true: Tree, y_pred: Tree) -> None:
    given = [tuple(v.shape) for v in keras.tree.flatten([y_pred, y_true]) if v is not None]
    size = given[0][0]
    received = f"Received: a result of shape {shape}, from predictions and labels of shapes {given}"
    if shape and shape[0] != size and None not in (shape[0], size):
        raise ValueError(
            f"The fitness must give one number for the batch, or one for each example. {received}"
        )
    if shape[:2] == (size, size) and size != 1 and all(other[1:2] != (size,) for other in given):
        raise BroadcastError(received)
