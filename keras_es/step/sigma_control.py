"""The stage that keeps an update in proportion to sigma, once sigma has been adapted.

`sampling/adaptation.py` decides how sigma itself changes from step to step.
"""

from typing import NamedTuple

from keras import ops

from keras_es.core import StepInfo, Tensor
from keras_es.strategies.base import Estimate, Estimator

# A score that jumps, such as accuracy, has a gradient only within reach of the noise. So once
# adaptation has lowered sigma to this share of its default, the learning rate falls with it.
_FULL_RATE_SIGMA_RATIO = 1 / 24


class StepControl(NamedTuple):
    """How the present sigma affects the other stages of a step."""

    averaging_factor: Tensor  # on the preconditioner's averaging, which suits wide noise
    gradient_scale: Tensor | None  # on the gradient that the optimizer gets; None for 1
    rate_factor: Tensor | None  # on the optimizer's learning rate; None for 1
    is_tolerated: Tensor  # False if the noise did so much harm that no weight should move

    def scale(self, gradients: list[Tensor]) -> list[Tensor]:
        if self.gradient_scale is None:
            return gradients
        return [ops.cast(self.gradient_scale, gradient.dtype) * gradient for gradient in gradients]


def control_step(estimator: Estimator, estimate: Estimate, info: StepInfo) -> StepControl:
    is_tolerated = True
    if info.max_excess is not None:
        is_tolerated = estimate.harm.excess <= info.max_excess
    if info.sigma_factor is None:  # sigma is not adapted
        return StepControl(1.0, None, info.rate_factor, is_tolerated)

    gradient_scale = estimator.gradient_scale(info.sigma_factor)
    score_has_jumps = estimate.harm.score_has_jumps
    if not ops.is_tensor(score_has_jumps):  # the strategy does not look for jumps
        return StepControl(1.0, gradient_scale, info.rate_factor, is_tolerated)

    sigma_ratio = ops.where(score_has_jumps, ops.minimum(info.sigma_factor, 1.0), 1.0)
    rate_factor = ops.minimum(sigma_ratio / _FULL_RATE_SIGMA_RATIO, 1.0)
    if info.rate_factor is not None:
        rate_factor *= info.rate_factor
    return StepControl(sigma_ratio, gradient_scale, rate_factor, is_tolerated)
