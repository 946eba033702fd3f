"""The evolution paths and the control of sigma that all forms of CMA-ES share.

The names are those of Hansen's tutorial (arXiv 1604.00772), and n is the number of weights.
"""

import math
from typing import NamedTuple

from keras import ops

from keras_es.core import Tensor


def cumulate(path: Tensor, step: Tensor, c: float, mu_eff: Tensor) -> Tensor:
    """(1 - c) path + sqrt(c (2 - c) mu_eff) step.

    `step` is a weighted mean of candidates. If they are chosen at random, the path comes to have
    the covariance of one of them.
    """
    return (1 - c) * path + (c * (2 - c) * mu_eff) ** 0.5 * step


class StepSizeControl(NamedTuple):
    """What follows from the length of sigma's path."""

    factor: Tensor  # on sigma
    h_sigma: Tensor  # 0 while sigma is far too small and growing, so that C's path waits; else 1
    filled: Tensor  # the variance that random steps would have given the path since it was zero


def control_step_size(
    path_length: Tensor, filled: Tensor, n: int, c_sigma: float, mu_eff: float
) -> StepSizeControl:
    """Sigma grows if its path is longer than random steps would make it, and shrinks otherwise."""
    expected_length = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))  # E|N(0, I)|
    d_sigma = 1 + 2 * max(0, math.sqrt((mu_eff - 1) / (n + 1)) - 1) + c_sigma
    factor = ops.exp(c_sigma / d_sigma * (path_length / expected_length - 1))

    filled = filled + c_sigma * (2 - c_sigma) * (1 - filled)
    length_limit = (1.4 + 2 / (n + 1)) * expected_length
    h_sigma = ops.cast(path_length / ops.sqrt(filled) < length_limit, path_length.dtype)
    return StepSizeControl(factor, h_sigma, filled)
