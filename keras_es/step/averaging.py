"""The running mean of the weights, which a run with limits shows its user.

The weights that steps move go back and forth across a limit. Their mean stays near it.

The entry `average` of a state's extras holds:

- `trained`: the weights that the next step starts from.
- `mean`: their running mean, over about the last tenth of the run.
- `shown`: what the network was given. If it has other weights, the user has set them.
- `feasible`: the latest weights that have met all limits at the end of an epoch, or the first.
- `steps`: how many steps the mean has counted.
"""

from keras import ops
from keras.backend import result_type

from keras_es.core import State, Tensor, Tree, trees
from keras_es.graph.network import PureNetwork

AVERAGE_ENTRY = "average"
_DECAY = 8.0  # a step counts about in proportion to this power of its number


def init_average(weights: list[Tensor]) -> Tree:
    # In half precision, rounding would swallow a step's small share.
    mean = [ops.cast(weight, result_type(weight.dtype, "float32")) for weight in weights]
    copies = {"trained": weights, "mean": mean, "shown": weights, "feasible": weights}
    return copies | {"steps": ops.zeros(())}


def averaging_rate(state: State) -> Tensor:
    """The present step's share in a running mean. It is 1 for the first."""
    return (_DECAY + 1) / (state.extras[AVERAGE_ENTRY]["steps"] + _DECAY + 1)


def restore_trained(state: State) -> State:
    """The state with the weights that training left. Those that a user has set start a new mean."""
    entry = state.extras[AVERAGE_ENTRY]
    user_set_weights = trees.differ(state.weights, entry["shown"])
    entry = trees.select(user_set_weights, init_average(state.weights), entry)
    return state._replace(weights=entry["trained"]).with_extras(**{AVERAGE_ENTRY: entry})


def show_average(state: State, pure: PureNetwork) -> State:
    """Counts the state's weights in the mean, and returns the state with that in their place."""
    entry = state.extras[AVERAGE_ENTRY]
    rate = averaging_rate(state)
    means = []
    shown = []
    for weight, mean in zip(state.weights, entry["mean"], strict=True):
        mean = mean + ops.cast(rate, mean.dtype) * (ops.cast(weight, mean.dtype) - mean)
        means.append(mean)
        shown.append(ops.cast(mean, weight.dtype))
    shown = pure.constrain(shown)
    changes = {"trained": state.weights, "mean": means, "shown": shown, "steps": entry["steps"] + 1}
    return state._replace(weights=shown).with_extras(**{AVERAGE_ENTRY: entry | changes})
