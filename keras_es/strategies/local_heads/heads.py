"""A head: a linear map from a block's output, averaged over a coarse grid, to logits."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_es.core import Tensor
from keras_es.core.trees import zero_non_finite
from keras_es.graph.blocks import Place
from keras_es.graph.tape import Call
from keras_es.preconditioning import ROWS, LayerInputs, damp_main_directions
from keras_es.rules.base import sample_examples
from keras_es.rules.pooling import Grid

# Adam moves each weight by about its rate, and so a logit by up to that times the number of units.
# A head that moves much further in a step oscillates, and its block forgets all that it has learnt.
_MAX_LOGIT_STEP = 2.0
_MAX_RATE = 0.02
_BETA_1 = 0.9
_BETA_2 = 0.999
_SQUARE_SHARE = 0.1  # of the running mean square, the share that one batch replaces

# A finer grid lets a block learn more. But one far finer than the network's own last pooling
# teaches it what that pooling will discard. So the limit on a grid's units is a multiple of the
# last grid's, within a range.
_UNITS_OVER_LAST = 4
_MIN_UNIT_LIMIT = 512
_MAX_UNIT_LIMIT = 2048


def choose_grids(block_outputs: Sequence[Place], calls: Sequence[Call]) -> dict[Place, Grid]:
    """The grid over which each block's output is averaged for its head."""

    def make_grid(output: Place, unit_limit: int) -> Grid:
        shape = tuple(output.tensor_in(calls).shape[1:])
        return Grid.over(shape, _has_channels_first(output, calls), unit_limit)

    last_grid = make_grid(block_outputs[-1], _MAX_UNIT_LIMIT)
    unit_limit = int(np.clip(_UNITS_OVER_LAST * last_grid.units, _MIN_UNIT_LIMIT, _MAX_UNIT_LIMIT))
    return {output: make_grid(output, unit_limit) for output in block_outputs}


def _has_channels_first(output: Place, calls: Sequence[Call]) -> bool:
    """Whether the latest layer with a `data_format`, up to this output, has its channels first."""
    for call in reversed(calls[: output.call + 1]):
        if hasattr(call.operation, "data_format"):
            return call.operation.data_format == "channels_first"
    return False


class Head(NamedTuple):
    """The state of one head. The names of the fields are part of the file format.

    Its methods take `pooled`, the block's output on its grid, as (examples, units).
    """

    kernel: Tensor  # (units + 1, logits): its last row is the bias
    momentum: Tensor  # Adam's running mean of the kernel's gradient
    velocity: Tensor  # Adam's running mean of that gradient's square
    square: Tensor  # the mean square of the units, over the latest batches

    @classmethod
    def create(cls, units: int, logits: int) -> "Head":
        zeros = ops.zeros((units + 1, logits))
        return cls(kernel=zeros, momentum=zeros, velocity=zeros, square=ops.ones(()))

    def observe(self, pooled: Tensor, steps: Tensor) -> "Head":
        """The head with this batch in its mean square. `steps` includes this step."""
        share = ops.maximum(1 / steps, _SQUARE_SHARE)
        change = zero_non_finite(ops.mean(ops.square(pooled)) - self.square)
        return self._replace(square=self.square + share * change)

    def make_inputs(self, pooled: Tensor) -> Tensor:
        """What the kernel multiplies, as (examples, units + 1): the units at size 1, and a 1."""
        return ops.pad(pooled * self._input_scale, [(0, 0), (0, 1)], constant_values=1.0)

    def pass_back(self, logit_gradient: Tensor, pooled: Tensor, scaling_gradient: Tensor) -> Tensor:
        """The gradient for `pooled`, from that for the logits, of (examples, logits).

        The head is linear, so probes of its logits show all that probes of its units would.

        The head undoes any scaling of the whole batch, so the gradient's component along that
        scaling is replaced by the scalar `scaling_gradient`. A head that is too confident would
        otherwise ask its block to shrink for ever.
        """
        gradient = ops.matmul(logit_gradient, ops.transpose(self.kernel[:-1])) * self._input_scale
        excess = ops.sum(gradient * pooled) - scaling_gradient
        return gradient - ops.divide_no_nan(excess, ops.sum(ops.square(pooled))) * pooled

    @property
    def _input_scale(self) -> Tensor:
        return ops.where(self.square > 0, ops.rsqrt(self.square), 1.0)


def train_heads(
    heads: Sequence[Head],
    inputs: Sequence[Tensor],
    logit_gradients: Sequence[Tensor],
    steps: Tensor,
    rate_factors: Sequence[Tensor],
) -> list[Head]:
    """Moves each head by one step of Adam, down its preconditioned gradient.

    Args:
        heads: The heads before the step.
        inputs: Each head's `make_inputs`, as (examples, units + 1).
        logit_gradients: The loss's gradient for each head's logits, as (examples, logits).
        steps: The number of steps, with this one.
        rate_factors: What each head's learning rate is multiplied by.
    """
    gradients = []
    samples = []
    for index, head_inputs in enumerate(inputs):
        gradients.append(ops.matmul(ops.transpose(head_inputs), logit_gradients[index]))
        samples.append(LayerInputs((index,), sample_examples(head_inputs, ROWS)))
    gradients = damp_main_directions(gradients, samples)

    bias_correction = ops.sqrt(1 - _BETA_2**steps) / (1 - _BETA_1**steps)
    trained = []
    for head, gradient, rate_factor in zip(heads, gradients, rate_factors, strict=True):
        rate = min(_MAX_LOGIT_STEP / gradient.shape[0], _MAX_RATE)
        trained.append(_apply_adam(head, gradient, bias_correction * rate_factor * rate))
    return trained


def _apply_adam(head: Head, gradient: Tensor, step_size: Tensor) -> Head:
    """One step of Adam (Kingma and Ba 2014, arXiv 1412.6980). For the gradient g at step t:

        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g^2
        kernel -= step_size * m / sqrt(v)

    where `step_size` is `rate * sqrt(1 - beta_2^t) / (1 - beta_1^t)`. There is no epsilon: a weight
    whose v is zero stays as it is.
    """
    momentum = _BETA_1 * head.momentum + (1 - _BETA_1) * gradient
    velocity = _BETA_2 * head.velocity + (1 - _BETA_2) * ops.square(gradient)
    kernel = head.kernel - zero_non_finite(momentum * ops.rsqrt(velocity)) * step_size
    return head._replace(kernel=kernel, momentum=momentum, velocity=velocity)
