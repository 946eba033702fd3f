"""Traces a model's functions again when a Python value that its objective reads has changed."""

import logging
from collections.abc import Callable, Sequence

import keras

from keras_es.core import Tree
from keras_es.core.closures import Watch
from keras_es.core.compat import StepFunction

# At this many changes of a traced objective, the user is told what they cost.
_CHANGES_BEFORE_WARNING = 3


class Changes:
    """Keeps a model's compiled functions up to date with what its objective reads.

    A callback may change a number in a closure, which a trace has frozen and a worker has copied.

    Attributes:
        period: Counts the epochs, evaluations and single batches. In each of them, a compiled
            function checks for changes once, at its first call.
    """

    def __init__(
        self,
        list_traced_code: Callable[[], Sequence[object]],
        refresh_untraced_code: Callable[[], None],
    ) -> None:
        self._watch = Watch(list_traced_code, reads_variables=False)
        self._refresh_untraced_code = refresh_untraced_code
        self._version = 0  # the number of changes found so far
        self.period = 0

    @property
    def variables(self) -> list[keras.Variable]:
        """The Keras variables that the traced code may read."""
        return self._watch.latest.variables

    def follow(self, make: Callable[[], StepFunction]) -> StepFunction:
        """Return a function that runs `make()`'s result, made and traced anew after each change."""
        function = make()
        checked_period: int | None = None
        traced_version: int | None = None  # None until the first call, which traces

        def call(*args: Tree) -> Tree:
            nonlocal function, checked_period, traced_version
            if checked_period != self.period:
                self._check_for_changes()
                checked_period = self.period
            if traced_version == self._version:
                return function(*args)
            if traced_version is not None:
                function = make()
            traced_version = self._version
            with self._watch.calling():
                return function(*args)

        return call

    def _check_for_changes(self) -> None:
        self._refresh_untraced_code()
        if not self._watch.has_changed():
            return
        self._version += 1
        if self._version == _CHANGES_BEFORE_WARNING:
            logging.getLogger("keras_es").warning(
                "keras_es: a Python value that the fitness, the loss or a metric reads keeps "
                "changing, and each change has the step traced again. To save that time, keep "
                "the value in a `keras.Variable`, and change it with `assign`."
            )
