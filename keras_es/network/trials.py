"""Shows on real numbers how far a change in a layer reaches: to which examples, and tokens."""

import bisect
import functools
import math
from collections.abc import Sequence

import keras
import numpy as np

from keras_es.core import trees
from keras_es.core.shortcuts import agrees
from keras_es.core.types import Batch, Tree
from keras_es.network.layer_info import LayerInfo
from keras_es.network.passes import Calls, PureNetwork, Scope, merged
from keras_es.network.perturbations import Perturbation
from keras_es.network.rows import nudge, rows_stay_apart, same_rows
from keras_es.network.tokens import Reach
from keras_es.network.tracer import Tracer


class Trials:
    def __init__(self, pure: PureNetwork, batch: Batch, tracer: Tracer) -> None:
        self._pure, self._batch, self._tracer = pure, batch, tracer

    def scrambled(self, size: float) -> Scope:
        """With noise on all weights, since a kernel of zeros would hide what flows through it."""
        return Scope.of({id(v): v.value + size * e for v, e in self._noise})

    def couples_examples(self) -> bool:
        """Whether an example's prediction depends on the rest of its batch."""
        x, size = self._batch.x, int(self._batch.size)
        if any(leaf is None or leaf.shape[:1] != (size,) for leaf in keras.tree.flatten(x)):
            return True

        def predict(rows: np.ndarray) -> Tree:
            others = np.where(rows, np.roll(np.arange(size), 1), np.arange(size))
            with Scope():
                return self._pure.run(trees.take(x, others), {})

        try:
            return not rows_stay_apart(predict, size)
        except Exception:  # sparse and ragged inputs cannot be indexed like this
            return True

    def stay_apart(self, records: Sequence[Perturbation], moved: Sequence[Perturbation]) -> bool:
        """Whether moving some examples at `moved` leaves the others' predictions alone."""

        def predict(rows: np.ndarray) -> Tree:
            moves = {record: nudge(record.target, rows) for record in moved}
            calls = merged(r.probing(moves.get(r), False, {}) for r in records)
            with Scope():
                return self._pure.run(self._batch.x, calls)

        return not moved or rows_stay_apart(predict, int(self._batch.size))

    def predicts_as_ever(self, calls: Calls) -> bool:
        with Scope():
            return agrees(lambda: self._pure.run(self._batch.x, calls), self._tracer.predictions)

    def screens_off(self, layer: keras.Layer) -> bool:
        """Whether no weight changes the predictions while this layer's output is held."""

        def predict(size: float) -> Tree:
            with self.scrambled(size):
                return self._pure.run(self._batch.x, {layer: lambda *_, **__: held})

        held = self._tracer.outputs[layer]
        return held is self._tracer.predictions or same_rows(
            predict(0), predict(1), np.ones(0, bool)
        )

    def reaches(
        self, records: dict[LayerInfo, Perturbation], tokens: int | None
    ) -> dict[LayerInfo, Reach]:
        """A layer reaches no fewer tokens than those after it, so each reach is a last stretch."""
        if tokens is None:
            return {}

        def has_positions(record: Perturbation) -> bool:
            shape, adapter = tuple(record.pooled.shape), record.adapter
            has_more = adapter.has_rows and adapter.rows(record.x).shape[1] != tokens
            return len(shape) > 2 and shape[1] == tokens and not has_more

        infos = [info for info, record in records.items() if has_positions(record)]

        def holds(reach: Reach, start: int) -> bool:
            moved = [records[info] for info in infos[start:]]

            def predict(positions: np.ndarray) -> Tree:
                calls = merged(r.probing(nudge(r.target, positions, 1), False, {}) for r in moved)
                with self.scrambled(0.5):
                    return self._pure.run(self._batch.x, calls)

            return reach.holds(predict, tokens)

        found, start = dict[LayerInfo, Reach](), 0
        for reach in (Reach.LATER, Reach.OWN):
            key = functools.partial(holds, reach)
            start = bisect.bisect_left(range(len(infos)), True, start, key=key)
            found |= dict.fromkeys(infos[start:], reach)
        return found

    @functools.cached_property
    def _noise(self) -> list[tuple[keras.Variable, np.ndarray]]:
        rng = np.random.default_rng(0)
        return [
            (v, (rng.normal(size=v.shape) / math.sqrt(math.prod(v.shape[:-1]))).astype(v.dtype))
            for v in self._pure.weights
        ]
