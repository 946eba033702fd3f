"""Hard thresholding (NES-HT, arXiv 2405.01615)."""

import dataclasses
import math
from collections.abc import Mapping

import keras
import numpy as np
from keras import ops

from keras_es.core import State, Tensor, checks, trees
from keras_es.core.checks import Settings

_NOT_KERNELS = ("bias", "gamma", "beta", "alpha", "scale")


@keras.saving.register_keras_serializable("keras_es")
@dataclasses.dataclass(frozen=True)
class Sparsity(Settings):
    """Keeps a fraction of the trainable kernel weights at zero: the smallest, over the whole model.

    Between two cuts the weights are dense, so one that was cut can grow back. At the end of each
    epoch `model.network` is cut too, without changing the course of training. In a `Gym`, weights
    count by their size on normalised observations, and those of a constant one are cut first.

    ```python
    model = keras_es.ESModel(network, sparsity=keras_es.Sparsity(0.9))
    ```

    Args:
        fraction: The share of the kernel weights that is zero, in [0, 1).
        every: The number of steps between cuts. Defaults to `10`.
    """

    fraction: float
    every: int = 10

    def __post_init__(self) -> None:
        checks.fraction("fraction", self.fraction, or_one=False)
        checks.integer("every", self.every, minimum=1, maximum=2**31 - 1)


class Cut:
    """Zeroes the smallest kernel weights."""

    def __init__(self, sparsity: Sparsity, variables: list[keras.Variable]) -> None:
        self._sizes = {i: math.prod(v.shape) for i, v in enumerate(variables) if _is_kernel(v)}
        if not self._sizes:
            raise ValueError(
                "`Sparsity` cuts kernels, but the network has no trainable variable that is named "
                "'kernel' or has several axes. Name one so, or leave `sparsity` out."
            )
        self._every = np.uint32(sparsity.every)
        self._count = round(sparsity.fraction * sum(self._sizes.values()))

    def __call__(self, weights: list[Tensor], idle: Mapping[int, np.ndarray]) -> list[Tensor]:
        """`idle` marks, by a kernel's place, the input channels that are always zero.

        No score holds their weights back, so these may drift to any size. They are cut first.
        """
        if not self._count:
            return weights
        parts = []
        for index in self._sizes:
            size = ops.abs(ops.cast(weights[index], "float32"))
            if index in idle:
                size = ops.where(idle[index][:, None], -1.0, size)
            parts.append(ops.ravel(size))
        sizes = ops.concatenate(parts)
        threshold = ops.sort(sizes)[self._count - 1]
        below, tied = sizes < threshold, sizes == threshold
        spare = self._count - ops.sum(ops.cast(below, "int"))
        cut = ops.logical_or(below, ops.logical_and(tied, ops.cumsum(tied, dtype="int") <= spare))
        weights, start = list(weights), 0
        for index, size in self._sizes.items():
            mask = ops.reshape(cut[start : start + size], weights[index].shape)
            weights[index], start = ops.where(mask, 0.0, weights[index]), start + size
        return weights

    def after_step(
        self, state: State, step: Tensor, applied: Tensor, idle: Mapping[int, np.ndarray]
    ) -> State:
        """Cuts after every so many steps."""
        every = ops.cast(self._every, "int")
        due = ops.logical_and(ops.cast(step, "int") % every == every - 1, applied)
        weights = ops.cond(due, lambda: tuple(self(state.weights, idle)), lambda: (*state.weights,))
        return state._replace(weights=list(weights))


def showing(state: State, shown: list[Tensor]) -> State:
    """The user sees these weights, and the dense ones are remembered for the next step."""
    return state._replace(weights=shown).with_extras(
        sparsity={"dense": state.weights, "shown": shown}
    )


def dense(state: State) -> State:
    """The state as training left it, unless the user has set other weights since."""
    held = state.extras["sparsity"]
    weights = trees.select(trees.differ(state.weights, held["shown"]), state.weights, held["dense"])
    return state._replace(weights=weights).without("sparsity")


def _is_kernel(variable: keras.Variable) -> bool:
    name = variable.name.lower()
    return "kernel" in name or (len(variable.shape) > 1 and name not in _NOT_KERNELS)
