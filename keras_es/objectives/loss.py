"""The compiled loss as an objective."""

import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_es.core import compat
from keras_es.core.compat import get_keras_mask, set_keras_mask
from keras_es.core.overriding import overriding
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.objectives.objective import NotPerExample, Objective


class LossObjective(Objective):
    """Minus the loss, exactly as Keras would compute it for backprop."""

    sign = -1.0

    def __init__(
        self, compute: Callable[..., Tensor], compiled: keras.Loss | None, is_overridden: bool
    ) -> None:
        self._compute, self._compiled, self._is_overridden = compute, compiled, is_overridden

    @property
    def outputs(self) -> int:
        return compat.count_losses(self._compiled)

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        return -ops.sum(self._compute(batch.x, batch.y, predictions, batch.sample_weight))

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        return -self._of_examples()(batch.y, predictions, batch.sample_weight)

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        return functools.reduce(ops.add, self._unreduced(batch, predictions, 2))

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        return self._unreduced(batch, predictions, 1)

    def _of_examples(self) -> keras.Loss:
        if self._is_overridden:
            raise NotPerExample("`compute_loss` is overridden, and gives one number for the batch")
        if self._compiled is None:
            raise NotPerExample("`compile` was given no `loss`")
        return self._compiled

    def _unreduced(self, batch: Batch, predictions: Tree, axes: int) -> list[Tensor]:
        compiled, scores = self._of_examples(), []

        def record(loss: keras.Loss, weight: float | None, *arguments: Tree) -> Tensor:
            values = ops.cast(unreduced(loss, *arguments, axes=axes), compiled.dtype)
            scores.append(-values if weight is None else -ops.multiply(values, weight))
            return values

        # Keras matches outputs, labels and weights as ever; only each reduction is replaced.
        with compat.replacing_losses(compiled, record):
            compiled(batch.y, predictions, batch.sample_weight)
        return scores


def unreduced(
    loss: keras.Loss, y_true: Tree, y_pred: Tree, sample_weight: Tensor, *, axes: int = 1
) -> Tensor:
    """A value for each example, whose mean is `loss(y_true, y_pred, sample_weight)`.

    With two `axes`, it is not yet summed over the example's positions.
    """
    if type(loss).__call__ is not keras.Loss.__call__:
        raise NotPerExample(f"the loss {loss.name!r} overrides `__call__`")
    call, raw = loss.call, []

    def record(*args: Tree) -> Tensor:
        raw.append(ops.convert_to_tensor(call(*args)))
        return raw[0]

    def reduced(reduction: str | None, call: object) -> Tensor:
        with overriding(loss, reduction=reduction, call=call):
            return loss(y_true, y_pred, sample_weight)

    values = reduced(None, record)
    if ops.ndim(raw[0]) == 0:
        raise NotPerExample(f"the loss {loss.name!r} gives one number for the whole batch")
    # Every reduction is the sum times a factor, set by the shape, the masks and the weights.
    # Reducing ones finds that factor, whatever the candidate's own values are.
    ones = ops.ones_like(raw[0])
    set_keras_mask(ones, get_keras_mask(raw[0]))
    factor = ops.divide_no_nan(
        ops.sum(reduced(loss.reduction, lambda *_: ones)), reduced("sum", lambda *_: ones)
    )
    sums = ops.sum(values, axis=tuple(range(axes, ops.ndim(values))))
    return sums * (factor * ops.cast(ops.shape(sums)[0], sums.dtype))
