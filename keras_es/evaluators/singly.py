"""Scores the candidates of a large network in about the memory that inference takes."""

import functools
from collections.abc import Callable

import keras
from keras import ops
from keras.backend import is_float_dtype

from keras_es.backends import backend
from keras_es.core import compat, noise
from keras_es.core.candidates import Candidates, Layout
from keras_es.core.protocols import Scores
from keras_es.core.trees import finite_part, is_dense
from keras_es.core.types import Batch, Key, State, Tensor, Tree
from keras_es.evaluators.clean import CleanPass, Problem
from keras_es.network.passes import Calls, PureNetwork


class SingleEvaluator(CleanPass):
    """A `CandidateEvaluator`. It runs one candidate at a time, and never holds one whole."""

    def __init__(
        self, problem: Problem, layout: Layout, state: State, batch: Batch, key: Key
    ) -> None:
        super().__init__(problem, state, batch, key)
        self.layout = layout

    def scores(self, candidates: Candidates) -> Scores:
        signs = candidates.spec.signs

        def score(number: Tensor) -> Tensor:
            key = noise.fold_in(candidates.key, number // len(signs))
            candidate = _Candidate(candidates, key, ops.take(ops.array(signs), number % len(signs)))
            with self._scope(candidate.weights):
                predictions = self._rerun(candidate.pacing(self._problem.pure))
                return self._problem.objective.total(self._batch, predictions)

        numbers = _after(self._score, ops.arange(candidates.spec.size, dtype="int32"))
        scores = ops.cast(backend.map_rows(score, numbers), keras.config.floatx())
        return Scores(scores, scores, lambda: (scores, self._score))


class _Candidate:
    """Its version of a variable is made when a layer reads it, and after that layer's input."""

    def __init__(self, candidates: Candidates, key: Key, sign: Tensor) -> None:
        self._candidates, self._key, self._sign = candidates, key, sign
        self._trace, self._made = backend.current_trace(), dict[int, Tensor]()
        self.weights = [functools.partial(self._weight, i) for i in range(len(candidates.weights))]

    def pacing(self, pure: PureNetwork) -> Calls:
        trained = set(map(id, pure.weights))
        owners = (one for one in pure.layers if trained & set(map(id, compat.own_variables(one))))
        return {layer: functools.partial(self._paced, pure.call_of(layer)) for layer in owners}

    def _paced(self, call: Callable[..., Tree], *args: Tree, **options: Tree) -> Tree:
        floats = (x for x in keras.tree.flatten(args) if is_dense(x) and is_float_dtype(x.dtype))
        if backend.current_trace() == self._trace:  # no value may leave a traced loop
            self._made = {}
            if (x := next(floats, None)) is not None:
                self._key = self._key._replace(low=_after(x, self._key.low))
        return call(*args, **options)

    def _weight(self, index: int) -> Tensor:
        made = self._made if backend.current_trace() == self._trace else {}
        if index not in made:
            weight, sigma = self._candidates.weights[index], self._candidates.sigmas[index]
            size = ops.cast(self._sign, sigma.dtype) * sigma
            made[index] = self._candidates.moved(weight, index, self._key, size)
        return made[index]


def _after(x: Tensor, integers: Tensor) -> Tensor:
    """The same integers, plus a zero that is known only once `x` is.

    Otherwise nothing keeps a backend from drawing the noise of all layers at the start.
    """
    return integers + ops.cast(0 * finite_part(ops.sum(ops.ravel(x)[:1])), integers.dtype)
