"""Runs a layer with LoRA as its frozen base plus two small layers, one for each factor.

Each factor is then perturbed and credited as any other layer is, and no merged kernel is formed.
"""

import keras
from keras import ops

from keras_es.core import Tensor, Tree, compat
from keras_es.core.compat import overriding
from keras_es.rules.dense import EinsumDenseRule, MatrixEinsumRule
from keras_es.sampling.scales import Extent, root_mean_square


class Factor(keras.layers.EinsumDense):
    """It borrows its variables, and is no part of the network."""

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
    """Its output is only a small part of the pre-activation, and starts at zero."""

    has_heads = False  # whether each of the layer's outputs has several rows, which share it


class Factored:
    """The layer's `call`, as `base(x) + b(a(x))`."""

    def __init__(self, layer: keras.Layer) -> None:
        self._layer, self._base = layer, getattr(layer, compat.call_name(layer))
        equation, axes = _equation(layer), getattr(layer, "bias_axes", "b")
        outputs = equation.partition("->")[2]
        rank = next(letter for letter in "rstuvwxyzRSTUVWXYZ" if letter not in equation)
        second = f"{outputs[:-1]}{rank},{rank}{outputs[-1]}->{outputs}"
        # With the second factor, the bias needs no probes of its own.
        shares = layer.bias is not None and layer.bias.dtype == layer.lora_kernel_b.dtype
        bias = (layer.bias, axes) if shares else ()
        self._base_bias = None if shares else layer.bias
        self.factors = (
            Factor(f"{layer.name}.lora_a", equation, layer.lora_kernel_a),
            SecondFactor(f"{layer.name}.lora_b", second, layer.lora_kernel_b, *bias),
        )
        self.factors[1].has_heads = len(layer.lora_kernel_a.shape) > 1 + _summed_axes(equation)

    @staticmethod
    def serves(layer: keras.Layer) -> bool:
        """Whether it is a Dense or EinsumDense with LoRA, which computes what Keras's own does."""
        bases = (keras.layers.Dense, keras.layers.EinsumDense)
        methods = ("call", "quantized_call", "kernel")
        if not (getattr(layer, "lora_enabled", False) and compat.is_stock(layer, bases, methods)):
            return False
        inputs, kernel, outputs = _equation(layer).replace("->", ",").split(",")
        return kernel[-1] == outputs[-1] and kernel[-1] not in inputs

    def __call__(self, inputs: Tensor, *args: Tree, **options: Tree) -> Tensor:
        layer, (a, b) = self._layer, self.factors
        with overriding(layer, lora_enabled=False, bias=self._base_bias, activation=None):
            base = self._base(inputs)
        change = b(a(inputs) * (layer.lora_alpha / layer.lora_rank))
        z = ops.cast(ops.add(base, change), base.dtype)
        return z if layer.activation is None else layer.activation(z)


def _summed_axes(equation: str) -> int:
    inputs, kernel = equation.partition("->")[0].split(",")
    return len(set(inputs) & set(kernel))


def _equation(layer: keras.Layer) -> str:
    return getattr(layer, "equation", "...a,ab->...b")


class SecondFactorRule(EinsumDenseRule):
    layer_types = (SecondFactor,)

    def extent(self, x: Tensor, z: Tensor, kernel: Tensor) -> Extent:
        """Its own output starts at zero, so its input has to tell the size of the base's."""
        size = root_mean_square(x)
        return Extent(size, size, size)


class MatrixSecondFactorRule(SecondFactorRule, MatrixEinsumRule):
    @classmethod
    def is_stock(cls, layer: SecondFactor) -> bool:
        """The heads of attention share one factor, and so are more rows than there are tokens."""
        return super().is_stock(layer) and not layer.has_heads
