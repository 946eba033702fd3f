"""Passes a gradient back through an elementwise function, by one mirrored pair of probes.

Each output depends on one unit, so a probe that moves all units at once tells each one's response.
That works for sign and for spikes as it does for ReLU.
"""

import contextlib
import dataclasses
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import zero_non_finite
from keras_es.graph.tape import Call
from keras_es.sampling import scales

SAMPLE_EXAMPLES = 8  # so many examples are enough to show how large a layer's input is
_SMALL_MOVE = 2.0**-5  # bfloat16 still tells this from no move
_FLAT_SHARE = 0.8  # more of a step function's outputs ignore such a move, and half of ReLU's
_STEP_WIDTH = 5.0  # a step function is probed this many times as far as a smooth one


def central_difference(above: Tensor, below: Tensor, size: Tensor) -> Tensor:
    """`(f(x + size) - f(x - size)) / (2 size)` from the two values; 0 where that is not finite."""
    change = ops.cast(above, size.dtype) - ops.cast(below, size.dtype)
    return zero_non_finite(change * (0.5 / size))


def find_probe_width(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    """How many times sigma a probe of `function` should be, from a trial around `x`."""
    signs = np.random.default_rng(1).choice(np.array([-1, 1], x.dtype), x.shape)
    return choose_probe_width(function(x), function(x + _SMALL_MOVE * signs))


def choose_probe_width(before: np.ndarray, after: np.ndarray) -> float:
    """How many times sigma a probe should be, from a function's outputs around a small move."""
    if np.mean(before == after) > _FLAT_SHARE:
        return _STEP_WIDTH
    return 1.0


@dataclasses.dataclass(frozen=True)
class Elementwise:
    """The way back through a call whose every output depends on one unit of an input.

    Attributes:
        position: Of that input among the call's; None for the layer's own activation.
        width: How many times sigma the probes are.
    """

    position: int | None
    width: float = 1.0

    def __call__(self, call: Call, gradient: Tensor, sigma: Tensor) -> Tensor:
        """From the gradient at the call's output to that at its input."""
        return self.apply_response(call, gradient, self.probe_response(call, sigma))

    def probe_response(self, call: Call, sigma: Tensor) -> Tensor:
        """How far each output moves with its unit, in the shape of the output."""
        x = self._input(call)
        size = sigma * self.width * scales.spread(x[:SAMPLE_EXAMPLES])
        above = self._rerun(call, x + ops.cast(size, x.dtype))
        below = self._rerun(call, x - ops.cast(size, x.dtype))
        return central_difference(above, below, size)

    def apply_response(self, call: Call, gradient: Tensor, response: Tensor) -> Tensor:
        """The gradient at the input, summed over any axes along which that was broadcast."""
        shape = self._input(call).shape
        broadcast_axes = []
        for axis in range(1, len(shape)):
            if shape[axis] == 1 and gradient.shape[axis] != 1:
                broadcast_axes.append(axis)
        gradient *= response
        if broadcast_axes:
            return ops.sum(gradient, broadcast_axes, keepdims=True)
        return gradient

    @classmethod
    def find(cls, call: Call, position: int | None) -> "Elementwise | None":
        """Tries an eager call on random numbers. Returns None if it is not elementwise.

        It is elementwise if moving some units changes their outputs alone, as moving all would.
        """
        trial = cls(position)
        x = trial._input(call)
        if ops.ndim(x) != ops.ndim(call.outputs):
            return None
        rng = np.random.default_rng(0)
        first, second = rng.standard_normal((2, *x.shape), "float32")
        is_moved = rng.random(x.shape, "float32") < 0.5

        def run(values: np.ndarray) -> np.ndarray:
            outputs = trial._rerun(call, ops.cast(values, x.dtype))
            return ops.convert_to_numpy(ops.cast(outputs, keras.config.floatx()))

        with contextlib.suppress(Exception):  # the call may take no such numbers
            before = run(first)
            after = run(second)
            expected = np.where(is_moved, after, before)
            actual = run(np.where(is_moved, second, first))
            if np.allclose(actual, expected, rtol=1e-5, atol=1e-6, equal_nan=True):
                return cls(position, find_probe_width(run, first))
        return None

    def _input(self, call: Call) -> Tensor:
        if self.position is None:
            return call.pre_activation
        return call.inputs[self.position]

    def _rerun(self, call: Call, x: Tensor) -> Tensor:
        if self.position is None:
            return call.operation.activation(x)
        return call.rerun({self.position: x})
