"""Finds out what may be done with a network's layers, by running it eagerly on one real batch."""

import contextlib
import functools
import itertools
import math

import keras
from keras import ops

from keras_es.core import trees, whitening
from keras_es.core.shortcuts import agrees
from keras_es.core.types import Batch
from keras_es.network.adapters import FAMILIES, FIRST_FAMILIES
from keras_es.network.adapters.normalization import (
    BatchNormalizationAdapter,
    BatchNormalizationPerturbation,
)
from keras_es.network.credits import Credit, PatchCredit, WhitenedCredit
from keras_es.network.followers import Followers
from keras_es.network.layer_info import LayerInfo
from keras_es.network.passes import PureNetwork, Scope, merged
from keras_es.network.perturbations import Perturbation, RepeatedPerturbation
from keras_es.network.readers import Readers
from keras_es.network.shortcuts import Shortcuts
from keras_es.network.tokens import Reach
from keras_es.network.tracer import Tracer
from keras_es.network.trials import Trials

_NO_ROWS = "its rows are not the examples"
_MIXED = "its output reaches the predictions of other examples"


class Analysis:
    def __init__(self, pure: PureNetwork, batch: Batch, first_rules: bool = False) -> None:
        """Under `first_rules`, it finds only what the first release did."""
        self._pure, self._batch, self._first_rules = pure, batch, first_rules
        self.tracer = tracer = Tracer(pure, batch.x)
        self.trials, self._readers = Trials(pure, batch, tracer), Readers(pure, batch, tracer)
        adapters = tracer.adapters(FIRST_FAMILIES if first_rules else FAMILIES)
        self.unusable = Shortcuts(pure, batch.x, tracer, self.trials.scrambled).unusable(adapters)
        self.adapters = [adapter for adapter in adapters if adapter.layer not in self.unusable]
        self.prefix = [layer for layer in tracer.prefix if layer not in self.unusable]
        self.low_rank = [adapter for adapter in self.adapters if adapter.takes_low_rank]
        self._sole = [LayerInfo(a, a.layer in tracer.early) for a in tracer.sole(self.adapters)]
        # Why a layer is not credited per example, where its kind could be.
        self.obstacles = dict.fromkeys(
            (a.layer for a in self.adapters if not tracer.alone_reads(a)),
            "something else reads its weights too",
        )
        self.obstacles |= self.unusable
        shared = (layer for layer in tracer.layers if getattr(layer, "has_heads", False))
        self.obstacles |= dict.fromkeys(shared, "each example meets all of its noise")

    def for_whole_batches(self) -> list[LayerInfo]:
        """The layers whose product with the noise a mirrored pair of candidates can share."""
        return [i for i in self._sole if i.shared_input and i.adapter.is_followed_by_candidates]

    def for_candidates(self, tokens: int | None) -> list[LayerInfo]:
        """The layers that whole-model candidates follow, in the order of their calls.

        `tokens` is how many scores an example has, if it has one for each of its positions.
        """
        found = {info: r for info, r in self._records().items() if self._is_followed(info, r)}
        held = {info: r for info, r in found.items() if info.held}
        kinds = {info: self._credit(info, r) for info, r in found.items() if not info.held}
        tried = [info for info, kind in kinds.items() if kind]

        def apart(*chosen: LayerInfo) -> bool:
            moved = [found[info] for info in chosen]
            return self.trials.stay_apart([*held.values(), *moved], moved)

        credited = tried
        if not apart(*tried):
            rough = [info for info in tried if kinds[info] is PatchCredit]
            credited = [info for info in tried if info not in rough and apart(info)]
            credited += itertools.takewhile(apart, rough[::-1])
            self.obstacles |= {info.adapter.layer: _MIXED for info in tried if info not in credited}
        first = min((self.tracer.start_of(info.adapter) for info in credited), default=math.inf)
        if all(self.tracer.start_of(info.adapter) <= first for info in held):
            held = {}
        norms = self._readers.norms(
            [i.adapter for i in credited if kinds[i] is not WhitenedCredit], held
        )
        reaches = self.trials.reaches(
            {i: found[i] for i in found if i in credited}, None if held else tokens
        )
        ends = [info.adapter for info in credited if kinds[info] is PatchCredit]
        ends = [*(a for a in ends if a not in norms), *(info.adapter for info in norms.values())]
        followers = self._readers.followers(
            [adapter for adapter in ends if not adapter.is_repeated]
        )

        last = [i for i in found if i in credited and ops.ndim(found[i].z) == 2][-1:]
        last = [
            i for i in last if not self._first_rules and self.trials.screens_off(i.adapter.layer)
        ]

        def settled(info: LayerInfo) -> LayerInfo:
            adapter, kind, reach = info.adapter, kinds.get(info), reaches.get(info, Reach.ALL)
            if info not in credited and not info.held:
                return info
            if kind is WhitenedCredit and reach is Reach.OWN:
                kind = Credit
            elif kind is not WhitenedCredit:
                reach = Reach.ALL
            norm = norms[adapter].adapter.layer if adapter in norms else None
            return info._replace(
                independent=not info.held,
                credit=kind,
                followers=followers.get(adapter, Followers()),
                elementwise=info.held or adapter.is_elementwise,
                reach=reach,
                norm=norm,
                is_last=info in last,
            )

        return [settled(info) for info in found if info in held or not info.held]

    def with_own_statistics(
        self, found: list[LayerInfo]
    ) -> tuple[list[LayerInfo], dict[keras.Layer, str]] | None:
        """The layers and obstacles for candidates that take their own batch statistics.

        None where holding them leaves nothing out: where only a credited layer that feeds one
        BatchNorm directly comes before it.
        """
        start_of, held = self.tracer.start_of, [info.adapter for info in found if info.held]
        last = max(map(start_of, held), default=-math.inf)
        direct = [i.adapter for i in found if i.norm and i.credit is Credit and len(held) == 1]
        covered = {index for adapter in direct for index in adapter.indices}
        if covered >= {index for index, work in self.tracer.first_read.items() if work < last}:
            return None
        before = [info for info in found if not info.held and start_of(info.adapter) < last]
        plain = {i: LayerInfo(i.adapter, i.shared_input, kind=i.kind) for i in before}
        reason = "it comes before a BatchNorm and is not decorrelated"
        obstacles = {info.adapter.layer: reason for info in before} | self.obstacles
        return [plain.get(info, info) for info in found if not info.held], obstacles

    def for_probes(self, tokens: int | None) -> dict[LayerInfo, Perturbation]:
        """The layers that can be perturbed for each example apart, with their records here."""
        followers, found = self._readers.followers([info.adapter for info in self._sole]), {}
        for adapter, shared_input, *_ in self._sole:
            own = followers.get(adapter, Followers())
            kind = adapter.perturbation(
                math.prod(own.pooled(self.tracer.outputs[adapter.layer]).shape[1:])
            )
            elementwise = not kind.on_weights and adapter.is_elementwise
            info = LayerInfo(adapter, shared_input, True, None, own, elementwise, kind)
            record = self._recorded(info)
            if record.z.shape[0] != self._batch.size:
                self.obstacles[adapter.layer] = _NO_ROWS
            elif not self._agrees(info):
                self.obstacles[adapter.layer] = "its probes do not act as its weights do"
            else:
                found[info] = record
        for info, record in self._repeated.items():
            found[info._replace(independent=True, elementwise=info.adapter.is_elementwise)] = record
        found = self._in_order(found)
        # Dropping a BatchNorm couples the layers before it, so look again until none is dropped.
        while not self.trials.stay_apart(records := list(found.values()), records):
            kept = {info: r for info, r in found.items() if self.trials.stay_apart(records, [r])}
            kept = kept if len(kept) < len(found) else {}
            self.obstacles |= {info.adapter.layer: _MIXED for info in found if info not in kept}
            found = kept
        on_units = {info: record for info, record in found.items() if not record.on_weights}
        is_mixed = any(record.has_statistics for record in found.values())
        reaches = self.trials.reaches(on_units, None if is_mixed else tokens)
        return {info._replace(reach=reaches.get(info, Reach.ALL)): r for info, r in found.items()}

    def _records(self) -> dict[LayerInfo, Perturbation]:
        """Of the layers that candidates might follow."""
        infos = [info for info in self._sole if info.adapter.is_followed_by_candidates]
        infos += [
            info._replace(shared_input=False, kind=BatchNormalizationPerturbation, held=True)
            for info in self._sole
            if isinstance(info.adapter, BatchNormalizationAdapter) and not self._first_rules
        ]
        return self._in_order({info: self._recorded(info) for info in infos} | self._repeated)

    def _is_followed(self, info: LayerInfo, record: Perturbation) -> bool:
        return record.has_statistics if info.held else info.adapter.is_followed_by_candidates

    def _in_order(self, found: dict[LayerInfo, Perturbation]) -> dict[LayerInfo, Perturbation]:
        return dict(sorted(found.items(), key=lambda item: self.tracer.start_of(item[0].adapter)))

    def _credit(self, info: LayerInfo, record: Perturbation) -> type[Credit] | None:
        adapter, x = info.adapter, record.x
        if x.shape[0] != self._batch.size:
            self.obstacles[adapter.layer] = _NO_ROWS
        elif adapter.can_project(x):
            return Credit
        elif adapter.projects_roughly:
            return PatchCredit
        elif adapter.has_rows and not self._first_rules:
            if adapter.rows(x).shape[1] <= whitening.MOST_ROWS:
                return WhitenedCredit
            self.obstacles[adapter.layer] = f"an example feeds it over {whitening.MOST_ROWS} rows"
        return None

    @functools.cached_property
    def _repeated(self) -> dict[LayerInfo, Perturbation]:
        """The layers that are called many times, and that can be rerun as they run themselves."""

        def recorded(*infos: LayerInfo) -> dict[LayerInfo, Perturbation]:
            records = {info: info.record() for info in infos}
            with contextlib.suppress(Exception):  # calls of unlike shapes do not stack
                with Scope():
                    self._pure.run(self._batch.x, merged(r.recording() for r in records.values()))
                for record in records.values():
                    record.finish()
                calls = merged(r.probing(ops.zeros_like(r.z), False, {}) for r in records.values())
                return records if self.trials.predicts_as_ever(calls) else {}
            return {}

        adapters = [] if self._first_rules else self.tracer.repeated(self.adapters)
        infos = [LayerInfo(adapter, False, kind=RepeatedPerturbation) for adapter in adapters]
        found = recorded(*infos) if infos else {}
        for info in () if found or len(infos) == 1 else infos:
            found |= recorded(info)
        found = {info: r for info, r in found.items() if r.z.shape[0] == self._batch.size}
        unlike = "its calls are not all on the same examples, in one shape"
        self.obstacles |= {info.adapter.layer: unlike for info in infos if info not in found}
        return found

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
            clean, probe = record.recording_call(x, **options), record.probe_call(None, False, {})
            return agrees(lambda: probe(x, **options), clean) and record.agrees(x, options)
