"""What passes between a step and the process that runs its simulator. It is all NumPy."""

from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_es.core.candidates import Layout, NoiseSpec
from keras_es.core.types import Key
from keras_es.evaluators.simulation.folding import Fold
from keras_es.evaluators.simulation.observations import Moments, Sums


class Noise(NamedTuple):
    """All that it takes to regenerate the `Candidates` around the weights."""

    indices: list[int]  # where the perturbed weights stand among all of them
    sigmas: list[np.ndarray]
    key: Key
    scales: list[np.ndarray] | None
    spec: NoiseSpec
    layout: Layout
    folds: list[Fold]  # which turn the candidates into policies for raw observations


class Job(NamedTuple):
    """What a worker is sent once for all of a step's tasks."""

    weights: list[np.ndarray]  # as `network.get_weights()` lists them
    observations: Moments | None  # only if the network cannot hold them: see `Normalization`
    noise: Noise | None  # None for the unperturbed network

    def less(self, held: list[np.ndarray]) -> "Job":
        """For a worker that holds these weights already: it has None for each that is the same."""
        pairs = zip(self.weights, held, strict=True)
        weights: list[Any] = [None if a is b or np.array_equal(a, b) else a for a, b in pairs]
        return self._replace(weights=weights)

    def completed(self, held: list[np.ndarray]) -> "Job":
        """The inverse of that."""
        pairs = zip(self.weights, held, strict=True)
        return self._replace(weights=[old if new is None else new for new, old in pairs])


class Task(NamedTuple):
    """One block of candidates, each of which plays an episode from each seed."""

    position: int  # the population's chunk
    candidates: int  # the last chunk may be padded with more
    seeds: list[int]
    width: int  # the episodes that the policy is compiled for; the last of a series may be fewer
    at_once: int | None = None  # the most environments that may be open, if there is a limit


class Outcome(NamedTuple):
    scores: np.ndarray  # (candidates, seeds)
    behaviors: np.ndarray | None  # (candidates, size)
    steps: int = 0
    observations: Sums | None = None


def stack_behaviors(behaviors: list[np.ndarray | None]) -> np.ndarray | None:
    shapes = {None if behavior is None else behavior.shape[-1] for behavior in behaviors}
    if len(shapes) > 1:
        raise ValueError(
            "Every rollout must give a behaviour vector of one length, or none may. Pad it to a "
            f"fixed length. Received: lengths {sorted(shapes, key=str)}"
        )
    given = [behavior for behavior in behaviors if behavior is not None]
    return np.vstack(given) if given else None


class Player(Protocol):
    """Runs one kind of simulator."""

    block_size: int  # the candidates that a worker takes at once
    episodes: int  # for each candidate
    counts_steps: bool

    def exported(self, network: keras.Model, moments: Moments | None) -> keras.Model:
        """A model that does to raw inputs what the network does in this simulator."""

    def play(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> Outcome:
        """`stacks` holds the candidates' versions of those weights that differ from the job's."""

    def warm_up(self, job: Job, task: Task, stacks: dict[int, np.ndarray]) -> None:
        """Compile what can be compiled, so that a time limit does not count it."""

    def close(self) -> None: ...
