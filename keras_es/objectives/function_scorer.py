"""The scorer of a function in `keras.ops`, and the checks of what such a function returns."""

import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_es.backends.host import attempt, takes_argument
from keras_es.core import Batch, Tensor, Tree
from keras_es.objectives.base import NotPerExample
from keras_es.objectives.base_scorer import BatchOutcomes, Scorer, Weighted, weigh
from keras_es.objectives.failures import Tally

FITNESS = "The fitness"  # as errors call it
_WRAP_ADVICE = (
    " If it is not written in `keras.ops`, so that it cannot be traced, wrap it in "
    "`keras_es.fitness.NumPy`."
)
_WANTED = "The fitness must give one number for the batch, or one for each example."


class BroadcastError(ValueError):
    """Its one argument is the sentence that says which shapes were received."""

    def __str__(self) -> str:
        return (
            "The fitness compares every label with every prediction, as happens when shapes (N, 1) "
            "and (N,) broadcast to (N, N). Flatten both first, with "
            f"`keras.ops.reshape(y_true, (-1,))`. {self.args[0]}"
        )


class FunctionScorer(Scorer):
    """`fn(y_true, y_pred)` gives one number for the batch, or values for each example."""

    gave_one_number = False  # whether its latest call did, for the whole batch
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
        """Stores the tally in the metric's variable."""
        self._tally.assign(ops.stack([ops.cast(field, self.dtype) for field in tally]))

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return ops.mean(self._call_and_weigh(y_true, y_pred, sample_weight))

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        values = self._call_and_weigh(y_true, y_pred, sample_weight)
        if ops.ndim(values) == 0:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def per_token(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return self._call_and_weigh(y_true, y_pred, sample_weight, kept_axes=2)

    def outcomes(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> BatchOutcomes:
        values = ops.cast(self._call_function(y_true, y_pred, sample_weight), self.dtype)
        weights, batch_weight = self._weigh(ops.ones_like(values), y_pred, sample_weight)
        if ops.ndim(values) > 1:  # an example's value is the weighted mean over its positions
            weighted = self._weigh(values, y_pred, sample_weight)
            values = ops.divide_no_nan(weighted.values, weights)
        outcomes = self._make_outcomes(ops.reshape(values, (-1,)), ops.reshape(weights, (-1,)))
        return BatchOutcomes(outcomes, batch_weight)

    def count(self, tally: Tally, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tally:
        """Returns the tally with this batch added."""
        outcomes, batch_weight = self.outcomes(y_true, y_pred, sample_weight)
        return tally.add(outcomes, batch_weight, Batch(y_pred).size)

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        self.hold(self.count(self.tally, y_true, y_pred, sample_weight))
        self.built = True

    def reset_state(self) -> None:
        self.hold(self.tally.restart())

    def result(self) -> Tensor:
        return self.tally.mean

    def _call_and_weigh(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree, kept_axes: int = 1
    ) -> Tensor:
        """The function's weighted values: a scalar, (examples,) or (examples, positions)."""
        values = ops.cast(self._call_function(y_true, y_pred, sample_weight), self.dtype)
        return self._weigh(values, y_pred, sample_weight, kept_axes).values

    def _weigh(
        self, values: Tensor, y_pred: Tree, sample_weight: Tree, kept_axes: int = 1
    ) -> Weighted:
        """Applies the mask and the sample weights, unless that is the function's own business."""
        if ops.ndim(values) == 0:
            examples = ops.shape(keras.tree.flatten(y_pred)[0])[0]
            return Weighted(values, ops.cast(examples, self.dtype))
        if self.takes_weights:  # the function has applied them, and any mask too
            return weigh(values, (), None, kept_axes)
        return weigh(values, y_pred, sample_weight, kept_axes)

    def _standardize(self, argument: Tensor | None) -> Tensor | None:
        """Casts to one float dtype or one integer dtype, whatever the data came in."""
        if argument is None:
            return None
        argument = ops.convert_to_tensor(argument)
        dtype = keras.backend.standardize_dtype(argument.dtype)
        if "float" in dtype and dtype != self.dtype:
            return ops.cast(argument, self.dtype)
        if "int" in dtype and dtype != "int32":
            return ops.cast(argument, "int32")
        return argument

    def _call_function(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        """The function's result, which is a scalar or has the shape (examples, ...)."""
        arguments = keras.tree.map_structure(self._standardize, (y_pred, y_true, sample_weight))
        y_pred, y_true, sample_weight = arguments
        function = self.fn
        if self.takes_weights:
            function = functools.partial(self.fn, sample_weight=sample_weight)
        result = attempt(FITNESS, _WRAP_ADVICE, function, y_true, y_pred)
        return self._check_result(result, ops.convert_to_tensor, y_true, y_pred, sample_weight)

    def _check_result(
        self,
        result: Any,
        convert: Callable[[Any], Tensor],
        y_true: Tree,
        y_pred: Tree,
        sample_weight: Tree,
    ) -> Tensor:
        """Returns `convert(result)`, or refuses a result that is no score of this batch."""
        values = _convert_result(result, convert)
        self.gave_one_number = len(values.shape) == 0
        _check_shape(tuple(values.shape), y_true, y_pred)
        if sample_weight is not None and not self.takes_weights and self.gave_one_number:
            raise ValueError(
                "The fitness gives one number for the batch, so it would drop `sample_weight` (or "
                "`class_weight`). Give it a parameter named `sample_weight`, or return a value for "
                "each example."
            )
        return values


def _convert_result(result: Any, convert: Callable[[Any], Tensor]) -> Tensor:
    if result is None:  # NumPy would read it as NaN
        raise ValueError(f"{_WANTED} It returned None.")
    try:
        return convert(result)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{_WANTED} It returned {result!r:.200}.") from error


def _check_shape(shape: tuple[int | None, ...], y_true: Tree, y_pred: Tree) -> None:
    """Refuses a result without a row for each example, and one of shape (N, N) by broadcasting."""
    leaves = keras.tree.flatten([y_pred, y_true])
    given = [tuple(leaf.shape) for leaf in leaves if leaf is not None]
    examples = given[0][0]  # None where the trace does not know it
    received = f"Received: a result of shape {shape}, from predictions and labels of shapes {given}"
    if shape and shape[0] != examples and None not in (shape[0], examples):
        raise ValueError(f"{_WANTED} {received}")
    is_square = shape[:2] == (examples, examples) and examples != 1
    has_square_argument = any(other[1:2] == (examples,) for other in given)
    if is_square and not has_square_argument:
        raise BroadcastError(received)
