"""Finds a score's gradient at the units of the network's ends, by mirrored probes of those units.

The ends are the last layers with trainable weights. Probes serve a score that is of the whole
batch, such as F1 (`batch_probes.py`), or too slow to compute for every candidate, such as a
solver's (`example_probes.py`). Candidates are then scored to first order (`linear.py`).
This file has what both kinds of probes share.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import keras
from keras import ops

from keras_es.core import Batch, Harm, Key, Tensor, Tree
from keras_es.core.trees import zero_non_finite
from keras_es.objectives.linear import Linearization
from keras_es.sampling import noise
from keras_es.sampling.adaptation import SigmaRule

# The first end's streams of noise. Each further end takes the next one.
NEAR_STREAM = 2**20
FAR_STREAM = 2**21

_UNIT_SPREAD_SHARE = 1 / 8  # of a unit's own standard deviation: the least that its spread can be


class Outputs(NamedTuple):
    """What the network gives without noise on one batch, and how to rerun its tail."""

    predictions: Tree
    units: list[Tensor]  # of each end, as (examples, ...)
    predict: Callable[[list[Tensor]], Tree]  # runs what follows the ends, from other units
    scope: Callable[[], keras.StatelessScope]  # for one such run, and its score
    multipliers: Tensor = None  # (limits,), in a run with limits


class Probed(NamedTuple):
    """What the probes of one step have shown."""

    linearization: Linearization
    harm: Harm
    noise: Tensor  # (): the root mean square of the change in the predictions
    gradient_sizes: Tensor = None  # in a run with limits: the objective's, then each limit's


class Probes(abc.ABC):
    """A way to lay the probes out. Each moves the units by about sigma times their spread."""

    remark: str  # for the summary
    sigma_rule: SigmaRule
    pairs: int  # of mirrored probes

    @abc.abstractmethod
    def run(self, batch: Batch, outputs: Outputs, key: Key, sigma: Tensor) -> Probed:
        """Probes the score around these outputs. Call it inside a scope."""


def measure_spread(units: Tensor) -> Tensor:
    """The scale of the probes' noise for each unit along the last axis of (examples, ..., units).

    It is the standard deviation of all units together, up to 1. A unit that varies far more gets a
    share of its own standard deviation, so that an output in thousands may stand beside one in
    ones. With all of it, the outputs would grow for ever to escape their noise.
    """
    units = zero_non_finite(units)
    shared_spread = ops.minimum(ops.std(units), 1.0)
    shared_spread = ops.where(shared_spread > 0, shared_spread, 1.0)
    leading_axes = tuple(range(max(ops.ndim(units) - 1, 1)))
    return ops.maximum(_UNIT_SPREAD_SHARE * ops.std(units, leading_axes), shared_spread)


def measure_change(probed: Tree, clean: Tree) -> Tensor:
    """The root mean square of the difference between probed predictions and the clean ones."""
    dtype = keras.config.floatx()
    changes = []
    for moved, unmoved in zip(keras.tree.flatten(probed), keras.tree.flatten(clean), strict=True):
        changes.append(ops.ravel(ops.cast(moved, dtype) - ops.cast(unmoved, dtype)))
    all_changes = zero_non_finite(ops.concatenate(changes))
    return ops.sqrt(ops.mean(ops.square(all_changes)))


def number_entries(tensor: Tensor) -> Tensor:
    """Each entry's index in the flattened tensor, in the tensor's shape."""
    return ops.reshape(ops.arange(ops.size(tensor), dtype="int"), ops.shape(tensor))


def draw_uniform_like(tensors: list[Tensor], key: Key, first_stream: int) -> list[Tensor]:
    """Noise on (0, 1) in the shape of each tensor. A trace need not know the number of rows."""
    draws = []
    for stream, tensor in enumerate(tensors, first_stream):
        keys = noise.fold_in(noise.fold_in(key, stream), ops.ravel(number_entries(tensor)))
        uniform = ops.reshape(noise.uniform_each(keys), ops.shape(tensor))
        draws.append(ops.cast(uniform, tensor.dtype))
    return draws
