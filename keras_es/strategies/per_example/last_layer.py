"""How a last layer gets its gradient: by probes of its own units, and not from the candidates.

Little is computed after such a layer, so a probe costs hardly more than the score itself. With a
probe for each unit the result has next to no noise. A wider layer's units share the probes, and the
result is still far less noisy than a hidden layer's. `Feedback` carries it to the hidden layers.
"""

import functools
from collections.abc import Sequence

from keras import ops

from keras_es.backends import backend
from keras_es.core import Key, Tensor, Tree
from keras_es.graph.network import merge_calls
from keras_es.graph.records import LayerRecord, Reach
from keras_es.sampling import noise, scales
from keras_es.sampling.probing import draw_size_factors, lay_out_probes, probe
from keras_es.sources.passes import ExampleScores
from keras_es.strategies.per_example.method import GradientMethod, StepResult

# Streams of the step's key. The lower numbers belong to the pairs.
_PROBE_STREAM = 2**31 - 1
_SIZE_STREAM = 2**31 - 2


class LastLayers(GradientMethod):
    """For the last layer before each of the network's outputs.

    Attributes:
        served: The layers that get their whole gradient here. One whose positions are credited
            with single tokens learns more from its `Projection`, and is only probed for feedback.
        unit_gradients: After `finish`, the gradient of the mean loss at each layer's
            pre-activations, in their shape.
    """

    def __init__(
        self,
        records: Sequence[LayerRecord],
        examples: ExampleScores,
        key: Key,
        sigma: Tensor,
        is_silent: Tensor | None,
        is_vectorized: bool,
    ) -> None:
        """`is_silent` is as in `ScoredChunk`. `is_vectorized`: all probes run side by side."""
        self.records = records
        self.served = [record for record in records if record.info.reach is Reach.ALL]
        self.unit_gradients: dict[LayerRecord, Tensor] = {}
        self._examples = examples
        self._key = key
        self._sigma = sigma
        self._is_silent = is_silent
        self._map = backend.vectorized_map if is_vectorized else backend.map_rows

    def finish(self, sums: Tree, result: StepResult) -> None:
        for record in self.records:
            self.unit_gradients[record] = self._probe(record, result.harm.score_has_jumps)
        for record in self.served:
            result.add(
                record, record.weight_gradients(self.unit_gradients[record]), is_precise=True
            )

    def is_flat(self) -> Tensor:
        """After `finish`: whether no probe has changed a score."""
        are_zero = [ops.all(gradient == 0) for gradient in self.unit_gradients.values()]
        return ops.all(ops.stack(are_zero))

    def _probe(self, record: LayerRecord, score_has_jumps: Tensor) -> Tensor:
        """Moves the layer's units alone. A compiled step then drops all layers before it."""
        clean = self._examples.clean_pass
        held_statistics = merge_calls(
            other.make_calls() for other in clean.records if other.has_statistics
        )
        size = self._sigma * ops.cast(scales.of_units(record.measure_extent()), self._sigma.dtype)
        shape = ops.shape(record.z)
        factors = draw_size_factors(noise.fold_in(self._key, _SIZE_STREAM), shape[0], 1, size.dtype)
        size *= ops.where(score_has_jumps, ops.reshape(factors, (-1,) + (1,) * len(shape[1:])), 1.0)
        probe_key = noise.fold_in(self._key, _PROBE_STREAM)
        directions, signs = lay_out_probes(probe_key, shape, size.dtype)

        def score_examples(direction: Tensor) -> Tensor:
            movement = size * ops.reshape(direction, shape[1:]) * signs
            calls = {**held_statistics, **record.make_calls(movement, record.z)}
            return ops.sum(self._examples.rerun_and_score(calls), 0)

        score_all = functools.partial(self._map, score_examples)
        probed = probe(score_all, directions, self._examples.clean_scores, self._is_silent)
        score_gradients = ops.reshape(probed.gradients, shape) * signs / size
        return score_gradients / -ops.cast(shape[0], score_gradients.dtype)
