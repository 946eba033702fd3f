"""Checks an objective on numbers, not on trust."""

import contextlib
import math
from collections.abc import Callable, Iterator

import keras
import numpy as np

from keras_es.backends.sameness import give_same_results
from keras_es.core import Batch, Tree, compat
from keras_es.core.trees import to_tensors
from keras_es.graph.records import Reach
from keras_es.graph.trials import same_rows, stays_within
from keras_es.objectives.base import NotPerExample, Objective
from keras_es.objectives.function_scorer import BroadcastError
from keras_es.objectives.host_scorer import HostScorer
from keras_es.objectives.samples import Sampler, Samples, mix_rows, roll_rows
from keras_es.objectives.scorers import FitnessObjective

_ROUNDING = 1e-6  # by which two calls of a NumPy fitness may differ


class ObjectiveCheck:
    """Tries an objective on a few of a batch's examples, with the predictions of `Samples`."""

    def __init__(
        self, batch: Batch, predictions: Tree, predict_perturbed: Callable[[], Tree] | None = None
    ) -> None:
        """Without `predict_perturbed`, NumPy gets the real predictions in another order."""
        leaves = keras.tree.flatten([batch.y, batch.sample_weight, predictions])
        self._has_rows = all(leaf is None or leaf.shape[:1] == (batch.size,) for leaf in leaves)
        if self._has_rows:
            self._labels = batch.y
            self._sampler = Sampler(batch, predictions, predict_perturbed)

    def check_per_example(self, objective: Objective) -> None:
        """Raise `NotPerExample` unless each example's score depends on its own prediction alone."""
        if not self._has_rows:
            raise NotPerExample("the network's outputs do not have one row for each example")
        try:
            with _not_counting_failures(objective):
                samples = self._choose_samples(objective)
                self._check_independence(objective, samples)
                relabelled = self._relabel(objective, samples)
                if relabelled is not None:
                    self._check_independence(objective, relabelled)
        except NotPerExample:
            raise
        except Exception as error:  # the objective has worked on the real batch
            size = self._sampler.size
            reason = f"it fails on {size} of the batch's examples with other predictions"
            raise NotPerExample(f"{reason} ({error})") from error

    def count_tokens(self, objective: Objective) -> int | None:
        """How many tokens an example has, if each one's score depends on its prediction alone."""
        if not self._has_rows or objective.calls_host:  # NumPy gives one value for an example
            return None
        samples = self._sampler.made_up
        if keras.tree.is_nested(samples.near) or samples.near.ndim < 3:
            return None
        tokens = samples.near.shape[1]
        if tokens <= 2:
            return None

        def score_tokens(is_changed: np.ndarray) -> np.ndarray:
            """Scores of (examples, tokens), with other predictions at the changed tokens."""
            aligned = is_changed.reshape((-1,) + (1,) * (samples.near.ndim - 2))
            mixed = np.where(aligned, samples.far, samples.near)
            scores = samples.evaluate(objective.per_token, mixed)
            if scores.shape != (self._sampler.size, tokens):
                raise NotPerExample
            return scores

        try:
            are_independent = stays_within(Reach.OWN, score_tokens, tokens)
        except Exception:  # whatever it is, each example still has a score
            return None
        return tokens if are_independent else None

    def check_pairing(self, objective: Objective) -> None:
        """Refuse a fitness in which (N, 1) and (N,) broadcast, even if it then takes a mean.

        Such a score ignores which prediction goes with which label, until the labels are reshaped.
        """
        if not self._has_rows or not _is_one_number_per_example(self._labels):
            return
        samples = self._choose_samples(objective)
        if not objective.calls_host:
            samples = self._sampler.flip_labels(samples)
        labels = samples.labels
        if labels.ndim == 1:
            reshaped = samples._replace(labels=labels[:, None])
        else:
            reshaped = samples._replace(labels=labels.ravel())
        with _not_counting_failures(objective):
            ignores_order = self._depends_on_order(objective, samples) is False
            if ignores_order and self._depends_on_order(objective, reshaped):
                raise BroadcastError(f"Received: labels of shape {('N', *labels.shape[1:])}")

    def _choose_samples(self, objective: Objective) -> Samples:
        if objective.calls_host:
            return self._sampler.possible
        return self._sampler.made_up

    def _relabel(self, objective: Objective, samples: Samples) -> Samples | None:
        """The samples with made-up labels, since a ranking is silent on a batch of one class.

        Returns None where the objective refuses such labels. A function in NumPy gets them only if
        it has been silent on the real ones.
        """
        if objective.calls_host:
            near_scores = samples.evaluate(objective.per_example, samples.near)
            far_scores = samples.evaluate(objective.per_example, samples.far)
            if len(np.unique([near_scores, far_scores])) > 1:
                return None
        relabelled = self._sampler.flip_labels(samples)
        try:
            relabelled.evaluate(objective.per_example, relabelled.near)
        except Exception:
            return None
        return relabelled

    def _check_independence(self, objective: Objective, samples: Samples) -> None:
        """Changes the predictions of some examples, and expects the others' scores to stay."""
        near_scores = samples.evaluate(objective.per_example, samples.near)
        if near_scores.shape != (self._sampler.size,):
            raise NotPerExample("it does not give one value for each example")
        for is_changed in _separating_masks(self._sampler.size):
            mixed = mix_rows(is_changed, samples.far, samples.near)
            if objective.calls_host:
                is_same = _solver_keeps_scores(objective, samples, mixed, ~is_changed)
            else:
                mixed_scores = samples.evaluate(objective.per_example, mixed)
                is_same = same_rows(near_scores, mixed_scores, ~is_changed)
            if not is_same:
                raise NotPerExample("an example's value changes with the others' predictions")
        if not objective.calls_host:  # in NumPy, the total is the examples' mean by construction
            _check_total_is_mean(objective, samples, near_scores)

    def _depends_on_order(self, objective: Objective, samples: Samples) -> bool | None:
        """Whether the batch's score changes when the predictions go with other examples' labels.

        Returns None where the objective fails, as it may on labels or a batch of another shape.
        """
        try:
            unshifted = samples.evaluate(objective.total, roll_rows(samples.far, 0))
            for shift in range(1, self._sampler.size):
                shifted = samples.evaluate(objective.total, roll_rows(samples.far, shift))
                if not np.isclose(shifted, unshifted, rtol=1e-5, atol=1e-7):
                    return True
        except BroadcastError:
            return False
        except Exception:
            return None
        return False


