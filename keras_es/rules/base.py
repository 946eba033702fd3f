"""What a layer's rule says: how its weights move its pre-activation, and the transpose of that."""

import abc
import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.core.trees import finite_part
from keras_es.sampling.candidates import Direction
from keras_es.sampling.scales import Extent, root_mean_square


class Uses:
    """A layer's `call` for one pass. `movement` is for all uses, as (examples, uses, ...)."""

    def __init__(
        self,
        call_through: Callable[["Uses"], Callable[..., Tree]],
        loop: keras.Layer | None,
        movement: Tensor | None = None,
    ) -> None:
        """Without a movement, it records."""
        self._call, self.loop, self._movement = call_through(self), loop, movement
        self.seen = list[list[Tensor]]()  # each use's input, pre-activation and note, on that axis
        self.place: Tensor = 0  # of the next use
        self.stride: Tensor = 1

    def __call__(self, *args: Tree, **options: Tree) -> Tree:
        return self._call(*args, **options)

    @property
    def records(self) -> bool:
        return self._movement is None

    def note(self, notes: list[Tensor]) -> None:
        """Record one more tensor with each of the latest uses."""
        for seen, note in zip(self.seen[-len(notes) :], notes, strict=True):
            seen.append(ops.expand_dims(note, 1))

    def product(self, x: Tensor, z: Tensor) -> Tensor:
        """One use. From its input and pre-activation, to the pre-activation to go on with."""
        self.seen.append([ops.expand_dims(x, 1), ops.expand_dims(z, 1)])
        if self._movement is not None:
            z += ops.cast(ops.take(self._movement, self.place, axis=1), z.dtype)
        self.place += self.stride
        return z


class LayerRule(abc.ABC):
    """Serves one layer, whose pre-activation is linear in its own weights.

    A subclass serves one family of layers. `x` is always an input as `record` gives it.
    """

    layer_types: tuple[type, ...]
    kernel_names: tuple[str, ...] = ("kernel",)
    has_one_matrix = False  # whether its variables act as one, on rows that `some_inputs` gives
    takes_any_rank = False  # whether its input may have further axes after the examples'
    is_followed_by_candidates = False  # whether they size its noise by its input, by `response`

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        """`positions` gives each trainable variable's place among the weights, by its `id`."""
        self.layer = layer
        self.bias = getattr(layer, "bias", None)
        self.variables = [getattr(layer, name) for name in self.kernel_names]
        if id(self.bias) in positions:
            self.variables.append(self.bias)
        self.indices = tuple(positions[id(variable)] for variable in self.variables)

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        """Whether the layer is of this family, and its kernels are trainable."""
        return cls.is_stock(layer) and all(
            id(getattr(layer, name)) in positions for name in cls.kernel_names
        )

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        """Whether the layer computes just what one of Keras's own classes does."""
        methods = ("call", "convolution_op", *cls.kernel_names)
        stock = compat.is_stock(layer, cls.layer_types, methods)
        altered = layer.quantization_mode or getattr(layer, "lora_enabled", False)
        return stock and layer.built and not altered

    def record(self, x: Tensor) -> Tensor:
        """The layer's input in the form that the other methods take."""
        return ops.cast(ops.convert_to_tensor(x, sparse=False), self.layer.variable_dtype)

    def holding(self, moments: Sequence[Tensor]) -> Self:
        """The rule for passes that keep these statistics of a batch, if the layer takes any."""
        return self

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        with overriding(self.layer, activation=None):
            return type(self.layer).call(self.layer, x, **options)

    def activate(self, z: Tensor) -> Tensor:
        activation = getattr(self.layer, "activation", None)
        return z if activation is None else activation(z)

    @property
    def is_elementwise(self) -> bool:
        return is_elementwise(self.activate, self.variables[0].shape[-1], self.layer.variable_dtype)

    def call_through(self, uses: Uses) -> Callable[..., Tree]:
        """The layer's `call`, in which `uses` may replace each pre-activation."""

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            return self.activate(uses.product(self.record(inputs), self.pre_activation(inputs)))

        return call

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """How far the pre-activation moves when the weights move by `sigma * direction`."""
        values = {} if self.bias is None else {id(self.bias): ops.zeros(self.bias.shape, x.dtype)}
        for variable, index in zip(self.variables, self.indices, strict=True):
            values[id(variable)] = sigma * direction[index].formed()
        with Scope.of(values):
            return ops.cast(self.pre_activation(x), sigma.dtype)

    @abc.abstractmethod
    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        """The transpose of that: sum_i x_i^T credit_i, for each variable."""

    @abc.abstractmethod
    def input_norm(self, x: Tensor) -> Tensor:
        """How far noise of sigma 1 on each weight moves a unit."""

    def extent(self, x: Tensor, z: Tensor, kernel: Tensor) -> Extent:
        """Of the pre-activation `z`, which `kernel` made of `x`."""
        size, weight = root_mean_square(z), root_mean_square(kernel)
        z = ops.cast(finite_part(z), size.dtype)
        expected = ops.cast(self.input_norm(x), z.dtype) * weight
        # One number has no spread.
        return Extent(ops.where(ops.size(z) > 1, ops.std(z), expected), size, expected)

    def some_inputs(self, x: Tensor, count: int) -> Tensor:
        """`count` of the rows that its variables multiply."""
        raise NotImplementedError

    def can_project(self, x: Tensor) -> bool:
        """Whether `project` is exact for an input of this shape."""
        return False

    def project(self, x: Tensor, credit: Tensor) -> Tensor:
        """Credit on the units, over the square of how far noise on the weights moves them."""
        raise NotImplementedError

    def is_probed_on_weights(self, units: int) -> bool:
        """Whether `Layerwise` perturbs its weights, and not an example's `units` units in it."""
        return False

    def weights_reached(self, units: int) -> int:
        """How many of its weights one example can move."""
        return sum(math.prod(variable.shape) for variable in self.variables)

    def _with_constant(self, rows: Tensor) -> Tensor:
        """With the input that a trainable bias multiplies."""
        if len(self.variables) == len(self.kernel_names):
            return rows
        return ops.concatenate([rows, ops.ones_like(rows[..., :1])], -1)


