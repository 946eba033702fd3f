"""Finds out what may be done with a network's layers, by running it eagerly on one real batch."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import layers, ops

from keras_es.core import noise, trees
from keras_es.core.types import Batch, Tensor, Tree
from keras_es.network.adapters.base import LayerAdapter, is_elementwise
from keras_es.network.followers import Followers
from keras_es.network.passes import PureNetwork, Scope, merged
from keras_es.network.perturbations import NodePerturbation, Perturbation
from keras_es.network.rows import near, nudge, rows_stay_apart, same_rows
from keras_es.network.tracer import Tracer

_ACTIVATIONS = (layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU)


class LayerInfo(NamedTuple):
    """Of an adapted layer that is called once, and whose weights nothing else reads."""

    adapter: LayerAdapter
    shared_input: bool  # no trainable weight acts before it, so all candidates feed it alike
    independent: bool = False  # it has been seen that its row i acts on prediction i alone
    exact: bool = False  # and its adapter's `project` is exact for its input
    followers: Followers = Followers()
    elementwise: bool = False
    kind: type[Perturbation] = NodePerturbation

    def record(self) -> Perturbation:
        return self.kind(self.adapter, self.followers, self.elementwise)


class Analysis:
    def __init__(self, pure: PureNetwork, batch: Batch) -> None:
        self._pure, self._batch = pure, batch
        self.tracer = tracer = Tracer(pure, batch.x)
        adapters = tracer.adapters()
        self.low_rank = [adapter for adapter in adapters if adapter.takes_low_rank]
        self._sole = [LayerInfo(one, one.layer in tracer.early) for one in tracer.sole(adapters)]

    def for_candidates(self, per_example: bool) -> list[LayerInfo]:
        """The layers that whole-model candidates follow, in the order of their calls.

        Those before a BatchNorm are not independent. Credit per example would miss what flows
        through the batch's statistics there, and the weights would drift along that error.
        """
        found = [info for info in self._sole if info.adapter.is_followed_by_candidates]
        inputs = {info: self.tracer.calls[info.adapter.layer][0].inputs for info in found}
        tried = [i for i, x in inputs.items() if per_example and x.shape[0] == self._batch.size]
        exact = [info for info in tried if info.adapter.can_project(inputs[info])]
        rough = [info for info in tried if info.adapter.projects_roughly]
        records = {info: self._recorded(info) for info in exact + rough}

        def apart(*chosen: LayerInfo) -> bool:
            moved = [records[info] for info in chosen]
            return self._stay_apart(moved, moved)

        if not apart(*records):
            exact, rough = list(filter(apart, exact)), [*itertools.takewhile(apart, rough[::-1])]
        followers = self._followers([info.adapter for info in rough])
        for place, info in enumerate(found):
            if info in exact + rough:
                found[place] = info._replace(
                    independent=True,
                    exact=info in exact,
                    followers=followers.get(info.adapter, Followers()),
                    elementwise=info.adapter.is_elementwise,
                )
        return found

    def for_probes(self) -> dict[LayerInfo, Perturbation]:
        """The layers that can be perturbed for each example apart, with their records here."""
        followers, found = self._followers([info.adapter for info in self._sole]), {}
        for adapter, shared_input, *_ in self._sole:
            own = followers.get(adapter, Followers())
            kind = adapter.perturbation(
                math.prod(own.pooled(self.tracer.outputs[adapter.layer]).shape[1:])
            )
            elementwise = not kind.on_weights and adapter.is_elementwise
            info = LayerInfo(adapter, shared_input, True, False, own, elementwise, kind)
            if (record := self._recorded(info)).z.shape[0] == self._batch.size and self._agrees(
                info
            ):
                found[info] = record
        # Dropping a BatchNorm couples the layers before it, so look again until none is dropped.
        while not self._stay_apart(records := list(found.values()), records):
            kept = {info: r for info, r in found.items() if self._stay_apart(records, [r])}
            found = kept if len(kept) < len(found) else {}
        return found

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

    def _recorded(self, info: LayerInfo) -> Perturbation:
        record, call = info.record(), self.tracer.calls[info.adapter.layer][0]
        with Scope():
            record.recording_call(info.adapter.record(call.inputs), **call.options)
        return record

    def _agrees(self, info: LayerInfo) -> bool:
        """Whether the record reruns the layer as it runs itself, clean and perturbed."""
        record, layer = info._replace(followers=Followers()).record(), info.adapter.layer
        inputs, options = self.tracer.calls[layer][0]
        x = trees.finite_part(info.adapter.record(inputs))
        with Scope():
            return (
                near(record.recording_call(x, **options), layer.call(x, **options))
                and near(record.probe_call(None, False, {})(x, **options), record.clean_call())
                and record.agrees(x, options)
            )

    def _stay_apart(self, records: Sequence[Perturbation], moved: Sequence[Perturbation]) -> bool:
        """Whether moving some examples at `moved` leaves the others' predictions alone."""

        def predict(rows: np.ndarray) -> Tree:
            moves = {record: nudge(record.target, rows) for record in moved}
            calls = merged(r.calls(r.probe_call(moves.get(r), False, {})) for r in records)
            with Scope():
                return self._pure.run(self._batch.x, calls)

        return not moved or rows_stay_apart(predict, int(self._batch.size))

    def _followers(self, adapters: list[LayerAdapter]) -> dict[LayerAdapter, Followers]:
        found = {a: f for a in adapters if (f := self._following(a)) != Followers()}
        if not found or self._are_sole_readers(found):
            return found
        return {a: f for a, f in found.items() if self._are_sole_readers({a: f})}

    def _following(self, adapter: LayerAdapter) -> Followers:
        activations, layer = list[keras.Layer](), adapter.layer
        reader = self.tracer.reader_of(layer)
        while type(reader) in _ACTIVATIONS:
            activations.append(reader)
            reader = self.tracer.reader_of(reader)
        followers = Followers(tuple(activations))

        def activate(z: Tensor) -> Tensor:
            return followers.activate(adapter.activate(z))

        if not is_elementwise(activate, self.tracer.outputs[layer].shape[-1], layer.compute_dtype):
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
                values |= {layer: self.tracer.outputs[layer] for layer in (*inner, last)}
                for layer in inner if spoilt else ():
                    values[layer] += nudge(values[layer], np.ones(values[layer].shape[0], bool))
            calls = {layer: lambda *_, v=value, **__: v for layer, value in values.items()}
            with Scope(self._pure.random_state(noise.key_of(0))):
                return self._pure.run(self._batch.x, calls)

        return same_rows(predict(False), predict(True), np.ones(0, bool))
