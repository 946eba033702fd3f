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

    `times` and `squared_norm` take one direction, `weighted_sum` a stack of them, `formed` either.
    """

    noise: Tensor

    def formed(self) -> Tensor:
        return self.noise

    def times(self, x: Tensor) -> Tensor:
        """x E."""
        return ops.matmul(x, self.noise)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2."""
        return ops.sum(ops.square(weight + step * self.noise))

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        row = ops.cast(coefficients, self.noise.dtype)[None]
        total = ops.matmul(row, ops.reshape(self.noise, (row.shape[1], -1)))
        return ops.reshape(total, self.noise.shape[1:])


class LowRank(NamedTuple):
    """E = left^T right, of shapes (rank, inputs) and (rank, units), scaled to unit variance."""

    left: Tensor
    right: Tensor

    def formed(self) -> Tensor:
        return ops.matmul(ops.swapaxes(self.left, -1, -2), self.right)

    def times(self, x: Tensor) -> Tensor:
        """x E, without forming E."""
        return ops.matmul(ops.matmul(x, ops.transpose(self.left)), self.right)

    def squared_norm(self, weight: Tensor, step: Tensor) -> Tensor:
        """|weight + step E|^2, without forming E."""
        cross = ops.sum(ops.matmul(self.left, weight) * self.right)
        left_gram, right_gram = (ops.matmul(factor, ops.transpose(factor)) for factor in self)
        own = ops.sum(left_gram * right_gram)
        return ops.sum(ops.square(weight)) + 2 * step * cross + step * step * own

    def weighted_sum(self, coefficients: Tensor) -> Tensor:
        left = self.left * ops.cast(coefficients, self.left.dtype)[:, None, None]
        rows = (ops.reshape(factor, (-1, factor.shape[-1])) for factor in (left, self.right))
        return LowRank(*rows).formed()


# One direction in the space of the whole model: an entry for each trainable variable.
Direction: TypeAlias = list[Full | LowRank]


class NoiseSpec(NamedTuple):
    """How a strategy draws its candidates."""

    size: int
    mirrored: bool
    distribution: str
    rank: int | None
    is_scaled: bool = False  # whether each weight has a standard deviation of its own

    @property
    def signs(self) -> tuple[float, ...]:
        return (1.0, -1.0) if self.mirrored else (1.0,)

    @property
    def directions(self) -> int:
        return self.size // len(self.signs)


class Layout(NamedTuple):
    """How the candidates of a step are run."""

    chunk_size: int  # the most candidates that are in memory at once
    factorable: frozenset[int]  # the weights whose noise it can apply as two factors
    devices: Devices = Devices()
    # Fixes a pure function's first arguments. A step that runs eagerly also compiles it here.
    bind: Callable[..., Callable[..., Tree]] = functools.partial
    # The weights that are read in steps, and the size of noise that suits each, over its own size.
    # Their noise is Gaussian. One size of noise would never move those beyond it across a step.
    quantized: tuple[tuple[int, float], ...] = ()
    # Whether candidates run singly, and each variable's noise is drawn only when it is needed.
    regenerates: bool = False


class Chunk(NamedTuple):
    """Some consecutive directions, stacked on a new first axis."""

    position: Tensor  # 0 for the first chunk
    directions: Direction
    live: Tensor  # False for the directions that only pad the last chunk

    def map(self, function: Callable[[Direction], Tree]) -> Tree:
        """The stacked results of `function` on each direction."""
        if self.live.shape[0] > 1:
            return backend.vectorized_map(function, self.directions)
        result = function(keras.tree.map_structure(lambda x: ops.squeeze(x, 0), self.directions))
        return keras.tree.map_structure(lambda x: ops.expand_dims(x, 0), result)


