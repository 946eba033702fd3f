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
        self._kernel_sizes: dict[int, int] = {}  # by the kernel's index among the variables
        for index, variable in enumerate(variables):
            if _is_kernel(variable):
                self._kernel_sizes[index] = math.prod(variable.shape)
        if not self._kernel_sizes:
            raise ValueError(
                "`Sparsity` cuts kernels, but the network has no trainable variable that is named "
                "'kernel' or has several axes. Name one so, or leave `sparsity` out."
            )
        self._every = np.uint32(sparsity.every)
        self._cut_count = round(sparsity.fraction * sum(self._kernel_sizes.values()))

    def __call__(self, weights: list[Tensor], idle: Mapping[int, np.ndarray]) -> list[Tensor]:
        """The weights after a cut.

        `idle` has, by a kernel's index, a mask of (inputs,) for the channels that are always zero.
        No score holds their weights back, so these may drift to any size. They are cut first.
        """
        if not self._cut_count:
            return weights
        is_cut = _mark_smallest(self._magnitudes(weights, idle), self._cut_count)

        weights = list(weights)
        start = 0
        for index, size in self._kernel_sizes.items():
            mask = ops.reshape(is_cut[start : start + size], weights[index].shape)
            weights[index] = ops.where(mask, 0.0, weights[index])
            start += size
        return weights

    def after_step(
        self, state: State, step: Tensor, applied: Tensor, idle: Mapping[int, np.ndarray]
    ) -> State:
        """Cuts the state's weights if a cut is due after this step, and the step was `applied`."""
        every = ops.cast(self._every, "int")
        is_due = ops.cast(step, "int") % every == every - 1
        weights = ops.cond(
            ops.logical_and(is_due, applied),
            lambda: tuple(self(state.weights, idle)),
            lambda: tuple(state.weights),
        )
        return state._replace(weights=list(weights))

    def _magnitudes(self, weights: list[Tensor], idle: Mapping[int, np.ndarray]) -> Tensor:
        """The absolute values of all kernels as one vector, with -1 for the idle inputs."""
        flat_kernels = []
        for index in self._kernel_sizes:
            magnitudes = ops.abs(ops.cast(weights[index], "float32"))
            if index in idle:
                magnitudes = ops.where(idle[index][:, None], -1.0, magnitudes)
            flat_kernels.append(ops.ravel(magnitudes))
        return ops.concatenate(flat_kernels)


def show_weights(state: State, shown: list[Tensor]) -> State:
    """The state with the weights that the user is to see. It keeps the dense ones in its extras."""
    remembered = {"dense": state.weights, "shown": shown}
    return state._replace(weights=shown).with_extras(sparsity=remembered)


def restore_dense(state: State) -> State:
    """The state with the dense weights that training left, unless the user has set others since."""
    remembered = state.extras["sparsity"]
    user_set_weights = trees.differ(state.weights, remembered["shown"])
    weights = trees.select(user_set_weights, state.weights, remembered["dense"])
    return state._replace(weights=weights).without("sparsity")


def _mark_smallest(values: Tensor, count: int) -> Tensor:
    """A mask for exactly `count` smallest entries of a vector. Of equal ones, it has the first."""
    threshold = ops.sort(values)[count - 1]
    is_below = values < threshold
    is_tied = values == threshold
    ties_to_mark = count - ops.sum(ops.cast(is_below, "int"))
    is_marked_tie = ops.logical_and(is_tied, ops.cumsum(is_tied, dtype="int") <= ties_to_mark)
    return ops.logical_or(is_below, is_marked_tie)


def _is_kernel(variable: keras.Variable) -> bool:
    name = variable.name.lower()
    if "kernel" in name:
        return True
    return len(variable.shape) > 1 and name not in _NOT_KERNELS
