"""Finds the activations, the pooling or the BatchNorm that alone read a layer's output."""

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import noise
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.network.adapters.base import LayerAdapter, is_elementwise
from keras_es.network.followers import Followers
from keras_es.network.layer_info import LayerInfo
from keras_es.network.passes import PureNetwork, Scope
from keras_es.network.perturbations import Perturbation
from keras_es.network.rows import nudge, same_rows
from keras_es.network.tracer import Tracer

_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU)


class Readers:
    def __init__(self, pure: PureNetwork, batch: Batch, tracer: Tracer) -> None:
        self._pure, self._batch, self._tracer = pure, batch, tracer

    def followers(self, adapters: list[LayerAdapter]) -> dict[LayerAdapter, Followers]:
        found = {a: f for a in adapters if (f := self._following(a)) != Followers()}
        return self._sole_readers(found)

    def norms(
        self, adapters: list[LayerAdapter], held: dict[LayerInfo, Perturbation]
    ) -> dict[LayerAdapter, LayerInfo]:
        """For each layer whose pre-activation one of these BatchNorms alone reads, that one."""
        calls = self._tracer.calls
        unmasked = {
            i.adapter.layer: i
            for i in held
            if calls[i.adapter.layer][0].options.get("mask") is None
        }
        linear = (a for a in adapters if a.has_one_matrix and not a.is_repeated)
        linear = (a for a in linear if a.layer.activation is keras.activations.linear)
        readers = {adapter: self._tracer.reader_of(adapter.layer) for adapter in linear}
        found = {a: Followers((reader,)) for a, reader in readers.items() if reader in unmasked}
        return {a: unmasked[f.activations[0]] for a, f in self._sole_readers(found).items()}

    def _sole_readers(self, found: dict[LayerAdapter, Followers]) -> dict[LayerAdapter, Followers]:
        if not found or self._are_sole_readers(found):
            return found
        return {a: f for a, f in found.items() if self._are_sole_readers({a: f})}

    def _following(self, adapter: LayerAdapter) -> Followers:
        activations, layer = list[keras.Layer](), adapter.layer
        reader = self._tracer.reader_of(layer)
        while type(reader) in _ACTIVATIONS:
            activations.append(reader)
            reader = self._tracer.reader_of(reader)
        followers = Followers(tuple(activations))

        def activate(z: Tensor) -> Tensor:
            return followers.activate(adapter.activate(z))

        if not is_elementwise(activate, self._tracer.outputs[layer].shape[-1], layer.compute_dtype):
            return Followers()
        if not Followers.can_pool(reader) or any(
            part.activity_regularizer for part in (layer, *activations)
        ):
            return followers
        wide = np.sinh(np.linspace(-8, 8, 1001, dtype="float32"))[:, None] / 10
        with Scope():
            rises = np.all(np.diff(ops.convert_to_numpy(activate(ops.array(wide))), axis=0) > -1e-6)
        return followers._replace(pool=reader) if rises else followers

    def _are_sole_readers(self, found: dict[LayerAdapter, Followers]) -> bool:
        """Whether the predictions ignore all but the output of each layer's last follower."""

        def predict(spoilt: bool) -> Tree:
            values: dict[keras.Layer, Tensor] = {}
            for adapter, (activations, pool) in found.items():
                *inner, last = filter(None, (adapter.layer, *activations, pool))
                values |= {layer: self._tracer.outputs[layer] for layer in (*inner, last)}
                for layer in inner if spoilt else ():
                    values[layer] += nudge(values[layer], np.ones(values[layer].shape[0], bool))
            calls = {layer: lambda *_, v=value, **__: v for layer, value in values.items()}
            with Scope(self._pure.random_state(noise.key_of(0))):
                return self._pure.run(self._batch.x, calls)

        return same_rows(predict(False), predict(True), np.ones(0, bool))
