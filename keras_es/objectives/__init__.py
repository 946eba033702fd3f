"""Private: a loss, a function or a metric, as a score for each example or batch."""

import functools
from collections.abc import Callable
from typing import Protocol

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import Scope, get_keras_mask, overriding, set_keras_mask
from keras_es.graph.network import PureNetwork
from keras_es.sampling import noise


class NotPerExample(Exception):
    """The objective has no score for each example. The message says why."""


class Objective(Protocol):
    """Scores predictions, higher being better. Call it inside the scope of their pass."""

    sign: float  # score = sign * what the user reads in the logs
    calls_host: bool = False  # whether each candidate's score is a call of NumPy

    @property
    def outputs(self) -> int:
        """How many of the network's have a score of their own."""
        return 1

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score, less the regularisers and `add_loss` terms."""

    def of_outputs(self, batch: Batch, predictions: Tree) -> Tensor:
        """The same without those terms; or raise `NotPerExample` if they cannot be told apart."""

    def per_token(self, batch: Batch, predictions: Tree) -> Tensor:
        """`per_example` before its sum over positions; or raise `NotPerExample`."""
        raise NotPerExample("it has no value for each token")

    def per_output(self, batch: Batch, predictions: Tree) -> list[Tensor]:
        """For each output, each example's score without those terms; or raise `NotPerExample`."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """The sum of those: a vector whose mean is the batch's score."""
        return functools.reduce(ops.add, self.per_output(batch, predictions))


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


def outputs_reached(pure: PureNetwork, objective: Objective, batch: Batch) -> list[tuple[int, ...]]:
    """For each weight, the positions in the objective's `per_output` that it can change.

    The trace tells, and not a trial: a weight behind a zero kernel changes nothing at first.
    """
    if objective.outputs == 1:
        return [(0,)] * len(pure.weights)
    weights, buffers = backend.read((pure.weights, pure.buffers))

    def scores(weights: list[Tensor]) -> list[Tensor]:
        with pure.scope(list(weights), buffers, pure.random_state(noise.key_of(0))):
            return objective.per_output(batch, pure.run(batch.x, {}))

    sources = backend.trace(scores, weights).dependencies()
    return [
        tuple(output for output, found in enumerate(sources) if index in found)
        for index in range(len(weights))
    ]


_SEPARABLE = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def is_separable(variable: keras.Variable) -> bool:
    """Whether the variable's regulariser is a sum of one term for each weight."""
    return type(variable.regularizer) in _SEPARABLE


def joint_penalty(scope: Scope, variables: list[keras.Variable]) -> Tensor | None:
    """The sum of a pass's `add_loss` terms and other regularisers; None if it has none."""
    terms = scope.losses + [
        variable.regularizer(variable.value)
        for variable in variables
        if variable.regularizer is not None and not is_separable(variable)
    ]
    return sum(ops.cast(ops.sum(term), keras.config.floatx()) for term in terms) if terms else None


def separable_slope(variable: keras.Variable, weight: Tensor, sigma: Tensor) -> Tensor:
    """(r(w + sigma) - r(w - sigma)) / (2 sigma) for each weight w, where r is its L1 and L2 term.

    That is what mirrored +-1 noise would estimate on average. Sampling it would add the noise of
    every other weight, which for a common L2 factor is far larger than the data's own signal.
    """
    if not is_separable(variable):
        return ops.zeros_like(weight)
    l1, l2 = (float(getattr(variable.regularizer, name, 0.0)) for name in ("l1", "l2"))
    return l1 * ops.clip(weight / sigma, -1.0, 1.0) + 2 * l2 * weight
