"""The loss that `compile` was given, as an objective."""

import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import get_keras_mask, overriding, set_keras_mask
from keras_es.objectives.base import NotPerExample, Objective


class LossObjective(Objective):
    """Minus the loss, exactly as Keras would compute it for backprop."""

    sign = -1.0

    def __init__(
        self, compute: Callable[..., Tensor], compiled: keras.Loss | None, is_overridden: bool
    ) -> None:
        """Takes the model's `compute_loss`, its compiled loss, and whether a user overrides it."""
        self._compute = compute
        self._compiled = compiled
        self._is_overridden = is_overridden

    @property
    def output_count(self) -> int:
        return compat.count_losses(self._compiled)

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return -ops.sum(self._compute(batch.x, batch.y, predictions, batch.sample_weight))

    def total_without_penalties(self, batch: Batch, predictions: Tree) -> Tensor:
        compiled = self._require_compiled_loss()
        return -compiled(batch.y, predictions, batch.sample_weight)

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return functools.reduce(ops.add, self._score_outputs(batch, predictions, kept_axes=2))

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        return self._score_outputs(batch, predictions, kept_axes=1)

    def _require_compiled_loss(self) -> keras.Loss:
        """The compiled loss; or raises `NotPerExample` where that is not what the model uses."""
        if self._is_overridden:
            raise NotPerExample("`compute_loss` is overridden, and gives one number for the batch")
        if self._compiled is None:
            raise NotPerExample("`compile` was given no `loss`")
        return self._compiled

    def _score_outputs(self, batch: Batch, predictions: Tree, kept_axes: int) -> list[Tensor]:
        """Minus each output's weighted loss, of shape (examples,) or (examples, tokens)."""
        compiled = self._require_compiled_loss()
        scores = []

        def record(loss: keras.Loss, loss_weight: float | None, *arguments: Tree) -> Tensor:
            values = compute_example_losses(loss, *arguments, kept_axes=kept_axes)
            values = ops.cast(values, compiled.dtype)
            if loss_weight is None:
                scores.append(-values)
            else:
                scores.append(-ops.multiply(values, loss_weight))
            return values

        # Keras matches outputs, labels and weights as ever; only each reduction is replaced.
        with compat.replacing_losses(compiled, record):
            compiled(batch.y, predictions, batch.sample_weight)
        return scores


def compute_example_losses(
    loss: keras.Loss, y_true: Tree, y_pred: Tree, sample_weight: Tensor, *, kept_axes: int = 1
) -> Tensor:
    """Values of shape (examples,), whose mean is `loss(y_true, y_pred, sample_weight)`.

    With two `kept_axes` they are not yet summed over positions, and have the shape
    (examples, positions).
    """
    if type(loss).__call__ is not keras.Loss.__call__:
        raise NotPerExample(f"the loss {loss.name!r} overrides `__call__`")
    original_call = loss.call
    call_results = []

    def call_and_record(*args: Tree) -> Tensor:
        call_results.append(ops.convert_to_tensor(original_call(*args)))
        return call_results[0]

    def run_loss(reduction: str | None, call: Callable[..., Tensor]) -> Tensor:
        with overriding(loss, reduction=reduction, call=call):
            return loss(y_true, y_pred, sample_weight)

    weighted = run_loss(None, call_and_record)
    unweighted = call_results[0]
    if ops.ndim(unweighted) == 0:
        raise NotPerExample(f"the loss {loss.name!r} gives one number for the whole batch")

    # Every reduction is the sum times a factor, set by the shape, the masks and the weights.
    # Reducing ones finds that factor, whatever the candidate's own values are.
    ones = ops.ones_like(unweighted)
    set_keras_mask(ones, get_keras_mask(unweighted))
    reduced_ones = ops.sum(run_loss(loss.reduction, lambda *_: ones))
    summed_ones = run_loss("sum", lambda *_: ones)
    factor = ops.divide_no_nan(reduced_ones, summed_ones)

    sums = ops.sum(weighted, axis=tuple(range(kept_axes, ops.ndim(weighted))))
    examples = ops.cast(ops.shape(sums)[0], sums.dtype)
    return sums * (factor * examples)
