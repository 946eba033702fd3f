"""The last stage of a step: it drops an update that would spoil the network."""

from typing import NamedTuple

from keras import ops

from keras_es.core import State, Tensor, trees


class Guarded(NamedTuple):
    state: State
    is_finite: Tensor  # False if no score was finite, or the update was not


def apply_if_finite(
    before: State, observed: State, updated: State, has_finite_score: Tensor, is_tolerated: Tensor
) -> Guarded:
    """Chooses one of three states, without a branch in the compiled step.

    Args:
        before: The state at the step's start. It stays if anything is not finite.
        observed: That state with what the layers have assigned, such as running statistics. It is
            chosen if all is finite, but the noise was too large to learn from.
        updated: The state after the optimizer's update, which is chosen otherwise.
        has_finite_score: Whether any candidate had a finite score.
        is_tolerated: Whether the noise was small enough to learn from.
    """
    is_update_finite = trees.all_finite([updated.weights, updated.slots])
    is_finite = ops.logical_and(has_finite_score, is_update_finite)
    without_update = trees.select(is_finite, observed, before)
    state = trees.select(ops.logical_and(is_finite, is_tolerated), updated, without_update)
    return Guarded(state, is_finite)
