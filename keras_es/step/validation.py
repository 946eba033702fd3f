"""Scores a whole data set: for validation, and for a callback that scores the training data."""

import collections
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_es.core import Batch, Tensor, Tree
from keras_es.core.compat import (
    can_convert_arrays,
    get_data_adapter,
    get_keras_mask,
    set_keras_mask,
    train_validation_split,
    without_autotuning,
)
from keras_es.objectives import NotPerExample
from keras_es.objectives.check import ObjectiveCheck
from keras_es.objectives.function_scorer import BroadcastError, FunctionScorer, Scorer
from keras_es.objectives.scorers import FitnessObjective
from keras_es.sources import Request

_ARGUMENTS_KEY = "_fitness_arguments"  # in a test step's logs
_MOST_KEPT_BATCHES = 100


def scores_batch_by_batch(scorer: Scorer, check: ObjectiveCheck | None) -> bool:
    """Whether the score of a set is known to follow from those of its batches.

    If that is still open and there is a `check`, it is found out, and left in the scorer.
    """
    if scorer.accumulates is None and check is not None:
        try:
            with warnings.catch_warnings(action="ignore"):  # they would be about made-up data
                check.check_per_example(FitnessObjective(scorer))
            scorer.accumulates = True
        except NotPerExample as reason:
            if isinstance(reason.__cause__, BroadcastError):  # a whole set's square may not fit
                raise reason.__cause__ from None
            scorer.accumulates = False
    return bool(scorer.accumulates)


class _FitnessArguments(NamedTuple):
    """What the fitness needs to score one batch."""

    y_true: Tree
    y_pred: Tree
    sample_weight: Tree
    masks: list[Tensor | None]  # one for each output; they would not leave a step by themselves


class LoggedScore(NamedTuple):
    """The fitness or the score of a limit, as the logs have it."""

    name: str
    scorer: Any  # a `FunctionScorer`, wherever predictions are gathered for it
    sign: float = 1.0  # the scorer's result, times this, is what the logs show


def choose_gathering(
    request: Request, check: ObjectiveCheck | None
) -> "GatheringTestFunction | None":
    """The test function that gathers predictions, if the fitness or a limit needs one."""
    scores = [LoggedScore(each.name, each.scorer, each.settings.sign) for each in request.limits]
    if request.scorer is not None:
        scores.append(LoggedScore("fitness", request.scorer))
    gathered = [score for score in scores if not scores_batch_by_batch(score.scorer, check)]
    return GatheringTestFunction(gathered) if gathered else None


