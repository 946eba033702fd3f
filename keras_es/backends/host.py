"""Calls a user's NumPy function from a compiled step: a fitness, or a layer's.

A batch is a tree of the function's arguments, each of shape (examples, ...) or None. Its examples
are also called rows.
"""

import contextlib
import functools
import hashlib
import inspect
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol, TypeAlias

import keras
import numpy as np

from keras_es.backends import backend
from keras_es.backends.sameness import give_same_results
from keras_es.core import Tensor, Tree, compat
from keras_es.core.trees import map_present

# The relative error up to which a row's results in two different batches count as the same.
_ROUNDING = 1e-5
# A backend may make two calls at once, which few functions expect, so each host has a lock. The
# locks are kept here because a host that held one could not be copied.
_LOCKS = weakref.WeakKeyDictionary["Host", Any]()

# The function's result for one batch, or None where the call has run out of time. The tuple of one
# item tells that case from a function that returns None.
Answer: TypeAlias = tuple[Any] | None


class Workers(Protocol):
    """Other processes that can call the function."""

    def pieces(self, rows: int) -> int:
        """Return the number of pieces into which to cut a batch of that many rows."""

    def map(self, batches: list[Tree]) -> list[Answer]:
        """Call the function on each batch."""


class Host:
    """Calls a function on a batch that comes in many copies, one for each candidate or probe.

    All copies go to the function in one call, once it has shown that its rows do not depend on each
    other. Otherwise each copy has a call of its own.

    Attributes:
        function: The user's function, of one batch.
        error: The error that the function has raised, while it is on its way through the backend.
        solves: The number of rows that the function has been given. Its reader resets it.
        failures: The number of rows whose result was not finite, or that ran out of time. Its
            reader resets it.
        joins: Whether the rows are independent, so that copies may share a call. None until a batch
            has shown which.
        workers: The processes that call the function, or None to call it in this one.
    """

    def __init__(
        self,
        name: str,
        function: Callable[[Tree], Any],
        to_rows: Callable[[Any, Tree], np.ndarray],
    ) -> None:
        """Wrap a function, which errors will call `name`.

        `to_rows(result, batch)` checks the function's result, and gives it as (examples, width).
        """
        self.function = function
        self.error: BaseException | None = None
        self.workers: Workers | None = None
        self.solves = 0
        self.failures = 0
        self.joins: bool | None = None
        self._function_name = name
        self._to_rows = to_rows
        # While `remembering`: each row's result, by the digest of the arguments that it depends on.
        self._memory: dict[bytes, np.ndarray] | None = None

    def replace(self, function: Callable[[Tree], Any]) -> None:
        """Call another function from here on, whose rows may depend on each other or not."""
        self.function = function
        self.joins = None

    def remembering(self) -> compat.Context:
        """Within the block, the same arguments get the same result, even from a random function.

        That holds for each row if the rows are independent, and otherwise for a whole batch.
        """
        return compat.overriding(self, _memory={})

    def __call__(self, stacks: Tree, width: int | Tensor, dtype: str) -> Tensor:
        """Map arguments of shape (copies, examples, ...) to results of (copies, examples, width).

        The argument that differs between the copies must come first.
        """
        # The backend passes on only the leaves that are not None. `on_arrays` rebuilds the tree,
        # and holds on to no tensor of the trace.
        is_present = [leaf is not None for leaf in keras.tree.flatten(stacks)]
        structure = keras.tree.map_structure(lambda _: 0, stacks)
        lock = _LOCKS.setdefault(self, threading.RLock())

        def on_arrays(arrays: list[np.ndarray]) -> np.ndarray:
            remaining = iter(arrays)
            leaves = [next(remaining) if present else None for present in is_present]
            try:
                with lock:
                    copies = keras.tree.pack_sequence_as(structure, leaves)
                    return self._solve_copies(copies).astype(dtype)
            except BaseException as error:
                if self.error is None:
                    self.error = error
                raise

        with raising_original_errors([self]):
            return backend.call_on_host(on_arrays, _list_arrays(stacks), (width,), dtype)

    def _solve_copies(self, stacks: Tree) -> np.ndarray:
        """Map arrays of shape (copies, examples, ...) to results of (copies, examples, width)."""
        copy_count, example_count = _list_arrays(stacks)[0].shape[:2]
        independence_matters = (
            copy_count > 1 or self.workers is not None or self._memory is not None
        )
        if self.joins is None and independence_matters:
            last_copy = _take(stacks, -1)
            self.joins = self._test_independence(last_copy)

        if self.joins:
            all_rows = map_present(np.concatenate, stacks)
            row_count = copy_count * example_count
            pieces = np.array_split(np.arange(row_count), self._count_pieces(row_count))
            batches = [_take(all_rows, piece) for piece in pieces]
        else:
            batches = [_take(stacks, copy) for copy in range(copy_count)]

        results = np.concatenate(self._solve_or_recall(batches))  # (copies * examples, width)
        is_failure = ~np.isfinite(results).all(axis=1)
        self.failures += int(np.sum(is_failure))
        return results.reshape(copy_count, example_count, results.shape[1])

    def _count_pieces(self, row_count: int) -> int:
        """Return the number of calls among which to share that many independent rows."""
        if self.workers is None:
            return 1
        return self.workers.pieces(row_count)

    def _solve_or_recall(self, batches: list[Tree]) -> list[np.ndarray]:
        """Return each batch's results, as (examples, width), preferring remembered rows."""
        memory = self._memory
        if memory is None:
            return self._solve_batches(batches)
        # The function may write to its arguments, so take the digests before calling it.
        digests_by_batch = [self._digest_rows(batch) for batch in batches]
        new_results = self._solve_batches(batches)
        results = []
        for digests, new_rows in zip(digests_by_batch, new_results, strict=True):
            pairs = zip(digests, new_rows, strict=False)
            results.append(np.array([memory.setdefault(digest, row) for digest, row in pairs]))
        return results

    def _digest_rows(self, batch: Tree) -> list[bytes]:
        """Return for each row a digest of all the arguments that its result may depend on."""
        indices = range(_count_rows(batch))
        if self.joins:
            return [_digest(_take(batch, index)) for index in indices]
        batch_digest = _digest(batch)
        return [batch_digest + str(index).encode() for index in indices]

    def _solve_batches(self, batches: list[Tree]) -> list[np.ndarray]:
        """Return each batch's results, as (examples, width). They are NaN where time ran out."""
        answers = attempt(self._function_name, "", self._call_function, batches)
        results = []
        for answer, batch in zip(answers, batches, strict=True):
            row_count = _count_rows(batch)
            if answer is None:
                result = np.full(row_count, np.nan)
            else:
                (result,) = answer
            is_piece_of_one_row = self.joins and self.workers is not None and row_count == 1
            if is_piece_of_one_row and np.ndim(result) == 0:  # the function has squeezed it
                result = np.ravel(result)
            results.append(self._to_rows(result, batch))
        return results

    def _call_function(self, batches: list[Tree]) -> list[Answer]:
        self.solves += sum(_count_rows(batch) for batch in batches)
        if self.workers is not None:
            return self.workers.map(batches)
        return [(self.function(batch),) for batch in batches]

    # Finding out whether the function's rows are independent.

    def _test_independence(self, batch: Tree) -> bool | None:
        """Whether pieces of the batch give the same results apart as in a larger batch.

        Return None if this batch cannot show it.
        """
        arrays = _list_arrays(batch)
        first_argument = arrays[0]
        if any(array.shape[:1] != first_argument.shape[:1] for array in arrays):
            return False
        has_equal_rows = np.all(first_argument == first_argument[:1])
        if has_equal_rows or not np.isfinite(first_argument).any():
            return None
        row_count = len(first_argument)
        piece_count = max(self._count_pieces(row_count), 2)
        # Pieces of sorted rows are unlike the whole batch, so a coupling stands out from noise.
        first_entries = first_argument.reshape(row_count, -1)[:, 0]
        order = np.argsort(first_entries, kind="stable")
        try:
            return self._compare_apart_with_together(batch, np.array_split(order, piece_count))
        except Exception:  # the function may take one size only; any other error will come again
            return False

    def _compare_apart_with_together(self, batch: Tree, pieces: list[np.ndarray]) -> bool | None:
        """Whether some pieces of a batch give the same results in separate calls as in one.

        Each piece is an array of row indices. Return None if too many calls run out of time.
        """
        answers = self._call_function([_take(batch, piece) for piece in pieces])
        pairs = zip(pieces, answers, strict=True)
        timely_pieces = [piece for piece, answer in pairs if answer is not None]
        if not timely_pieces:
            return None
        # The first run of `solve_apart` uses these answers, which saves it the calls.
        unused_answers: list[Answer] | None = [answer for answer in answers if answer is not None]
        # The joint call has every row twice, as a call with several copies of the batch would.
        every_row_twice = np.hstack(2 * timely_pieces)

        def solve_apart() -> np.ndarray:
            nonlocal unused_answers
            small_batches = [_take(batch, piece) for piece in timely_pieces]
            answers = unused_answers
            unused_answers = None
            if answers is None:
                answers = self._call_function(small_batches)
            pairs = zip(answers, small_batches, strict=True)
            results = [self._read_test_answer(answer, small) for answer, small in pairs]
            return np.vstack(2 * results)

        def solve_together() -> np.ndarray:
            large_batch = _take(batch, every_row_twice)
            answer = self._call_function([large_batch])[0]
            return self._read_test_answer(answer, large_batch)

        try:
            return give_same_results(solve_apart, solve_together, _ROUNDING)
        except TimeoutError:
            return None

    def _read_test_answer(self, answer: Answer, batch: Tree) -> np.ndarray:
        """Return the results of a call in the test of independence, as (examples, width)."""
        if answer is None:
            raise TimeoutError
        (result,) = answer
        is_one_number = np.isscalar(result) or getattr(result, "ndim", None) == 0
        if is_one_number:
            if _count_rows(batch) > 1:
                raise ValueError("One number for several rows is a score of their batch.")
            result = np.ravel(result)
        return self._to_rows(result, batch).astype("float64")


