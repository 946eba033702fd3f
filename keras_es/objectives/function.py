"""A fitness that is a function of `keras.ops`."""

import inspect
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_es.core.types import Tensor, Tree
from keras_es.objectives.objective import NotPerExample
from keras_es.objectives.scorer import Scorer, weigh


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

    def __init__(
        self, fn: Callable[..., Any], sign: float, accumulates: bool | None = None
    ) -> None:
        super().__init__(sign)
        self.fn, self.accumulates = fn, accumulates
        self.takes_weights = "sample_weight" in inspect.signature(fn).parameters
        self.total = self.add_variable((), "zeros", name="total")
        self.weight = self.add_variable((), "zeros", name="weight")

    def value(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return ops.mean(self._weighted(y_true, y_pred, sample_weight)[0])

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        values, _ = self._weighted(y_true, y_pred, sample_weight)
        if ops.ndim(values) == 0:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def per_token(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        return self._weighted(y_true, y_pred, sample_weight, axes=2)[0]

    def mean_and_weight(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree
    ) -> tuple[Tensor, Tensor]:
        """The batch's score, and what it counts for among other batches."""
        values, weight = self._weighted(y_true, y_pred, sample_weight)
        return ops.mean(values), weight

    def update_state(self, y_true: Tree, y_pred: Tree, sample_weight: Tree = None) -> None:
        mean, weight = self.mean_and_weight(y_true, y_pred, sample_weight)
        self.total.assign_add(mean * weight)
        self.weight.assign_add(weight)
        self.built = True

    def result(self) -> Tensor:
        return self.sign * ops.divide_no_nan(self.total, self.weight)

    def _weighted(
        self, y_true: Tree, y_pred: Tree, sample_weight: Tree, axes: int = 1
    ) -> tuple[Tensor, Tensor]:
        arguments = keras.tree.map_structure(self._standard, [y_true, y_pred, sample_weight])
        values = ops.cast(self._values(*arguments), self.dtype)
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
        return self._checked_call(ops.convert_to_tensor, advice, y_true, y_pred, sample_weight)

    def _checked_call(
        self,
        convert: Callable[[Any], Tensor],
        advice: str,
        y_true: Tree,
        y_pred: Tree,
        sample_weight: Tree,
    ) -> Tensor:
        weighted = sample_weight is not None
        options = {"sample_weight": sample_weight} if self.takes_weights else {}
        try:
            result = self.fn(y_true, y_pred, **options)
        except StopIteration as error:  # Keras would take it for the end of the data
            raise RuntimeError("The fitness raised StopIteration.") from error
        except Exception as error:
            note = f"The fitness raised this.{advice}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
            raise
        values = _as_numbers(convert, result)
        self.whole_batch = len(values.shape) == 0
        _check_shape(tuple(values.shape), y_true, y_pred)
        if weighted and not self.takes_weights and self.whole_batch:
            raise ValueError(
                "The fitness gives one number for the batch, so it would drop `sample_weight` (or "
                "`class_weight`). Give it a parameter named `sample_weight`, or return a value for "
                "each example."
            )
        return values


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
