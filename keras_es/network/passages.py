"""How credit on a call's output becomes credit on one of its inputs, within a block.

No passage leads through a kernel, which is where a block begins.
"""

import abc
import contextlib
import dataclasses
from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from keras_es.core import scales
from keras_es.core.shortcuts import agrees
from keras_es.core.trees import finite_part
from keras_es.core.types import Tensor
from keras_es.network import pooling
from keras_es.network.adapters.base import LayerAdapter
from keras_es.network.adapters.normalization import NormalizationAdapter
from keras_es.network.tape import Call

_SAMPLE = 8  # examples show how large a layer's input is
_SMALL_MOVE = 2.0**-5  # which bfloat16 still tells from none
_FLAT_SHARE = 0.8  # of a step function's outputs ignore such a move, and half of ReLU's
_STEP_WIDTH = 5.0  # a step function is probed this many times as far as a smooth one


class Passage(abc.ABC):
    @abc.abstractmethod
    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor: ...


@dataclasses.dataclass(frozen=True)
class Elementwise(Passage):
    """Each output depends on one unit, so one mirrored probe of all units credits each apart."""

    position: int | None  # among the call's inputs; None for the layer's own activation
    width: float = 1.0

    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor:
        return self.through(call, credit, self.response(call, sigma))

    def response(self, call: Call, sigma: Tensor) -> Tensor:
        """(f(x + s) - f(x - s)) / 2s."""
        x, function = self._function(call)
        size = sigma * self.width * scales.spread(x[:_SAMPLE])
        up, down = (ops.cast(function(x + ops.cast(s, x.dtype)), size.dtype) for s in (size, -size))
        return finite_part((up - down) * (0.5 / size))

    def through(self, call: Call, credit: Tensor, response: Tensor) -> Tensor:
        shape = self._function(call)[0].shape
        shared = [a for a in range(1, len(shape)) if shape[a] == 1 and credit.shape[a] != 1]
        credit *= response
        return ops.sum(credit, shared, keepdims=True) if shared else credit

    @classmethod
    def tried(cls, call: Call, position: int | None) -> "Elementwise | None":
        """None unless moving some units changes their outputs alone, as moving all would."""
        x, function = cls(position)._function(call)
        if ops.ndim(x) != ops.ndim(call.outputs):
            return None
        rng = np.random.default_rng(0)
        first, second = rng.standard_normal((2, *x.shape), "float32")
        moved = rng.random(x.shape, "float32") < 0.5

        def run(values: np.ndarray) -> np.ndarray:
            return _numbers(function(ops.cast(values, x.dtype)))

        with contextlib.suppress(Exception):  # it may take no such numbers
            before, after = run(first), run(second)
            mixed = run(np.where(moved, second, first))
            if np.allclose(mixed, np.where(moved, after, before), 1e-5, 1e-6, equal_nan=True):
                return cls(position, step_width(run, first))
        return None

    def _function(self, call: Call) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        if (position := self.position) is None:
            return call.pre_activation, call.operation.activation
        return call.inputs[position], lambda x: call.rerun({position: x})


class _Reshaping(Passage):
    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor:
        return ops.reshape(credit, ops.shape(call.inputs[0]))


class _Pooling(Passage):
    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor:
        return pooling.unpooled(call.operation, credit, call.inputs[0], call.outputs)


@dataclasses.dataclass(frozen=True)
class _Normalization(Passage):
    adapter: NormalizationAdapter

    def __call__(self, call: Call, credit: Tensor, sigma: Tensor) -> Tensor:
        return self.adapter.to_inputs(ops.cast(call.inputs[0], credit.dtype), credit, call.moments)


def find(call: Call, position: int, adapter: LayerAdapter | None) -> Passage | None:
    """The passage to one of an eager call's inputs, if there is any."""
    if not ops.is_tensor(call.outputs):
        return None
    if adapter is not None and position == 0:
        return _Normalization(adapter) if isinstance(adapter, NormalizationAdapter) else None
    if position == 0 and pooling.can_unpool(call.operation):
        return _Pooling()
    if position == 0 and _reshapes(call):
        return _Reshaping()
    return Elementwise.tried(call, position)


def step_width(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    """How many times sigma a probe should be: more, where small moves seldom change `function`."""
    moved = x + _SMALL_MOVE * np.random.default_rng(1).choice(np.array([-1, 1], x.dtype), x.shape)
    return _STEP_WIDTH if np.mean(function(moved) == function(x)) > _FLAT_SHARE else 1.0


def _reshapes(call: Call) -> bool:
    x = call.inputs[0]
    if x.shape == call.outputs.shape or np.prod(x.shape) != np.prod(call.outputs.shape):
        return False
    values = ops.cast(np.random.default_rng(0).standard_normal(x.shape, "float32"), x.dtype)
    return agrees(lambda: ops.ravel(call.rerun({0: values})), ops.ravel(values))


def _numbers(x: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(ops.cast(x, keras.config.floatx()))
