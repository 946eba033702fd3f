"""Pooling over windows that do not overlap, and the way that a gradient takes back through it."""

import math
from typing import NamedTuple

import keras
from keras import layers, ops

from keras_es.core import Calls, Tensor

MAXIMA = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
GLOBAL_MAXIMA = (layers.GlobalMaxPooling1D, layers.GlobalMaxPooling2D, layers.GlobalMaxPooling3D)
_MEANS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_GLOBAL_MEANS = (
    layers.GlobalAveragePooling1D,
    layers.GlobalAveragePooling2D,
    layers.GlobalAveragePooling3D,
)


def can_unpool(layer: keras.Operation) -> bool:
    """Whether this is one of Keras's own poolings, with no padding and no windows that overlap."""
    if type(layer) in MAXIMA + _MEANS:
        return bool(layer.padding == "valid" and layer.strides == layer.pool_size)
    return type(layer) in GLOBAL_MAXIMA + _GLOBAL_MEANS


def axes(pool: keras.Layer, x: Tensor) -> tuple[int, ...]:
    """The axes of `x` that the layer pools over: all but the examples' and the channels'."""
    first = 1 if pool.data_format == "channels_last" else 2
    return tuple(range(first, first + ops.ndim(x) - 2))


def unpool(pool: keras.Layer, gradient: Tensor, x: Tensor, pooled: Tensor) -> Tensor:
    """From the gradient of `pooled = pool(x)`, shaped like `pooled`, to the gradient of `x`.

    The positions that hold a window's maximum share its gradient. Under a mean, all of them do.
    """
    if type(pool) in _MEANS:
        return _repeat_over_windows(pool, gradient / math.prod(pool.pool_size), x)
    if type(pool) in MAXIMA:
        return _unpool_maxima(pool, gradient, x, pooled)
    return _unpool_globally(pool, gradient, x, pooled)


def _unpool_maxima(pool: keras.Layer, gradient: Tensor, x: Tensor, pooled: Tensor) -> Tensor:
    sizes = pool.pool_size
    is_maximum = ops.cast(x == _repeat_over_windows(pool, pooled, x), gradient.dtype)
    ties = math.prod(sizes) * ops.average_pool(is_maximum, sizes, sizes, "valid", pool.data_format)
    return is_maximum * _repeat_over_windows(pool, ops.divide_no_nan(gradient, ties), x)


def _unpool_globally(pool: keras.Layer, gradient: Tensor, x: Tensor, pooled: Tensor) -> Tensor:
    pooled_axes = axes(pool, x)
    if ops.ndim(pooled) < ops.ndim(x):
        gradient = ops.expand_dims(gradient, pooled_axes)
        pooled = ops.expand_dims(pooled, pooled_axes)
    if type(pool) in _GLOBAL_MEANS:
        has_share = ops.cast(ops.ones_like(x), gradient.dtype)
    else:
        has_share = ops.cast(x == pooled, gradient.dtype)
    return has_share * ops.divide_no_nan(gradient, ops.sum(has_share, pooled_axes, keepdims=True))


def _repeat_over_windows(pool: keras.Layer, pooled: Tensor, x: Tensor) -> Tensor:
    """Fills each window with its value, in the shape of `x`. What no window covers gets zeros."""
    window_sizes = dict(zip(axes(pool, x), pool.pool_size, strict=True))
    spaced_shape = []  # with an axis of 1 after each pooled axis
    repeated_shape = []  # with the window's size there
    merged_shape = []  # with each such pair of axes as one
    margins = []
    for axis, side in enumerate(ops.shape(pooled)):
        if axis in window_sizes:
            size = window_sizes[axis]
            spaced_shape += [side, 1]
            repeated_shape += [side, size]
            merged_shape.append(side * size)
            margins.append((0, ops.shape(x)[axis] % size))
        else:
            spaced_shape.append(side)
            repeated_shape.append(side)
            merged_shape.append(side)
            margins.append((0, 0))
    # XLA can take minutes to compile the same thing as a concatenation.
    repeated = ops.broadcast_to(ops.reshape(pooled, spaced_shape), repeated_shape)
    return ops.pad(ops.reshape(repeated, merged_shape), margins)


