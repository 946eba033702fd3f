"""How a convolution, or any layer too wide for one step's candidates, gets its gradient.

A pair tells an example one score. But it also shows how a block's output moved, `m`, and how the
last layers' units moved, `o`. A regression of `o` on `m`, kept over many steps, is the block's
feedback matrix `M`, with `o = m M` as nearly as can be. In each step:

1. `measure` takes `m` and `o` from each pair, averaged over a coarse grid where they are large.
2. `sum_chunk` finds the change of `M` that would fit them, and `finish` applies it.
3. With `g` as an example's gradient at the last units, its gradient at the block's output is
   `g M^T`. That passes back through the block's activation, pooling and normalisation, and the
   layer's rule multiplies it by the layer's inputs.

No automatic differentiation takes part: activations are probed, and pooling and normalisation pass
the gradient by their known form. A recurrent cell's block ends in its output at each time step, and
`carry.py` leads from its gates to there. OPZO (Xiao et al. 2024, arXiv 2407.12516) has such
matrices too.
"""

from typing import NamedTuple, cast

import keras
from keras import ops

from keras_es.backends import backend
from keras_es.core import Tensor
from keras_es.core.trees import zero_non_finite
from keras_es.graph.blocks import SAMPLE_EXAMPLES, central_difference
from keras_es.graph.network import merge_calls
from keras_es.graph.records import LayerRecord, RepeatedRecord
from keras_es.preconditioning import damped_inverse
from keras_es.rules.cells import CellRule
from keras_es.rules.normalization import NormalizationRule
from keras_es.sampling import scales
from keras_es.sampling.candidates import Candidates
from keras_es.sources.passes import BatchPass
from keras_es.strategies.per_example.activation_readers import record_inputs
from keras_es.strategies.per_example.carry import Carry
from keras_es.strategies.per_example.feedback_plan import (
    FeedbackPlan,
    learns_from_all_noise,
    merge_heads,
    units_under_grid,
)
from keras_es.strategies.per_example.last_layer import LastLayers
from keras_es.strategies.per_example.method import GradientMethod, StepResult
from keras_es.strategies.per_example.pairs import Pair, ScoredChunk

STATE_NAME = "maps"  # of the feedback matrices, among the state's extras and so in saved files
GROUP_SIZE = 32  # the examples of a pair that are fitted together
# The fraction of a fitted change that is applied, if a step has one group. It grows with the root
# of the number of groups, up to 1.
_RATE = 0.28
_DAMPING = 0.01  # a direction that holds this share of a group's movement is fitted by half
_PROBE_SIZE = 0.1  # of an activation's probes, over the standard deviation of its input


class Movements(NamedTuple):
    """From the minus candidate to the plus one. Stacking adds a first axis for the pairs."""

    blocks: list[Tensor]  # `m` of each block, as (examples, its grid's units)
    outputs: Tensor  # `o`, as (examples, all last layers' units)


