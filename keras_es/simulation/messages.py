"""What passes between a step and the process that runs its simulator. It is all NumPy.

`Job` and `Task` implement the protocols of those names in `workers/messages.py`.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from keras_es.core import Key
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.simulation.normalization import Fold, Sums


class Noise(NamedTuple):
    """All that it takes to regenerate the `Candidates` around the weights."""

    indices: list[int]  # of the perturbed weights, among the job's weights
    sigmas: list[np.ndarray]
    key: Key
    scales: list[np.ndarray] | None
    spec: NoiseSpec
    layout: Layout
    folds: list[Fold]  # which turn the candidates into policies for raw observations


class Job(NamedTuple):
    """What a worker is sent once for all of a step's tasks."""

    weights: list[np.ndarray]  # as `network.get_weights()` lists them
    noise: Noise | None  # None for the unperturbed network

    def without_known_weights(self, known_weights: list[np.ndarray]) -> "Job":
        """This job, with None in place of each weight that a worker knows already."""
        weights: list[Any] = []
        for weight, known in zip(self.weights, known_weights, strict=True):
            is_known = weight is known or np.array_equal(weight, known)
            weights.append(None if is_known else weight)
        return self._replace(weights=weights)

    def with_known_weights(self, known_weights: list[np.ndarray]) -> "Job":
        """This job, with the weight that a worker knows in place of each None."""
        weights = []
        for weight, known in zip(self.weights, known_weights, strict=True):
            weights.append(known if weight is None else weight)
        return self._replace(weights=weights)


class Task(NamedTuple):
    """One chunk of candidates, each of which plays an episode from each seed."""

    chunk_index: int  # among the population's chunks
    candidates: int  # how many play; the last chunk may be padded with more
    seeds: list[int]
    # The episodes for each candidate that the policy is compiled for. The last task of an
    # evaluation may have fewer seeds.
    width: int
    most_environments: int | None = None  # that may be open at once, if there is a limit

    def count_timed_units(self, job: Job) -> int:
        """The time limit is for each candidate, or for each episode of the unperturbed network."""
        if job.noise is None:
            return self.candidates * len(self.seeds)
        return self.candidates

    def get_warm_up_key(self, job: Job) -> Hashable:
        """A policy is compiled for each width, and apart for the unperturbed network."""
        return (job.noise is None, self.width)


class Outcome(NamedTuple):
    """The result of a `Task`."""

    scores: np.ndarray  # (candidates, seeds)
    behaviors: np.ndarray | None  # (candidates, behaviour length), averaged over the seeds
    # (candidates,): the mean of each one's `add_loss` terms and activity regularisers.
    penalties: np.ndarray
    steps: int = 0  # of all environments
    observations: Sums | None = None


def stack_behaviors(behaviors: list[np.ndarray | None]) -> np.ndarray | None:
    """Vectors or matrices of behaviours as one (rows, length) matrix; or None if all are None."""
    lengths = {None if behavior is None else behavior.shape[-1] for behavior in behaviors}
    if len(lengths) > 1:
        raise ValueError(
            "Every rollout must give a behaviour vector of one length, or none may. Pad it to a "
            f"fixed length. Received: lengths {sorted(lengths, key=str)}"
        )
    arrays = [behavior for behavior in behaviors if behavior is not None]
    if not arrays:
        return None
    return np.vstack(arrays)
