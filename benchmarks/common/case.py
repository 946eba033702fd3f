"""A case runs in a process of its own, and gives one entry of the results."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

SEEDS = (0, 1, 2)
ON_JAX = {"KERAS_BACKEND": "jax"}
# TensorFlow leaves oneDNN off on many processors, where it makes convolutions over twice as fast.
WITH_ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}

Seeds = tuple[int, ...]
Result = dict[str, Any]  # anything that JSON can hold


@dataclasses.dataclass(frozen=True)
class Case:
    """One thing to measure.

    Attributes:
        name: The experiment's name, and further parts after slashes.
        measure: Gets the seeds, and then the path of each of `files`.
        files: The names of the data sets that it reads.
        is_timed: Whether its result depends on the clock, so that it must have the machine alone.
            The other cases run side by side, with one thread each.
        environment: Variables for its process.
        needs_hub: Whether it needs keras-hub, which has a Python environment of its own.
    """

    name: str
    measure: Callable[..., Result]
    files: tuple[str, ...] = ()
    seeds: Seeds = SEEDS
    is_timed: bool = False
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)
    needs_hub: bool = False
