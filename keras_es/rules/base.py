"""A layer's rule: how its weights move its pre-activation, and the transpose of that.

A layer with a rule computes `activation(z)`, where the pre-activation `z` is linear in the layer's
weights: `z = x W + b` in a Dense layer. So a strategy need not search among the weights. It
estimates each example's gradient `g_i` with respect to `z_i`, which has far fewer numbers, and the
rule makes the weights' gradient of that exactly. For a Dense layer under `PerExampleES`:

1. `response` says how far the noise `E_p` of pair p moves example i: `sigma x_i E_p`.
2. The strategy sums those movements over the pairs, each times the change in the example's score.
   On average, that sum is in proportion to `|x_i|^2 g_i`.
3. `divide_by_squared_norm` divides by `|x_i|^2`.
4. `weight_gradients` gives `sum_i x_i^T g_i`.

A strategy may find `g_i` in another way: by a feedback matrix, by a local head, or by probes that
move the units themselves. Step 4 stays the same.

A convolution meets the same noise at every position, so it has no steps 2 and 3. It gets `g_i` in
one of those other ways, and step 4 sums `patch^T g` over the examples and the positions. Or else
the noise on its weights is weighed by the scores directly: by the batch's under `PerExampleES`, and
by each example's under `Layerwise`, for which see `WeightRule`.
"""

import abc
import contextlib
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import Scope, overriding
from keras_es.core.trees import zero_non_finite
from keras_es.rules.uses import WeightUses
from keras_es.sampling.candidates import Direction
from keras_es.sampling.scales import Extent, root_mean_square


