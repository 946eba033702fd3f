"""A fitness in plain Python, which the compiled step calls back into."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from keras_es.backends import backend
from keras_es.core.types import Tensor, Tree
from keras_es.objectives.function import FunctionScorer
from keras_es.objectives.objective import NotPerExample
from keras_es.objectives.scorer import Scorer


class HostScorer(FunctionScorer):
    """A trace must know the result's shape, so a single number is repeated for each row."""

    on_host = True

    def per_example(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        values = super().per_example(y_true, y_pred, sample_weight)
        if self.whole_batch:
            raise NotPerExample("the fitness gives one number for the whole batch")
        return values

    def _values(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> Tensor:
        arguments = (y_true, y_pred, sample_weight)
        with own_errors([self]):
            return backend.call_on_host(self._on_arrays, arguments, keras.tree.flatten(y_pred)[0])

    def _on_arrays(self, y_true: Tree, y_pred: Tree, sample_weight: Tree) -> np.ndarray:
        convert = functools.partial(np.asarray, dtype="float32")
        try:
            values = self._checked_call(convert, "", y_true, y_pred, sample_weight)
        except BaseException as error:
            if self.error is None:
                self.error = error
            raise
        if values.ndim == 0:
            return np.full(len(keras.tree.flatten(y_pred)[0]), values)
        return values.reshape(len(values), -1).mean(1)


@contextlib.contextmanager
def own_errors(scorers: Iterable[Scorer | None]) -> Iterator[None]:
    """A backend keeps only the text of a callback's error. This raises the error itself."""
    hosts = list(filter(None, scorers))
    for host in hosts:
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
