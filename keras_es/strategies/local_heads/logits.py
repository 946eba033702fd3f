"""Scores logits as if the network had put them out, and probes them for the loss's gradient."""

import functools
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Batch, Key, Tensor
from keras_es.core.compat import Scope
from keras_es.core.trees import zero_non_finite
from keras_es.graph.blocks import Blocks, find_probe_width
from keras_es.graph.tape import Call
from keras_es.sampling import noise
from keras_es.sampling.probing import next_power_of_two, orthogonal_signs, probe
from keras_es.sources.data import DataSource

_MAX_PROBES = 64
_USUAL_RANGE = 8.0  # logits within this factor of 1 are of the usual size


class LogitGradients(NamedTuple):
    """What the probes of all logits have shown. Each gradient is of (examples, logits)."""

    of_heads: list[Tensor]  # the gradient of each head's mean loss
    of_network: Tensor  # the gradient of the model's mean loss
    network_scores: Tensor  # under the probes of the network's own logits: (probes, 2, examples)


class LogitProber:
    """Probes the logits of all heads and of the network at once.

    Those come as one stack of (heads + 1, examples, logits), with the network's last.
    """

    def __init__(
        self, source: DataSource, blocks: Blocks, calls: list[Call], trial_logits: np.ndarray
    ) -> None:
        """`calls` are those of the first batch, and `trial_logits` are random logits for it."""
        self._source = source
        self._blocks = blocks
        self._map = backend.map_rows if source.compiled.run_eagerly else backend.vectorized_map

        def score_eagerly(logits: np.ndarray) -> np.ndarray:
            with Scope():
                return ops.convert_to_numpy(self.score(calls, source.batch, logits))

        self._probe_width = find_probe_width(score_eagerly, trial_logits)

    def score(self, calls: list[Call], batch: Batch, logits: Tensor) -> Tensor:
        """Each example's score under logits of (examples, logits). Call it inside a scope."""
        logits = ops.reshape(logits, ops.shape(self._blocks.logits.tensor_in(calls)))
        predictions = self._blocks.predict(calls, logits)
        scores = self._source.problem.objective.per_example(batch, predictions)
        return ops.cast(scores, keras.config.floatx())

    def find_gradients(
        self, calls: list[Call], batch: Batch, logits: Tensor, key: Key, sigmas: Tensor
    ) -> LogitGradients:
        """Probes a stack of logits, with `sigmas` of (heads + 1, 1, 1). Call it inside a scope.

        A probe's signs are multiplied by random signs that differ between the examples.
        """
        stack_size = logits.shape[0]
        examples = ops.shape(logits)[1]
        width = logits.shape[2]
        sizes = sigmas * self._probe_width
        signs = ops.cast(noise.draw_row_signs(key, examples, width), sigmas.dtype)

        def score_moved(directions: Tensor) -> Tensor:
            moved = logits + directions[:, None, None] * signs * sizes
            moved = ops.reshape(moved, (directions.shape[0] * stack_size, examples, width))
            return self._map(functools.partial(self.score, calls, batch), moved)

        probes = min(next_power_of_two(width), _MAX_PROBES)
        directions = orthogonal_signs(probes, np.arange(width), sigmas.dtype)
        # No clean scores are given. So a side that is not finite counts as the worse of its pair,
        # and where both are not, their difference is zero.
        result = probe(score_moved, directions, np.nan)

        score_gradients = ops.reshape(result.gradients, ops.shape(logits)) * signs
        loss_gradients = score_gradients / (-sizes * ops.cast(examples, sizes.dtype))
        *of_heads, of_network = ops.unstack(loss_gradients, stack_size)
        scores = ops.reshape(result.scores, (probes, 2, stack_size, examples))
        return LogitGradients(of_heads, of_network, network_scores=scores[:, :, -1])


def measure_scales(logits: Tensor) -> Tensor:
    """What counts as 1 for each entry of a stack of logits, as (heads + 1, 1, 1).

    It is 1, unless the logits are huge or tiny. No head counts as smaller than the network.
    """
    sizes = ops.sqrt(ops.mean(ops.square(zero_non_finite(logits)), (1, 2), keepdims=True))
    sizes = ops.maximum(sizes, sizes[-1])
    if_tiny = ops.minimum(_USUAL_RANGE * sizes, 1.0)
    if_huge = sizes / _USUAL_RANGE
    return ops.where(sizes > 0, ops.maximum(if_tiny, if_huge), 1.0)