class LayerRule(abc.ABC):
    """The mathematics of one layer whose pre-activation is linear in its weights.

    A subclass serves one family of layers. In every method, `x` is a batch of the layer's inputs,
    as `record` gives it. `z` is the pre-activation, which has the shape of the layer's output, and
    `gradient` is each example's gradient with respect to `z`, in the same shape.

    Args:
        layer: A layer that the class `serves`.
        positions: The index of each trainable variable among the network's weights, by its `id`.

    Attributes:
        variables: The layer's kernels, and then its bias if that is trainable.
        indices: The index of each of `variables` among the network's weights.
    """

    layer_types: tuple[type, ...]  # Keras's classes in this family
    kernel_names: tuple[str, ...] = ("kernel",)  # the layer's attributes that hold its kernels
    # Whether `variables`, stacked, are one matrix, which multiplies `sample_input_rows`.
    has_one_matrix = False
    # Whether `x` may have further axes after the examples'.
    takes_any_rank = False
    # Whether whole-model candidates size the layer's noise by its input, and use its `response`.
    has_candidate_response = False

    def __init__(self, layer: keras.Layer, positions: dict[int, int]) -> None:
        self.layer = layer
        self.bias = getattr(layer, "bias", None)
        self.variables = [getattr(layer, name) for name in self.kernel_names]
        if id(self.bias) in positions:
            self.variables.append(self.bias)
        self.indices = tuple(positions[id(variable)] for variable in self.variables)

    # Which layers the rule serves.

    @classmethod
    def serves(cls, layer: keras.Layer, positions: dict[int, int]) -> bool:
        """Whether the layer is of this family, and its kernels are trainable."""
        if not cls.is_stock(layer):
            return False
        return all(id(getattr(layer, name)) in positions for name in cls.kernel_names)

    @classmethod
    def is_stock(cls, layer: keras.Layer) -> bool:
        """Whether the layer computes just what one of Keras's own `layer_types` does."""
        methods = ("call", "convolution_op", *cls.kernel_names)
        is_unchanged = compat.is_stock(layer, cls.layer_types, methods)
        is_altered = bool(layer.quantization_mode or getattr(layer, "lora_enabled", False))
        return is_unchanged and layer.built and not is_altered

    # The layer's `call`, in two halves.

    def record(self, x: Tensor) -> Tensor:
        """Converts the layer's raw input to what the other methods take: dense, in one dtype."""
        return ops.cast(ops.convert_to_tensor(x, sparse=False), self.layer.variable_dtype)

    def with_statistics(self, moments: Sequence[Tensor]) -> Self:
        """The rule with a batch's mean and variance held fixed. Only a BatchNorm's differs."""
        return self

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        """`z`: the layer's output before its activation, with the weights of the current scope."""
        with overriding(self.layer, activation=None):
            return type(self.layer).call(self.layer, x, **options)

    def activate(self, z: Tensor) -> Tensor:
        """The layer's output, from its pre-activation."""
        activation = getattr(self.layer, "activation", None)
        if activation is None:
            return z
        return activation(z)

    @property
    def is_elementwise(self) -> bool:
        """Whether each unit's activation depends on that unit alone."""
        units = self.variables[0].shape[-1]
        return is_elementwise(self.activate, units, self.layer.variable_dtype)

    def make_call(self, uses: WeightUses) -> Callable[..., Tree]:
        """A `call` for the layer, in which `uses` records and may move each pre-activation."""

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            z = uses.record_and_move(self.record(inputs), self.pre_activation(inputs))
            return self.activate(z)

        return call

    # From noise on the weights to the units, and from gradients at the units to the weights.

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """How far `z` moves when the weights move by `sigma * direction`: `sigma (x E_W + E_b)`.

        Since `z` is linear in the weights, this is the layer run with the noise for its weights.

        Args:
            x: The layer's input.
            direction: The noise on every weight of the network. Only `indices` are read.
            sigma: A scalar.

        Returns:
            A tensor shaped like `z`.
        """
        values = {}
        if self.bias is not None:  # a frozen bias does not move
            values[id(self.bias)] = ops.zeros(self.bias.shape, x.dtype)
        for variable, index in zip(self.variables, self.indices, strict=True):
            values[id(variable)] = sigma * direction[index].to_dense()
        with Scope.of(values):
            return ops.cast(self.pre_activation(x), sigma.dtype)

    def can_project(self, x: Tensor) -> bool:
        """Whether `divide_by_squared_norm` is exact for an input of this shape."""
        return False

    def divide_by_squared_norm(self, x: Tensor, weighted_responses: Tensor) -> Tensor:
        """Divides by the variance that unit noise on the weights gives each unit: `r_i / |x_i|^2`.

        An example with a large input is moved further by the same noise, and so is its score. This
        takes both out of a sum of responses times changes of score, and leaves a multiple of each
        example's gradient. The argument and the result are shaped like `z`.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def weight_gradients(self, x: Tensor, gradient: Tensor) -> list[Tensor]:
        """The gradient of each of `variables`, in its shape: the transpose of `response`.

        That is `sum_i x_i^T gradient_i` for a kernel, and `sum_i gradient_i` for a bias.
        """

    # What sizes the noise, and what the preconditioner needs.

    @abc.abstractmethod
    def input_norm(self, x: Tensor) -> Tensor:
        """A scalar: how far noise of sigma 1 on each weight moves a unit. About `|x_i|`."""

    def measure_extent(self, x: Tensor, z: Tensor, kernel: Tensor) -> Extent:
        """How large the pre-activation `z` is, which `kernel` made of `x`. Three scalars."""
        size = root_mean_square(z)
        weight_size = root_mean_square(kernel)
        z = ops.cast(zero_non_finite(z), size.dtype)
        expected = ops.cast(self.input_norm(x), z.dtype) * weight_size
        std = ops.where(ops.size(z) > 1, ops.std(z), expected)  # one number has no spread
        return Extent(std, size, expected)

    def sample_input_rows(self, x: Tensor, count: int) -> Tensor:
        """A sample of the rows that the weights multiply, where the rule `has_one_matrix`.

        The result is (count, fan-in). Its last column is 1 if the bias is trainable.
        """
        raise NotImplementedError

    # What `Layerwise` plans by.

    def is_probed_on_weights(self, units: int) -> bool:
        """Whether `Layerwise` perturbs the weights, and not an example's `units` units."""
        return False

    def weights_reached(self, units: int) -> int:
        """How many weights get a gradient from one example, whose `z` has `units` numbers."""
        return sum(math.prod(variable.shape) for variable in self.variables)

    @property
    def _has_trainable_bias(self) -> bool:
        return len(self.variables) > len(self.kernel_names)

    def _append_bias_input(self, rows: Tensor) -> Tensor:
        """Appends to (..., fan-in) the column of ones that a trainable bias multiplies, if any."""
        if not self._has_trainable_bias:
            return rows
        return ops.concatenate([rows, ops.ones_like(rows[..., :1])], -1)


