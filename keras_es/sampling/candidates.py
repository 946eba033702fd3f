"""The candidates of one step, regenerated from their seeds a chunk at a time."""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

import keras
import numpy as np
from keras import ops

from keras_es.backends import backend
from keras_es.core import Clean, Devices, Key, State, Tensor, Tree
from keras_es.sampling import noise


class Full(NamedTuple):
    """The noise E on one variable, with one number for each weight.

    `times` and `squared_norm` take one direction, of the variable's shape. `weighted_sum` takes a
    stack of directions, as (directions, *shape). `to_dense` takes either.
    """

    noise: Tensor

    def to_dense(self) -> Tensor:
        """E itself."""
        return self.noise

    def times(self, x: Tensor) -> Tensor:
        """x E, from (..., inputs) to (..., units)."""
        return ops.matmul(x, self.noise)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2."""
        return ops.sum(ops.square(weight + step * self.noise))

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        """sum_p coefficients[p] * E_p, for coefficients of (directions,)."""
        row = ops.cast(coefficients, self.noise.dtype)[None]
        flat_noise = ops.reshape(self.noise, (row.shape[1], -1))
        return ops.reshape(ops.matmul(row, flat_noise), self.noise.shape[1:])


class LowRank(NamedTuple):
    """The noise E = left^T right on one kernel, scaled to unit variance. It is used like `Full`."""

    left: Tensor  # (rank, inputs)
    right: Tensor  # (rank, units)

    def to_dense(self) -> Tensor:
        """E itself, as (inputs, units)."""
        return ops.matmul(ops.swapaxes(self.left, -1, -2), self.right)

    def times(self, x: Tensor) -> Tensor:
        """x E, from (..., inputs) to (..., units), without forming E."""
        return ops.matmul(ops.matmul(x, ops.transpose(self.left)), self.right)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2, without forming E."""
        inner_product = ops.sum(ops.matmul(self.left, weight) * self.right)
        left_gram = ops.matmul(self.left, ops.transpose(self.left))
        right_gram = ops.matmul(self.right, ops.transpose(self.right))
        noise_square = ops.sum(left_gram * right_gram)
        return ops.sum(ops.square(weight)) + 2 * step * inner_product + step * step * noise_square

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        """sum_p coefficients[p] * E_p, as one product of rank `directions * rank`."""
        weighted_left = self.left * ops.cast(coefficients, self.left.dtype)[:, None, None]
        left_rows = ops.reshape(weighted_left, (-1, weighted_left.shape[-1]))
        right_rows = ops.reshape(self.right, (-1, self.right.shape[-1]))
        return LowRank(left_rows, right_rows).to_dense()


# One direction in the space of the whole model: an entry for each trainable variable.
Direction: TypeAlias = list[Full | LowRank]


class NoiseSpec(NamedTuple):
    """How a strategy draws its candidates."""

    size: int  # the number of candidates
    mirrored: bool
    distribution: str
    rank: int | None  # of the noise on kernels; None is full rank
    is_scaled: bool = False  # whether each weight has a standard deviation of its own
    is_given: bool = False  # whether the noise comes ready, and is not drawn from the key

    @property
    def signs(self) -> tuple[float, ...]:
        """The sign of each candidate along one direction."""
        return (1.0, -1.0) if self.mirrored else (1.0,)

    @property
    def directions(self) -> int:
        """The number of directions. A mirrored pair shares one."""
        return self.size // len(self.signs)


class Layout(NamedTuple):
    """How the candidates of a step are run."""

    chunk_size: int  # the most candidates that are in memory at once
    factorable: frozenset[int]  # the indices of the weights whose noise may stay in two factors
    devices: Devices = Devices()
    # Fixes a pure function's first arguments. A step that runs eagerly also compiles it here.
    bind: Callable[..., Callable[..., Tree]] = functools.partial
    # For each variable that is read in steps: its index, and the size of noise that suits it, over
    # its own size. That noise is Gaussian, since noise of one size would never move the weights
    # beyond that size across a step.
    quantized: tuple[tuple[int, float], ...] = ()
    # Whether candidates run singly, and each variable's noise is drawn only when it is needed.
    regenerates: bool = False