class Candidates:
    """The candidates `weights + sign * sigma * E_p`, for each direction p and each sign.

    E_p depends on the key, on p and on the weights' shapes, and not on the chunk that it falls in.
    Its entries have variance 1, unless `scales` gives each weight a standard deviation.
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
        self.spec = spec
        self.scales = scales
        self.key = key
        self._factored = layout.factorable if spec.rank else frozenset()
        most = max(1, layout.chunk_size // len(spec.signs))
        self.layout, devices = layout, layout.devices.count
        turns = math.ceil(spec.directions / (most * devices))
        self.width = math.ceil(spec.directions / (turns * devices))  # of a chunk
        self.chunks = math.ceil(spec.directions / self.width)

    def scan(
        self, function: Callable[[Chunk], tuple[Tensor, Tree]], zeros: Tree, shape: Tree = ()
    ) -> tuple[Tensor, Tree]:
        """Run `function` on each chunk in turn, holding only one on each device.

        It returns the chunk's scores, (directions, signs), and a tree shaped like `zeros`.
        The result is the scores of all candidates, and the sum of the trees.
        """

        def visit(chunk: Chunk, held: Tree) -> Tree:
            scores, part = function(chunk)
            place = ops.reshape(chunk.position, (1, 1))
            table = ops.scatter_update(held[0], place, ops.cast(scores, held[0].dtype)[None])
            return table, keras.tree.map_structure(operator.add, held[1], part)

        blank = ops.zeros((self.chunks, self.width, len(self.spec.signs), *shape))
        table, total = self._fold(visit, (blank, zeros))
        rows = ops.reshape(table, (self.chunks * self.width, len(self.spec.signs), *shape))
        return rows[: self.spec.directions], total

    def map(self, function: Callable[[Direction], Tensor], shape: Tree = ()) -> Tensor:
        """`function` gives a `shape` for each sign; returns (directions, signs, *shape)."""
        return self.scan(lambda chunk: (chunk.map(function), []), [], shape)[0]

    def combine(self, coefficients: Tensor, squared: bool = False) -> list[Tensor]:
        """sum_p coefficients[p] * E_p for each weight, or the same over the squares of E_p."""
        combined = self.layout.bind(_combined, self.spec, self.layout, squared)
        return combined(self.weights, self.sigmas, self.key, self.scales, coefficients)

    def _combine(self, coefficients: Tensor, squared: bool) -> list[Tensor]:
        padding = self.chunks * self.width - self.spec.directions
        rows = ops.reshape(ops.pad(coefficients, [[0, padding]]), (self.chunks, self.width))

        def visit(chunk: Chunk, totals: list[Tensor]) -> list[Tensor]:
            row, parts = ops.take(rows, chunk.position, axis=0), chunk.directions
            if squared:
                parts = [Full(ops.square(part.formed())) for part in parts]
            return [total + e.weighted_sum(row) for total, e in zip(totals, parts, strict=True)]

        return self._fold(visit, [ops.zeros_like(weight) for weight in self.weights])

    def moved(self, weight: Tensor, index: int, key: Key, size: Tensor) -> Tensor:
        """`weight + size * E`, with one variable's part of the direction that has this key."""
        shapes = [tuple(one.shape) for one in self.weights]
        drawn = noise.draw_part(key, shapes, index, self.spec.distribution)
        return weight + ops.cast(size, weight.dtype) * ops.cast(drawn, weight.dtype)

    def stacked(self, position: Tensor) -> list[Tensor]:
        """The weights of one chunk's candidates, stacked in the order of their scores."""
        stacks = []
        directions = self._chunk(position).directions
        for weight, sigma, direction in zip(self.weights, self.sigmas, directions, strict=True):
            step = sigma * direction.formed()
            moved = ops.stack([weight + sign * step for sign in self.spec.signs], 1)
            stacks.append(ops.reshape(moved, (-1, *weight.shape)))
        return stacks

    def _fold(self, visit: Callable[[Chunk, Tree], Tree], zeros: Tree) -> Tree:
        """`visit` only adds to what it is handed, so the devices' results can be summed."""

        def visit_position(position: Tensor, held: Tree) -> Tree:
            return visit(self._chunk(position), held)

        def through(part: range) -> Tree:
            if len(part) == 1:
                return visit(self._chunk(part.start), zeros)
            return backend.loop(part.start, part.stop, visit_position, zeros)

        add = functools.partial(keras.tree.map_structure, operator.add)
        return functools.reduce(add, self.layout.devices.deal(self.chunks, through))

    def _chunk(self, position: int | Tensor) -> Chunk:
        position = ops.convert_to_tensor(position, "int32")
        indices = position * self.width + np.arange(self.width, dtype="int32")
        rank = self.spec.rank or 0
        shapes: list[tuple[int, ...]] = []
        for index, weight in enumerate(self.weights):
            factored = index in self._factored
            shapes += [(rank, side) for side in weight.shape] if factored else [tuple(weight.shape)]
        keys = noise.fold_in(self.key, indices)
        drawn = iter(noise.draw(keys, shapes, self.spec.distribution))
        gaussian = {}
        if quantized := {i: tuple(self.weights[i].shape) for i, _ in self.layout.quantized}:
            own = noise.draw(noise.fold_in(keys, 0), list(quantized.values()), "gaussian")
            gaussian = dict(zip(quantized, own, strict=True))
        directions: Direction = []
        for index, weight in enumerate(self.weights):
            first = ops.cast(gaussian.get(index, next(drawn)), weight.dtype)
            if index in self._factored:
                directions.append(LowRank(first, ops.cast(next(drawn), weight.dtype) / rank**0.5))
            else:
                directions.append(Full(first * self.scales[index] if self.scales else first))
        return Chunk(position, directions, indices < self.spec.directions)


def _combined(
    spec: NoiseSpec,
    layout: Layout,
    squared: bool,
    weights: list[Tensor],
    sigmas: list[Tensor],
    key: Key,
    scales: list[Tensor] | None,
    coefficients: Tensor,
) -> list[Tensor]:
    candidates = Candidates(weights, sigmas, key, spec, layout, scales)
    return candidates._combine(coefficients, squared)


class Scores(NamedTuple):
    """Of each candidate, as vectors."""

    compared: Tensor  # they may have been shifted, so that rounding keeps their differences
    logged: Tensor
    beside_clean: Callable[[], tuple[Tensor, Tensor]]  # theirs and the network's, to judge sigma by
    behaviors: np.ndarray | None = None


class Pass(Protocol):
    """The network without noise on one step's data, which is a minibatch or some episodes."""

    state: State

    @property
    def clean(self) -> Clean: ...

    def scores(self, candidates: Candidates) -> Scores:
        """One score for each of these candidates around the network, on the same data."""

    def observed(self, state: State) -> State:
        """`state`, with what the layers have assigned in this step, such as running statistics."""