def _is_one_number_per_example(labels: Tree) -> bool:
    if labels is None or keras.tree.is_nested(labels):
        return False
    return math.prod(labels.shape[1:]) == 1


def _check_total_is_mean(objective: Objective, samples: Samples, near_scores: np.ndarray) -> None:
    """Compares two sets of predictions, since their difference leaves out the regularisers."""
    far_scores = samples.evaluate(objective.per_example, samples.far)
    near_total = samples.evaluate(objective.total, samples.near)
    far_total = samples.evaluate(objective.total, samples.far)
    error = abs(near_total - far_total - np.mean(near_scores - far_scores))
    magnitude = np.abs([near_total, far_total]).sum() + np.abs([near_scores, far_scores]).mean()
    if error > 1e-3 * magnitude:
        raise NotPerExample("the batch's value is not the mean of its examples' values")


def _solver_keeps_scores(
    objective: Objective, samples: Samples, mixed: Tree, is_kept: np.ndarray
) -> bool:
    """Whether a NumPy fitness, which may be random, scores the kept rows the same in `mixed`."""
    assert isinstance(objective, FitnessObjective)
    scorer = objective.scorer
    assert isinstance(scorer, HostScorer)

    def solve(predictions: Tree) -> np.ndarray:
        arguments = to_tensors([samples.labels, predictions, samples.sample_weight])
        return scorer.solve_exactly(*arguments)

    is_same = give_same_results(
        lambda: solve(samples.near), lambda: solve(mixed), _ROUNDING, is_kept
    )
    if not is_same:
        scorer.host.joins = False  # so it never gets several candidates' rows as one batch
    return is_same


def _not_counting_failures(objective: Objective) -> compat.Context:
    """A context in which solves that fail do not count in the logs."""
    if isinstance(objective, FitnessObjective) and objective.scorer.host:
        return compat.overriding(objective.scorer.host, failures=0)
    return contextlib.nullcontext()


def _separating_masks(size: int) -> Iterator[np.ndarray]:
    """Masks of shape (size,). For any two examples, some mask has the first and not the second."""
    for bit in range((size - 1).bit_length()):
        has_bit = (np.arange(size) >> bit) % 2 == 1
        yield has_bit
        yield ~has_bit
