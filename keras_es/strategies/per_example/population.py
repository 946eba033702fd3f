"""The default population. Where feedback serves, the time is better spent on more steps."""

import math
from collections.abc import Callable

from keras_es.graph.records import LayerInfo
from keras_es.rules.cells import CellRule
from keras_es.rules.normalization import NormalizationRule
from keras_es.sampling.candidates import NoiseSpec
from keras_es.sampling.probing import next_power_of_two
from keras_es.sources import planning
from keras_es.sources.data import DataSource
from keras_es.strategies.per_example.feedback_plan import FeedbackChoice, FeedbackPlan
from keras_es.strategies.per_example.projection_plan import ProjectionPlan
from keras_es.strategies.per_example.sequences import SpanProjection

# A pair gives a feedback matrix one row to fit for each example. A step should have this many rows
# for each unit of the largest matrix, within the limits below.
_ROWS_PER_UNIT = 0.5
_LEAST_PAIRS = 2
_MOST_PAIRS = 8


def choose_population(
    source: DataSource,
    usual: NoiseSpec,
    projections: ProjectionPlan,
    choose_feedback: Callable[[int], FeedbackChoice],
) -> int:
    """The number of candidates in a step.

    Args:
        source: The network and its first batch.
        usual: The candidates of a network without feedback matrices.
        projections: Which layers are credited per example.
        choose_feedback: Makes the plan of the feedback matrices for a number of pairs.
    """
    infos = source.analysis.layers
    all_have_rules = sum(len(info.rule.indices) for info in infos) == len(source.pure.weights)
    if not all_have_rules or source.has_joint_penalty:
        return usual.size

    if planning.runs_singly(source.pure.network):
        # The matrix of a layer on a sequence has only that layer's own noise to learn from.
        if _has_cell(infos) or SpanProjection in projections.methods.values():
            return usual.size
        choice = choose_feedback(1)
        return 2 if choice.plan and not choice.misled else usual.size

    footprint = source.measure_footprint(usual)
    if planning.fits_one_chunk(footprint, usual):  # fewer candidates would save next to nothing
        return usual.size
    affordable = min(planning.count_affordable_directions(footprint), usual.directions)
    plan = choose_feedback(min(affordable, _LEAST_PAIRS)).plan
    if plan is None:
        return usual.size
    kernels = [info for info in infos if not isinstance(info.rule, NormalizationRule)]
    hidden = [info for info in kernels if info.layer not in plan.last_layers]
    unserved = [info for info in hidden if info.layer not in plan.layers]
    if not unserved:
        return 2 * min(_count_pairs_for_matrices(plan, int(source.batch.size)), affordable)
    # A layer without a matrix learns from the step's own scores, and so from every further pair.
    if _has_cell(unserved) or 2 * _count_weights(unserved) > _count_weights(hidden):
        return usual.size
    return 2 * affordable


def _count_pairs_for_matrices(plan: FeedbackPlan, batch_size: int) -> int:
    rows = _ROWS_PER_UNIT * max(grid.units for grid in plan.grids.values())
    pairs = next_power_of_two(math.ceil(rows / batch_size))  # which divides evenly into chunks
    return min(max(pairs, _LEAST_PAIRS), _MOST_PAIRS)


def _has_cell(infos: list[LayerInfo]) -> bool:
    return any(isinstance(info.rule, CellRule) for info in infos)


def _count_weights(infos: list[LayerInfo]) -> int:
    return sum(math.prod(weight.shape) for info in infos for weight in info.rule.variables)
