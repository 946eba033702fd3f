"""A Dense layer with ternary weights."""

from collections.abc import Callable
from typing import Any

from keras import layers, ops


def ternarize(kernel: Any) -> Any:
    """-1, 0 or 1, times the weights' mean size (Ma et al. 2024)."""
    size = ops.mean(ops.abs(kernel))
    return ops.clip(ops.round(kernel / size), -1, 1) * size


class Ternary(layers.Dense):
    def __init__(self, units: int, activation: str | None, quantize: Callable[[Any], Any]) -> None:
        super().__init__(units, activation)
        self.quantize = quantize

    def call(self, x: Any) -> Any:
        return self.activation(x @ self.quantize(self.kernel) + self.bias)