class WeightRule(LayerRule):
    """For a layer that applies a few weights at many positions: a convolution or a normalisation.

    Such a layer may have fewer weights than an example has units. `Layerwise` then gives each
    example its own noise on the weights, and `example_response` turns that into a movement of `z`.
    """

    def is_probed_on_weights(self, units: int) -> bool:
        return True

    def noise_shapes(self, x: Tensor) -> list[tuple[int, ...]]:
        """The shapes of the tensors that make up one example's noise."""
        return [tuple(variable.shape) for variable in self.variables]

    def for_variables(self, by_noise_shape: list[Tree]) -> list[Tree]:
        """From an item for each of `noise_shapes`, picks the item for each of `variables`."""
        return by_noise_shape

    def split(self, x: Tensor, rows: Tensor) -> list[Tensor]:
        """Cuts (examples, numbers) into an (examples, *shape) for each of `noise_shapes`."""
        shapes = self.noise_shapes(x)
        pieces = split_columns(rows, [math.prod(shape) for shape in shapes])
        return [
            ops.reshape(piece, (-1, *shape)) for piece, shape in zip(pieces, shapes, strict=True)
        ]

    @abc.abstractmethod
    def example_response(self, x: Tensor, noises: list[Tensor]) -> Tensor:
        """How far `z` moves when each example has its own noise on the weights: `x_i E_i`.

        `noises` has an (examples, *shape) for each of `noise_shapes`. The result is shaped like z.
        """


def is_elementwise(activate: Callable[[Tensor], Tensor], width: int, dtype: str) -> bool:
    """Whether an activation of `width` units commutes with a shuffle, as softmax does not."""

    def run(values: np.ndarray) -> np.ndarray:
        return ops.convert_to_numpy(ops.cast(activate(ops.array(values, dtype)), "float32"))

    rng = np.random.default_rng(0)
    z = rng.normal(size=(8, width))
    order = rng.permutation(z.size)
    with Scope(), contextlib.suppress(Exception):  # the activation may need more axes
        outputs = run(z)
        shuffled_after = outputs.ravel()[order]
        shuffled_before = run(z.ravel()[order].reshape(z.shape)).ravel()
        commutes = np.allclose(shuffled_after, shuffled_before, rtol=1e-4, equal_nan=True)
        return outputs.shape == z.shape and commutes
    return False


def fan_in_norm(x: Tensor, fan_in: int) -> Tensor:
    """The root mean square norm of `fan_in` entries of `x` and a bias's constant input of 1."""
    squares = ops.square(ops.cast(x, keras.config.floatx()))
    return ops.sqrt(fan_in * ops.mean(squares) + 1.0)


def split_columns(x: Tensor, widths: Iterable[int]) -> list[Tensor]:
    """Cuts the last axis into consecutive pieces of these widths."""
    pieces = []
    start = 0
    for width in widths:
        pieces.append(x[..., start : start + width])
        start += width
    return pieces


def sample_examples(x: Tensor, count: int) -> Tensor:
    """`count` evenly spaced examples of a batch. A smaller batch has its examples repeated."""
    indices = ops.arange(count, dtype="int") * ops.cast(ops.shape(x)[0], "int") // count
    return ops.take(x, indices, axis=0)