class Followers(NamedTuple):
    """The activation layers, and then the max-pooling, that alone read a layer's output.

    A rising activation and a maximum commute: `pool(activate(z)) == activate(pool(z))`. So a
    perturbed pass pools the pre-activation first, and moves only the winner of each window. There
    are then fewer units to search, and the others get no noise. The default is no followers.
    """

    activations: tuple[keras.Layer, ...] = ()
    pool: keras.Layer | None = None

    @property
    def calls(self) -> Calls:
        """Switches `pool` off, for a pass in which the layer before it has pooled already."""
        if type(self.pool) in MAXIMA:
            return {self.pool: lambda inputs: inputs}
        return {}  # a global maximum, taken again, only drops axes of length 1

    @property
    def layers(self) -> list[keras.Layer]:
        """All followers, in the order of their calls."""
        if self.pool is None:
            return list(self.activations)
        return [*self.activations, self.pool]

    @staticmethod
    def can_pool(layer: keras.Layer | None) -> bool:
        """Whether the layer takes maxima over windows that do not overlap."""
        return type(layer) in MAXIMA + GLOBAL_MAXIMA and can_unpool(layer)

    def activate(self, x: Tensor) -> Tensor:
        """Applies the activation layers in turn."""
        for layer in self.activations:
            x = layer.call(x)
        return x

    def pooled(self, z: Tensor) -> Tensor:
        """The maximum of `z` in each window, with as many axes as `z`; or `z`, without a pool."""
        if self.pool is None:
            return z
        if type(self.pool) in GLOBAL_MAXIMA:
            return ops.max(z, axes(self.pool, z), keepdims=True)
        return type(self.pool).call(self.pool, z)

    def unpool(self, gradient: Tensor, z: Tensor, pooled: Tensor) -> Tensor:
        """From the gradient of `pooled = self.pooled(z)` to the gradient of `z`."""
        if self.pool is None:
            return gradient
        return unpool(self.pool, gradient, z, pooled)


class Grid(NamedTuple):
    """Average pooling to a fixed number of cells, however long the sides of a feature map are."""

    cells: tuple[int, ...]  # how many, along each axis between the examples and the channels
    channels: int
    channels_first: bool

    @classmethod
    def over(cls, shape: tuple[int, ...], channels_first: bool, most: int) -> "Grid":
        """The finest grid with at most `most` units, or else one cell. `shape` is one example's."""
        if not shape:
            shape = (1,)
        if channels_first:
            channels, *sides = shape
        else:
            *sides, channels = shape
        for level in range(most.bit_length(), -1, -1):
            cells = tuple(min(side, 2**level) for side in sides)
            grid = cls(cells, channels, channels_first)
            if grid.units <= max(most, channels):
                break
        return grid

    @property
    def units(self) -> int:
        """How many numbers an example is pooled to."""
        return math.prod(self.cells) * self.channels

    def pooled(self, x: Tensor) -> Tensor:
        """Each cell's mean, as (examples, units). Zeros fill up the last cells."""
        x = ops.cast(self._to_channels_last(x), keras.config.floatx())
        for axis, cell_size in enumerate(self._cell_sizes(x), 1):
            cells = self.cells[axis - 1]
            shape = tuple(ops.shape(x))
            margins = [(0, 0)] * ops.ndim(x)
            margins[axis] = (0, cells * cell_size - shape[axis])
            split_shape = (*shape[:axis], cells, cell_size, *shape[axis + 1 :])
            x = ops.mean(ops.reshape(ops.pad(x, margins), split_shape), axis + 1)
        return ops.reshape(x, (-1, self.units))

    def unpool(self, gradient: Tensor, x: Tensor) -> Tensor:
        """From the gradient of `self.pooled(x)`, as (examples, units), to the gradient of `x`."""
        x = self._to_channels_last(x)
        shape = tuple(ops.shape(x))
        cell_sizes = self._cell_sizes(x)
        gradient /= ops.cast(math.prod(cell_sizes), gradient.dtype)
        if not self.cells:
            return ops.reshape(gradient, shape)
        spaced_sides = []  # with an axis of 1 after each axis of cells
        repeated_sides = []  # with the cell's size there
        padded_sides = []  # with each such pair of axes as one
        for cells, cell_size in zip(self.cells, cell_sizes, strict=True):
            spaced_sides += [cells, 1]
            repeated_sides += [cells, cell_size]
            padded_sides.append(cells * cell_size)
        gradient = ops.reshape(gradient, (-1, *spaced_sides, self.channels))
        gradient = ops.broadcast_to(gradient, (shape[0], *repeated_sides, self.channels))
        gradient = ops.reshape(gradient, (shape[0], *padded_sides, self.channels))
        gradient = gradient[tuple(slice(side) for side in shape)]
        if self.channels_first:
            return ops.moveaxis(gradient, -1, 1)
        return gradient

    def _to_channels_last(self, x: Tensor) -> Tensor:
        if self.cells and self.channels_first:
            return ops.moveaxis(x, 1, -1)
        return x

    def _cell_sizes(self, x: Tensor) -> list[Tensor]:
        """A cell's length along each side of `x`, which has its channels last. It is rounded up."""
        sides = ops.shape(x)[1:-1]
        return [(side + cells - 1) // cells for cells, side in zip(self.cells, sides, strict=True)]
