"""Carries a simulator's error unchanged through Keras's `fit` and `evaluate`."""

import contextlib

from keras_es.workers.errors import set_attributes


class WrappedError(Exception):
    """Holds an error, as its one argument, while it passes through `fit` or `evaluate`.

    They would strip the error of its cause, and take some kinds for the end of their data.
    """


class Unwrapping(contextlib.AbstractContextManager[None]):
    """Raises the error that a `WrappedError` holds.

    This is a class, because a generator could not raise a `StopIteration`.
    """

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        if not isinstance(raised, WrappedError):
            return
        error = raised.args[0]
        context = error.__context__
        try:
            raise error
        finally:  # raising has made the wrapper its context
            set_attributes(error, {"__context__": context})
