"""Scores a whole data set: for validation, and for a callback that scores the training data."""

import collections
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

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

_BATCH = "_fitness_arguments"


def accumulates(scorer: Scorer, check: ObjectiveCheck | None) -> bool:
    """Whether the score of a set is known to follow from those of its batches."""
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


class GatheringTestFunction:
    """Keras's test function, for a step that logs the fitness's arguments in place of its value.

    A fitness that turns out to be a mean over examples is scored as the batches come.
    """

    function: Callable[..., Any]

    def __init__(self, scorer: FunctionScorer) -> None:
        self._scorer = scorer
        self.reset(one_batch=False)

    def reset(self, one_batch: bool) -> None:
        self._one_batch = one_batch
        self._batches: list[Tree] = []
        self._tally = self._scorer.tally.restart()

    def arguments(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> dict[str, Tree]:
        """What the compiled step adds to its logs. Masks would not leave it by themselves."""
        masks = [get_keras_mask(output) for output in keras.tree.flatten(y_pred)]
        return {_BATCH: (y_true, y_pred, sample_weight, masks)}

    def __call__(self, *args: Any) -> Any:
        result = self.function(*args)
        logs = result[0] if isinstance(result, tuple) else result  # JAX adds its state
        batch = logs.pop(_BATCH)
        if self._one_batch or self._accumulates(*batch[:3]):
            while self._batches:  # those that could not tell
                self._count(self._batches.pop(0))
            self._count(batch)
            logs["fitness"] = float(self._tally.mean)
        else:
            self._batches.append(batch)
            del logs["fitness"]
        return result

    def finish(self) -> None:
        """Score what has been gathered, and leave the outcome in the scorer."""
        batches, self._batches = self._batches, []
        if len(batches) > 1 and _can_join(batches):
            batches = [keras.tree.map_structure(_joined, *batches)]
        for batch in batches:
            self._count(batch)
        if len(batches) > 1:
            warnings.warn(
                "The fitness scores a whole batch, but the batches differ in more than their "
                "number of rows and cannot be joined. So `fitness` is their mean, which depends "
                "on the batch size. Pad all batches to one shape.",
                stacklevel=2,
            )
        self._scorer.hold(self._tally)

    def _accumulates(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> bool:
        check = None
        if self._scorer.accumulates is None and _can_show_coupling(self._scorer, y_pred):
            check = ObjectiveCheck(Batch(y_pred, y_true, sample_weight), y_pred)
        return accumulates(self._scorer, check)

    def _count(self, batch: Tree) -> None:
        self._tally = self._scorer.count(self._tally, *_masked(*batch))


def _can_show_coupling(scorer: Scorer, y_pred: Tree) -> bool:
    """A fitness in NumPy is tried on these predictions in another order, so they must differ."""
    outputs = keras.tree.flatten(y_pred)
    return not scorer.host or any(ops.any(output != output[:1]) for output in outputs)


def _masked(y_true: Tree, y_pred: Tree, sample_weight: Tree, masks: list[Tensor]) -> Tree:
    for output, mask in zip(keras.tree.flatten(y_pred), masks, strict=True):
        set_keras_mask(output, mask)
    return y_true, y_pred, sample_weight


def _can_join(batches: list[Tree]) -> bool:
    shapes = [[tuple(v.shape) for v in keras.tree.flatten(b) if v is not None] for b in batches]
    return all(shapes[0]) and len({tuple(shape[1:] for shape in row) for row in shapes}) == 1


def _joined(*parts: Tensor | None) -> Tensor | None:
    return None if parts[0] is None else ops.concatenate(parts)


_MOST_KEPT = 100
_DATA = ("x", "y", "sample_weight")


class TrainingData:
    """A generator gives each batch once, so the latest of its batches are kept as they pass.

    Attributes:
        arguments: Those for Keras's `fit`.
    """

    def __init__(self, given: dict[str, Any]) -> None:
        self._steps = max(given.get("steps_per_epoch") or 0, 0) or None  # -1 is "all" too
        self._kept: collections.deque[Tree] = collections.deque(maxlen=0)
        self.arguments, data = dict(given), tuple(map(given.get, _DATA))
        self._are_arrays = can_convert_arrays(data)
        if (
            self._are_arrays
            and given.get("validation_split")
            and given.get("validation_data") is None
        ):
            data, self.arguments["validation_data"] = train_validation_split(
                data, given["validation_split"]
            )
        self._given = dict(zip(_DATA, data, strict=True)) | {"batch_size": given.get("batch_size")}
        if self._are_arrays:
            options = {name: given.get(name) for name in ("steps_per_epoch", "class_weight")}
            adapter = get_data_adapter(**self._given, **options, shuffle=given.get("shuffle", True))
            self.arguments |= dict.fromkeys(_DATA) | {"x": without_autotuning(adapter)}
        elif isinstance(data[0], types.GeneratorType):
            self.arguments["x"] = self._keeping(data[0])

    def keep(self) -> None:
        """Call this before the first batch is read. Without it, none is kept."""
        self._kept = collections.deque(maxlen=min(self._steps or _MOST_KEPT, _MOST_KEPT))

    def for_evaluate(self) -> dict[str, Any]:
        given, steps = self._given, None if self._are_arrays else self._steps
        if kept := list(self._kept):
            given, steps = given | {"x": (batch for batch in kept)}, len(kept)
        if (class_weight := self.arguments.get("class_weight")) is None:
            return given | {"steps": steps}
        return {"x": get_data_adapter(**given, class_weight=class_weight), "steps": steps}

    def _keeping(self, batches: Iterator[Tree]) -> Iterator[Tree]:
        for batch in batches:
            self._kept.append(batch)
            yield batch
