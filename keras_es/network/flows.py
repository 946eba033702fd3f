"""Notes how large the inputs and outputs of some layers are in a step's clean pass."""

import functools
from collections.abc import Callable, Iterable

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import compat, scales, trees
from keras_es.core.types import Tensor, Tree
from keras_es.network.passes import Calls, PureNetwork


class Flows:
    def __init__(self, pure: PureNetwork, recorded: Iterable[keras.Layer]) -> None:
        """It watches the layers with trainable weights of their own, but for the `recorded`."""
        trained, left_out = set(map(id, pure.weights)), {*recorded, *pure.factored}
        self._pure, self._trace = pure, backend.current_trace()
        self._seen: dict[int, Callable[[], scales.Flow]] = {}
        self._owners = {
            layer
            for layer in compat.layers_of(pure.network)[1:]
            if layer not in left_out and not trained.isdisjoint(map(id, compat.own_weights(layer)))
        }

    def recording(self) -> Calls:
        """No value leaves a traced loop, so the layer around one stands for those within."""
        looping = keras.layers.RNN | keras.layers.Wrapper
        return {
            layer: functools.partial(self._call, layer, self._pure.call_of(layer))
            for layer in self._pure.layers
            if not self._owners.isdisjoint(
                compat.layers_of(layer) if isinstance(layer, looping) else [layer]
            )
        }

    def sizes(self, weights: list[Tensor]) -> list[Tensor]:
        """For each trainable variable, as `scales.of_variable` gives it."""
        flows = (self._seen.get(id(variable)) for variable in self._pure.weights)
        pairs = zip(weights, flows, strict=True)
        return [scales.of_variable(weight, flow and flow()) for weight, flow in pairs]

    def _call(
        self, layer: keras.Layer, call: Callable[..., Tree], *args: Tree, **options: Tree
    ) -> Tree:
        outputs = call(*args, **options)
        if backend.current_trace() == self._trace:
            ends = _first_float(args), _first_float(outputs)
            flow = functools.cache(lambda: scales.Flow(*map(scales.spread, ends)))
            self._seen = dict.fromkeys(map(id, layer.trainable_variables), flow) | self._seen
        return outputs


def _first_float(tree: Tree) -> Tensor:
    dense = filter(trees.is_dense, keras.tree.flatten(tree))
    return next((x for x in dense if keras.backend.is_float_dtype(x.dtype)), ops.ones(()))
