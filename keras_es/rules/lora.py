"""Runs a layer with LoRA as its frozen base plus two small layers, one for each factor.

Each factor is then perturbed and estimated as any other layer is, and no merged kernel is formed.
"""

import keras
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import overriding
from keras_es.rules.dense import EinsumDenseRule, MatrixEinsumRule, parse_equation
from keras_es.sampling.scales import Extent, root_mean_square

_DENSE_EQUATION = "...a,ab->...b"
_DENSE_BIAS_AXES = "b"


class Factor(keras.layers.EinsumDense):
    """One LoRA factor as a layer. It borrows its variables, and is no part of the network."""

    def __init__(
        self,
        name: str,
        equation: str,
        kernel: keras.Variable,
        bias: keras.Variable | None = None,
        bias_axes: str | None = None,
    ) -> None:
        super().__init__(equation, (1,), bias_axes=bias_axes, dtype=kernel.dtype, name=name)
        compat.adopt_variables(self, kernel, bias)
        self.supports_masking = True


class SecondFactor(Factor):
    """The factor B. Its output is only a small part of the pre-activation, and starts at zero."""

    has_heads = False  # whether each of the layer's outputs has several rows, which all share B


class FactoredCall:
    """Stands in for the `call` of a layer with LoRA: `activation(base(x) + B(A(x) alpha / rank))`.

    Attributes:
        factors: The layers A and B.
    """

    def __init__(self, layer: keras.Layer) -> None:
        self._layer = layer
        self._base_call = getattr(layer, compat.call_name(layer))
        # As a part of the second factor, the bias needs no probes of its own.
        moves_bias = layer.bias is not None and layer.bias.dtype == layer.lora_kernel_b.dtype
        self._base_bias = None if moves_bias else layer.bias
        self.factors = (
            Factor(f"{layer.name}.lora_a", _equation_of(layer), layer.lora_kernel_a),
            _make_second_factor(layer, with_bias=moves_bias),
        )

    @staticmethod
    def serves(layer: keras.Layer) -> bool:
        """Whether this is a Dense or EinsumDense with LoRA that computes what Keras's own does."""
        if not getattr(layer, "lora_enabled", False):
            return False
        bases = (keras.layers.Dense, keras.layers.EinsumDense)
        if not compat.is_stock(layer, bases, methods=("call", "quantized_call", "kernel")):
            return False
        inputs, kernel, outputs = parse_equation(_equation_of(layer))
        # Keras factors the kernel's last axis, so that must be the last axis of the outputs alone.
        return kernel[-1] == outputs[-1] and kernel[-1] not in inputs

    def __call__(self, inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
        layer = self._layer
        first, second = self.factors
        with overriding(layer, lora_enabled=False, bias=self._base_bias, activation=None):
            base = self._base_call(inputs)
        change = second(first(inputs) * (layer.lora_alpha / layer.lora_rank))
        z = ops.cast(ops.add(base, change), base.dtype)
        if layer.activation is None:
            return z
        return layer.activation(z)


def _make_second_factor(layer: keras.Layer, with_bias: bool) -> SecondFactor:
    """The layer that takes (..., rank) to the LoRA layer's outputs, (..., units)."""
    equation = _equation_of(layer)
    inputs, kernel, outputs = parse_equation(equation)
    rank = next(letter for letter in "rstuvwxyzRSTUVWXYZ" if letter not in equation)
    second_equation = f"{outputs[:-1]}{rank},{rank}{outputs[-1]}->{outputs}"
    name = f"{layer.name}.lora_b"
    if with_bias:
        bias_axes = getattr(layer, "bias_axes", _DENSE_BIAS_AXES)
        factor = SecondFactor(name, second_equation, layer.lora_kernel_b, layer.bias, bias_axes)
    else:
        factor = SecondFactor(name, second_equation, layer.lora_kernel_b)
    summed_axes = len(set(inputs) & set(kernel))
    factor.has_heads = len(layer.lora_kernel_a.shape) > summed_axes + 1
    return factor


def _equation_of(layer: keras.Layer) -> str:
    return getattr(layer, "equation", _DENSE_EQUATION)


class SecondFactorRule(EinsumDenseRule):
    """The rule for LoRA's factor B. The factor A has the rule of any EinsumDense."""

    layer_types = (SecondFactor,)

    def measure_extent(self, x: Tensor, z: Tensor, kernel: Tensor) -> Extent:
        """The factor's output starts at zero, so its input has to tell the size of the base's."""
        size = root_mean_square(x)
        return Extent(std=size, size=size, expected=size)


class MatrixSecondFactorRule(SecondFactorRule, MatrixEinsumRule):
    """The rule for a factor B that gets one row for each example or token."""

    @classmethod
    def is_stock(cls, layer: SecondFactor) -> bool:
        # The heads of attention share one factor, and so are more rows than there are tokens.
        return super().is_stock(layer) and not layer.has_heads
