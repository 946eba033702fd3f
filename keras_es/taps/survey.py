"""Finds out how a network uses its layers, by running it eagerly on one real batch."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from keras_es.core.types import Batch, Tensor, Tree
from keras_es.taps.conv import GroupedConvTap, PlainConvTap
from keras_es.taps.dense import DenseTap
from keras_es.taps.embedding import EmbeddingTap
from keras_es.taps.passes import PureNetwork, Scope
from keras_es.taps.rows import nudge, rows_stay_apart
from keras_es.taps.site import Role
from keras_es.taps.tail import find_tails
from keras_es.taps.tap import Tap
from keras_es.taps.watcher import Watcher

_FAMILIES = (DenseTap, PlainConvTap, GroupedConvTap, EmbeddingTap)


@dataclasses.dataclass(frozen=True)
class Survey:
    dense: list[DenseTap]  # these can take low-rank noise, however often they are called
    roles: list[Role]  # in the order of their calls
    activations: int  # how many numbers the layers put out in one pass


def survey(pure: PureNetwork, batch: Batch, watcher: Watcher, projects: bool) -> Survey:
    """Where `projects` is false, no layer is tried for credit per example."""
    taps = watcher.taps(_FAMILIES)
    inputs = {tap: watcher.calls[tap.layer][0].inputs for tap in watcher.sole(taps)}
    tried = [tap for tap, x in inputs.items() if projects and x.shape[0] == batch.size]
    exact = [tap for tap in tried if tap.can_project(inputs[tap])]
    maps: list[Tap] = [tap for tap in tried if isinstance(tap, PlainConvTap)]
    # They do not stay apart before a BatchNorm. Credit per example would miss what flows through
    # the batch's statistics there, and the weights would drift along that error.
    if exact + maps and not _apart(pure, batch, exact + maps):
        exact = [tap for tap in exact if _apart(pure, batch, [tap])]
        maps = list(itertools.takewhile(lambda tap: _apart(pure, batch, [tap]), maps[::-1]))
    tails = find_tails(pure, batch.x, watcher, maps)
    roles = [
        Role(
            tap,
            tap.layer in watcher.early,
            tap in exact,
            tap in exact + maps and tap.is_elementwise,
            tails.get(tap),
        )
        for tap in inputs
    ]
    return Survey([tap for tap in taps if isinstance(tap, DenseTap)], roles, watcher.activations)


def _apart(pure: PureNetwork, batch: Batch, taps: list[Tap]) -> bool:
    def call(tap: Tap, rows: np.ndarray, inputs: Tensor, **options: Any) -> Tensor:
        z = tap.pre_activation(inputs)
        return tap.activate(z + nudge(z, rows))

    def predict(rows: np.ndarray) -> Tree:
        with Scope(lambda variable: None):
            return pure.run(batch.x, {t.layer: functools.partial(call, t, rows) for t in taps})

    return rows_stay_apart(predict, int(batch.size))
