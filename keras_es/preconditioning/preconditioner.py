"""The stage between a strategy's estimate and the optimizer.

Near its targets, a layer learns fastest from the damped estimate of `damping.py`. Far from them,
every step's estimate points the same way: along the main directions of the layer's inputs, which
are the damped ones. Adam divides by an estimate's size, noise included, so it travels at its full
rate only if that direction is kept and the noise is not. So while successive estimates agree, the
optimizer gets their running mean. On targets near 5,000, the error after 640 steps is 539 with
this, and 991 without.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.preconditioning.damping import LEAST_KEPT, LayerInputs, damp_main_directions

_DECAY = 0.95  # of the running means
_LARGEST_SQUARE = 1e37  # one overflow must not stay in a running mean for good
# A layer's agreement is the squared norm of its running mean, over the mean of its estimates'
# squared norms. Pure noise has 0.03, and a constant has 1.
_UNDAMPED_RANGE = (0.15, 0.3)  # of agreement, over which the undamped estimate takes over
_AVERAGED_RANGE = (0.2, 0.35)  # of agreement, over which the running mean replaces that estimate
# Adam remembers sizes for a thousand steps, so the undamped estimate takes half the size of the
# damped one. A much smaller size would stall Adam now, and a larger one after it has arrived.
_UNDAMPED_SIZE = 0.5
# An estimate from many positions is so noisy that it would slow Adam severalfold at any distance.
# This share of it is always replaced by its running mean. Without that, an LSTM on digits has 57%
# after 600 steps, and not 69%.
AVERAGED_SHARE = 0.75

Layer: TypeAlias = tuple[int, ...]  # the indices of its weights


class Preconditioned(NamedTuple):
    gradients: list[Tensor]  # for the optimizer: one for each weight
    state: Tree


class _Shares(NamedTuple):
    """How much of each estimate the optimizer gets: numbers, or a vector over the layers."""

    damped: Tensor
    undamped: Tensor
    running_mean: Tensor


class Preconditioner:
    """A pure transformation with an explicit state, as in optax."""

    def __init__(self, outputs_by_layer: Mapping[Layer, tuple[int, ...]]) -> None:
        """`outputs_by_layer` has the layers to precondition, each with the outputs it feeds."""
        self._indices = list(outputs_by_layer)
        self._outputs = list(outputs_by_layer.values())

    def init(self, weights: list[Tensor]) -> Tree:
        """The first state. Its names are part of the saved format.

        "means" has the running mean of each layer's undamped estimate. "squares" has those of the
        squared norms, as (2, layers): of the undamped estimates, and then of the damped ones.
        """
        means = []
        for layer in self._indices:
            means.append([ops.zeros_like(weights[index]) for index in layer])
        return {"means": means, "squares": ops.zeros((2, len(self._indices)))}

    def apply(
        self,
        gradients: list[Tensor],
        inputs: Sequence[LayerInputs],
        state: Tree,
        averaging_factor: Tensor,
    ) -> Preconditioned:
        """`averaging_factor`, from 0 to 1, multiplies each layer's `averaged_share`."""
        undamped = list(gradients)
        averaged = list(gradients)
        for layer in inputs:
            if not layer.smoothed:
                continue
            means = state["means"][self._indices.index(layer.indices)]
            for index, estimate, mean in zip(layer.indices, layer.smoothed, means, strict=True):
                undamped[index] = estimate
                averaged[index] = estimate
                if layer.averaged_share:
                    share = ops.cast(averaging_factor * layer.averaged_share, estimate.dtype)
                    averaged[index] += share * (mean - estimate)
        damped = damp_main_directions(averaged, inputs)
        noisy_layers = [layer.indices for layer in inputs if not layer.is_precise]
        return self.blend(undamped, damped, state, noisy_layers)

    def blend(
        self,
        undamped: list[Tensor],
        damped: list[Tensor],
        state: Tree,
        noisy_layers: Collection[Layer],
    ) -> Preconditioned:
        """Mixes the two estimates and the running mean, by how far successive estimates agree.

        Only the `noisy_layers` get their running mean. In the others, it would amplify the
        differences between batches.
        """
        state = self._update_state(state, undamped, damped)
        shares = self._choose_shares(state, noisy_layers)
        shares_by_layer = ops.unstack(ops.stack(list(shares), 1))
        gradients = list(damped)
        for layer, means, row in zip(self._indices, state["means"], shares_by_layer, strict=True):
            for index, mean in zip(layer, means, strict=True):
                share = _Shares(*ops.unstack(ops.cast(row, mean.dtype)))
                gradients[index] = (
                    share.damped * damped[index]
                    + share.undamped * undamped[index]
                    + share.running_mean * mean
                )
        return Preconditioned(gradients, state)

    def _update_state(self, state: Tree, undamped: list[Tensor], damped: list[Tensor]) -> Tree:
        means = []
        for layer, old_means in zip(self._indices, state["means"], strict=True):
            pairs = zip(layer, old_means, strict=True)
            means.append([mean + (1 - _DECAY) * (undamped[index] - mean) for index, mean in pairs])
        latest = ops.stack([self._squared_norms(undamped), self._squared_norms(damped)])
        latest = ops.minimum(latest, _LARGEST_SQUARE)
        squares = _DECAY * state["squares"] + (1 - _DECAY) * latest
        return {"means": means, "squares": squares}

    def _choose_shares(self, state: Tree, noisy_layers: Collection[Layer]) -> _Shares:
        undamped_squares = state["squares"][0]
        damped_squares = state["squares"][1]
        squares_of_means = ops.stack([_squared_norm(means) for means in state["means"]])
        agreement = ops.divide_no_nan(squares_of_means, undamped_squares)
        agreement = self._highest_among_same_outputs(agreement)

        farness = _ramp(agreement, *_UNDAMPED_RANGE)  # 0 near the targets, and 1 far from them
        kept_by_damping = ops.sqrt(ops.divide_no_nan(damped_squares, undamped_squares))
        # Damping only shrinks the estimate from a single example, so that one keeps its size.
        undamped_size = ops.maximum(_UNDAMPED_SIZE * kept_by_damping, LEAST_KEPT)
        far_share = farness * undamped_size

        is_noisy = ops.array([layer in noisy_layers for layer in self._indices], agreement.dtype)
        averaged = _ramp(agreement, *_AVERAGED_RANGE) * is_noisy
        return _Shares(
            damped=1 - farness,
            undamped=far_share * (1 - averaged),
            running_mean=far_share * averaged,
        )

    def _highest_among_same_outputs(self, values: Tensor) -> Tensor:
        """For each layer, the highest of `values` among the layers that feed the same outputs."""
        is_alike = []
        for outputs in self._outputs:
            is_alike.append([outputs == others for others in self._outputs])
        return ops.max(ops.where(ops.array(is_alike, "bool"), values[None], 0.0), 1)

    def _squared_norms(self, gradients: list[Tensor]) -> Tensor:
        """The squared norm of each layer's part of `gradients`, as (layers,)."""
        norms = []
        for layer in self._indices:
            norms.append(_squared_norm([gradients[index] for index in layer]))
        return ops.stack(norms)


def _ramp(values: Tensor, start: float, end: float) -> Tensor:
    """0 up to `start`, 1 from `end` on, and linear between."""
    return ops.clip((values - start) / (end - start), 0.0, 1.0)


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    total = 0.0
    for tensor in tensors:
        squares = ops.square(ops.cast(tensor, keras.config.floatx()))
        total += ops.sum(ops.sum(squares, 0))  # XLA is slow to sum over all axes at once
    return total
