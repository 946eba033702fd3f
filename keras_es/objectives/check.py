"""Checks an objective on numbers, not on trust."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends.sameness import give_same_results
from keras_es.core import Batch, Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.core.trees import to_tensors
from keras_es.graph.records import Reach
from keras_es.graph.trials import same_rows, stays_within
from keras_es.objectives import NotPerExample, Objective
from keras_es.objectives.function_scorer import BroadcastError
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.scorers import FitnessObjective

_SIZE = 16
_ROUNDING = 1e-6
# With more outputs than this for each example, as a language model has, fewer examples are tried.
_MANY_OUTPUTS, _SMALL_SIZE = 2**16, 4
_Score = Callable[[Batch, Tree], Tensor]


class _Samples(NamedTuple):
    labels: Tree
    weights: Tree
    near: Tree  # predictions that are the real ones, or keep some of them
    far: Tree


class ObjectiveCheck:
    """Tries an objective on a few of a batch's examples, with two sets of predictions.

    The real predictions alone will not do: a new network's may all be equal, which would hide a
    coupling. A function in `keras.ops` gets made-up ones. One in NumPy may raise on those, so it
    gets only what the network can put out.
    """

    def __init__(
        self, batch: Batch, predictions: Tree, predict_perturbed: Callable[[], Tree] | None = None
    ) -> None:
        """Without `predict_perturbed`, NumPy gets the real predictions in another order."""
        leaves = keras.tree.flatten([batch.y, batch.sample_weight, predictions])
        self._has_rows = all(v is None or v.shape[:1] == (batch.size,) for v in leaves)
        if not self._has_rows:
            return
        outputs = sum(math.prod(p.shape[1:]) for p in keras.tree.flatten(predictions))
        self._size = _SMALL_SIZE if outputs > _MANY_OUTPUTS else _SIZE
        self._given = [batch.y, batch.sample_weight, predictions]
        self._predict_perturbed = predict_perturbed
        self._batch_size = int(batch.size)

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """The examples to try. Those with a rare label come first, or a ranking could be silent."""
        order = np.random.default_rng(0).permutation(self._batch_size)
        labels = [
            ops.convert_to_numpy(y) for y in keras.tree.flatten(self._given[0]) if y is not None
        ]
        if labels:
            by_example = labels[0].reshape(self._batch_size, -1)
            _, firsts = np.unique(by_example[order, :1].ravel(), return_index=True)
            order = np.r_[order[np.sort(firsts)], np.delete(order, firsts)]
        return np.resize(order, self._size)

    def _pick_rows(self, tree: Tree) -> Tree:
        return _map(lambda value: ops.convert_to_numpy(value)[self._rows], tree)

    @functools.cached_property
    def _made_up(self) -> _Samples:
        rng = np.random.default_rng(0)
        labels, weights, predictions = self._pick_rows(self._given)
        near = _map(lambda p: _scramble(p, 0.8, rng), predictions)
        far = _map(lambda p: _scramble(p, 0.0, rng), predictions)
        return _Samples(labels, weights, near, far)

    @functools.cached_property
    def _possible(self) -> _Samples:
        labels, weights, predictions = self._pick_rows(self._given)
        if self._predict_perturbed:
            far = self._pick_rows(self._predict_perturbed())
        else:
            far = _map(lambda p: np.roll(p, 1, 0), predictions)
        return _Samples(labels, weights, predictions, far)

    def _samples_for(self, objective: Objective) -> _Samples:
        return self._possible if objective.calls_host else self._made_up

    def check_per_example(self, objective: Objective) -> None:
        """Raise `NotPerExample` unless each example's score depends on its own prediction alone."""
        if not self._has_rows:
            raise NotPerExample("the network's outputs do not have one row for each example")
        try:
            with _uncounted(objective):
                for samples in self._vary_labels(objective):
                    self._check_independence(objective, samples)
        except NotPerExample:
            raise
        except Exception as error:  # it has worked on the real batch
            reason = f"it fails on {self._size} of the batch's examples with other predictions"
            raise NotPerExample(f"{reason} ({error})") from error

    def tokens(self, objective: Objective) -> int | None:
        """How many an example has, if each has a score that depends on its own prediction alone."""
        if not self._has_rows or objective.calls_host:  # NumPy gives one value for an example
            return None
        samples = self._made_up
        if keras.tree.is_nested(samples.near) or samples.near.ndim < 3:
            return None
        length = samples.near.shape[1]

        def scores(positions: np.ndarray) -> np.ndarray:
            chosen = positions.reshape(-1, *[1] * (samples.near.ndim - 2))
            mixed = np.where(chosen, samples.far, samples.near)
            values = _run(objective.per_token, samples, mixed)
            if values.shape != (self._size, length):
                raise NotPerExample
            return values

        try:
            return length if length > 2 and stays_within(Reach.OWN, scores, length) else None
        except Exception:  # whatever it is, the examples can still be credited
            return None

    def _vary_labels(self, objective: Objective) -> Iterator[_Samples]:
        """The samples; then with other labels, since a ranking is silent on a batch of one class.

        A function in NumPy gets made-up labels only if it has been silent.
        """
        samples = self._samples_for(objective)
        yield samples
        if objective.calls_host:
            values = [_run(objective.per_example, samples, p) for p in (samples.near, samples.far)]
            if len(np.unique(values)) > 1:
                return
        flipped = _flip_labels(samples, self._size)
        try:
            _run(objective.per_example, flipped, flipped.near)
        except Exception:  # it may refuse labels that are made up
            return
        yield flipped

    def _check_independence(self, objective: Objective, samples: _Samples) -> None:
        near = _run(objective.per_example, samples, samples.near)
        if near.shape != (self._size,):
            raise NotPerExample("it does not give one value for each example")
        for changed in _subsets(self._size):
            mixed = _blend(changed, samples.far, samples.near)
            if objective.calls_host:
                is_same = _keeps_values(objective, samples, mixed, ~changed)
            else:
                is_same = same_rows(near, _run(objective.per_example, samples, mixed), ~changed)
            if not is_same:
                raise NotPerExample("an example's value changes with the others' predictions")
        if objective.calls_host:  # its total is the mean of those values by construction
            return
        far = _run(objective.per_example, samples, samples.far)
        # The difference leaves out the regularisers.
        totals = [_run(objective.total, samples, p) for p in (samples.near, samples.far)]
        error = abs(totals[0] - totals[1] - np.mean(near - far))
        if error > 1e-3 * (np.abs(totals).sum() + np.abs([near, far]).mean()):
            raise NotPerExample("the batch's value is not the mean of its examples' values")

    def check_pairing(self, objective: Objective) -> None:
        """Refuse a fitness in which (N, 1) and (N,) broadcast, even if it then takes a mean.

        Such a score ignores which prediction goes with which label, until the labels are reshaped.
        """
        if not self._has_rows:
            return
        y = self._given[0]
        if y is None or keras.tree.is_nested(y) or math.prod(y.shape[1:]) != 1:
            return
        samples = self._samples_for(objective)
        if not objective.calls_host:
            samples = _flip_labels(samples, self._size)
        y = samples.labels
        reshaped = samples._replace(labels=y[:, None] if y.ndim == 1 else y.ravel())
        with _uncounted(objective):
            if self._minds_order(objective, samples) is not False:
                return
            if self._minds_order(objective, reshaped):
                raise BroadcastError(f"Received: labels of shape {('N', *y.shape[1:])}")

    def _minds_order(self, objective: Objective, samples: _Samples) -> bool | None:
        """None where the objective fails, as it may on labels or a batch of another shape."""

        def total(shift: int) -> np.ndarray:
            return _run(objective.total, samples, _map(lambda p: np.roll(p, shift, 0), samples.far))

        try:
            plain = total(0)
            return not all(np.isclose(total(s), plain, 1e-5, 1e-7) for s in range(1, self._size))
        except BroadcastError:
            return False
        except Exception:
            return None