class Chunk(NamedTuple):
    """Some consecutive directions, stacked on a new first axis."""

    position: Tensor  # 0 for the first chunk
    directions: Direction
    is_live: Tensor  # (width,): False for the directions that only pad the last chunk

    def map(self, function: Callable[[Direction], Tree]) -> Tree:
        """Calls `function` on each direction, and stacks the results."""
        if self.is_live.shape[0] > 1:
            return backend.vectorized_map(function, self.directions)
        direction = keras.tree.map_structure(lambda x: ops.squeeze(x, 0), self.directions)
        return keras.tree.map_structure(lambda x: ops.expand_dims(x, 0), function(direction))


class ScanResult(NamedTuple):
    """What `Candidates.scan` has collected over the chunks."""

    scores: Tensor
    totals: Tree


class Candidates:
    """The candidates `weights + sign * sigma * E_p`, for each direction p and each sign.

    E_p depends on the key, on p and on the weights' shapes, and not on the chunk that it falls in.
    Its entries have variance 1, unless `scales` gives each weight a standard deviation. If the
    spec `is_given`, `scales` is the noise itself: (directions, *shape) for each variable.

    Attributes:
        width: The number of directions in a chunk.
        chunks: The number of chunks.
    """

    def __init__(
        self,
        weights: list[Tensor],
        sigmas: list[Tensor],
        key: Key,
        spec: NoiseSpec,
        layout: Layout,
        scales: list[Tensor] | None = None,
    ) -> None:
        self.weights = weights
        self.sigmas = [ops.cast(s, w.dtype) for s, w in zip(sigmas, weights, strict=True)]
        self.key = key
        self.spec = spec
        self.layout = layout
        self.scales = scales
        self._low_rank_indices = layout.factorable if spec.rank else frozenset()

        # The chunks are as even as they can be, so that little of the last one is padding.
        max_width = max(1, layout.chunk_size // len(spec.signs))
        devices = layout.devices.count
        chunks_per_device = math.ceil(spec.directions / (max_width * devices))
        self.width = math.ceil(spec.directions / (chunks_per_device * devices))
        self.chunks = math.ceil(spec.directions / self.width)

    def scan(
        self, function: Callable[[Chunk], tuple[Tensor, Tree]], zeros: Tree, shape: Tree = ()
    ) -> ScanResult:
        """Runs `function` on each chunk in turn, with only one in memory on each device.

        `function` returns the chunk's scores, as (width, signs, *shape), and a tree like `zeros`.
        The result has all scores, as (directions, signs, *shape), and the sum of the trees.
        """

        def add_chunk(chunk: Chunk, so_far: ScanResult) -> ScanResult:
            scores, terms = function(chunk)
            scores = ops.cast(scores, so_far.scores.dtype)
            index = ops.reshape(chunk.position, (1, 1))
            table = ops.scatter_update(so_far.scores, index, scores[None])
            return ScanResult(table, _add_trees(so_far.totals, terms))

        row_shape = (len(self.spec.signs), *shape)
        empty_table = ops.zeros((self.chunks, self.width, *row_shape))
        table, totals = self._accumulate(add_chunk, ScanResult(empty_table, zeros))
        padded_scores = ops.reshape(table, (self.chunks * self.width, *row_shape))
        return ScanResult(padded_scores[: self.spec.directions], totals)

    def map(self, function: Callable[[Direction], Tensor], shape: Tree = ()) -> Tensor:
        """Stacks the results of `function`, from (signs, *shape) to (directions, signs, *shape)."""
        return self.scan(lambda chunk: (chunk.map(function), []), [], shape).scores

    def combine(self, coefficients: Tensor, squared: bool = False) -> list[Tensor]:
        """sum_p coefficients[p] * E_p for each variable. If `squared`, E_p's entries are squared.

        The coefficients are of (directions,).
        """
        combine_noise = self.layout.bind(_combine_noise, self.spec, self.layout, squared)
        return combine_noise(self.weights, self.sigmas, self.key, self.scales, coefficients)

    def noise_matrix(self) -> Tensor:
        """Each candidate's `sign * E_p`, flattened and joined, as (candidates, weights)."""

        def join(parts: list[Tensor], rows: int) -> Tensor:
            blocks = [ops.reshape(part, (rows, -1)) for part in parts]
            return ops.concatenate([ops.cast(block, keras.config.floatx()) for block in blocks], 1)

        def join_each_sign(direction: Direction) -> Tensor:
            row = join([drawn.to_dense() for drawn in direction], rows=1)
            return ops.concatenate([sign * row for sign in self.spec.signs])

        if self.scales and self.spec.is_given:
            return join(self.scales, rows=self.spec.size)
        weight_count = sum(math.prod(weight.shape) for weight in self.weights)
        return ops.reshape(self.map(join_each_sign, (weight_count,)), (-1, weight_count))

    def mean_square_weights(self) -> Tensor:
        """The mean square of each candidate's weights, as (candidates,)."""
        mean_squares = self.layout.bind(_mean_square_weights, self.spec, self.layout)
        return mean_squares(self.weights, self.sigmas, self.key, self.scales)

    def moved(self, weight: Tensor, index: int, key: Key, size: Tensor) -> Tensor:
        """`weight + size * E`, where E is the noise of variable `index` in the key's direction."""
        shapes = [tuple(variable.shape) for variable in self.weights]
        drawn = noise.draw_part(key, shapes, index, self.spec.distribution)
        return weight + ops.cast(size, weight.dtype) * ops.cast(drawn, weight.dtype)

    def stacked(self, position: Tensor) -> list[Tensor]:
        """One chunk's weights, each as (width * signs, *shape), in the order of the scores."""
        stacks = []
        directions = self._draw_chunk(position).directions
        for weight, sigma, direction in zip(self.weights, self.sigmas, directions, strict=True):
            step = sigma * direction.to_dense()
            moved = ops.stack([weight + sign * step for sign in self.spec.signs], 1)
            stacks.append(ops.reshape(moved, (-1, *weight.shape)))
        return stacks

    def _accumulate(self, add_chunk: Callable[[Chunk, Tree], Tree], zeros: Tree) -> Tree:
        """Passes a total through `add_chunk` with each chunk in turn.

        Each device starts from `zeros`, and their totals are summed. So `add_chunk` may only add.
        """

        def add_chunk_at(position: Tensor, total: Tree) -> Tree:
            return add_chunk(self._draw_chunk(position), total)

        def run_on_device(positions: range) -> Tree:
            if len(positions) == 1:
                return add_chunk(self._draw_chunk(positions.start), zeros)
            return backend.loop(positions.start, positions.stop, add_chunk_at, zeros)

        if self.layout.devices == Devices():
            return run_on_device(range(self.chunks))
        totals = self.layout.devices.deal(self.chunks, run_on_device)
        return functools.reduce(_add_trees, totals)

    def _draw_chunk(self, position: int | Tensor) -> Chunk:
        position = ops.convert_to_tensor(position, "int32")
        direction_indices = position * self.width + np.arange(self.width, dtype="int32")
        is_live = direction_indices < self.spec.directions
        if self.scales and self.spec.is_given:
            rows = ops.where(is_live, direction_indices, 0)
            given: Direction = []
            for stack, weight in zip(self.scales, self.weights, strict=True):
                given.append(Full(ops.cast(ops.take(stack, rows, axis=0), weight.dtype)))
            return Chunk(position, given, is_live)
        keys = noise.fold_in(self.key, direction_indices)
        return Chunk(position, self._draw_directions(keys), is_live)

    def _draw_directions(self, keys: Key) -> Direction:
        """One direction for each of a vector of keys, stacked."""
        rank = self.spec.rank or 0
        shapes: list[tuple[int, ...]] = []
        for index, weight in enumerate(self.weights):
            if index in self._low_rank_indices:
                shapes += [(rank, side) for side in weight.shape]
            else:
                shapes.append(tuple(weight.shape))
        draws = iter(noise.draw(keys, shapes, self.spec.distribution))
        gaussian_draws = self._draw_for_quantized(keys)

        directions: Direction = []
        for index, weight in enumerate(self.weights):
            drawn = next(draws)
            if index in gaussian_draws:
                drawn = gaussian_draws[index]
            drawn = ops.cast(drawn, weight.dtype)
            if index in self._low_rank_indices:
                right = ops.cast(next(draws), weight.dtype) / rank**0.5
                directions.append(LowRank(drawn, right))
            elif self.scales:
                directions.append(Full(drawn * self.scales[index]))
            else:
                directions.append(Full(drawn))
        return directions

    def _draw_for_quantized(self, keys: Key) -> dict[int, Tensor]:
        """Gaussian noise of (keys, *shape) for the variables that are read in steps, by index."""
        indices = [index for index, _ in self.layout.quantized]
        if not indices:
            return {}
        shapes = [tuple(self.weights[index].shape) for index in indices]
        draws = noise.draw(noise.fold_in(keys, 0), shapes, "gaussian")
        return dict(zip(indices, draws, strict=True))


def _mean_square_weights(
    spec: NoiseSpec,
    layout: Layout,
    weights: list[Tensor],
    sigmas: list[Tensor],
    key: Key,
    scales: list[Tensor] | None,
) -> Tensor:
    """`Candidates.mean_square_weights` as a pure function, which `Layout.bind` can compile."""
    candidates = Candidates(weights, sigmas, key, spec, layout, scales)

    def sum_squares(direction: Direction) -> Tensor:
        totals = []
        for sign in spec.signs:
            total = 0.0
            for drawn, weight, sigma in zip(direction, weights, candidates.sigmas, strict=True):
                total += ops.cast(drawn.squared_norm(weight, sign * sigma), keras.config.floatx())
            totals.append(total)
        return ops.stack(totals)

    weight_count = sum(math.prod(weight.shape) for weight in weights)
    return ops.ravel(candidates.map(sum_squares)) / weight_count


def _combine_noise(
    spec: NoiseSpec,
    layout: Layout,
    squared: bool,
    weights: list[Tensor],
    sigmas: list[Tensor],
    key: Key,
    scales: list[Tensor] | None,
    coefficients: Tensor,
) -> list[Tensor]:
    """`Candidates.combine` as a pure function, settings first, which `Layout.bind` can compile."""
    candidates = Candidates(weights, sigmas, key, spec, layout, scales)
    padding = candidates.chunks * candidates.width - spec.directions
    padded = ops.pad(coefficients, [[0, padding]])
    by_chunk = ops.reshape(padded, (candidates.chunks, candidates.width))

    def add_chunk(chunk: Chunk, totals: list[Tensor]) -> list[Tensor]:
        chunk_coefficients = ops.take(by_chunk, chunk.position, axis=0)
        new_totals = []
        for total, drawn in zip(totals, chunk.directions, strict=True):
            if squared:
                drawn = Full(ops.square(drawn.to_dense()))
            new_totals.append(total + drawn.weighted_sum(chunk_coefficients))
        return new_totals

    return candidates._accumulate(add_chunk, [ops.zeros_like(weight) for weight in weights])


def _add_trees(first: Tree, second: Tree) -> Tree:
    return keras.tree.map_structure(operator.add, first, second)


class Scores(NamedTuple):
    """The scores of a step's candidates, as vectors of (candidates,)."""

    compared: Tensor  # they may have been shifted, so that rounding keeps their differences
    logged: Tensor
    # Gives the candidates' scores and the clean network's, by which sigma is judged.
    beside_clean: Callable[[], tuple[Tensor, Tensor]]
    behaviors: np.ndarray | None = None


class Pass(Protocol):
    """The network without noise on one step's data, which is a minibatch or some episodes."""

    state: State

    @property
    def result(self) -> Clean: ...

    def scores(self, candidates: Candidates) -> Scores:
        """One score for each of these candidates around the network, on the same data."""

    def observed(self, state: State) -> State:
        """`state`, with what the layers have assigned in this step, such as running statistics."""
