"""Calls a user's NumPy function from a compiled step: a fitness, or a layer's."""

import contextlib
import functools
import hashlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np

from keras_es.backends import backend
from keras_es.backends.sameness import give_same_results
from keras_es.core import Tensor, Tree, compat

_ROUNDING = 1e-5
# A backend may make two calls at once, which few functions expect. A lock could not be copied.
_LOCKS = weakref.WeakKeyDictionary["Host", Any]()


class Workers(Protocol):
    """Other processes that have the function."""

    def pieces(self, rows: int) -> int:
        """Into how many to cut that many rows."""

    def map(self, batches: list[Tree]) -> list[tuple[Any] | None]:
        """The function's result for each; or None where it has run out of time."""


class Host:
    """Calls a function on a batch that comes in many copies, one for each candidate or probe.

    They all go to the function in one call, once it has shown that its rows do not depend on each
    other. Otherwise each copy has a call of its own.

    Attributes:
        error: What the function has raised, on its way through the backend.
        solves: The rows that the function has been given, for whoever counts them to reset.
        failures: Likewise, the rows whose result was not finite, or that ran out of time.
        joins: Whether copies may share a call. None until a batch has told.
        workers: If set, they call the function.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tree], Any],
        to_rows: Callable[[Any, Tree], np.ndarray],
    ) -> None:
        """`to_rows` checks a result against its arguments, and gives it as (examples, width)."""
        self.function = function
        self.error: BaseException | None = None
        self.workers: Workers | None = None
        self.solves = 0
        self.failures = 0
        self.joins: bool | None = None
        self._subject = name
        self._to_rows = to_rows
        self._memory: dict[bytes, np.ndarray] | None = None

    def replace(self, function: Callable[[Tree], Any]) -> None:
        self.function = function
        self.joins = None

    def remembering(self) -> compat.Context:
        """Meanwhile, the same arguments get the same result, even from a random function.

        That holds for each row, if the rows are independent, and otherwise for a whole batch.
        """
        return compat.overriding(self, _memory={})

    def __call__(self, stacks: Tree, width: int | Tensor, dtype: str) -> Tensor:
        """From arguments of (copies, examples, ...) to results of (copies, examples, width).

        The argument that differs between the copies comes first.
        """
        leaves = keras.tree.flatten(stacks)
        is_given = [leaf is not None for leaf in leaves]
        form = keras.tree.map_structure(lambda _: 0, stacks)
        lock = _LOCKS.setdefault(self, threading.RLock())

        def on_arrays(arrays: list[np.ndarray]) -> np.ndarray:
            waiting = iter(arrays)
            filled = [next(waiting) if given else None for given in is_given]
            try:
                with lock:
                    return self._solve(keras.tree.pack_sequence_as(form, filled)).astype(dtype)
            except BaseException as error:
                self.error = error if self.error is None else self.error
                raise

        with own_errors([self]):
            return backend.call_on_host(on_arrays, _arrays(stacks), (width,), dtype)

    def _solve(self, stacks: Tree) -> np.ndarray:
        copies, size = _arrays(stacks)[0].shape[:2]
        if self.joins is None and (copies > 1 or self.workers or self._memory is not None):
            self.joins = self._has_independent_rows(_at(stacks, -1))
        if self.joins:
            rows = keras.tree.map_structure(lambda x: x if x is None else np.concatenate(x), stacks)
            count = self.workers.pieces(copies * size) if self.workers else 1
            batches = [_at(rows, part) for part in np.array_split(np.arange(copies * size), count)]
        else:
            batches = [_at(stacks, copy) for copy in range(copies)]
        values = np.concatenate(self._recall(batches))
        self.failures += int(np.sum(~np.isfinite(values).all(1)))
        return values.reshape(copies, size, values.shape[1])

    def _recall(self, batches: list[Tree]) -> list[np.ndarray]:
        """Each batch's rows, with those that are remembered in place of the new ones."""
        if self._memory is None:
            return self._compute_rows(batches)
        # The function may write to its arguments, so these come first.
        digests = list(map(self._digest_rows, batches))
        recalled = []
        for keys, rows in zip(digests, self._compute_rows(batches), strict=True):
            recalled.append(np.array(list(map(self._memory.setdefault, keys, rows))))
        return recalled

    def _digest_rows(self, batch: Tree) -> list[bytes]:
        """For each row, a digest of all that its result may depend on."""
        places = range(len(_arrays(batch)[0]))
        if self.joins:
            return [_digest(_at(batch, place)) for place in places]
        whole = _digest(batch)
        return [whole + str(place).encode() for place in places]

    def _compute_rows(self, batches: list[Tree]) -> list[np.ndarray]:
        """For each batch, its results as (examples, width)."""
        results = attempt(self._subject, "", self._call_function, batches)
        rows = []
        for result, batch in zip(results, batches, strict=True):
            count = len(_arrays(batch)[0])
            value = np.full(count, np.nan) if result is None else result[0]
            if self.joins and self.workers and count == 1 and np.ndim(value) == 0:
                value = np.ravel(value)  # the function has squeezed a piece of one row
            rows.append(self._to_rows(value, batch))
        return rows

    def _call_function(self, batches: list[Tree]) -> list[tuple[Any] | None]:
        self.solves += sum(len(_arrays(batch)[0]) for batch in batches)
        if self.workers:
            return self.workers.map(batches)
        return [(self.function(batch),) for batch in batches]

    def _has_independent_rows(self, batch: Tree) -> bool | None:
        """Whether the batch's pieces give the same in a larger batch. None if it cannot tell."""
        first = _arrays(batch)[0]
        if any(x.shape[:1] != first.shape[:1] for x in _arrays(batch)):
            return False
        if np.all(first == first[:1]) or not np.isfinite(first).any():
            return None
        count = max(self.workers.pieces(len(first)) if self.workers else 1, 2)
        # In order of size, the pieces are unlike the whole, so a coupling stands out from noise.
        order = np.argsort(first.reshape(len(first), -1)[:, 0], kind="stable")
        try:
            return self._compare_pieces(batch, np.array_split(order, count))
        except Exception:  # it may take one size alone; other errors come again
            return False

    def _compare_pieces(self, batch: Tree, pieces: list[np.ndarray]) -> bool | None:
        """Whether these sets of rows give the same apart as together. None if none is in time."""
        results = self._call_function([_at(batch, piece) for piece in pieces])
        pieces = [piece for piece, result in zip(pieces, results, strict=True) if result]
        if not pieces:
            return None
        unused = [list(filter(None, results))]
        twice = np.hstack(2 * pieces)

        def read(result: tuple[Any] | None, part: Tree) -> np.ndarray:
            if result is None:
                raise TimeoutError
            count = len(_arrays(part)[0])
            if not np.isscalar(result[0]) and getattr(result[0], "ndim", None) != 0:
                return self._to_rows(result[0], part).astype("float64")
            if count > 1:
                raise ValueError("One number for several rows is a score of their batch.")
            return self._to_rows(np.ravel(result[0]), part).astype("float64")

        def solve_apart() -> np.ndarray:
            parts = [_at(batch, piece) for piece in pieces]
            found = unused.pop() if unused else self._call_function(parts)
            return np.vstack(2 * list(map(read, found, parts)))

        def solve_together() -> np.ndarray:
            whole = _at(batch, twice)
            return read(self._call_function([whole])[0], whole)

        try:
            return give_same_results(solve_apart, solve_together, _ROUNDING)
        except TimeoutError:
            return None


