"""Checks an objective on numbers, not on trust."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.core.trees import to_tensors
from keras_es.graph.records import Reach
from keras_es.graph.trials import same_rows, stays_within
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.scorers import BroadcastError

_SIZE = 16
# With more outputs than this for each example, as a language model has, fewer examples are tried.
_MANY_OUTPUTS, _SMALL_SIZE = 2**16, 4
_Score = Callable[[Batch, Tree], Tensor]


class _Samples(NamedTuple):
    labels: list[Tree]
    weights: Tree
    near: Tree  # predictions that keep some of the real ones
    far: Tree


class ObjectiveCheck:
    """A few of a batch's labels, and made-up predictions in the shape of the network's.

    The real predictions will not do: a new network's may all be equal, which would hide a coupling.
    """

    def __init__(self, batch: Batch, predictions: Tree) -> None:
        leaves = keras.tree.flatten([batch.y, batch.sample_weight, predictions])
        self._has_rows = all(v is None or v.shape[:1] == (batch.size,) for v in leaves)
        if not self._has_rows:
            return
        outputs = sum(math.prod(p.shape[1:]) for p in keras.tree.flatten(predictions))
        self._size = _SMALL_SIZE if outputs > _MANY_OUTPUTS else _SIZE
        self._given = batch._replace(x=None), predictions, int(batch.size)

    @functools.cached_property
    def _made(self) -> _Samples:
        (batch, predictions, size), rng = self._given, np.random.default_rng(0)
        rows = np.resize(rng.permutation(size), self._size)
        y, weights, predictions = _map(
            lambda v: ops.convert_to_numpy(v)[rows], [batch.y, batch.sample_weight, predictions]
        )
        near = _map(lambda p: _scramble(p, 0.8, rng), predictions)
        far = _map(lambda p: _scramble(p, 0.0, rng), predictions)
        # A ranking score is silent on a batch of one class, so other labels are tried as well.
        flipped = _map(lambda v: (v == 0).astype(v.dtype), y)
        return _Samples([y, _blend(np.arange(self._size) % 3 == 0, flipped, y)], weights, near, far)

    def check_per_example(self, objective: Objective) -> None:
        """Raise `NotPerExample` unless each example's score depends on its own prediction alone."""
        if not self._has_rows:
            raise NotPerExample("the network's outputs do not have one row for each example")
        try:
            self._check_independence(objective)
        except NotPerExample:
            raise
        except Exception as error:  # it has worked on the real batch
            raise NotPerExample(f"it fails on a batch of another size ({error})") from error

    def tokens(self, objective: Objective) -> int | None:
        """How many an example has, if each has a score that depends on its own prediction alone."""
        if not self._has_rows or keras.tree.is_nested(self._made.near) or self._made.near.ndim < 3:
            return None
        length = self._made.near.shape[1]

        def scores(positions: np.ndarray) -> np.ndarray:
            chosen = positions.reshape(-1, *[1] * (self._made.near.ndim - 2))
            mixed = np.where(chosen, self._made.far, self._made.near)
            values = self._run(objective.per_token, self._made.labels[0], mixed)
            if values.shape != (self._size, length):
                raise NotPerExample
            return values

        try:
            return length if length > 2 and stays_within(Reach.OWN, scores, length) else None
        except Exception:  # whatever it is, the examples can still be credited
            return None

    def _check_independence(self, objective: Objective) -> None:
        for y in self._made.labels[: 1 + self._takes(objective, self._made.labels[1])]:
            near, far = (
                self._run(objective.per_example, y, p) for p in (self._made.near, self._made.far)
            )
            if near.shape != (self._size,):
                raise NotPerExample("it does not give one value for each example")
            for changed in _subsets(self._size):
                mixed = self._run(
                    objective.per_example, y, _blend(changed, self._made.far, self._made.near)
                )
                if not same_rows(near, mixed, ~changed):
                    raise NotPerExample("an example's value changes with the others' predictions")
            # The difference leaves out the regularisers.
            totals = [self._run(objective.total, y, p) for p in (self._made.near, self._made.far)]
            error = abs(totals[0] - totals[1] - np.mean(near - far))
            if error > 1e-3 * (np.abs(totals).sum() + np.abs([near, far]).mean()):
                raise NotPerExample("the batch's value is not the mean of its examples' values")

    def _takes(self, objective: Objective, y: Tree) -> bool:
        """A solver may refuse labels that are made up."""
        with contextlib.suppress(Exception):
            self._run(objective.per_example, y, self._made.near)
            return True
        return False

    def check_pairing(self, objective: Objective) -> None:
        """Refuse a fitness in which (N, 1) and (N,) broadcast, even if it then takes a mean.

        Such a score ignores which prediction goes with which label, until the labels are reshaped.
        """
        if not self._has_rows:
            return
        y = self._made.labels[1]
        if not isinstance(y, np.ndarray) or y.size != self._size:
            return
        if self._minds_order(objective, y) is not False:
            return
        if self._minds_order(objective, y[:, None] if y.ndim == 1 else y.ravel()):
            raise BroadcastError(f"Received: labels of shape {('N', *y.shape[1:])}")

    def _minds_order(self, objective: Objective, y: np.ndarray) -> bool | None:
        """None where the objective fails, as it may on labels or a batch of another shape."""

        def total(shift: int) -> np.ndarray:
            return self._run(
                objective.total, y, _map(lambda p: np.roll(p, shift, 0), self._made.far)
            )

        try:
            plain = total(0)
            return not all(np.isclose(total(s), plain, 1e-5, 1e-7) for s in range(1, self._size))
        except BroadcastError:
            return False
        except Exception:
            return None

    def _run(self, score: _Score, y: Tree, predictions: Tree) -> np.ndarray:
        y, weights, predictions = to_tensors([y, self._made.weights, predictions])
        with Scope():
            return ops.convert_to_numpy(score(Batch(None, y, weights), predictions))


def _scramble(values: np.ndarray, most_kept: float, rng: np.random.Generator) -> np.ndarray:
    if not keras.backend.is_float_dtype(values.dtype):
        return rng.integers(0, 2, values.shape).astype(values.dtype)
    kept = rng.uniform(0, most_kept, values.shape)  # probabilities stay in (0, 1)
    mixed = kept * np.nan_to_num(values) + (1 - kept) * rng.uniform(size=values.shape)
    return mixed.astype(values.dtype)


def _subsets(size: int) -> Iterator[np.ndarray]:
    """Masks such that, for any two examples, some mask has the first and not the second."""
    for bit in range((size - 1).bit_length()):
        chosen = (np.arange(size) >> bit) % 2 == 1
        yield from (chosen, ~chosen)


def _map(function: Callable[..., np.ndarray], *trees: Tree) -> Tree:
    return keras.tree.map_structure(lambda *v: None if v[0] is None else function(*v), *trees)


def _blend(rows: np.ndarray, chosen: Tree, others: Tree) -> Tree:
    def blended(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(rows.reshape((-1,) + (1,) * (a.ndim - 1)), a, b)

    return _map(blended, chosen, others)