class GatheringTestFunction:
    """Keras's test function, for a step that logs some scores' arguments in place of their values.

    Attributes:
        names: The keys of those scores in the logs.
    """

    function: Callable[..., Any]  # Keras's own, which this one calls

    def __init__(self, scores: list[LoggedScore]) -> None:
        self._scores = scores
        self.names = [score.name for score in scores]
        self.reset(one_batch=False)

    def reset(self, one_batch: bool) -> None:
        """Start an evaluation, of one batch or of a whole set."""
        self._gatherers = [_Gatherer(score, one_batch) for score in self._scores]

    def log_arguments(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> dict[str, Tree]:
        """What the compiled step adds to its logs: the fields of `_FitnessArguments`."""
        masks = [get_keras_mask(output) for output in keras.tree.flatten(y_pred)]
        return {_ARGUMENTS_KEY: (y_true, y_pred, sample_weight, masks)}

    def __call__(self, *args: Any) -> Any:
        result = self.function(*args)
        logs = result[0] if isinstance(result, tuple) else result  # JAX adds its state
        batch = _FitnessArguments(*logs.pop(_ARGUMENTS_KEY))
        for name, gatherer in zip(self.names, self._gatherers, strict=True):
            value = gatherer.add(batch)
            if value is None:
                del logs[name]
            else:
                logs[name] = value
        return result

    def finish(self) -> None:
        """Score what has been gathered, and leave the outcomes in the scorers."""
        for gatherer in self._gatherers:
            gatherer.finish()


class _Gatherer:
    """Joins the batches of one evaluation, and scores them at the end.

    But a score that turns out to be a mean over examples is taken as they come.
    """

    def __init__(self, score: LoggedScore, is_one_batch: bool) -> None:
        self._key = score.name
        self._scorer: FunctionScorer = score.scorer
        self._sign = score.sign
        self._is_one_batch = is_one_batch
        self._waiting: list[_FitnessArguments] = []
        self._tally = self._scorer.tally.restart()

    def add(self, batch: _FitnessArguments) -> float | None:
        """Returns the score so far, or None if that must wait for the whole set."""
        can_score = self._is_one_batch or self._scores_batch_by_batch(batch)
        self._waiting.append(batch)
        if not can_score:
            return None
        while self._waiting:  # also the earlier batches, which could not tell
            self._score(self._waiting.pop(0))
        return self._sign * float(self._tally.mean)

    def finish(self) -> None:
        """Score what has been gathered, and leave the outcome in the scorer."""
        batches = self._waiting
        self._waiting = []
        if len(batches) > 1 and _can_join(batches):
            batches = [keras.tree.map_structure(_concatenate, *batches)]
        for batch in batches:
            self._score(batch)
        if len(batches) > 1:
            warnings.warn(
                "The fitness scores a whole batch, but the batches differ in more than their "
                f"number of rows and cannot be joined. So `{self._key}` is their mean, which "
                "depends on the batch size. Pad all batches to one shape.",
                stacklevel=2,
            )
        self._scorer.hold(self._tally)

    def _scores_batch_by_batch(self, batch: _FitnessArguments) -> bool:
        check = None
        if self._scorer.accumulates is None and _can_show_coupling(self._scorer, batch.y_pred):
            data = Batch(batch.y_pred, batch.y_true, batch.sample_weight)
            check = ObjectiveCheck(data, batch.y_pred)
        return scores_batch_by_batch(self._scorer, check)

    def _score(self, batch: _FitnessArguments) -> None:
        y_true, y_pred, sample_weight, masks = batch
        for output, mask in zip(keras.tree.flatten(y_pred), masks, strict=True):
            set_keras_mask(output, mask)
        self._tally = self._scorer.count(self._tally, y_true, y_pred, sample_weight)


def _can_show_coupling(scorer: Scorer, y_pred: Tree) -> bool:
    """Whether these predictions can show that the fitness couples examples.

    A fitness in NumPy is tried on them in another order, so they must differ.
    """
    if not scorer.host:
        return True
    return any(ops.any(output != output[:1]) for output in keras.tree.flatten(y_pred))


def _can_join(batches: list[_FitnessArguments]) -> bool:
    """Whether every tensor has an axis of rows, and the batches differ along that one alone."""
    first_shapes = _tensor_shapes(batches[0])
    if () in first_shapes:
        return False
    row_shapes = [shape[1:] for shape in first_shapes]
    for batch in batches[1:]:
        if [shape[1:] for shape in _tensor_shapes(batch)] != row_shapes:
            return False
    return True


def _tensor_shapes(tree: Tree) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape) for leaf in keras.tree.flatten(tree) if leaf is not None]


def _concatenate(*tensors: Tensor | None) -> Tensor | None:
    return None if tensors[0] is None else ops.concatenate(tensors)


class TrainingData:
    """The data of a `fit`, which a callback may score again.

    A generator gives each batch once, so the latest of its batches are kept as they pass.

    Attributes:
        arguments: Those to call Keras's `fit` with.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        """`given` has the user's arguments of `fit`."""
        self.arguments = dict(given)
        steps = given.get("steps_per_epoch")
        self._steps = steps if steps and steps > 0 else None  # -1 means all, as None does
        self._kept: collections.deque[Tree] = collections.deque(maxlen=0)

        data = (given.get("x"), given.get("y"), given.get("sample_weight"))
        self._are_arrays = can_convert_arrays(data)
        split = given.get("validation_split")
        if self._are_arrays and split and given.get("validation_data") is None:
            data, validation_data = train_validation_split(data, split)
            self.arguments["validation_data"] = validation_data
        x, y, sample_weight = data
        self._data_arguments = {
            "x": x,
            "y": y,
            "sample_weight": sample_weight,
            "batch_size": given.get("batch_size"),
        }

        if self._are_arrays:
            adapter = get_data_adapter(
                **self._data_arguments,
                steps_per_epoch=steps,
                class_weight=given.get("class_weight"),
                shuffle=given.get("shuffle", True),
            )
            self.arguments.update(x=without_autotuning(adapter), y=None, sample_weight=None)
        elif isinstance(x, types.GeneratorType):
            self.arguments["x"] = self._keep_passing(x)

    def keep(self) -> None:
        """Keep an epoch of a generator's batches. Call this before the first batch is read."""
        count = _MOST_KEPT_BATCHES
        if self._steps is not None:
            count = min(self._steps, count)
        self._kept = collections.deque(maxlen=count)

    def for_evaluate(self) -> dict[str, Any]:
        """The arguments with which `evaluate` scores as much as an epoch's logs cover."""
        data_arguments = dict(self._data_arguments)
        steps = None if self._are_arrays else self._steps
        kept = list(self._kept)
        if kept:
            data_arguments["x"] = (batch for batch in kept)
            steps = len(kept)
        class_weight = self.arguments.get("class_weight")
        if class_weight is None:
            return {**data_arguments, "steps": steps}
        return {"x": get_data_adapter(**data_arguments, class_weight=class_weight), "steps": steps}

    def _keep_passing(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        for batch in batches:
            self._kept.append(batch)
            yield batch