def _digest(tree: Tree) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for array in _arrays(tree):
        digest.update(str(np.shape(array)).encode())
        digest.update(np.asarray(array).tobytes())
    return digest.digest()


def takes_argument(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name, which no `functools.partial` has set."""
    if isinstance(function, functools.partial) and name in function.keywords:
        return False
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled functions may have no signature
        return False


def attempt(name: str, advice: str, function: Callable[..., Any], *args: Any) -> Any:
    """The result of a user's function. An error of its own gets a note that names it."""
    try:
        return function(*args)
    except StopIteration as error:  # Keras would take it for the end of the data
        raise RuntimeError(f"{name} raised StopIteration.") from error
    except Exception as error:
        if (note := f"{name} raised this.{advice}") not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


@contextlib.contextmanager
def own_errors(hosts: Iterable[Host]) -> Iterator[None]:
    """A backend keeps only the text of a callback's error. This raises the error itself."""
    for host in (hosts := list(hosts)):
        host.error = None
    try:
        yield
    except BaseException as wrapped:
        own = next((host.error for host in hosts if host.error is not None), wrapped)
        for host in hosts:
            host.error = None
        if own is wrapped:
            raise
        raise own from own.__cause__


def _arrays(tree: Tree) -> list[np.ndarray]:
    return [x for x in keras.tree.flatten(tree) if x is not None]


def _at(tree: Tree, rows: int | np.ndarray) -> Tree:
    return keras.tree.map_structure(lambda x: x if x is None else x[rows], tree)
