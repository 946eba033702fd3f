"""Runs the layers that precede every trainable weight once a step, and not once a candidate."""

import collections
import dataclasses
from collections.abc import Callable, Sequence

import keras

from keras_es.backends import backend
from keras_es.core import compat, trees
from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import Calls, PureNetwork


@dataclasses.dataclass(frozen=True)
class _Result:
    outputs: Tree
    seeds: dict[int, Tensor]  # the states that the call left, by their `id`

    def __call__(self, *args: Tree, **options: Tree) -> Tree:
        # A later layer may share a generator, and must draw what it drew in the clean pass.
        compat.get_stateless_scope().state_mapping.update(self.seeds)
        return trees.copied(self.outputs)  # a caller may change the containers


class Prefix:
    """What those layers put out in one step's clean pass."""

    def __init__(self, pure: PureNetwork, layers: Sequence[keras.Layer]) -> None:
        self._pure, self._early, self._trace = pure, layers, backend.current_trace()
        self._results = collections.defaultdict[keras.Layer, list[_Result | None]](list)

    def recording(self) -> Calls:
        return {layer: self._recorded(layer) for layer in self._early}

    def replaying(self) -> Calls:
        found = self._results.items()
        return {layer: first for layer, (first, *others) in found if first and not others}

    def _recorded(self, layer: keras.Layer) -> Callable[..., Tree]:
        original = self._pure.call_of(layer)

        def call(*args: Tree, **options: Tree) -> Tree:
            assigned = compat.get_stateless_scope().state_mapping
            before, outputs = dict(assigned), original(*args, **options)
            seeds = {key: value for key, value in assigned.items() if value is not before.get(key)}
            # No value may leave a traced loop or branch.
            is_free = backend.current_trace() == self._trace
            self._results[layer].append(_Result(trees.copied(outputs), seeds) if is_free else None)
            return outputs

        return call