def _run(score: _Score, samples: _Samples, predictions: Tree) -> np.ndarray:
    y, weights, predictions = to_tensors([samples.labels, samples.weights, predictions])
    with Scope():
        return ops.convert_to_numpy(score(Batch(None, y, weights), predictions))


def _keeps_values(objective: Objective, samples: _Samples, mixed: Tree, kept: np.ndarray) -> bool:
    """Whether a NumPy fitness, which may be random, gives the `kept` rows the same in `mixed`."""
    assert isinstance(objective, FitnessObjective) and isinstance(objective.scorer, HostScorer)
    scorer = objective.scorer

    def solve(predictions: Tree) -> np.ndarray:
        arguments = to_tensors([samples.labels, predictions, samples.weights])
        return scorer.solve_exactly(*arguments)

    is_same = give_same_results(lambda: solve(samples.near), lambda: solve(mixed), _ROUNDING, kept)
    if not is_same:
        scorer.host.joins = False
    return is_same


def _uncounted(objective: Objective) -> compat.Context:
    """Meanwhile, solves that fail do not count in the logs."""
    host = objective.scorer.host if isinstance(objective, FitnessObjective) else None
    return compat.overriding(host, failures=0) if host else contextlib.nullcontext()


def _flip_labels(samples: _Samples, size: int) -> _Samples:
    """Every third label becomes 1 if it is 0, and otherwise 0."""
    flipped = _map(lambda v: (v == 0).astype(v.dtype), samples.labels)
    return samples._replace(labels=_blend(np.arange(size) % 3 == 0, flipped, samples.labels))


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