class Feedback(GradientMethod):
    """For all blocks with a feedback matrix. A block is a layer and any normalisation after it."""

    def __init__(
        self, plan: FeedbackPlan, clean: BatchPass, candidates: Candidates, last_layers: LastLayers
    ) -> None:
        self._plan = plan
        self._clean = clean
        self._candidates = candidates
        self._last_layers = last_layers
        self._matrices = clean.state.extras[STATE_NAME]

        records = {record.info.layer: record for record in clean.records}
        self._blocks = []
        for layers in plan.blocks:
            self._blocks.append([records[layer] for layer in layers])
        watched_blocks = [block[-1] for block in self._blocks if learns_from_all_noise(block[-1])]
        self.watched = [*watched_blocks, *last_layers.records]
        self._fits = _choose_fits(self._blocks)
        self._carries = {}
        for record, *_ in self._blocks:
            if isinstance(record.rule, CellRule):
                self._carries[record] = Carry(cast(RepeatedRecord, record))
        self._activation_derivatives = self._probe_activations()

    def zeros(self) -> list[Tensor]:
        return [ops.zeros_like(matrix) for matrix in self._matrices]

    def measure(self, pair: Pair) -> Movements:
        blocks = [self._measure_block(block[-1], pair) for block in self._blocks]
        outputs = []
        for record in self._last_layers.records:
            movement = pair.plus[record] - pair.minus[record]
            movement -= 2 * self._measure_own_noise(record, pair)  # no block has caused that
            outputs.append(self._pool(record, movement))
        return Movements(blocks, ops.concatenate(outputs, -1))

    def sum_chunk(self, chunk: ScoredChunk, measurements: Movements) -> list[Tensor]:
        both_are_finite = ops.all(chunk.is_finite, 1)
        matrices = []
        movements = []
        for fit in self._fits:
            matrices.append(ops.concatenate([self._matrices[index] for index in fit]))
            movements.append(ops.concatenate([measurements.blocks[index] for index in fit], -1))
        joined = fit_changes(matrices, Movements(movements, measurements.outputs), both_are_finite)

        changes = {}
        for fit, change in zip(self._fits, joined, strict=True):
            for index in fit:
                height = self._matrices[index].shape[0]
                changes[index] = change[:height]
                change = change[height:]
        return [changes[index] for index in range(len(self._blocks))]

    def finish(self, sums: list[Tensor], result: StepResult) -> None:
        matrices = self._update_matrices(sums)
        result.extras[STATE_NAME] = matrices
        last_gradients = self._sum_last_gradients()
        for block, matrix in zip(self._blocks, matrices, strict=True):
            grid_gradients = ops.matmul(last_gradients, ops.transpose(matrix))  # g M^T
            with self._clean.scope():
                self._pass_back(block, grid_gradients, result)

    def _measure_block(self, record: LayerRecord, pair: Pair) -> Tensor:
        """`m`: how the activations of a block's last layer moved across the pair."""
        if record in self._carries:
            gate_movement = 2 * self._measure_own_noise(record, pair)
            return self._pool(record, self._carries[record].forward(gate_movement))
        if record in self.watched:
            plus = pair.plus[record]
            minus = pair.minus[record]
        else:  # only what the layer's own noise has done counts
            step = self._measure_own_noise(record, pair)
            plus = record.z + step
            minus = record.z - step
        movement = record.activate(plus) - record.activate(minus)
        if self._plan.layers[record.info.layer].reader:  # `activate` does not know its activation
            movement *= ops.cast(self._activation_derivatives[record], movement.dtype)
        return self._pool(record, movement)

    def _measure_own_noise(self, record: LayerRecord, pair: Pair) -> Tensor:
        """How far the noise on a layer's own weights moves `z` in the plus candidate."""
        response = record.response(pair.direction, self._candidates.sigmas[record.indices[0]])
        return ops.cast(response, record.z.dtype)

    def _update_matrices(self, changes: list[Tensor]) -> list[Tensor]:
        """Applies at most the mean of the groups' changes, which cannot make a matrix diverge."""
        examples = ops.shape(self._last_layers.records[0].z)[0]
        groups_in_a_pair = (examples + GROUP_SIZE - 1) // GROUP_SIZE
        groups = ops.cast(
            self._candidates.spec.directions * groups_in_a_pair, keras.config.floatx()
        )
        rate = ops.minimum(_RATE * ops.sqrt(groups), 1.0) / groups
        matrices = []
        for matrix, change in zip(self._matrices, changes, strict=True):
            matrices.append(matrix + rate * zero_non_finite(change))
        return matrices

    def _sum_last_gradients(self) -> Tensor:
        """`g`: the last layers' gradients, summed over each cell of their grids."""
        sums = []
        for record, gradient in self._last_layers.unit_gradients.items():
            means = self._pool(record, gradient)
            cell_size = ops.size(gradient) // ops.size(means)
            sums.append(means * ops.cast(cell_size, means.dtype))
        return ops.concatenate(sums, -1)

    def _pass_back(
        self, block: list[LayerRecord], grid_gradients: Tensor, result: StepResult
    ) -> None:
        """From the gradient on the block's grid to those of its weights."""
        last = block[-1]
        grid = self._plan.grids[last.info.layer]
        gradient = grid.unpool(grid_gradients, units_under_grid(last))
        if last in self._carries:  # back through the cell's states, to its gates
            gradient = self._carries[last].backward(gradient)
        for record in reversed(block):
            gradient = ops.reshape(gradient, ops.shape(record.pooled))
            if record in self._activation_derivatives:  # back through the activation
                gradient *= ops.cast(self._activation_derivatives[record], gradient.dtype)
            gradient = record.unpool(gradient)  # back through any max-pooling

            share = 1 - self._plan.layers[record.info.layer].score_share
            result.add(record, [share * part for part in record.weight_gradients(gradient)])

            if record is not block[0]:  # back through the normalisation, to the layer before it
                norm = cast(NormalizationRule, record.rule)
                gradient = norm.input_gradient(record.x, ops.cast(gradient, record.x.dtype))

    def _probe_activations(self) -> dict[LayerRecord, Tensor]:
        """How far each unit's activation moves with its input, for the layers that have one."""
        sizes = {}
        for block in self._blocks:
            for record in block:
                width = self._plan.layers[record.info.layer].probe_width
                spread = scales.spread(record.pooled[:SAMPLE_EXAMPLES])
                sizes[record] = ops.cast(_PROBE_SIZE * width * spread, record.z.dtype)
        with self._clean.scope():
            above = self._activate_moved(sizes, 1.0)
        with self._clean.scope():
            below = self._activate_moved(sizes, -1.0)
        derivatives = {}
        for record in above:
            derivatives[record] = central_difference(above[record], below[record], sizes[record])
        return derivatives

    def _activate_moved(
        self, sizes: dict[LayerRecord, Tensor], sign: float
    ) -> dict[LayerRecord, Tensor]:
        """Each layer's activations, when all its units have moved by `sign` times its size."""
        activations = {}
        readers = {}
        for record, size in sizes.items():
            reader = self._plan.layers[record.info.layer].reader
            if reader:
                readers[record] = reader
            elif record.activate(record.z) is not record.z:
                activations[record] = record.activate(record.pooled + sign * size)
        if not readers:
            return activations

        # An activation in the user's own code shows only in a later layer's input. That takes a
        # pass, in which no recorded layer computes its product again.
        calls = []
        for record in self._clean.records:
            z = record.z + sign * sizes[record] if record in readers else record.z
            calls.append(record.make_calls(z=z))
        pure = self._clean.problem.pure
        inputs = record_inputs(pure, self._clean.batch.x, readers.values(), merge_calls(calls))
        for record, reader in readers.items():
            activations[record] = ops.reshape(inputs[reader], ops.shape(record.z))
        return activations

    def _pool(self, record: LayerRecord, values: Tensor) -> Tensor:
        """The mean of `values` over each cell of the layer's grid, as (examples, units)."""
        return self._plan.grids[record.info.layer].pooled(merge_heads(record, values))


