"""A few of the first batch's examples, with two sets of predictions, to try an objective on.

The real predictions alone will not do: a new network's may all be equal, which would hide a
coupling between examples. A function in `keras.ops` gets made-up predictions. One in NumPy may
raise on those, so it gets only what the network can put out.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import Batch, Tensor, Tree
from keras_es.core.compat import Scope
from keras_es.core.trees import to_tensors

_EXAMPLES = 16
# With more outputs than this for each example, as a language model has, fewer examples are tried.
_MANY_OUTPUTS = 2**16
_FEWER_EXAMPLES = 4


class Samples(NamedTuple):
    """Trees of NumPy arrays, each of shape (examples, ...)."""

    labels: Tree
    sample_weight: Tree
    near: Tree  # predictions that are the real ones, or keep a share of them
    far: Tree  # quite different predictions

    def evaluate(self, score: Callable[[Batch, Tree], Tensor], predictions: Tree) -> np.ndarray:
        """Calls a method of an objective on these labels and sample weights."""
        y, sample_weight, predictions = to_tensors([self.labels, self.sample_weight, predictions])
        with Scope():
            return ops.convert_to_numpy(score(Batch(None, y, sample_weight), predictions))


class Sampler:
    """Makes `Samples` from a batch with one row for each example, when they are first asked for.

    Attributes:
        size: The number of examples in the samples. A smaller batch has its examples repeated.
    """

    def __init__(
        self, batch: Batch, predictions: Tree, predict_perturbed: Callable[[], Tree] | None
    ) -> None:
        outputs = sum(math.prod(leaf.shape[1:]) for leaf in keras.tree.flatten(predictions))
        self.size = _FEWER_EXAMPLES if outputs > _MANY_OUTPUTS else _EXAMPLES
        self._labels = batch.y
        self._sample_weight = batch.sample_weight
        self._predictions = predictions
        self._predict_perturbed = predict_perturbed
        self._batch_size = int(batch.size)

    @functools.cached_property
    def made_up(self) -> Samples:
        """Samples whose predictions are partly or wholly random."""
        rng = np.random.default_rng(0)
        predictions = self._pick_rows(self._predictions)
        return Samples(
            labels=self._pick_rows(self._labels),
            sample_weight=self._pick_rows(self._sample_weight),
            near=_map_arrays(lambda leaf: _scramble(leaf, 0.8, rng), predictions),
            far=_map_arrays(lambda leaf: _scramble(leaf, 0.0, rng), predictions),
        )

    @functools.cached_property
    def possible(self) -> Samples:
        """Samples with only such predictions as the network can put out."""
        predictions = self._pick_rows(self._predictions)
        if self._predict_perturbed:
            far = self._pick_rows(self._predict_perturbed())
        else:
            far = roll_rows(predictions, 1)
        return Samples(
            labels=self._pick_rows(self._labels),
            sample_weight=self._pick_rows(self._sample_weight),
            near=predictions,
            far=far,
        )

    def flip_labels(self, samples: Samples) -> Samples:
        """Every third label becomes 1 if it is 0, and otherwise 0."""
        flipped = _map_arrays(lambda labels: (labels == 0).astype(labels.dtype), samples.labels)
        is_flipped = np.arange(self.size) % 3 == 0
        return samples._replace(labels=mix_rows(is_flipped, flipped, samples.labels))

    @functools.cached_property
    def _rows(self) -> np.ndarray:
        """The indices of the examples to try.

        One example of each label comes first, or a ranking could be silent on a rare label.
        """
        order = np.random.default_rng(0).permutation(self._batch_size)
        labels = [leaf for leaf in keras.tree.flatten(self._labels) if leaf is not None]
        if labels:
            by_example = ops.convert_to_numpy(labels[0]).reshape(self._batch_size, -1)
            _, first_of_each = np.unique(by_example[order, :1].ravel(), return_index=True)
            order = np.r_[order[np.sort(first_of_each)], np.delete(order, first_of_each)]
        return np.resize(order, self.size)

    def _pick_rows(self, tree: Tree) -> Tree:
        return _map_arrays(lambda leaf: ops.convert_to_numpy(leaf)[self._rows], tree)


def mix_rows(mask: np.ndarray, chosen: Tree, others: Tree) -> Tree:
    """The rows of `chosen` where `mask`, of shape (examples,), is true; else those of `others`."""

    def mix(chosen_leaf: np.ndarray, other_leaf: np.ndarray) -> np.ndarray:
        aligned = mask.reshape((-1,) + (1,) * (chosen_leaf.ndim - 1))
        return np.where(aligned, chosen_leaf, other_leaf)

    return _map_arrays(mix, chosen, others)


def roll_rows(tree: Tree, shift: int) -> Tree:
    """Gives each example the row of the example that comes `shift` before it."""
    return _map_arrays(lambda leaf: np.roll(leaf, shift, 0), tree)


def _scramble(values: np.ndarray, most_kept: float, rng: np.random.Generator) -> np.ndarray:
    """Mixes uniform noise into floats, which keep up to the share `most_kept` of their value."""
    if not keras.backend.is_float_dtype(values.dtype):
        return rng.integers(0, 2, values.shape).astype(values.dtype)
    kept = rng.uniform(0, most_kept, values.shape)  # probabilities stay in (0, 1)
    mixed = kept * np.nan_to_num(values) + (1 - kept) * rng.uniform(size=values.shape)
    return mixed.astype(values.dtype)


def _map_arrays(function: Callable[..., np.ndarray], *trees: Tree) -> Tree:
    """`keras.tree.map_structure`, but a leaf that is None stays None."""

    def apply(*leaves: Tree) -> np.ndarray | None:
        if leaves[0] is None:
            return None
        return function(*leaves)

    return keras.tree.map_structure(apply, *trees)
