"""Calls a user's NumPy function from a compiled step: a fitness, or a layer's."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import keras
import numpy as np

from keras_es.backends import backend
from keras_es.core import Tensor, Tree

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
    """It gets a batch in many copies, one for each candidate or probe.

    They all go to the function in one call, once it has shown that its rows do not depend on each
    other. Otherwise each copy has a call of its own.

    Attributes:
        error: What the function has raised, on its way through the backend.
        failures: The rows that have given NaN or run out of time, for whoever counts them to reset.
        workers: If set, they call the function.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tree], Any],
        checked: Callable[[Any, Tree], np.ndarray],
    ) -> None:
        """`checked` makes an array with a row for each example of a result and its arguments."""
        self.function, self._subject, self._checked = function, name, checked
        self.error: BaseException | None = None
        self.workers: Workers | None = None
        self.failures = 0
        self._joins: bool | None = None

    def replace(self, function: Callable[[Tree], Any]) -> None:
        self.function, self._joins = function, None

    def __call__(self, stacks: Tree, shape: tuple[int, ...], dtype: str) -> Tensor:
        """From arguments of (copies, examples, ...), those that differ first, to such results."""
        leaves, lock = keras.tree.flatten(stacks), _LOCKS.setdefault(self, threading.RLock())
        form, given = keras.tree.map_structure(lambda _: 0, stacks), [x is not None for x in leaves]

        def on_arrays(arrays: list[np.ndarray]) -> np.ndarray:
            waiting = iter(arrays)
            filled = [next(waiting) if is_given else None for is_given in given]
            try:
                with lock:
                    return self._results(keras.tree.pack_sequence_as(form, filled), shape).astype(
                        dtype
                    )
            except BaseException as error:
                self.error = error if self.error is None else self.error
                raise

        with own_errors([self]):
            return backend.call_on_host(
                on_arrays, [x for x in leaves if x is not None], shape, dtype
            )

    def _results(self, stacks: Tree, shape: tuple[int, ...]) -> np.ndarray:
        copies, size = _arrays(stacks)[0].shape[:2]
        if self._joins is None and (copies > 1 or self.workers):
            self._joins = self._has_independent_rows(_at(stacks, -1))
        if self._joins:
            rows = keras.tree.map_structure(lambda x: x if x is None else np.concatenate(x), stacks)
            count = self.workers.pieces(copies * size) if self.workers else 1
            batches = [
                _at(rows, piece) for piece in np.array_split(np.arange(copies * size), count)
            ]
        else:
            batches = [_at(stacks, copy) for copy in range(copies)]

        def checked(result: tuple[Any] | None, batch: Tree) -> np.ndarray:
            count = len(_arrays(batch)[0])
            if result is None:
                return np.full((count, *shape), np.nan)
            was_squeezed = self._joins and count == 1 and np.size(result[0]) == 1 and not shape
            return self._checked(np.ravel(result[0]) if was_squeezed else result[0], batch)

        results = attempt(self._subject, "", self._map, batches)
        values = np.concatenate(list(map(checked, results, batches)))
        self.failures += int(np.isnan(values).reshape(len(values), -1).any(1).sum())
        return values.reshape(copies, size, *shape)

    def _map(self, batches: list[Tree]) -> list[tuple[Any] | None]:
        return (
            self.workers.map(batches)
            if self.workers
            else [(self.function(one),) for one in batches]
        )

    def _has_independent_rows(self, batch: Tree) -> bool | None:
        """Whether its pieces give the same in a larger batch. None if this one cannot tell."""
        first = _arrays(batch)[0]
        if any(x.shape[:1] != first.shape[:1] for x in _arrays(batch)):
            return False
        if np.all(first == first[0]) or not np.isfinite(first).any():
            return None
        count = max(self.workers.pieces(len(first)) if self.workers else 1, 2)
        pieces = np.array_split(np.arange(len(first)), count)
        with contextlib.suppress(Exception):  # it may take one size alone; other errors come again
            results = zip(pieces, self._map([_at(batch, piece) for piece in pieces]), strict=True)
            done = 2 * [(rows, np.reshape(one[0], (len(rows), -1))) for rows, one in results if one]
            if not done or not (
                joint := self._map([_at(batch, np.hstack([rows for rows, _ in done]))])[0]
            ):
                return None
            apart = np.vstack([values for _, values in done]).astype("float64")
            least = _ROUNDING * np.abs(apart[np.isfinite(apart)]).max(initial=0)
            return np.allclose(
                np.reshape(joint[0], apart.shape), apart, _ROUNDING, least, equal_nan=True
            )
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
