"""What passes between a step and the process that runs its simulator: NumPy arrays, and errors."""

import contextlib
import io
import itertools
import pickle
import traceback
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from keras_es.core import Key
from keras_es.sampling.candidates import Layout, NoiseSpec
from keras_es.simulation.normalization import Fold, Moments, Sums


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

    def parts(self, job: Job) -> int:
        """Each may take the time limit: a candidate, or an episode of an evaluation."""
        return self.candidates * (1 if job.noise else len(self.seeds))


class Solve(NamedTuple):
    """A task for a `fitness.NumPy`, whose job is empty."""

    arguments: Any
    width: int = 0  # nothing is compiled for it

    def parts(self, job: Job) -> int:
        return len(keras.tree.flatten(self.arguments)[0])


class Outcome(NamedTuple):
    scores: np.ndarray  # (candidates, seeds)
    behaviors: np.ndarray | None  # (candidates, size)
    steps: int = 0
    observations: Sums | None = None
    # For each candidate, the mean of its `add_loss` terms and activity regularisers.
    penalties: np.ndarray | float = 0.0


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

    def replace(self, simulator: Any) -> None:
        """Play this simulator from now on. It must have the same spaces."""

    def close(self) -> None: ...


class WorkerTraceback(Exception):
    """The last cause of an error from a worker. Its text is the traceback that it had there."""


class Failure(NamedTuple):
    """What a worker returns in place of raising. loky and Ray each alter what is raised."""

    pickled: bytes  # the error, and its causes
    traceback: str

    @classmethod
    def of(cls, error: BaseException, cloudpickle: ModuleType) -> "Failure":
        """`cloudpickle` is the one that sent the user's classes here, and so knows them again."""

        class Trial(cloudpickle.CloudPickler):  # type: ignore[name-defined]
            def reducer_override(self, thing: Any) -> Any:
                is_error = isinstance(thing, BaseException)  # `Pickler` can send any
                return (object, ()) if is_error else super().reducer_override(thing)

        def portable(value: Any) -> Any:
            try:
                Trial(io.BytesIO()).dump(value)
            except Exception:  # such as a lock or an open file
                return repr(value)
            return value

        class Pickler(cloudpickle.CloudPickler):  # type: ignore[name-defined]
            def reducer_override(self, thing: Any) -> Any:
                # Pickle would call the class with `args`, which few `__init__` methods expect.
                if not (isinstance(thing, BaseException) and _inherits_pickling(type(thing))):
                    return super().reducer_override(thing)
                _, args, *state = tuple(thing.__reduce__())
                slots = object.__getstate__(thing)
                named = dict(*state) | (slots[1] if isinstance(slots, tuple) else {})
                named = {name: portable(value) for name, value in named.items()}
                return _made, (type(thing), *map(portable, args)), named, None, None, _filled

        chain, file = [error], io.BytesIO()
        while (cause := chain[-1].__cause__) is not None and id(cause) not in map(id, chain):
            chain.append(cause)
        with contextlib.suppress(Exception):  # `error` then finds nothing to load
            Pickler(file).dump(chain)
        return cls(file.getvalue(), "".join(traceback.format_exception(error)))

    def error(self) -> BaseException:
        try:
            chain = pickle.loads(self.pickled)
        except Exception:
            return RuntimeError(
                "The simulator raised an error that cannot be sent between processes. With "
                f"`workers=1` and no `timeout`, it runs in this one. It raised:\n{self.traceback}"
            )
        for error, cause in itertools.pairwise([*chain, WorkerTraceback(f"\n{self.traceback}")]):
            _filled(error, {"__cause__": cause})
        return chain[0]


class Passing(Exception):
    """Holds an error while it passes through `fit` or `evaluate`.

    They would strip it of its cause, and take some kinds for the end of their data.
    """


class Unwrapping(contextlib.AbstractContextManager[None]):
    """Raises the error that a `Passing` holds. A generator could not raise a `StopIteration`."""

    def __exit__(self, kind: object, passing: BaseException | None, trace: object) -> None:
        if isinstance(passing, Passing):
            error, context = passing.args[0], passing.args[0].__context__
            try:
                raise error
            finally:
                _filled(error, {"__context__": context})


def _builtin(kind: type) -> Any:
    return next(base for base in kind.__mro__ if base.__module__ == "builtins")


def _inherits_pickling(kind: type) -> bool:
    names = ("__reduce__", "__reduce_ex__")
    return all(getattr(kind, name) is getattr(_builtin(kind), name) for name in names)


def _made(kind: type, *args: Any) -> BaseException:
    error = _builtin(kind).__new__(kind, *args)
    _builtin(kind).__init__(error, *args)
    return error


def _filled(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        BaseException.__setattr__(error, name, value)  # also if it is a frozen dataclass
