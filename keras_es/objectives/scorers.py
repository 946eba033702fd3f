"""What each kind of fitness becomes: a scorer of predictions, and a metric for the logs."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import metrics, ops

from keras_es.backends import backend
from keras_es.backends.host import Host, attempt
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import MetricsList, Scope, get_keras_mask, is_binary_or_sparse_categorical
from keras_es.fitness import BlackBox, Gym, Minimize, NumPy
from keras_es.objectives import NotPerExample, Objective, unreduced

_NAME = "The fitness"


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
        self.calls_host = scorer.host is not None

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
        result = attempt(_NAME, advice, _scored, self.fn, self.takes_weights, arguments)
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


class HostScorer(FunctionScorer):
    """A trace must know the result's shape, so a single number is repeated for each row."""

    host: Host

    def __init__(self, settings: NumPy, sign: float) -> None:
        super().__init__(settings.fn, sign)
        self.settings, self._latest = settings, _Latest()
        self.host = Host(_NAME, functools.partial(_scored, self.fn, self.takes_weights), self._rows)

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        self._latest.arguments = []  # only a real call tells `whole_batch`
        values = super().per_example(y_true, y_pred, sample_weight)
        if self.whole_batch:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def probed(self, batch: Batch, predictions: Tree, probes: Tree) -> tuple[Tensor, ...]:
        """The examples' values under the predictions and then each probe, their logs and weights.

        In the logs, a solve that fails without noise has the worst value of its probes.
        """
        stacks = keras.tree.map_structure(
            lambda own, rest: ops.concatenate([own[None], rest]), predictions, probes
        )
        values = self._of_copies(batch.y, stacks, batch.sample_weight)
        solved = ops.where(ops.isnan(values), np.inf, values * self.sign)
        worst = ops.min(solved, 0)
        worst = ops.where(worst < np.inf, worst, ops.min(worst))
        own = ops.where(
            ops.logical_and(ops.isnan(values[0]), worst < np.inf), worst * self.sign, values[0]
        )
        self._latest.keep((batch.y, predictions, batch.sample_weight), own)
        return values, own, self._weigh(ops.ones_like(own), predictions, batch.sample_weight)[0]

    def _values(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        if not self._latest.has(arguments := (y_true, y_pred, sample_weight)):
            stacks = keras.tree.map_structure(lambda p: ops.expand_dims(p, 0), y_pred)
            self._latest.keep(arguments, self._of_copies(y_true, stacks, sample_weight)[0])
        return self._latest.values

    def _of_copies(self, y_true: Tree, stacks: Tree, sample_weight: Tree) -> Tensor:
        count = keras.tree.flatten(stacks)[0].shape[0]
        stacks, *rest = keras.tree.map_structure(self._standard, (stacks, y_true, sample_weight))
        rest = keras.tree.map_structure(lambda v: v if v is None else ops.stack([v] * count), rest)
        return self.host((stacks, *rest), (), self.dtype)

    def _rows(self, result: Any, arguments: Tree) -> np.ndarray:
        values = self._checked(functools.partial(np.asarray, dtype=self.dtype), result, *arguments)
        if values.ndim == 0:
            return np.full(len(keras.tree.flatten(arguments)[0]), values)
        return values.reshape(len(values), -1).mean(1)


class _Latest:
    """The step and its logs ask for the values of the same tensors, which are solved once."""

    def __init__(self) -> None:
        self.arguments: list[Tensor] = []

    def keep(self, arguments: Tree, values: Tensor) -> None:
        self.arguments, self.values = keras.tree.flatten(arguments), values
        self._trace = backend.current_trace()

    def has(self, arguments: Tree) -> bool:
        given = keras.tree.flatten(arguments)
        is_fixed = all(x is None or ops.is_tensor(x) for x in given)
        is_same = list(map(id, given)) == list(map(id, self.arguments))
        return is_fixed and is_same and self._trace == backend.current_trace()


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


def resolve(fitness: Any, sign: float = 1.0, name: str = "fitness") -> Scorer:
    if isinstance(fitness, Minimize):
        return resolve(fitness.fitness, -sign, name)
    if isinstance(fitness, BlackBox | Gym):
        # It logs the simulator's returns, which reach it in the place of predictions.
        scorer = FunctionScorer(lambda _, returns: returns, sign, accumulates=True)
        scorer.simulator = fitness
        return scorer
    if isinstance(fitness, NumPy):
        return HostScorer(fitness, sign)
    score = _look_up(fitness) if isinstance(fitness, str) else fitness
    if not callable(score) or isinstance(score, type):
        raise TypeError(
            f"`{name}` must be a function `(y_true, y_pred)`, an instance of a Keras metric or its "
            f"name, or a wrapper from `keras_es.fitness`. Received: {name}={fitness!r}"
        )
    if sign > 0 and _is_error(score):
        raise ValueError(
            f"A {name} is maximised, but this measures an error. Wrap it in "
            "`keras_es.fitness.Minimize`, or pass it to `compile` as the loss. "
            f"Received: {name}={fitness!r}"
        )
    if isinstance(score, keras.Loss):
        return FunctionScorer(functools.partial(_loss_values, score), sign)
    if _is_plain_mean(score):
        return FunctionScorer(functools.partial(compat.call_wrapped, score), sign, accumulates=True)
    if isinstance(score, keras.Metric):
        return MetricScorer(score, sign)
    return FunctionScorer(score, sign, accumulates=score is _accuracy or None)


def _look_up(name: str) -> Any:
    if name.lower() in ("accuracy", "acc"):
        return _accuracy
    for module in (keras.metrics, keras.losses):
        for spelling in (name, name.lower()):
            with contextlib.suppress(ValueError):
                return module.get(spelling)
    raise ValueError(
        "Unknown `fitness`. Use the name of a Keras metric, such as 'accuracy', 'auc' or "
        f"'f1_score', or pass a function. Received: fitness={name!r}"
    )


def _is_error(score: Any) -> bool:
    counts = metrics.FalsePositives | metrics.FalseNegatives
    return compat.measures_error(score) or isinstance(score, keras.Loss | counts)


def _is_plain_mean(score: Any) -> bool:
    """Whether this is a metric that only averages a function over the examples."""
    wrapper = metrics.MeanMetricWrapper
    return isinstance(score, wrapper) and all(
        getattr(type(score), name) is getattr(wrapper, name) for name in ("update_state", "result")
    )


def _loss_values(loss: keras.Loss, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
    try:
        return unreduced(loss, y_true, y_pred, sample_weight)
    except NotPerExample:
        return loss(y_true, y_pred, sample_weight)


def _accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The kind of accuracy that `compile` would choose for these shapes."""
    if keras.tree.is_nested(y_pred):
        raise ValueError("accuracy scores one output. Pass a function that picks one as `fitness`")
    binary, sparse = is_binary_or_sparse_categorical(y_true, y_pred)
    if binary or len(y_pred.shape) == 1:
        return metrics.binary_accuracy(y_true, y_pred)
    kind = metrics.sparse_categorical_accuracy if sparse else metrics.categorical_accuracy
    return kind(y_true, y_pred)
