"""What an evaluator asks of an objective, and the check that one is per-example."""

from typing import Protocol

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Batch, Tensor, Tree
from keras_es.taps.passes import Scope
from keras_es.taps.survey import same_rows, subsets

_PROBE_SIZE = 16


class NotPerExample(ValueError):
    """The objective has no score for each example. The message says why."""


class Objective(Protocol):
    """Scores predictions, higher being better. Call it inside the scope of their pass."""

    sign: float  # score = sign * what the user reads in the logs

    def total(self, batch: Batch, predictions: Tree) -> Tensor:
        """The batch's score, less the regularisers and `add_loss` terms."""

    def per_example(self, batch: Batch, predictions: Tree) -> Tensor:
        """A vector whose mean is the score without those terms, or raise `NotPerExample`."""


def check_per_example(objective: Objective, batch: Batch, predictions: Tree) -> None:
    """Raise `NotPerExample` unless, on numbers, each score depends on its own prediction alone.

    The predictions are scrambled first, since a new network's may all be equal and hide a coupling.
    """
    if any(p.shape[:1] != (batch.size,) for p in keras.tree.flatten(predictions)):
        raise NotPerExample("the network's outputs do not have one row for each example")
    rng = np.random.default_rng(0)
    rows = np.resize(rng.permutation(batch.size), _PROBE_SIZE)

    def pick(tree: Tree) -> Tree:
        return keras.tree.map_structure(
            lambda v: None if v is None else ops.convert_to_numpy(v)[rows], tree
        )

    def scramble(values: np.ndarray) -> np.ndarray:
        if not keras.backend.is_float_dtype(values.dtype):
            return rng.integers(0, 2, values.shape).astype(values.dtype)
        # Probabilities stay probabilities.
        share = rng.uniform(0.2, 0.8, values.shape)
        mixed = share * np.nan_to_num(values) + (1 - share) * rng.uniform(size=values.shape)
        return mixed.astype(values.dtype)

    def score(y: Tree, predictions: Tree) -> Tensor:
        tensors = as_tensors((y, pick(batch.sample_weight), predictions))
        with Scope(lambda variable: None):
            return objective.per_example(Batch(None, *tensors[:2]), tensors[2])

    first, second = (keras.tree.map_structure(scramble, pick(predictions)) for _ in range(2))
    labels = pick(batch.y)
    # A ranking loss is silent on a batch of one class, so try other labels as well.
    for y in (labels, _blend(np.arange(_PROBE_SIZE) % 3 == 0, _flip(labels), labels)):
        plain = score(y, first)
        if tuple(plain.shape) != (_PROBE_SIZE,):
            raise NotPerExample("it does not give one value for each example")
        for changed in subsets(_PROBE_SIZE):
            if not same_rows(plain, score(y, _blend(changed, second, first)), ~changed):
                raise NotPerExample("an example's value changes with the others' predictions")


def as_tensors(tree: Tree) -> Tree:
    return keras.tree.map_structure(lambda v: v if v is None else ops.convert_to_tensor(v), tree)


def _flip(labels: Tree) -> Tree:
    return keras.tree.map_structure(lambda y: y if y is None else (y == 0).astype(y.dtype), labels)


def _blend(rows: np.ndarray, chosen: Tree, others: Tree) -> Tree:
    return keras.tree.map_structure(
        lambda a, b: None if a is None else np.where(rows, a.T, b.T).T, chosen, others
    )
