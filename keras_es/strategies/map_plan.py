"""Which layers of a network learn from a map under `PerExampleES`, and how far."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import keras
import numpy as np
from keras import ops

from keras_es.core import NOTHING, Calls, Tensor, Tree, compat
from keras_es.core.compat import Scope
from keras_es.core.trees import is_dense
from keras_es.graph.agreement import Agreement
from keras_es.graph.analysis import Analysis
from keras_es.graph.blocks import probe_width, step_width
from keras_es.graph.network import PureNetwork, merged
from keras_es.graph.records import LayerInfo, LayerRecord, Reach
from keras_es.graph.trials import nudge, same_rows
from keras_es.rules.cells import CellRule
from keras_es.rules.conv import convolves
from keras_es.rules.dense import EinsumDenseRule
from keras_es.rules.normalization import BatchNormalizationRule, NormalizationRule
from keras_es.rules.pooling import Followers, Grid, can_unpool
from keras_es.strategies.credits import CreditPlan

# A pair of candidates resolves about this many of the directions in which noise can move a score.
_RESOLVED = 4
_SMALL = 64  # a network whose layers all have so few directions needs no maps
_LEAST_SHARE = 0.01  # a smaller one is not worth its sums
_MOST_UNITS = 1024  # on either side of a map


class Mapped(NamedTuple):
    """What is settled about a layer that learns from a map."""

    share: float  # of the estimate from the step's own scores, beside that from the map
    width: float  # of the probe of its activation: more for a step function
    reader: keras.Layer | None = None  # whose input shows an activation that is not a known layer


class MapPlan(NamedTuple):
    layers: list[LayerInfo]  # of which a step needs a record
    mapped: dict[keras.Layer, Mapped]
    blocks: list[tuple[keras.Layer, ...]]  # for each map: a layer, and any normalisation after it
    ends: list[keras.Layer]  # the last layer before each output
    grids: dict[keras.Layer, Grid]  # on those, and on each block's last layer

    def first_maps(self) -> list[Tensor]:
        outputs = sum(self.grids[end].units for end in self.ends)
        return [ops.zeros((self.grids[block[-1]].units, outputs)) for block in self.blocks]

    def share_of(self, info: LayerInfo) -> float:
        """Of the candidates' scores in any layer's estimate. A last layer has probes instead."""
        if info.layer in self.ends:
            return float(info.reach is not Reach.ALL)
        return self.mapped[info.layer].share if info.layer in self.mapped else 1.0


class MapChoice(NamedTuple):
    plan: MapPlan | None  # None where no layer needs a map, or none can have one
    reason: str | None = None  # for that
    misled: Mapping[keras.Layer, str] = NOTHING  # those that a map would mislead, and why


def choose_maps(
    analysis: Analysis, credits: CreditPlan, reaches: Sequence[tuple[int, ...]], pairs: int
) -> MapChoice:
    """A layer gets a map if the pairs cannot resolve it, and it is seen to act alike on examples.

    `reaches` has the outputs that each weight can change.
    """

    planned = {info.layer: info for info in credits.layers}
    every = [analysis.record(planned.get(info.layer, info)) for info in analysis.layers]
    held = [record for record in every if record.has_statistics]
    usable = (r for r in every if r in held or not isinstance(r.rule, BatchNormalizationRule))
    records = [record for record in usable if record.z.shape[0] == analysis.batch.size]
    kernels = [record for record in records if not is_norm(record)]
    last = {output: record for record in kernels for output in reaches[record.indices[0]]}
    ends = [record for record in kernels if record in last.values()]
    credited = {record for record in records if record.info.layer in credits.kinds}
    # Where the outputs have positions, a layer's own credit tells more than coarse grids would.
    left = {*ends, *(credited if any(ops.ndim(end.z) > 2 for end in ends) else ())}
    free = (r for r in records if r not in left and not isinstance(r.rule, CellRule))
    sizes = {record: _directions(record, record in credited) for record in free}
    inner = [record for record in kernels if record in sizes]
    grids = {end.info.layer: _grid(end, _MOST_UNITS) for end in ends}
    if max(map(sizes.__getitem__, inner), default=0) <= max(_RESOLVED * pairs, _SMALL):
        return MapChoice(None, "no hidden layer is too wide for the candidates")
    if not 0 < sum(grid.units for grid in grids.values()) <= _MOST_UNITS:
        return MapChoice(None, f"the last layers have over {_MOST_UNITS:,} units")
    if any(end.info.is_repeated for end in ends):
        return MapChoice(None, "the last layer is called many times")
    if not ([*grids] == [credits.last] or _are_ends(analysis, ends, held, inner)):
        return MapChoice(None, "the outputs depend on more than each example's last units")

    # The variance of a step's own estimate grows with the layer, and with the others' noise.
    shares = {r: min(_RESOLVED * pairs / max(n * len(kernels), 1), 1.0) for r, n in sizes.items()}
    latest = max((analysis.start_of(record.rule) for record in held), default=-math.inf)
    # Under held statistics, an estimate for the whole batch would be wrong.
    helpless = {r for r in shares if r not in credited and analysis.start_of(r.rule) < latest}
    for record, share in shares.items():
        shares[record] = 0.0 if record in helpless or share < _LEAST_SHARE else share
    followers = analysis.followers(r.info.rule for r in sizes if not r.info.is_repeated)
    for layer in followers.keys() & credits.kinds.keys():  # its credit is on all of its units
        followers[layer] = followers[layer]._replace(pool=None)
    blocks = [b for b in _blocks(analysis, sizes, followers) if min(map(shares.__getitem__, b)) < 1]
    misled = _find_misled(Agreement(analysis, tuple(grids)), blocks)
    blocks = [block for block in blocks if block[0].info.layer not in misled]
    for layer in (record.info.layer for record in shares if record in helpless):
        if layer in misled:
            return MapChoice(None, f"{layer.name} can have none: {misled[layer]}", misled)
    if not blocks:
        return MapChoice(None, "no layer both needs one and acts alike on all examples", misled)
    # The layers that learn from their own noise alone drown each other, so they share the units.
    units = _MOST_UNITS // max(sum(not is_watched(block[-1]) for block in blocks), 1)
    mapped, bare = {}, []
    for block in blocks:
        for record in block:
            layer, rule = record.info.layer, record.rule
            planned[layer] = record.info._replace(
                shared_input=record.info.shared_input and rule.is_followed_by_candidates,
                followers=followers.get(layer, Followers()),
                elementwise=is_norm(record) or rule.is_elementwise,
            )
            own = analysis.record(planned[layer])
            mapped[layer] = Mapped(shares[record], _width(own))
        grids[layer] = _grid(own, _MOST_UNITS if is_watched(own) else units)
        is_bare = own.activate(own.z) is own.z and not own.info.followers.pool
        bare += [own] if is_bare and is_watched(own) else []
    for layer, (reader, width) in _readers(analysis, bare).items():
        mapped[layer] = mapped[layer]._replace(width=width, reader=reader)
    for record in (*ends, *held):
        planned.setdefault(record.info.layer, record.info._replace(shared_input=False))
    plan = MapPlan(
        [planned[info.layer] for info in analysis.layers if info.layer in planned],
        mapped,
        [tuple(record.info.layer for record in block) for block in blocks],
        [end.info.layer for end in ends],
        grids,
    )
    return MapChoice(plan, misled=misled)


def _find_misled(
    agreement: Agreement, blocks: list[tuple[LayerRecord, ...]]
) -> dict[keras.Layer, str]:
    """The layers of the blocks whose effect differs between examples, each with the reason."""
    misled = {}
    for block in blocks:
        if obstacle := agreement.obstacle(block[-1].info.layer):
            misled |= {record.info.layer: obstacle for record in block}
    return misled


def is_norm(record: LayerRecord) -> bool:
    return isinstance(record.rule, NormalizationRule)


def is_watched(record: LayerRecord) -> bool:
    """Whether its map learns from all that moves the layer, and not from its own noise alone.

    That teaches more, unless it also goes round the layer, as most of it does in a transformer.
    """
    is_whole = is_norm(record) or convolves(record.info.layer) or ops.ndim(record.z) == 2
    return is_whole and not record.info.is_repeated


def inputs_of(
    pure: PureNetwork, x: Tree, readers: Iterable[keras.Layer], calls: Calls
) -> dict[keras.Layer, Tensor]:
    """In a pass with these `calls`. Call it inside a scope."""
    seen, originals = {}, {layer: calls.get(layer) or pure.call_of(layer) for layer in readers}

    def noting(layer: keras.Layer, inputs: Tensor, /, *args: Tree, **options: Tree) -> Tree:
        seen[layer] = inputs
        return originals[layer](inputs, *args, **options)

    pure.run(x, {**calls, **{layer: functools.partial(noting, layer) for layer in originals}})
    return seen


def by_position(record: LayerRecord, z: Tensor) -> Tensor:
    """With the heads of attention side by side, since a mean over them would mean nothing."""
    has_heads = isinstance(record.rule, EinsumDenseRule) and ops.ndim(z) == 4
    if not (has_heads and all(isinstance(side, int) for side in record.z.shape[2:])):
        return z
    return ops.reshape(z, (*ops.shape(z)[:2], math.prod(record.z.shape[2:])))


def _directions(record: LayerRecord, is_credited: bool) -> int:
    """Of a layer's noise, those that the step's own estimate has to search."""
    weights = sum(math.prod(variable.shape) for variable in record.rule.variables)
    return min(math.prod(record.z.shape[1:]), weights) if is_credited else weights


def _are_ends(
    analysis: Analysis, ends: list[LayerRecord], held: list[LayerRecord], inner: list[LayerRecord]
) -> bool:
    """Whether the `inner` layers act only through these, which act on their own example alone."""
    trials, rows = analysis.trials, np.ones(int(analysis.batch.size), bool)
    fixed = merged(end.rerun(z=end.z) for end in ends)
    moved = merged(record.rerun(nudge(record.target, rows)) for record in inner)
    is_screened = same_rows(trials.run(fixed), trials.run(moved | fixed))
    return is_screened and trials.stay_apart([*held, *ends], ends)


def _blocks(
    analysis: Analysis, records: Iterable[LayerRecord], followers: Mapping[keras.Layer, Followers]
) -> list[tuple[LayerRecord, ...]]:
    """Each layer, with the normalisation that alone reads what its followers put out, if any."""
    of, chains = {r.info.layer: r for r in records if not r.info.is_repeated}, {}
    for layer, record in of.items():
        chain = followers.get(layer, Followers()).layers
        norm = of.get(analysis.reader_of([layer, *chain][-1]))
        if norm and is_norm(norm) and not is_norm(record) and record.rule.is_elementwise:
            chains[layer] = [*chain, norm.info.layer]
    norms = {of[layer]: of[chains[layer][-1]] for layer in analysis.read_only_by(chains)}
    return [(r, norms[r]) if r in norms else (r,) for r in records if r not in norms.values()]


def _readers(
    analysis: Analysis, records: list[LayerRecord]
) -> dict[keras.Layer, tuple[keras.Layer, float]]:
    """Finds activations in the user's own code, or after a residual sum; and each one's `width`.

    The next layer with weights or a window then reads as many numbers, each moved by one unit.
    """
    readers = {}
    for record in records:
        own = analysis.tape.of[record.info.layer][0]
        later = (call for call in analysis.tape.calls if call.span.start > own.span.stop)
        call = next((call for call in later if _mixes(call.operation)), own)
        has_input = (
            call is not own and call.arguments[0] and is_dense(call.x) and not call.is_looped
        )
        is_once = has_input and len(analysis.tape.of[call.operation]) == 1
        if is_once and call.x is not own.outputs and ops.size(call.x) == ops.size(record.z):
            readers[record] = call.operation

    def inputs(move: Callable[[Tensor], Tensor]) -> list[np.ndarray]:
        calls = merged(record.rerun(z=record.z + move(record.z)) for record in readers)
        with analysis.trials.scope():
            seen = inputs_of(analysis.pure, analysis.batch.x, readers.values(), calls)
        return [
            ops.convert_to_numpy(ops.cast(seen[one], "float32")).ravel() for one in readers.values()
        ]

    def chosen(shape: Sequence[int]) -> np.ndarray:
        return np.random.default_rng(0).random(shape, "float32") < 0.5

    def far(z: Tensor) -> Tensor:
        return nudge(z, np.ones(z.shape[0], bool))

    moves = (
        ops.zeros_like,
        lambda z: ops.where(chosen(z.shape), far(z), 0.0),
        lambda z: far(z) / 64,
    )
    found = {}
    for record, plain, moved, near in zip(
        readers, *map(inputs, moves if readers else ()), strict=True
    ):
        differs = ~np.isclose(plain, moved, equal_nan=True)
        if differs.any() and not differs[~chosen(plain.shape)].any():
            found[record.info.layer] = readers[record], probe_width(plain, near)
    return found


def _mixes(operation: keras.Operation) -> bool:
    is_single = isinstance(operation, keras.Layer) and len(compat.layers_of(operation)) == 1
    return is_single and bool(
        compat.own_parameters(operation) or hasattr(operation, "pool_size") or can_unpool(operation)
    )


def _width(record: LayerRecord) -> float:
    def activate(z: np.ndarray) -> np.ndarray:
        with Scope():
            return ops.convert_to_numpy(ops.cast(record.activate(ops.array(z)), "float32"))

    sample = np.random.default_rng(0).standard_normal((64, record.z.shape[-1]), "float32")
    return step_width(activate, sample)


def _grid(record: LayerRecord, most: int) -> Grid:
    is_first = getattr(record.info.layer, "data_format", None) == "channels_first" or (
        isinstance(record.rule, NormalizationRule) and record.rule.axes(record.x) == [1]
    )
    return Grid.over(tuple(by_position(record, record.pooled).shape[1:]), is_first, most)
