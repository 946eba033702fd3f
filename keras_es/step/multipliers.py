"""Learns the multiplier of each limit, by proportional and integral control of its violation.

The control has no units. A violation is divided by its own root mean square, and gives a `weight`:
how large the limit's gradient is to be beside the objective's. With the root mean squares `s` of
those gradients, and each step's normalised violation `e`:

    integral = clip(integral + Ki * e, 0, most)
    weight = exp(clip(integral + Kp * smoothed(e), 0, most)) - 1
    multiplier = weight * s_objective / s_limit

Training adds gradients up, so the integral alone would make the score swing round its bound. The
proportional term damps that.

A minibatch's score is biased, if it is a ratio or an absolute value, and belongs to weights that
the user never sees. So after each epoch `step/limit_checks.py` sets an `offset`, which takes the
minibatches' mean to the score of the averaged weights on the whole training set.
"""

from keras import ops

from keras_es.core import Tensor, Tree
from keras_es.sources import Request
from keras_es.strategies import Hybrid, Layerwise, PerExampleES, Strategy
from keras_es.strategies.base import BaseStrategy

_INTEGRAL_GAIN = 0.01
_PROPORTIONAL_GAIN = 0.15
_SMOOTHING = 0.2  # the latest step's share in the proportional term
_MOST_VIOLATION = 3.0  # in root mean squares, so that one odd batch does little
_MOST_CONTROL = 4.0  # a weight of 54, at which the objective hardly counts


def check_strategy_takes_limits(strategy: BaseStrategy, request: Request) -> None:
    if request.limits and not isinstance(strategy, PerExampleES | Hybrid | Layerwise | Strategy):
        raise ValueError(
            f"`{type(strategy).__name__}` cannot weigh the limits of `subject_to` against the "
            "objective. Use `strategy='auto'` or `strategy='hybrid'`."
        )


def init_multipliers(limits: int) -> Tree:
    """The entry `limits` of a state's extras. Its means are taken as that of the weights is."""
    names = ("multipliers", "integral", "smoothed", "mean_slack", "mean_square", "offset")
    entry = {name: ops.zeros((limits,)) for name in names}
    return entry | {"gradient_squares": ops.zeros((1 + limits,))}


def update_multipliers(entry: Tree, slacks: Tensor, gradient_sizes: Tensor, rate: Tensor) -> Tree:
    """The entry after a step.

    Args:
        slacks: How far the minibatch is within each limit, as (limits,). A limit whose slack is
            not finite learns nothing from this step.
        gradient_sizes: Of the objective and then of each limit, as (1 + limits,).
        rate: The step's share in each running mean.
    """

    def update_mean(name: str, value: Tensor) -> Tensor:
        mean = entry[name]
        return ops.where(ops.isfinite(value), mean + rate * (value - mean), mean)

    violation = -(slacks + entry["offset"])
    mean_square = update_mean("mean_square", ops.square(violation))
    normalized = ops.divide_no_nan(violation, ops.sqrt(mean_square))
    normalized = ops.clip(normalized, -_MOST_VIOLATION, _MOST_VIOLATION)
    normalized = ops.where(ops.isfinite(violation), normalized, 0.0)

    integral = ops.clip(entry["integral"] + _INTEGRAL_GAIN * normalized, 0.0, _MOST_CONTROL)
    smoothed = entry["smoothed"] + _SMOOTHING * (normalized - entry["smoothed"])
    control = ops.clip(integral + _PROPORTIONAL_GAIN * smoothed, 0.0, _MOST_CONTROL)

    gradient_squares = update_mean("gradient_squares", ops.square(gradient_sizes))
    sizes = ops.sqrt(gradient_squares)
    objective_size = ops.where(sizes[0] > 0, sizes[0], 1.0)  # any size will do beside a flat one
    return entry | {
        "multipliers": ops.expm1(control) * ops.divide_no_nan(objective_size, sizes[1:]),
        "integral": integral,
        "smoothed": smoothed,
        "mean_slack": update_mean("mean_slack", slacks),
        "mean_square": mean_square,
        "gradient_squares": gradient_squares,
    }


def shrink_gradients(entry: Tree, gradients: list[Tensor]) -> list[Tensor]:
    """Brings the Lagrangian's gradients to about the size that the objective's alone would have."""
    total_weight = 1 + ops.sum(ops.expm1(entry["integral"]))
    return [gradient / ops.cast(total_weight, gradient.dtype) for gradient in gradients]
