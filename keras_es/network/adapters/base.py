"""What all adapted layers share: a pre-activation that is linear in the layer's own weights."""

import abc
import contextlib
import math
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import compat
from keras_es.core.directions import Direction, LowRank
from keras_es.core.overriding import overriding
from keras_es.core.scales import Extent, root_mean_square
from keras_es.core.shortcuts import agrees
from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor, Tree
from keras_es.network.loops import Uses
from keras_es.network.passes import Scope
from keras_es.network.perturbations import NodePerturbation, Perturbation, WeightPerturbation


class LayerAdapter:
    """Reads and perturbs one layer. A subclass serves one family of layers."""

    layer_types: tuple[type, ...]
    kernel_names: tuple[str, ...] = ("kernel",)
    has_one_matrix = False  # whether its variables act as one, on rows that `some_inputs` gives
    has_rows = False  # whether `rows` gives all of those rows
    takes_any_rank = False  # whether its input may have further axes after the examples'
    is_recurrent = False  # whether it is a cell, which can only be credited as a repeated layer
    is_repeated = False
    is_followed_by_candidates = False  # whether they size its noise by its input, by `response`
    takes_low_rank = False  # whether it has a `low_rank_call`
    projects_roughly = False  # whether `project` is of use even where it is not exact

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

    def pre_activation(self, x: Tensor, **options: Tree) -> Tensor:
        with overriding(self.layer, activation=None):
            return type(self.layer).call(self.layer, x, **options)

    def activate(self, z: Tensor) -> Tensor:
        activation = getattr(self.layer, "activation", None)
        return z if activation is None else activation(z)

    def call_through(self, uses: Uses) -> Callable[..., Tree]:
        """The layer's `call`, in which `uses` may replace each pre-activation."""

        def call(inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
            return self.activate(uses.product(self.record(inputs), self.pre_activation(inputs)))

        return call

    @property
    def is_elementwise(self) -> bool:
        return is_elementwise(self.activate, self.variables[0].shape[-1], self.layer.variable_dtype)

    def record(self, x: Tensor) -> Tensor:
        """The layer's input in the form that the other methods take."""
        return ops.cast(ops.convert_to_tensor(x, sparse=False), self.layer.variable_dtype)

    def perturbation(self, units: int) -> type[Perturbation]:
        """How `Layerwise` probes the layer, where an example has this many units in it."""
        raise NotImplementedError

    def weights_reached(self, units: int) -> int:
        """How many of its weights one example can move."""
        return sum(math.prod(variable.shape) for variable in self.variables)

    def low_rank_call(self, kernel: Tensor, noise: LowRank, step: Tensor) -> Callable[..., Tensor]:
        """The layer's `call` with `kernel + step * noise`, which is never formed."""
        raise NotImplementedError

    def response(self, x: Tensor, direction: Direction, sigma: Tensor) -> Tensor:
        """How far the pre-activation moves when the weights move by `sigma * direction`."""
        values = {} if self.bias is None else {id(self.bias): ops.zeros(self.bias.shape, x.dtype)}
        for variable, index in zip(self.variables, self.indices, strict=True):
            values[id(variable)] = sigma * direction[index].formed()
        with Scope.of(values):
            return ops.cast(self.pre_activation(x), sigma.dtype)

    def agrees(self, inputs: Tensor, options: dict[str, Tree]) -> bool:
        """Whether it computes what the layer does on this input, and how its weights move that."""
        x = finite_part(self.record(inputs))
        noises = self.drawn([variable.shape for variable in self.variables])
        with Scope():
            plain = self.layer.call(x, **options)
            if not agrees(lambda: self.activate(self.pre_activation(x, **options)), plain):
                return False
            change = self.real_change(x, options, noises)

            def transposed() -> Tensor:
                pairs = zip(self.to_weights(x, change), noises, strict=True)
                return sum(ops.sum(slope * e) for slope, e in pairs)

            return agrees(transposed, ops.sum(ops.square(change)))

    def drawn(self, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        rng, dtype = np.random.default_rng(0), self.layer.variable_dtype
        return [(0.3 * rng.standard_normal(shape, "float32")).astype(dtype) for shape in shapes]

    def real_change(self, x: Tensor, options: dict[str, Tree], noises: list[Tensor]) -> Tensor:
        """Of the pre-activation, when these noises are added to the layer's variables."""
        ends = []
        for sign in (1, -1):
            pairs = zip(self.variables, noises, strict=True)
            with Scope.of({id(variable): variable.value + sign * e for variable, e in pairs}):
                ends.append(ops.cast(self.pre_activation(x, **options), self.layer.variable_dtype))
        return (ends[0] - ends[1]) / 2

    def input_norm(self, x: Tensor) -> Tensor:
        """How far noise of sigma 1 on each weight moves a unit."""
        raise NotImplementedError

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

    def rows(self, x: Tensor) -> Tensor:
        """All of them, as (examples, positions, fan-in)."""
        raise NotImplementedError

    def rows_times(self, rows: Tensor, direction: Direction) -> Tensor:
        """Any such rows, times the noise on its variables."""
        raise NotImplementedError

    def rows_to_weights(self, rows: Tensor, credit: Tensor) -> list[Tensor]:
        """The transpose of that."""
        raise NotImplementedError

    def to_weights(self, x: Tensor, credit: Tensor) -> list[Tensor]:
        """sum_i x_i^T credit_i, for each variable."""
        raise NotImplementedError

    def filtered(self, credit: Tensor, notes: Tensor) -> Tensor:
        """Credit on the units, with less noise, by what `call_through` has noted."""
        raise NotImplementedError

    def _with_constant(self, rows: Tensor) -> Tensor:
        """With the input that a trainable bias multiplies."""
        if len(self.variables) == len(self.kernel_names):
            return rows
        return ops.concatenate([rows, ops.ones_like(rows[..., :1])], -1)

    def can_project(self, x: Tensor) -> bool:
        """Whether `project` is exact for an input of this shape."""
        return False

    def project(self, x: Tensor, credit: Tensor) -> Tensor:
        """Credit on the units, over the square of how far noise on the weights moves them."""
        raise NotImplementedError


class NodeAdapter(LayerAdapter):
    """A layer that can be perturbed on its units: node perturbation."""

    def perturbation(self, units: int) -> type[Perturbation]:
        return NodePerturbation


class WeightAdapter(LayerAdapter, abc.ABC):
    """A layer that uses its weights in many places, and can be perturbed on them."""

    def perturbation(self, units: int) -> type[Perturbation]:
        return WeightPerturbation

    def noise_shapes(self, x: Tensor) -> list[tuple[int, ...]]:
        return [tuple(variable.shape) for variable in self.variables]

    def for_variables(self, parts: list[Tree]) -> list[Tree]:
        """Of one part for each of `noise_shapes`, those that belong to `variables`."""
        return parts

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