class WeightRule(LayerRule):
    """A layer that uses its weights in many places, and can be probed on them."""

    def is_probed_on_weights(self, units: int) -> bool:
        return True

    def noise_shapes(self, x: Tensor) -> list[tuple[int, ...]]:
        return [tuple(variable.shape) for variable in self.variables]

    def for_variables(self, parts: list[Tree]) -> list[Tree]:
        """Of one part for each of `noise_shapes`, those that belong to `variables`."""
        return parts

    def split(self, x: Tensor, rows: Tensor) -> list[Tensor]:
        """From one row for each example to a stack for each of `noise_shapes`."""
        shapes = self.noise_shapes(x)
        spans = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [
            ops.reshape(rows[:, a:b], (-1, *s)) for s, (a, b) in zip(shapes, spans, strict=True)
        ]

    @abc.abstractmethod
    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        """How far the pre-activation moves when each example has its own change of the weights."""


def is_elementwise(activate: Callable[[Tensor], Tensor], width: int, dtype: str) -> bool:
    """Whether an activation commutes with a shuffle of its entries, as softmax does not."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(8, width))
    order = rng.permutation(z.size)
    with Scope(), contextlib.suppress(Exception):  # it may need more axes
        plain, shuffled = (
            ops.convert_to_numpy(ops.cast(activate(ops.array(values, dtype)), "float32"))
            for values in (z, z.ravel()[order].reshape(z.shape))
        )
        same = np.allclose(plain.ravel()[order], shuffled.ravel(), rtol=1e-4, equal_nan=True)
        return plain.shape == z.shape and same
    return False


def fan_in_norm(x: Tensor, fan_in: int) -> Tensor:
    """The root mean square norm of `fan_in` entries of `x`, and of a constant input of 1."""
    squares = ops.square(ops.cast(x, keras.config.floatx()))
    return ops.sqrt(fan_in * ops.mean(squares) + 1.0)


class Slide(NamedTuple):
    """How a window moves along one axis."""

    places: Tensor
    stride: int = 1
    offsets: Sequence[int] = (0,)


def some_examples(x: Tensor, count: int) -> Tensor:
    """Evenly spaced ones."""
    rows = ops.arange(count, dtype="int") * ops.cast(ops.shape(x)[0], "int") // count
    return ops.take(x, rows, axis=0)


def one_window_each(x: Tensor, slides: list[Slide]) -> Tensor:
    """From (examples, *sides, channels) to (examples, window * channels)."""
    count, rng = x.shape[0], np.random.default_rng(0)
    cells = ops.arange(count, dtype="int")[:, None]
    for length, slide in zip(ops.shape(x)[1:-1], slides, strict=True):
        shares = ops.array(rng.permutation(count)[:, None], "int")
        starts = (2 * shares + 1) * ops.cast(slide.places, "int") // (2 * count) * slide.stride
        cells = (cells * ops.cast(length, "int") + starts)[..., None]
        cells = ops.reshape(cells + ops.array(slide.offsets, "int"), (count, -1))
    return ops.reshape(ops.take(ops.reshape(x, (-1, x.shape[-1])), cells, axis=0), (count, -1))
