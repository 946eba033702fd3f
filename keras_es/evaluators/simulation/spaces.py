"""Makes Gymnasium environments, and fits a network to their spaces."""

import contextlib
import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_es.core.compat import call_network
from keras_es.core.types import Tensor
from keras_es.network.passes import Scope
from keras_es.objectives.simulators import Gym

_LONGEST_BEHAVIOR = 1_000_000


def import_gymnasium() -> Any:
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("`fitness.Gym` needs Gymnasium. Run: pip install gymnasium") from error
    return gymnasium


def make_environment(gym: Gym) -> Any:
    return import_gymnasium().make(gym.env_id) if isinstance(gym.env_id, str) else gym.env_id()


class Spaces:
    """What a policy must know of an environment."""

    def __init__(self, gym: Gym) -> None:
        spaces = import_gymnasium().spaces
        with make_environment(gym) as environment:
            self.observation, self.action = environment.observation_space, environment.action_space
            limits = (gym.max_steps, getattr(environment.spec, "max_episode_steps", None))
        self.horizon: int | None = min(filter(None, limits), default=None)
        self.discrete = isinstance(self.action, spaces.Discrete)
        if not isinstance(self.observation, spaces.Box):
            raise ValueError(
                "`fitness.Gym` needs `Box` observations. Pass a function that wraps the "
                "environment in `gymnasium.wrappers.FlattenObservation`. "
                f"Received: {self.observation}"
            )
        if not (self.discrete or isinstance(self.action, spaces.Box)):
            raise ValueError(
                "`fitness.Gym` needs `Discrete` or `Box` actions. Wrap the environment in a "
                f"`gymnasium.ActionWrapper`, or use `fitness.BlackBox`. Received: {self.action}"
            )
        if self.discrete and gym.action_noise:
            raise ValueError(
                "`action_noise` is for `Box` actions. Leave it out. "
                f"Received: action_noise={gym.action_noise} with {self.action}"
            )
        if gym.behavior == "reward_to_go" and (self.horizon or math.inf) > _LONGEST_BEHAVIOR:
            raise ValueError(
                "`behavior='reward_to_go'` has an entry for each time step, but the environment "
                f"does not limit them to {_LONGEST_BEHAVIOR:,} or fewer. Pass `max_steps`."
            )

    def check(self, network: keras.Model) -> None:
        """Build the network if it is not yet built, and refuse it if it does not fit."""
        shape = self.observation.shape
        try:
            # A network that is built already must keep its variables as they are.
            with Scope() if network.built else contextlib.nullcontext():
                outputs = call_network(network, ops.zeros((2, *shape)), training=False)
        except Exception as error:
            raise ValueError(
                f"The network does not take this environment's observations, of shape {shape}. "
                f"Start it with `keras.Input({shape})`. It raised: {error}"
            ) from error
        wanted = int(self.action.n) if self.discrete else math.prod(self.action.shape)
        given = keras.tree.map_structure(lambda output: tuple(output.shape[1:]), outputs)
        if keras.tree.is_nested(outputs) or math.prod(given) != wanted:
            raise ValueError(
                f"The action space {self.action} needs a network with one output of {wanted} "
                f"units. End it with `Dense({wanted})`. Received: outputs of shape {given}"
            )

    def actions(self, outputs: np.ndarray) -> np.ndarray:
        """From a row of outputs for each episode."""
        space = self.action
        if self.discrete:
            return outputs.argmax(1) + space.start
        return np.clip(outputs.reshape(-1, *space.shape), space.low, space.high).astype(space.dtype)

    def symbolic_actions(self, outputs: Tensor) -> Tensor:
        """As `actions`, from Keras's own layers and operations."""
        space = self.action
        if self.discrete:
            return ops.argmax(ops.reshape(outputs, (-1, int(space.n))), -1) + int(space.start)
        outputs = ops.reshape(ops.cast(outputs, keras.config.floatx()), (-1, *space.shape))
        low, high = (bound.astype(np.longdouble) for bound in (space.low, space.high))
        low, high = -_at_most(-low), _at_most(high)
        low, high = np.asarray(low), np.asarray(high)  # also where an action is one number
        actions = ops.minimum(ops.maximum(outputs, low), high)
        # JAX has no 64-bit numbers by default, and the space takes narrower ones too.
        if space.dtype == "float64":
            return actions
        narrow = space.dtype == "int64" and np.abs([low, high]).max() < 2**31
        return ops.cast(actions, "int32" if narrow else space.dtype.name)


def _at_most(bound: np.ndarray) -> np.ndarray:
    """The largest finite number of Keras's float type that does not pass `bound`."""
    with np.errstate(over="ignore"):
        near = np.asarray(bound).astype(keras.config.floatx())
    return np.nan_to_num(np.where(near > bound, np.nextafter(near, -np.inf), near))