def _choose_fits(blocks: list[list[LayerRecord]]) -> list[list[int]]:
    """The indices of the blocks of each regression.

    Blocks that learn from their own noise alone each cause a part of `o`. Fitted one by one, each
    would take the other parts for noise, so they are fitted together.
    """
    fits = []
    isolated = []
    for index, block in enumerate(blocks):
        if learns_from_all_noise(block[-1]):
            fits.append([index])
        else:
            isolated.append(index)
    return [*fits, isolated] if isolated else fits


def fit_changes(matrices: list[Tensor], movements: Movements, is_valid: Tensor) -> list[Tensor]:
    """For each feedback matrix, the sum over groups of the least change that would fit the group.

    That is the block method of Kaczmarz: `m^T (m m^T + damping)^-1 (o - m M)` for a group's rows.
    It needs no state but the matrix, and no setting depends on the rows' size. `is_valid`, of
    (pairs, examples), says which rows count.
    """
    for movement in (*movements.blocks, movements.outputs):
        is_valid = ops.logical_and(is_valid, ops.isfinite(ops.sum(ops.square(movement), -1)))
    outputs = _group_rows(movements.outputs, is_valid)
    blocks = [_group_rows(movement, is_valid) for movement in movements.blocks]

    # The small matrices of all blocks are stacked, as (blocks, groups, GROUP_SIZE, any).
    identity = ops.eye(GROUP_SIZE)
    grams = ops.stack([backend.exact_matmul(rows, ops.swapaxes(rows, 1, 2)) for rows in blocks])
    traces = ops.sum(grams * identity, (2, 3), keepdims=True)
    inverses = damped_inverse(ops.divide_no_nan(grams, traces), identity, _DAMPING)
    predictions = [ops.matmul(rows, matrix) for rows, matrix in zip(blocks, matrices, strict=True)]
    errors = outputs - ops.stack(predictions)
    coefficients = zero_non_finite(
        ops.divide_no_nan(backend.exact_matmul(inverses, errors), traces)
    )

    changes = []
    for rows, block_coefficients in zip(blocks, ops.unstack(coefficients), strict=True):
        changes.append(ops.matmul(ops.transpose(_ungroup(rows)), _ungroup(block_coefficients)))
    return changes


def _group_rows(movement: Tensor, is_valid: Tensor) -> Tensor:
    """From (pairs, examples, units) to (groups, GROUP_SIZE, units). Zeros fill the gaps."""
    movement = ops.where(is_valid[..., None], movement, 0.0)
    missing = -ops.shape(is_valid)[1] % GROUP_SIZE
    movement = ops.pad(movement, [(0, 0), (0, missing), (0, 0)])
    return ops.reshape(movement, (-1, GROUP_SIZE, movement.shape[-1]))


def _ungroup(groups: Tensor) -> Tensor:
    return ops.reshape(groups, (-1, groups.shape[-1]))
