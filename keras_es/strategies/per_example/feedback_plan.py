"""Settles, on the first batch, which layers learn from a feedback matrix, and how far.

A layer gets one if the step's pairs are too few to resolve it, and it acts alike on all examples.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import keras
import numpy as np
from keras import ops

from keras_es.core import NOTHING, Tensor
from keras_es.core.compat import Scope
from keras_es.core.trees import is_dense
from keras_es.graph.agreement import Agreement
from keras_es.graph.analysis import Analysis
from keras_es.graph.blocks import find_normalizations, find_probe_width
from keras_es.graph.network import merge_calls
from keras_es.graph.records import LayerInfo, LayerRecord, RepeatedRecord
from keras_es.graph.trials import draw_large_movement, same_rows
from keras_es.rules.cells import CellRule
from keras_es.rules.conv import convolves
from keras_es.rules.dense import EinsumDenseRule
from keras_es.rules.normalization import BatchNormalizationRule, NormalizationRule
from keras_es.rules.pooling import Followers, Grid
from keras_es.strategies.per_example.activation_readers import find_readers
from keras_es.strategies.per_example.projection_plan import ProjectionPlan

# A pair of candidates resolves about this many of the directions in which noise can move a score.
_RESOLVED_PER_PAIR = 4
_FEW_DIRECTIONS = 16  # a network whose layers all have so few needs no feedback
_LEAST_SHARE = 0.05  # a smaller share for the step's own scores is not worth its sums
_MOST_UNITS = 1024  # on either side of a feedback matrix

_Block = tuple[LayerRecord, ...]  # a layer, and the normalisation after it if there is one


class FeedbackLayer(NamedTuple):
    """What is settled about a layer that learns from a feedback matrix."""

    score_share: float  # the part of its estimate that still comes from the step's own scores
    probe_width: float  # of its activation's probes: more for a step function
    reader: keras.Layer | None = None  # see `activation_readers.py`


class FeedbackPlan(NamedTuple):
    recorded: list[LayerInfo]  # the layers of which a step needs a record
    layers: dict[keras.Layer, FeedbackLayer]
    blocks: list[tuple[keras.Layer, ...]]  # for each matrix: a layer, and any normalisation after
    last_layers: list[keras.Layer]  # the last layer with a kernel before each output
    grids: dict[keras.Layer, Grid]  # over the units of those, and of each block's last layer

    def first_matrices(self) -> list[Tensor]:
        """Zeros of (the block's units, all last layers' units), for each block."""
        outputs = sum(self.grids[layer].units for layer in self.last_layers)
        return [ops.zeros((self.grids[block[-1]].units, outputs)) for block in self.blocks]


class FeedbackChoice(NamedTuple):
    plan: FeedbackPlan | None  # None where no layer needs a feedback matrix, or none can have one
    reason: str | None = None  # why there is no plan
    misled: Mapping[keras.Layer, str] = NOTHING  # the layers that a matrix would mislead, and why


class FeedbackPlanner:
    """Sorts the network's layers once. `choose` then makes the plan for a number of pairs."""

    def __init__(
        self,
        analysis: Analysis,
        projections: ProjectionPlan,
        outputs_by_weight: Sequence[tuple[int, ...]],
    ) -> None:
        self._analysis = analysis
        self._projections = projections
        self._infos = {info.layer: info for info in projections.recorded}
        self._choices: dict[int, FeedbackChoice] = {}

        self._held_norms = []  # the BatchNorms, whose statistics the candidates hold
        records = []
        for info in analysis.layers:
            record = analysis.record(self._infos.get(info.layer, info))
            if record.has_statistics:
                self._held_norms.append(record)
            elif isinstance(record.rule, BatchNormalizationRule):
                continue  # it runs on its moving averages
            if record.z.shape[0] == analysis.batch.size:
                records.append(record)

        self._kernel_layers = [record for record in records if not _is_norm(record)]
        self._last = _find_last_layers(self._kernel_layers, outputs_by_weight)
        self._last_grids = {r.info.layer: _choose_grid(r, _MOST_UNITS) for r in self._last}
        # For each layer that could have a matrix, the directions that its own estimate searches.
        self._dimensions = {}
        for record in records:
            if self._may_have_matrix(record):
                self._dimensions[record] = self._count_directions(record)

    def choose(self, pairs: int) -> FeedbackChoice:
        if pairs not in self._choices:
            self._choices[pairs] = self._make_choice(pairs)
        return self._choices[pairs]

    def _make_choice(self, pairs: int) -> FeedbackChoice:
        obstacle = self._find_obstacle(pairs)
        if obstacle:
            return FeedbackChoice(None, obstacle)

        shares = {record: self._choose_score_share(record, pairs) for record in self._dimensions}
        followers = self._find_followers()
        blocks = []
        for block in self._find_blocks(followers):
            if any(shares[record] < 1 for record in block):
                blocks.append(block)

        misled = self._find_misled(blocks)
        for record in self._dimensions:
            layer = record.info.layer
            if layer in misled and self._is_biased_without_matrix(record):
                return FeedbackChoice(None, f"{layer.name} can have none: {misled[layer]}", misled)
        blocks = [block for block in blocks if block[0].info.layer not in misled]
        if not blocks:
            reason = "no layer both needs one and acts alike on all examples"
            return FeedbackChoice(None, reason, misled)
        return FeedbackChoice(self._make_plan(blocks, shares, followers), misled=misled)

    def _is_projected(self, record: LayerRecord) -> bool:
        return record.info.layer in self._projections.methods

    def _may_have_matrix(self, record: LayerRecord) -> bool:
        if record in self._last:
            return False
        if isinstance(record.rule, CellRule) and not self._can_follow_carry(record):
            return False
        # Where the outputs have positions, a projection tells more than coarse grids would.
        outputs_have_positions = any(ops.ndim(last.z) > 2 for last in self._last)
        return not (outputs_have_positions and self._is_projected(record))

    def _can_follow_carry(self, record: LayerRecord) -> bool:
        """Whether `Carry` serves a cell, and a matrix has room for its output at each time step."""
        if not cast(CellRule, record.rule).carries_state:
            return False
        calls = self._analysis.tape.calls_of[record.info.loop]
        if len(calls) != 1 or not (is_dense(calls[0].x) and is_dense(calls[0].outputs)):
            return False
        return math.prod(units_under_grid(record).shape[1:]) <= _MOST_UNITS

    def _count_directions(self, record: LayerRecord) -> int:
        """How many directions of a layer's noise the step's own scores have to search."""
        weights = sum(math.prod(variable.shape) for variable in record.rule.variables)
        if self._is_projected(record):
            units = math.prod(record.z.shape[1:])
            return min(units, weights)
        return weights

    def _find_obstacle(self, pairs: int) -> str | None:
        """Why the network as a whole gets no feedback matrices; or None."""
        hidden = [record for record in self._kernel_layers if record in self._dimensions]
        most_directions = max((self._dimensions[record] for record in hidden), default=0)
        if most_directions <= max(_RESOLVED_PER_PAIR * pairs, _FEW_DIRECTIONS):
            return "no hidden layer is too wide for the candidates"
        last_units = sum(grid.units for grid in self._last_grids.values())
        if not last_units:
            return "no last layer can be probed"
        if last_units > _MOST_UNITS:
            return f"the last layers have over {_MOST_UNITS:,} units"
        if any(record.info.is_repeated for record in self._last):
            return "the last layer is called many times"
        is_known_to_be_last = list(self._last_grids) == [self._projections.last_layer]
        if not is_known_to_be_last and not self._act_only_through_last_layers(hidden):
            return "the outputs depend on more than each example's last units"
        return None

    def _act_only_through_last_layers(self, hidden: list[LayerRecord]) -> bool:
        """Whether `hidden` act only through the last layers, and those on their own example."""
        trials = self._analysis.trials
        every_example = np.ones(int(self._analysis.batch.size), bool)
        fixed = merge_calls(record.make_calls(z=record.z) for record in self._last)
        moved = merge_calls(
            record.make_calls(draw_large_movement(record.target, every_example))
            for record in hidden
        )
        if not same_rows(trials.run(fixed), trials.run(moved | fixed)):
            return False
        return trials.keeps_examples_apart([*self._held_norms, *self._last], self._last)

    def _is_biased_without_matrix(self, record: LayerRecord) -> bool:
        """Whether the layer's only other estimate is per batch, and before a held BatchNorm.

        That estimate misses all that the layer does to the statistics.
        """
        if self._is_projected(record):
            return False
        start = self._analysis.start_of(record.rule)
        return any(start < self._analysis.start_of(norm.rule) for norm in self._held_norms)

    def _choose_score_share(self, record: LayerRecord, pairs: int) -> float:
        """The part of a layer's estimate that comes from the step's own scores.

        That part's variance grows with the layer's directions, and with the other layers' noise.
        """
        variance = max(self._dimensions[record] * len(self._kernel_layers), 1)
        share = min(_RESOLVED_PER_PAIR * pairs / variance, 1.0)
        if share < _LEAST_SHARE or self._is_biased_without_matrix(record):
            return 0.0
        return share

    def _find_followers(self) -> dict[keras.Layer, Followers]:
        """The activations and the max-pooling that alone read each layer's output."""
        rules = [record.info.rule for record in self._dimensions if not record.info.is_repeated]
        followers = self._analysis.find_followers(rules)
        for layer in followers:
            if layer in self._projections.methods:  # a projection needs all of the layer's units
                followers[layer] = followers[layer]._replace(pool=None)
        return followers

    def _find_blocks(self, followers: Mapping[keras.Layer, Followers]) -> list[_Block]:
        called_once = [record for record in self._dimensions if not record.info.is_repeated]
        all_norms = [record for record in called_once if _is_norm(record)]
        kernels = [r for r in called_once if not _is_norm(r) and r.rule.is_elementwise]
        norms = find_normalizations(self._analysis, kernels, all_norms, followers)
        blocks: list[_Block] = []
        for record in self._dimensions:
            if record in norms:
                blocks.append((record, norms[record]))
            elif record not in norms.values():
                blocks.append((record,))
        return blocks

    def _find_misled(self, blocks: list[_Block]) -> dict[keras.Layer, str]:
        """The layers of the blocks whose effect differs between examples, each with the reason."""
        misled: dict[keras.Layer, str] = {}
        for block in blocks:
            info = block[-1].info
            if isinstance(info.rule, CellRule):  # it acts through its RNN's output
                obstacle = self._agreement_of_rnns.obstacle(info.loop)
            else:
                obstacle = self._agreement.obstacle(info.layer)
            if obstacle:
                misled |= {record.info.layer: obstacle for record in block}
        return misled

    @functools.cached_property
    def _agreement(self) -> Agreement:
        return Agreement(self._analysis, tuple(self._last_grids))

    @functools.cached_property
    def _agreement_of_rnns(self) -> Agreement:
        rnns = [r.info.loop for r in self._dimensions if isinstance(r.rule, CellRule)]
        return Agreement(self._analysis, tuple(self._last_grids), list(dict.fromkeys(rnns)))

    def _make_plan(
        self,
        blocks: list[_Block],
        shares: Mapping[LayerRecord, float],
        followers: Mapping[keras.Layer, Followers],
    ) -> FeedbackPlan:
        infos = dict(self._infos)
        layers = {}
        block_ends = []  # the record of each block's last layer, with its followers
        for block in blocks:
            for record in block:
                info = _with_followers(record, followers)
                infos[info.layer] = info
                followed = self._analysis.record(info)
                layers[info.layer] = FeedbackLayer(shares[record], _find_width(followed))
            block_ends.append(followed)

        without_activation = [record for record in block_ends if _may_hide_activation(record)]
        for record, reader in find_readers(self._analysis, without_activation).items():
            layers[record.info.layer] = FeedbackLayer(
                layers[record.info.layer].score_share, reader.probe_width, reader.layer
            )

        for record in (*self._last, *self._held_norms):
            infos.setdefault(record.info.layer, record.info._replace(has_fixed_input=False))
        return FeedbackPlan(
            recorded=[infos[info.layer] for info in self._analysis.layers if info.layer in infos],
            layers=layers,
            blocks=[_layers_of(block) for block in blocks],
            last_layers=list(self._last_grids),
            grids=self._last_grids | _choose_block_grids(block_ends),
        )


