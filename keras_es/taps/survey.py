"""Finds out how a network uses its layers, by running it eagerly on one real batch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.types import Batch, Tensor, Tree
from keras_es.taps.conv import ConvTap
from keras_es.taps.dense import DenseTap
from keras_es.taps.embedding import EmbeddingTap
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.site import Role
from keras_es.taps.tap import Tap
from keras_es.taps.watcher import Watcher

_FAMILIES = (DenseTap, ConvTap, EmbeddingTap)


@dataclasses.dataclass(frozen=True)
class Survey:
    dense: list[DenseTap]  # these can take low-rank noise, however often they are called
    roles: list[Role]  # in the order of their calls
    activations: int  # how many numbers the layers put out in one pass


def survey(pure: PureNetwork, batch: Batch, watcher: Watcher, projects: bool) -> Survey:
    """Where `projects` is false, no layer is tried for credit per example."""
    taps = watcher.taps(_FAMILIES)
    inputs = {tap: watcher.calls[tap.layer][0].inputs for tap in watcher.sole(taps)}
    rowwise = [
        tap
        for tap, x in inputs.items()
        if projects and x.shape[0] == batch.size and tap.can_project(x)
    ]
    # They do not stay apart before a BatchNorm. Credit per example would miss what flows through
    # the batch's statistics there, and the weights would drift along that error.
    if rowwise and not _apart(pure, batch, rowwise):
        rowwise = [tap for tap in rowwise if _apart(pure, batch, [tap])]
    roles = [
        Role(tap, tap.layer in watcher.early, tap in rowwise, tap in rowwise and tap.is_elementwise)
        for tap in inputs
    ]
    return Survey([tap for tap in taps if isinstance(tap, DenseTap)], roles, watcher.activations)


def same_rows(first: Tree, second: Tree, rows: np.ndarray) -> bool:
    """Whether two trees of per-example tensors agree on the chosen examples."""
    for a, b in zip(keras.tree.flatten(first), keras.tree.flatten(second), strict=True):
        a, b = (ops.convert_to_numpy(ops.cast(value, "float32")) for value in (a, b))
        if a.shape[:1] == rows.shape:
            a, b = a[rows], b[rows]
        if not np.allclose(a, b, rtol=1e-6, atol=0, equal_nan=True):
            return False
    return True


def rows_stay_apart(predict: Callable[[np.ndarray], Tree], size: int) -> bool:
    """Whether `predict`, which nudges the chosen examples, leaves the others' predictions alone."""
    even, first_half = np.arange(size) % 2 == 0, np.arange(size) < size // 2
    plain = predict(np.zeros_like(even))
    return all(same_rows(plain, predict(rows), ~rows) for rows in (even, first_half))


def nudge(z: Tensor, rows: np.ndarray) -> Tensor:
    """A large random movement of the chosen rows of a pre-activation."""
    noise = np.random.default_rng(0).standard_normal(z.shape, "float32").T * rows
    return ops.cast(noise.T, z.dtype) * (1 + ops.abs(z))


def _apart(pure: PureNetwork, batch: Batch, taps: list[Tap]) -> bool:
    def call(tap: Tap, rows: np.ndarray, inputs: Tensor, **options: Any) -> Tensor:
        z = tap.pre_activation(inputs)
        return tap.activate(z + nudge(z, rows))

    def predict(rows: np.ndarray) -> Tree:
        with Scope(lambda variable: None):
            return pure.run(batch.x, {t.layer: functools.partial(call, t, rows) for t in taps})

    return rows_stay_apart(predict, int(batch.size))
