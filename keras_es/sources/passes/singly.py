"""Runs a large network's candidates one at a time, in about the memory of inference.

No candidate ever exists whole. Its version of a variable is made from its key when a layer reads
that variable, and is dropped when the next layer is called.
"""

import functools
from collections.abc import Callable

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Calls, Key, Tensor, Tree, compat
from keras_es.core.trees import zero_non_finite
from keras_es.graph.network import PureNetwork
from keras_es.sampling import noise
from keras_es.sampling.candidates import Candidates
from keras_es.sources.passes.clean import CleanPass, find_first_float


def score_singly(
    clean: CleanPass, candidates: Candidates, score: Callable[[Tree], Tensor]
) -> Tensor:
    """Stacks the `score` of each candidate's predictions, as (candidates, ...)."""
    signs = candidates.spec.signs

    def score_candidate(index: Tensor) -> Tensor:
        direction_key = noise.fold_in(candidates.key, index // len(signs))
        sign = ops.take(ops.array(signs), index % len(signs))
        candidate = _LazyCandidate(candidates, direction_key, sign)
        with clean.scope(candidate.make_weight_readers()):
            predictions = clean.rerun(candidate.wrap_calls(clean.problem.pure))
            return score(predictions)

    indices = ops.arange(candidates.spec.size, dtype="int32")
    indices = _delay_until(clean.score, indices)
    return ops.cast(backend.map_rows(score_candidate, indices), keras.config.floatx())


class _LazyCandidate:
    """Makes its version of a variable when a layer reads it, and only after that layer's input."""

    def __init__(self, candidates: Candidates, key: Key, sign: Tensor) -> None:
        self._candidates = candidates
        self._key = key
        self._sign = sign
        self._trace = backend.current_trace()
        self._layer_weights: dict[int, Tensor] = {}  # made for the current layer, by index

    def make_weight_readers(self) -> dict[int, Callable[[], Tensor]]:
        """For each trainable variable's index, a function that gives this candidate's version."""
        indices = range(len(self._candidates.weights))
        return {index: functools.partial(self._read_weight, index) for index in indices}

    def wrap_calls(self, pure: PureNetwork) -> Calls:
        """Calls for the layers with trainable weights, which tell this candidate of each start."""
        trained_ids = {id(weight) for weight in pure.weights}
        calls = {}
        for layer in pure.layers:
            if any(id(variable) in trained_ids for variable in compat.own_variables(layer)):
                calls[layer] = functools.partial(self._call_layer, pure.call_of(layer))
        return calls

    def _call_layer(self, call: Callable[..., Tree], *args: Tree, **options: Tree) -> Tree:
        """Drops the last layer's weights, and makes this layer's noise wait for its input."""
        if not self._is_in_traced_loop():
            self._layer_weights = {}
            layer_input = find_first_float(args)
            if layer_input is not None:
                self._key = self._key._replace(low=_delay_until(layer_input, self._key.low))
        return call(*args, **options)

    def _read_weight(self, index: int) -> Tensor:
        if self._is_in_traced_loop():
            return self._make_weight(index)
        if index not in self._layer_weights:
            self._layer_weights[index] = self._make_weight(index)
        return self._layer_weights[index]

    def _make_weight(self, index: int) -> Tensor:
        weight = self._candidates.weights[index]
        sigma = self._candidates.sigmas[index]
        signed_sigma = ops.cast(self._sign, sigma.dtype) * sigma
        return self._candidates.moved(weight, index, self._key, signed_sigma)

    def _is_in_traced_loop(self) -> bool:
        """Whether a layer has opened a trace of its own. No value may be kept from within that."""
        return backend.current_trace() != self._trace


def _delay_until(x: Tensor, integers: Tensor) -> Tensor:
    """Returns `integers` plus a zero that is known only once `x` is.

    Otherwise nothing keeps a backend from drawing the noise of all layers at the start.
    """
    zero = 0 * zero_non_finite(ops.sum(ops.ravel(x)[:1]))
    return integers + ops.cast(zero, integers.dtype)