def learns_from_all_noise(record: LayerRecord) -> bool:
    """Whether a layer's matrix learns from all that moves the layer, and not from its noise alone.

    That teaches more, unless a skip connection carries most of the movement, as in a transformer.
    """
    if record.info.is_repeated:
        return False
    return _is_norm(record) or convolves(record.info.layer) or ops.ndim(record.z) == 2


def merge_heads(record: LayerRecord, z: Tensor) -> Tensor:
    """Puts the heads of attention side by side, since a mean over them would mean nothing."""
    has_heads = isinstance(record.rule, EinsumDenseRule) and ops.ndim(z) == 4
    sides = record.z.shape[2:]
    if not has_heads or not all(isinstance(side, int) for side in sides):
        return z
    return ops.reshape(z, (*ops.shape(z)[:2], math.prod(sides)))


def units_under_grid(record: LayerRecord) -> Tensor:
    """A tensor in the shape of what a layer's grid pools. For a cell, that is its outputs."""
    if isinstance(record.rule, CellRule):
        return cast(RepeatedRecord, record).uses[-1].states[0]
    return merge_heads(record, record.pooled)


def _is_norm(record: LayerRecord) -> bool:
    return isinstance(record.rule, NormalizationRule)


def _layers_of(block: _Block) -> tuple[keras.Layer, ...]:
    return tuple(record.info.layer for record in block)