def takes_argument(function: Callable[..., Any], name: str) -> bool:
    """Whether the function has a parameter of this name, which no `functools.partial` has set."""
    if isinstance(function, functools.partial) and name in function.keywords:
        return False
    try:
        return name in inspect.signature(function).parameters
    except (TypeError, ValueError):  # compiled functions may have no signature
        return False


def attempt(name: str, advice: str, function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function. An error that it raises gets a note with `name` and `advice`."""
    try:
        return function(*args)
    except StopIteration as error:  # Keras would take it for the end of the data
        raise RuntimeError(f"{name} raised StopIteration.") from error
    except Exception as error:
        note = f"{name} raised this.{advice}"
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
        raise


@contextlib.contextmanager
def raising_original_errors(hosts: Iterable[Host]) -> Iterator[None]:
    """If one of the hosts' functions fails within the block, raise the very error that it raised.

    A backend keeps only the text of such an error, inside an error of its own.
    """
    hosts = list(hosts)
    for host in hosts:
        host.error = None
    try:
        yield
    except BaseException as caught:
        original_errors = [host.error for host in hosts if host.error is not None]
        for host in hosts:
            host.error = None
        if not original_errors or original_errors[0] is caught:
            raise
        original = original_errors[0]
        raise original from original.__cause__


def _list_arrays(tree: Tree) -> list[np.ndarray]:
    """List the leaves that are not None."""
    return [leaf for leaf in keras.tree.flatten(tree) if leaf is not None]


def _count_rows(batch: Tree) -> int:
    return len(_list_arrays(batch)[0])


def _take(tree: Tree, indices: int | np.ndarray) -> Tree:
    """Index every array of the tree along its first axis."""
    return map_present(lambda array: array[indices], tree)


def _digest(tree: Tree) -> bytes:
    """Hash the shapes and the contents of all arrays in the tree."""
    digest = hashlib.blake2b(digest_size=16)
    for array in _list_arrays(tree):
        digest.update(str(np.shape(array)).encode())
        digest.update(np.asarray(array).tobytes())
    return digest.digest()