def _find_last_layers(
    kernels: list[LayerRecord], outputs_by_weight: Sequence[tuple[int, ...]]
) -> list[LayerRecord]:
    """Of the layers with a kernel, in the order of the pass, the last before each output."""
    last_by_output = {}
    for record in kernels:
        for output in outputs_by_weight[record.indices[0]]:
            last_by_output[output] = record
    return [record for record in kernels if record in last_by_output.values()]


def _with_followers(record: LayerRecord, followers: Mapping[keras.Layer, Followers]) -> LayerInfo:
    """How a step records a layer that has a matrix: through its activations and max-pooling."""
    return record.info._replace(
        has_fixed_input=record.info.has_fixed_input and record.rule.has_candidate_response,
        followers=followers.get(record.info.layer, Followers()),
        elementwise=_is_norm(record) or record.rule.is_elementwise,
    )


def _may_hide_activation(record: LayerRecord) -> bool:
    """Whether no activation or pooling is known after the layer, so that one may be in code."""
    has_activation = record.activate(record.z) is not record.z
    return learns_from_all_noise(record) and not has_activation and not record.info.followers.pool


def _find_width(record: LayerRecord) -> float:
    """The width of the probes that the layer's activation needs."""

    def activate(z: np.ndarray) -> np.ndarray:
        with Scope():
            return ops.convert_to_numpy(ops.cast(record.activate(ops.array(z)), "float32"))

    sample = np.random.default_rng(0).standard_normal((64, record.z.shape[-1]), "float32")
    return find_probe_width(activate, sample)


def _choose_block_grids(block_ends: list[LayerRecord]) -> dict[keras.Layer, Grid]:
    # The layers that learn from their own noise alone drown each other, so they share the units.
    isolated = [record for record in block_ends if not learns_from_all_noise(record)]
    grids = {}
    for record in block_ends:
        most_units = _MOST_UNITS
        if record in isolated and not isinstance(record.rule, CellRule):
            most_units //= len(isolated)
        grids[record.info.layer] = _choose_grid(record, most_units)
    return grids


def _choose_grid(record: LayerRecord, most_units: int) -> Grid:
    if isinstance(record.rule, NormalizationRule):
        channels_first = record.rule.axes(record.x) == [1]
    else:
        channels_first = getattr(record.info.layer, "data_format", None) == "channels_first"
    example_shape = tuple(units_under_grid(record).shape[1:])
    return Grid.over(example_shape, channels_first, most_units)
